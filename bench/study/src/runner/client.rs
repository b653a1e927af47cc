//! The client's side of a study: it sets the stage, and runs the trials in interleaved repeats.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Instant;

use adverb::DeviceKind;
use adverb_harness::control::{Channel, printable};
use adverb_harness::host;
use adverb_harness::results::{Context, DeviceUsed, Host, Measurement};
use anyhow::Result;
use serde_json::{Value, json};

use super::load::{self, OtherLoad};
use super::merge::merge;
use super::network::{CLIENT_ADDRESS, SERVER_ADDRESS, Veth};
use super::partner::Partner;
use super::progress::Progress;
use super::site::{Setup, Site};
use super::trial::{Contender, Length, Link, Pace, Tool, Trial};
use super::{COMMAND, parts, tools};

const NEVER_LEFT_THE_HOST: &str = "The traffic never left this host. The figures show what its processors and \
    kernel can do, with no NIC, cable or switch in the way. Across a real network, round trips take longer and \
    bandwidth ends at the line rate.";
const ONE_CORE: &str =
    "Both sides shared one core, which slows those that spin far more than those that sleep.";
const DEBUG_BUILD: &str = "This is a debug build of adverb, which is much slower. Build it with --release.";

/// The medians of a trial's repeats, or why it could not run.
pub type Outcome = Result<Measurement, String>;

pub struct Study {
    /// The two hosts and what joins them.
    pub context: Context,
    site: Site,
    channel: Channel,
    partner: Option<Partner>,
    /// Or why there is none.
    veth: Result<Veth, String>,
    has_hardware: bool,
    load: OtherLoad,
    next_pause: Instant,
}

impl Study {
    /// Both sides on this host: on a veth pair if that can be had, and otherwise on loopback.
    pub fn local(setup: Setup, [client_cpu, server_cpu]: [u32; 2]) -> Result<Self> {
        // Before the namespaces, from which hardware may be hidden.
        let has_hardware = has_hardware()?;
        let veth = match setup.needs_host_network() {
            true => Err("-d names a device of this host's own network".into()),
            false => Veth::create(Trial::STANDARD_MTU).map_err(|error| error.to_string()),
        };
        let (local, peer, path) = match veth {
            Ok(_) => (CLIENT_ADDRESS, SERVER_ADDRESS, "a veth pair between two namespaces"),
            Err(_) => (Ipv4Addr::LOCALHOST.into(), IpAddr::from([127, 0, 0, 2]), "loopback"),
        };
        let server_namespace = veth.as_ref().ok().map(|veth| veth.server_end.path());
        let site = Site {
            setup,
            local,
            peer,
            server_cpu,
            id: fastrand::u32(..),
            isolated: veth.is_ok(),
            server_namespace,
        };
        host::pin(client_cpu)?;
        let (partner, channel) = Partner::start(&site)?;
        Self::meet(site, client_cpu, channel, Some(partner), veth, path, has_hardware)
    }

    /// With the server that waits at one of `addresses`.
    pub fn remote(setup: Setup, cpu: u32, addresses: &[SocketAddr]) -> Result<Self> {
        host::pin(cpu)?;
        let channel = Channel::connect(addresses, COMMAND)?;
        let (local, peer) = (channel.local_address()?.ip(), channel.peer_address()?.ip());
        let site = Site { setup, local, peer, server_cpu: 0, id: 0, isolated: false, server_namespace: None };
        let veth = Err("the server is on another host".into());
        Self::meet(
            site,
            cpu,
            channel,
            None,
            veth,
            &format!("the network from {local} to {peer}"),
            has_hardware()?,
        )
    }

    fn meet(
        site: Site,
        cpu: u32,
        mut channel: Channel,
        partner: Option<Partner>,
        veth: Result<Veth, String>,
        path: &str,
        has_hardware: bool,
    ) -> Result<Self> {
        let (server, server_boot): (Host, String) = channel.receive()?;
        let on_one_host = partner.is_some() || !server_boot.is_empty() && server_boot == host::boot_id();
        let cautions = [
            (on_one_host, NEVER_LEFT_THE_HOST),
            (on_one_host && server.pinned_cpu == Some(cpu), ONE_CORE),
            (cfg!(debug_assertions), DEBUG_BUILD),
        ];
        let notes = cautions.iter().filter(|caution| caution.0).map(|caution| caution.1.into()).collect();
        let context = host::context("", host::describe(site.local, Some(cpu)), server);
        let context = Context { path: path.into(), notes, clock: Some(host::clock()), ..context };
        Ok(Self {
            context,
            site,
            channel,
            partner,
            veth,
            has_hardware,
            load: OtherLoad::default(),
            next_pause: Instant::now(),
        })
    }

