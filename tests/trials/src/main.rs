//! The programs behind the suites that need several hosts, long runs or a memory cap.

#![deny(unsafe_code)]

mod exchange;
mod interop;
mod limits;
mod soak;
mod traffic;
mod verbs;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Runs every operation and queue pair type between two peers, each as requester.
    Operations(interop::Operations),
    /// Runs faulty requests between two peers, and prints the completion statuses.
    Statuses(interop::Peers),
    /// Exchanges verified traffic between every two of many namespaces on a bridge.
    AllToAll(exchange::AllToAll),
    /// Exchanges verified traffic between two devices, and prints their counters.
    Exchange(exchange::Between),
    /// Runs verified traffic through faults, and watches memory and descriptors.
    Soak(soak::Args),
    /// The process that `soak` talks to, kills and starts again.
    SoakPeer { device: String },
    /// Goes past each of a device's limits.
    Limits { device: String },
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Operations(args) => interop::operations(&args),
        Command::Statuses(peers) => interop::statuses(&peers),
        Command::AllToAll(args) => exchange::all_to_all(&args),
        Command::Exchange(args) => exchange::between(&args),
        Command::Soak(args) => soak::run(&args),
        Command::SoakPeer { device } => soak::serve(&device),
        Command::Limits { device } => limits::run(&device),
    }
}
