//! Arenas, registered regions, and the one place where a peer's address becomes a pointer.

mod access;
#[cfg(feature = "std")]
mod arena;
#[cfg(feature = "std")]
mod coverage;
#[cfg(all(feature = "std", target_arch = "x86_64"))]
mod faults;
mod guard;
#[cfg(feature = "std")]
pub mod headroom;
#[cfg(feature = "std")]
mod mappings;
#[cfg(feature = "std")]
mod monitor;
mod regions;
mod span;
#[cfg(feature = "std")]
mod userfault;
mod windows;

pub use access::{Fault, prefetch};
#[cfg(feature = "std")]
pub use arena::{Arena, Pages};
pub use guard::Guard;
#[cfg(feature = "std")]
pub use monitor::{Monitor, Watch};
pub use regions::{AccessCheck, MAX_REGIONS, Region, Regions};
pub use span::{RegionSpan, Span, SpanMut};
pub use windows::Window;
