//! Arenas, registered regions, and the one place where a peer's address becomes a pointer.

#[cfg(feature = "std")]
mod arena;
mod regions;
mod span;

#[cfg(feature = "std")]
pub use arena::{Arena, Pages};
pub use regions::{MAX_REGIONS, Reach, Region, Regions};
pub use span::{Span, SpanMut};
