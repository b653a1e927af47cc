//! `adverb xskrtt`: where the time of a round trip goes.

mod args;
mod client;
mod figures;
mod message;
mod output;
mod port;
mod server;
pub mod summary;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

pub use args::Args;
use args::Role;
use port::Port;

use crate::interrupt;

pub fn run(args: Args) -> Result<()> {
    let (role, config) = args.resolve()?;
    interrupt::catch()?;
    // A closed pipe must be an error too, or the interface would not be restored.
    signal_hook::flag::register(libc::SIGPIPE, Arc::new(AtomicBool::new(false)))?;
    let mut port = Port::open(&args, &config)?;
    eprintln!("{}: {}", args.interface, port.info().description);
    match role {
        Role::Server(fixed) => server::serve(&mut port, &args, config.port, fixed),
        Role::Client(peer, fixed) => {
            let route = match fixed {
                Some(envelope) => port.on_our_vlan(envelope),
                None => port.envelope_to(peer)?,
            };
            let run = client::probe(&mut port, &args, &route)?;
            let info = port.info().clone();
            // A slow reader of the output need not keep the interface.
            drop(port);
            output::print_run(&args, &info, peer, run.counts, &run.probes)?;
            run.verdict(&args, peer)
        }
    }
}