    /// Whether the server is a process of our own.
    pub fn is_local(&self) -> bool {
        self.partner.is_some()
    }

    /// Why the two sides are not joined by a veth pair of our own, if they are not.
    pub fn lacks_veth(&self) -> Option<String> {
        self.veth.as_ref().err().map(|why| format!("on one host this needs a veth pair, and {why}"))
    }

    /// Why `contender` need not even try.
    fn obstacle(&self, contender: Contender) -> Option<String> {
        let is_local = self.is_local();
        match (contender.link(), &self.veth) {
            _ if !contender.uses_network() && !is_local => {
                Some("shared memory joins only one host's processes".into())
            }
            (Some(Link::Xdp), Err(_)) if is_local => self.lacks_veth(),
            (Some(Link::Verbs), _) if !self.has_hardware => Some("this host has no RDMA hardware".into()),
            (Some(Link::Verbs), Ok(_)) => {
                Some("name an RDMA device with -d verbs:DEVICE to include it".into())
            }
            _ => None,
        }
    }

    /// Runs every trial once, then every trial again, and so on, so that a change in the host falls on all alike.
    pub fn run(&mut self, trials: &[Trial], Pace { repeats, seconds }: Pace) -> Result<Vec<Outcome>> {
        let warmup = Length { seconds, count: 0 }.warmup_seconds();
        let settings =
            [("repeats", json!(repeats)), ("seconds", json!(seconds)), ("warmup_seconds", json!(warmup))];
        self.context.settings.extend(settings.map(|(name, value)| (name.into(), value)));
        let start = |trial: &Trial| self.obstacle(trial.contender).map_or(Ok(Vec::new()), Err);
        let mut runs: Vec<Result<Vec<Measurement>, String>> = trials.iter().map(start).collect();
        let mut progress = Progress::new(repeats, trials.len());
        for repeat in 0..repeats {
            for (index, (trial, run)) in trials.iter().zip(&mut runs).enumerate() {
                let Ok(earlier) = run else { continue };
                progress.show(repeat, index, trial);
                if Instant::now() >= self.next_pause {
                    self.pause();
                }
                match self.repeat(trial, seconds.max(trial.network.least_seconds()), earlier.last())? {
                    Ok(figures) => earlier.push(figures),
                    Err(error) => *run = Err(self.reason(&error)),
                }
            }
        }
        Ok(trials
            .iter()
            .zip(runs)
            .map(|(trial, run)| run.map(|repeats| trial.label(merge(&repeats))))
            .collect())
    }

    /// Lets both sides see what else their machines are doing.
    fn pause(&mut self) {
        self.load.watch(|| std::thread::sleep(load::PAUSE));
        self.next_pause = Instant::now() + load::INTERVAL;
    }

    /// An error as one line. On one host it does not matter which side met it.
    fn reason(&self, error: &anyhow::Error) -> String {
        let reason = printable(&format!("{error:#}"));
        let plain = reason.strip_prefix("the server failed: ").filter(|_| self.is_local());
        plain.unwrap_or(&reason).into()
    }

    /// A tool that takes a count instead of a time gets what fitted its last run, or at first a short pilot run.
    fn repeat(
        &mut self,
        trial: &Trial,
        seconds: f64,
        last: Option<&Measurement>,
    ) -> Result<Result<Measurement>> {
        let rate = match last {
            Some(last) => last.messages as f64 / last.seconds,
            None if !tools::needs_count(trial.contender, seconds) => 0.0,
            None => match self.measure(trial, Length { seconds, count: tools::pilot_count(trial) })? {
                Ok(pilot) => pilot.messages as f64 / pilot.seconds,
                failed => return Ok(failed),
            },
        };
        self.measure(trial, Length { seconds, count: ((rate * seconds) as u64).clamp(10, Length::MAX_COUNT) })
    }

