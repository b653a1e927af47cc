//! `adverb xskrtt`.

use adverb_harness::interrupt;
pub use adverb_harness::xskrtt::Args;
use adverb_harness::xskrtt::{Port, Role, client, output, server};
use anyhow::Result;

pub fn run(args: Args) -> Result<()> {
    let (role, config) = args.resolve()?;
    interrupt::catch()?;
    // Or the interface would not be restored.
    interrupt::survive_closed_pipes()?;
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
