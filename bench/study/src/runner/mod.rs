//! What `compare` and `targets` stand on: many contenders, measured in turn between the same two sides.
//!
//! The client's [`Study`] names one [`Trial`] after another. Each side then plays its part (`parts`) at its `site`:
//! with adverb's driver, with plain `sockets`, or by starting other `tools`. The server is on another host, or is
//! a `partner` process on this one.

mod client;
mod load;
mod merge;
mod network;
pub mod partner;
mod parts;
mod progress;
pub mod server;
mod site;
mod sockets;
mod tools;
mod trial;

pub use client::{Outcome, Study};
pub use site::Setup;
pub use trial::{Contender, Link, MpiStep, MpiTransport, Network, Pace, Tool, Trial, Waiting};

/// What the two sides of a study greet each other with.
pub const COMMAND: &str = "compare --serve";
