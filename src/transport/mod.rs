//! The RoCE transport as state machines with no I/O and no clock: packets and time are passed in.
//!
//! [`QueuePair`] joins a requester, a responder and congestion control. It reaches queues, memory and the link
//! only through the traits in [`host`], so that a device and the simulator run the same code. Times are nanoseconds.

#![forbid(unsafe_code)]

pub mod cm;
mod common;
pub mod host;
mod pacer;
mod queue_pair;
mod requester;
mod responder;
mod retry;
mod wheel;
mod window;

pub use common::{Arrival, Blocked, Load, MAX_MESSAGE, MAX_READ_DEPTH, Parameters};
pub use queue_pair::QueuePair;
pub use wheel::Wheel;

/// A deadline that never comes.
pub const NEVER: u64 = u64::MAX;

const MICROSECOND: u64 = 1_000;
const MILLISECOND: u64 = 1_000_000;
