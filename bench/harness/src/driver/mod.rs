//! What `lat`, `bw` and `compare` measure RDMA with.
//!
//! A [`Session`] joins two devices, and runs one [`Plan`] after another. For each it builds a `rig` (memory and
//! connected queue pairs), drives it as a `flow` of messages, and times that in `latency` or `bandwidth`.

mod bandwidth;
pub mod command;
pub mod device_name;
mod flow;
mod inbox;
mod latency;
mod layout;
mod meeting;
mod memory;
pub mod options;
mod outbox;
pub mod perftest;
mod plan;
mod rig;
mod sample_file;
mod session;
mod sizes;
mod tally;
mod ticker;
mod watch;

pub use latency::{MAX_SAMPLES, Sample, Samples};
pub use plan::{Extent, Operation, Plan, Test, Transport, within};
pub use sample_file::SampleFile;
pub use session::Session;
pub use sizes::{Mix, Sizes, parse_size};
