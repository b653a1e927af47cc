//! rdma-core's binary interface, declared by hand so that building needs no header. A test compares it with them.

#![allow(non_camel_case_types)]

/// Declares C structs. `= "TYPE"` spells one that C does not call `struct NAME`.
macro_rules! c_structs {
    ($($(#[$meta:meta])* struct $name:ident $(= $spelling:literal)? { $($field:ident: $type:ty,)* })*) => {
        $(
            $(#[$meta])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer, an optional function or made of those.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub const LAYOUTS: &[$crate::abi::check::Layout] = &[$($crate::abi::check::Layout {
            name: [$($spelling,)? concat!("struct ", stringify!($name))][0],
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)*],
        },)*];
    };
}

/// Declares C constants.
macro_rules! c_constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64),)*];
    };
}

#[cfg(test)]
pub mod check;
mod constants;
mod device;
mod queues;

pub use constants::*;
pub use device::*;
pub use queues::*;
pub(crate) use {c_constants, c_structs};

/// A slot for a function that we do not offer. The header's inline wrappers turn null into `EOPNOTSUPP`.
pub type Absent = usize;

/// `text` as a terminated C array, cut to fit.
pub fn c_text<const N: usize>(text: &str) -> [std::ffi::c_char; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).filter(|_| at < N - 1).map_or(0, |&byte| byte as _))
}
