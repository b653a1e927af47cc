//! The verbs-shaped API that the safe API, the C ABI and the drop-in stand on.
//!
//! Every handle is `Send` and `Sync`, keeps its parents alive, and destroys its object when the last owner is
//! dropped. Three things are left to the caller, and make the calls that rely on them `unsafe`:
//!
//! - registered memory stays mapped, and is not behind a Rust reference while a request or a peer may touch it;
//! - the pointers inside a request are valid while it is being posted;
//! - each send queue, receive queue and completion queue is used by one thread at a time.
//!
//! In a forked child the parent's handles fail with `EBADF`, and dropping them does nothing.

#![allow(unsafe_code)]

mod backend;
mod choice;
mod cm;
mod completion_queue;
mod device;
mod protection_domain;
mod queue_pair;
mod shared_receive_queue;
mod window;

pub use cm::{Connection, ConnectionRequest, Listener};
pub use completion_queue::CompletionQueue;
pub use device::Device;
pub use protection_domain::{AddressHandle, MemoryRegion, ProtectionDomain};
pub use queue_pair::{QpQueues, QueuePair};
pub use shared_receive_queue::SharedReceiveQueue;
pub use window::MemoryWindow;

use crate::error::{Error, PostError, Result};

#[cold]
fn nothing_posted(error: Error) -> PostError {
    PostError { posted: 0, error }
}

/// Refuses a value past a device's limit, by the limit's name.
fn within(what: &str, value: u32, limit_name: &str, limit: u32) -> Result<()> {
    if value <= limit {
        return Ok(());
    }
    Err(Error::invalid(format!("{what} is {value}, and this device's {limit_name} is {limit}")))
}

fn check_cq_depth(depth: u32, limits: &crate::types::Limits) -> Result<()> {
    if depth == 0 {
        return Err(Error::invalid("a completion queue needs a depth of at least 1"));
    }
    within("the completion queue's depth", depth, "max_cq_depth", limits.max_cq_depth)
}

/// At least what a work queue takes whose slots each have `extra` bytes of lists or inline data.
fn ring_bytes(depth: u32, extra: u32) -> usize {
    const SLOT: usize = 128;
    depth.next_power_of_two() as usize * (SLOT + extra as usize)
}