    fn measure(&mut self, trial: &Trial, length: Length) -> Result<Result<Measurement>> {
        let outcome = self.step(trial, length, |site, channel| parts::lead(trial, length, site, channel))?;
        let network_mtu = self.context.client.nic.as_ref().map(|nic| nic.mtu);
        let mtu = if self.veth.is_ok() { Some(trial.mtu) } else { network_mtu };
        Ok(outcome.map(|(figures, devices)| {
            for (host, device) in [&mut self.context.client, &mut self.context.server]
                .into_iter()
                .zip(devices.into_iter().flatten())
            {
                record(host, device);
            }
            Measurement { mtu: mtu.filter(|_| trial.contender.uses_network()), ..figures }
        }))
    }

    /// What `adverb analyze` says of a short stream on the `udp` device.
    pub fn capture(&mut self, size: u32) -> Result<Result<Value, String>> {
        let trial = Trial::bandwidth(Contender::Adverb(Link::Udp), size);
        let length = Length { seconds: 1.0, count: 1 };
        let outcome =
            self.step(&trial, length, |site, channel| parts::capture(Link::Udp, size, site, channel))?;
        Ok(outcome.map_err(|error| self.reason(&error)))
    }

    /// What `adverb xskrtt --json` prints for `probes` probes.
    pub fn xskrtt(&mut self, probes: u64) -> Result<Result<Value, String>> {
        let (trial, length) =
            (Trial::latency(Contender::Tool(Tool::Xskrtt), 64), Length { seconds: 1.0, count: probes });
        if let Some(obstacle) = self.obstacle(trial.contender) {
            return Ok(Err(obstacle));
        }
        let outcome = self.step(&trial, length, |site, channel| {
            Ok(serde_json::from_str(&tools::run(Tool::Xskrtt, &trial, length, site, channel)?.client)?)
        })?;
        Ok(outcome.map_err(|error| self.reason(&error)))
    }

    /// Has the server play its part in `trial` while `lead` plays ours. The outer error ends the study.
    fn step<T>(
        &mut self,
        trial: &Trial,
        length: Length,
        lead: impl FnOnce(&Site, &mut Channel) -> Result<T>,
    ) -> Result<Result<T>> {
        if let Ok(veth) = &mut self.veth {
            veth.set(trial.mtu, trial.network, &self.site.setup)?;
        }
        let site = if trial.contender.uses_network() { self.site.clone() } else { self.site.on_loopback() };
        self.channel.send(&Some((trial, length)))?;
        self.channel.step(|channel| lead(&site, channel))
    }

    /// Dismisses the server.
    pub fn end(mut self) -> Result<Context> {
        self.pause();
        self.channel.send(&None::<()>)?;
        self.context.client.other_load_cores = self.load.cores();
        let mut hosts = vec![("this host", &self.context.client)];
        if !self.context.notes.iter().any(|note| note == NEVER_LEFT_THE_HOST) {
            // The study is whole without it.
            self.context.server.other_load_cores = self.channel.receive().unwrap_or_default();
            hosts = vec![("the client", &self.context.client), ("the server", &self.context.server)];
        }
        let notes: Vec<_> = hosts.into_iter().filter_map(|(name, host)| note_on_load(name, host)).collect();
        self.context.notes.splice(..0, notes);
        Ok(self.context)
    }
}

fn has_hardware() -> Result<bool> {
    Ok(adverb::list_devices()?.iter().any(|device| device.info.kind == DeviceKind::Verbs))
}

fn note_on_load(name: &str, host: &Host) -> Option<String> {
    /// An idle machine stays well below, and a tick more or less in two pauses is 0.05.
    const NOTABLE_CORES: f64 = 0.2;
    let cores = host.other_load_cores.filter(|&cores| cores >= NOTABLE_CORES)?;
    Some(format!(
        "Other load kept {cores:.1} of the {} cores of {name} busy. That can slow any contender, and most of all \
         those that spin, so measure again on a quiet machine.",
        host.cores
    ))
}

fn record(host: &mut Host, device: DeviceUsed) {
    if host.devices.iter().all(|known| known.name != device.name) {
        host.devices.push(device);
    }
}
