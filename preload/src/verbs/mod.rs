//! libibverbs' entry points, a file for each kind of object.
//!
//! An argument declared as `Option<&Object>` is the C pointer to that object's struct, which lies at its front.

pub mod address;
mod batch;
pub mod channel;
pub mod cq;
mod cq_ex;
pub mod device;
pub mod domain;
mod events;
mod memory;
pub mod modify;
mod names;
mod post;
pub mod qp;
pub mod query;
pub mod srq;
mod unsupported;
mod window;
pub mod wr;
