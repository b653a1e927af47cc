//! Verified traffic between devices in different namespaces, with all connections busy at once.

use std::fmt::Write;
use std::thread;
use std::time::{Duration, Instant};

use adverb::raw::ProtectionDomain;
use anyhow::{Context, Result, ensure};
use test_support::Namespace;

use crate::traffic::{Terms, Traffic};
use crate::verbs;

#[derive(clap::Args)]
pub struct AllToAll {
    #[arg(long, value_parser = clap::value_parser!(u8).range(2..=254))]
    hosts: u8,
}

#[derive(clap::Args)]
pub struct Between {
    first: String,
    second: String,
    /// The network namespaces of the two devices.
    #[arg(long, num_args = 2, required = true)]
    namespaces: Vec<String>,
}

struct Host {
    pd: ProtectionDomain,
    namespace: Namespace,
}

impl Host {
    fn open(device: &str, namespace: Namespace) -> Result<Self> {
        Ok(Self { pd: namespace.run(|| verbs::open(device))?, namespace })
    }

    fn connect(&self, other: &Self, largest: usize) -> Result<[Traffic; 2]> {
        let terms = Terms { seed: fastrand::u64(..), largest, timeout: 18 };
        let mut ends = [Traffic::new(&self.pd, terms, 0)?, Traffic::new(&other.pd, terms, 1)?];
        let cards = [ends[0].card()?, ends[1].card()?];
        self.namespace.run(|| ends[0].connect(&cards[1]))?;
        other.namespace.run(|| ends[1].connect(&cards[0]))?;
        Ok(ends)
    }
}

pub fn between(args: &Between) -> Result<()> {
    let first = Host::open(&args.first, Namespace::named(&args.namespaces[0]))?;
    let second = Host::open(&args.second, Namespace::named(&args.namespaces[1]))?;
    let mut connections = (0..4).map(|_| first.connect(&second, 256 << 10)).collect::<Result<Vec<_>>>()?;
    let outcome = exchange(&mut connections, 200);
    println!("{}\n{}", verbs::counters(&first.pd), verbs::counters(&second.pd));
    outcome
}

pub fn all_to_all(args: &AllToAll) -> Result<()> {
    let switch = Namespace::new().context("cannot create a namespace")?;
    switch.sh("ip link add bridge up type bridge");
    let (mut hosts, mut connections) = (Vec::new(), Vec::new());
    for number in 1..=args.hosts {
        let device = if number.is_multiple_of(8) { "xdp:v0" } else { "udp:v0" };
        let host = Host::open(device, plug_in(&switch, number, args.hosts)?)?;
        for other in &hosts {
            connections.push(host.connect(other, 16 << 10)?);
        }
        hosts.push(host);
    }
    exchange(&mut connections, 48)?;
    let requests: u64 = connections.iter().flatten().map(|end| end.totals.requests).sum();
    println!("{} hosts, {} connections, {requests} requests verified", hosts.len(), connections.len());
    Ok(())
}

/// Runs `requests` from each end of each connection.
fn exchange(connections: &mut [[Traffic; 2]], requests: u64) -> Result<()> {
    let finished = |end: &Traffic, peer: &Traffic| {
        end.totals.requests >= requests && end.drained() && peer.has_received(&end.totals)
    };
    let deadline = Instant::now() + Duration::from_secs(300);
    while !connections.iter().all(|[a, b]| finished(a, b) && finished(b, a)) {
        ensure!(Instant::now() < deadline, "the exchange hangs");
        for end in connections.iter_mut().flatten() {
            end.step(requests)?;
            ensure!(end.failure.is_none(), "a request failed: {:?}", end.failure);
        }
        thread::yield_now();
    }
    connections.iter().try_for_each(|[a, b]| a.audit(&b.totals).and(b.audit(&a.totals)))
}

fn plug_in(switch: &Namespace, number: u8, hosts: u8) -> Result<Namespace> {
    let namespace = Namespace::new().context("cannot create a namespace")?;
    let mac = |number| format!("02:00:00:00:00:{number:02x}");
    switch.sh(&format!(
        "ip link add port{number} up master bridge gso_max_segs 1 type veth peer name v0 address {} netns {}",
        mac(number),
        namespace.path()
    ));
    let mut setup = format!("addr add 192.0.2.{number}/24 dev v0\nlink set v0 up\n");
    // All namespaces share one limit on learnt neighbours, which so many pairs would pass.
    for other in (1..=hosts).filter(|&other| other != number) {
        writeln!(setup, "neigh add 192.0.2.{other} lladdr {} dev v0", mac(other))?;
    }
    namespace.sh(&format!("echo '{setup}' | ip -batch -"));
    Ok(namespace)
}
