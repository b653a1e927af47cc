//! RDMA for any Linux machine.

#![cfg_attr(not(feature = "std"), no_std)]
#![deny(unsafe_code)]
#![warn(missing_docs)]

extern crate alloc;

#[doc(hidden)]
pub mod queue;
#[doc(hidden)]
pub mod transport;
mod types;
pub mod wire;

#[cfg(feature = "std")]
pub mod clock;
#[cfg(feature = "std")]
mod device;
#[cfg(feature = "std")]
mod error;
#[cfg(feature = "capi")]
mod ffi;
#[cfg(feature = "std")]
mod link;
#[cfg(feature = "std")]
mod memory;
#[cfg(feature = "std")]
mod net;
#[cfg(feature = "std")]
mod options;
#[cfg(feature = "std")]
pub mod raw;
#[cfg(feature = "std")]
mod safe;
#[cfg(feature = "std")]
mod threads;
#[cfg(feature = "std")]
pub mod xsk;

#[cfg(feature = "std")]
pub use device::listing::list_devices;
#[cfg(feature = "std")]
pub use error::{Error, PostError, Result};
#[cfg(feature = "std")]
pub use memory::{Arena, Pages};
#[cfg(feature = "std")]
pub use safe::*;
pub use types::*;
