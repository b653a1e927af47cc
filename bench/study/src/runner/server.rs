//! The server's side of a study: it plays its part in whatever the client names.

use std::net::TcpListener;

use adverb_harness::control::Channel;
use adverb_harness::host;
use anyhow::Result;

use super::load::OtherLoad;
use super::network::Namespace;
use super::parts;
use super::site::Site;
use super::trial::{Length, Trial};
use super::{COMMAND, Setup};

/// Waits for one client from another host, and serves its study.
pub fn listen(listener: &TcpListener, setup: Setup, cpu: u32) -> Result<()> {
    host::pin(cpu)?;
    eprintln!("Listening on {}", listener.local_addr()?);
    let mut channel = Channel::accept(listener, COMMAND)?;
    let (local, peer) = (channel.local_address()?.ip(), channel.peer_address()?.ip());
    eprintln!("Serving {peer}");
    let site = Site { setup, local, peer, server_cpu: cpu, id: 0, isolated: false, server_namespace: None };
    let mut told = Vec::new();
    let on_failure = |trial: &Trial, error| {
        if !told.contains(&trial.contender) {
            told.push(trial.contender);
            eprintln!("{}: {error:#}", trial.name());
        }
    };
    channel.reporting(|channel| serve(channel, &site, None, on_failure))
}

/// Runs the trials that use the network in `namespace`, if there is one, and the others where it stands.
pub(super) fn serve(
    channel: &mut Channel,
    site: &Site,
    namespace: Option<&Namespace>,
    mut on_failure: impl FnMut(&Trial, anyhow::Error),
) -> Result<()> {
    let describe = || Ok(host::describe(site.local, Some(site.server_cpu)));
    let description = namespace.map_or_else(describe, |namespace| namespace.run(describe))?;
    channel.send(&(description, host::boot_id()))?;
    let mut load = OtherLoad::default();
    while let Some((trial, length)) = load.watch(|| channel.receive::<Option<(Trial, Length)>>())? {
        let outcome = channel.step(|channel| match namespace {
            _ if !trial.contender.uses_network() => {
                parts::follow(&trial, length, &site.on_loopback(), channel)
            }
            Some(namespace) => namespace.run(|| parts::follow(&trial, length, site, channel)),
            None => parts::follow(&trial, length, site, channel),
        })?;
        outcome.unwrap_or_else(|error| on_failure(&trial, error));
    }
    // The client need not stay to hear it.
    let _ = channel.send(&load.cores());
    Ok(())
}
