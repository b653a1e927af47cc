//! What the drivers `lat`, `bw` and `xskrtt` stand on.
//!
//! To start a harness of your own, copy one of them from `bench/src`, and add
//! `fn main() -> anyhow::Result<()> { run(clap::Parser::parse()) }`.
//!
//! [`driver`] measures RDMA between two sides that meet over [`control`], and gives [`results`]. [`xskrtt`] times
//! bare AF_XDP.

pub mod control;
pub mod driver;
pub mod host;
pub mod interrupt;
pub mod results;
pub mod stats;
pub mod usage;
pub mod xskrtt;
