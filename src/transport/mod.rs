//! The RoCE transport as state machines with no I/O and no clock: packets and time are passed in.
//!
//! [`QueuePair`] joins a requester, a responder and congestion control. It reaches queues, memory and the link
//! only through the traits in [`host`], so that a device and the simulator run the same code.

#![forbid(unsafe_code)]

pub mod cm;
mod common;
pub mod host;
mod pacer;
mod queue_pair;
mod requester;
mod responder;
mod retry;
mod window;

pub use common::{Arrival, Blocked, Failure, Holdup, InFlight, MAX_MESSAGE, MAX_READ_DEPTH, Parameters};
pub use queue_pair::QueuePair;
