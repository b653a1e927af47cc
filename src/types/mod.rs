//! The plain data that every layer shares: requests, completions, addresses, attributes and counters.

#![forbid(unsafe_code)]

/// Declares a `u32` with named values. Unlike an enum it may hold any number that C passes in.
macro_rules! codes {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $value:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl $name {
            $($(#[$doc])* pub const $variant: Self = Self($value);)*

            /// The name of the constant, or `"UNKNOWN"`.
            pub const fn name(self) -> &'static str {
                match self.0 {
                    $($value => stringify!($variant),)*
                    _ => "UNKNOWN",
                }
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}

mod address;
mod attributes;
mod completion;
mod connection;
mod counters;
mod info;
mod request;
#[doc(hidden)]
pub mod transition;

pub use address::{Address, Endpoint, Gid};
pub use attributes::{Access, CqConfig, QpAttributes, QpConfig, QpState, QpType, SrqConfig, WindowType};
pub use completion::{Completion, CompletionFlags, CompletionKind, Event, EventKind, Status};
pub use connection::{ConnectConfig, ConnectionEvent, ListenConfig, Offer};
pub use counters::Counters;
pub use info::{
    Capabilities, DeviceInfo, DeviceKind, GidEntry, Limits, LinkLayer, ListedDevice, MAX_MULTICAST_GROUPS,
    Obstacle, Wire,
};
pub use request::{Binding, Op, RecvRequest, SendFlags, SendRequest, Sge};
