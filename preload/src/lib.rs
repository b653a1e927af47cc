//! The drop-in: rdma-core's entry points, translated onto [`adverb::raw`]. See `docs/drop-in.md`.
//!
//! The system's libibverbs stays loaded, and these unversioned symbols take the place of its own. Every function
//! that takes a device or an object must be here, because the real one would follow private pointers that we lack.
//!
//! # Safety
//! Each entry point trusts what its manual page asks of the caller: a pointer is null or points to what its type
//! says, and an object is not used once it is destroyed. "The verbs contract" in a `SAFETY` comment means that.

mod abi;
mod adapter;
mod call;
mod context;
mod interpose;
mod latch;
mod object;
mod rdmacm;
mod registry;
mod scratch;
mod sysfs;
mod verbs;
mod wait;
