//! The choice of back end. It is made at open, and costs each call one branch, or none in a build without `verbs`.

#[cfg(feature = "verbs")]
use crate::device::verbs;
use crate::device::{soft, soft_cm};
use crate::error::{Error, Result};

/// Declares, for each name, an enum of the back ends' types of that name. The path names the software one.
macro_rules! either {
    ($($(#[$meta:meta])* $soft:ident::$name:ident,)*) => {$(
        $(#[$meta])*
        #[allow(clippy::large_enum_variant, reason = "a box would cost the data path a load")]
        pub enum $name {
            Soft($soft::$name),
            #[cfg(feature = "verbs")]
            Verbs(verbs::$name),
        }

        impl From<$soft::$name> for $name {
            fn from(inner: $soft::$name) -> Self {
                Self::Soft(inner)
            }
        }

        #[cfg(feature = "verbs")]
        impl From<verbs::$name> for $name {
            fn from(inner: verbs::$name) -> Self {
                Self::Verbs(inner)
            }
        }

        impl Holds<$soft::$name> for $name {
            fn get(&self) -> Option<&$soft::$name> {
                match self {
                    Self::Soft(inner) => Some(inner),
                    #[cfg(feature = "verbs")]
                    Self::Verbs(_) => None,
                }
            }
        }

        #[cfg(feature = "verbs")]
        impl Holds<verbs::$name> for $name {
            fn get(&self) -> Option<&verbs::$name> {
                if let Self::Verbs(inner) = self { Some(inner) } else { None }
            }
        }
    )*};
}

either! {
    #[derive(Clone)]
    soft::Device,
    #[derive(Clone)]
    soft::ProtectionDomain,
    #[derive(Clone)]
    soft::CompletionQueue,
    #[derive(Clone)]
    soft::SharedReceiveQueue,
    soft::QueuePair,
    soft::MemoryRegion,
    soft::AddressHandle,
    soft_cm::Listener,
    soft_cm::Request,
    soft_cm::Connection,
}

/// An enum that may hold one back end's `T`.
pub trait Holds<T> {
    fn get(&self) -> Option<&T>;

    /// The object, for use with another of the same back end.
    fn alike(&self) -> Result<&T> {
        self.get().ok_or_else(|| Error::invalid("these objects belong to different devices"))
    }

    /// The software device's object, for an `action` that the `verbs` device does not offer.
    #[inline]
    fn in_software(&self, action: &str) -> Result<&T> {
        self.get().ok_or_else(|| Error::unsupported(format!("only a software device can {action}")))
    }
}

/// Evaluates `$body` with `$inner` bound to whichever back end's object the enum `$name` holds.
///
/// Where the back ends differ, it takes two bodies: the software device's, then the `verbs` device's.
macro_rules! dispatch {
    ($name:ident, $any:expr, |$inner:pat_param| $body:expr) => {
        dispatch!($name, $any, |$inner| $body, |$inner| $body)
    };
    ($name:ident, $any:expr, |$soft:pat_param| $in_software:expr, |$verbs:pat_param| $on_verbs:expr) => {
        match $any {
            $crate::raw::backend::$name::Soft($soft) => $in_software,
            #[cfg(feature = "verbs")]
            $crate::raw::backend::$name::Verbs($verbs) => $on_verbs,
        }
    };
}
pub(super) use dispatch;
