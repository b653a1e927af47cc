//! Where the time of a round trip goes: a [`client`] probes a [`server`], each through a [`Port`].

mod args;
pub mod client;
mod figures;
mod message;
pub mod output;
mod port;
pub mod server;
pub mod summary;

pub use args::{Args, Role};
pub use figures::Probe;
pub use port::Port;
