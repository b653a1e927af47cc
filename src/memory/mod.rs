//! Arenas, registered regions, and the one place where a peer's address becomes a pointer.

mod arena;
mod span;

pub use arena::{Arena, Pages};
pub use span::{Span, SpanMut};
