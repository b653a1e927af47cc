//! Two devices that have been introduced to each other, and the steps of a measurement between them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use adverb::raw::Device;
use adverb::{Capabilities, Counters, DeviceKind, Wire};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::flow::Flow;
use super::latency::{PingPong, Samples};
use super::plan::{Extent, Plan, Test};
use super::rig::Rig;
use super::tally::{Tally, measurement};
use super::watch::Watch;
use super::{bandwidth, device_name};
use crate::control::{Channel, Role, printable};
use crate::host::{self, CpuMeter};
use crate::results::{DeviceUsed, Measurement};

/// What a side says of its device and itself.
#[derive(Serialize, Deserialize)]
struct Introduction {
    name: String,
    link_layer: String,
    /// The address of a device that has just one.
    address: Option<IpAddr>,
    mtu: u32,
    swaps_endpoints: bool,
    boot_id: String,
    /// The cores that it may run on.
    cpus: Vec<u32>,
    #[serde(default)]
    mixes_sizes: bool,
}

pub struct Session<'a> {
    device: &'a Device,
    channel: &'a mut Channel,
    peer_address: IpAddr,
    may_share_a_core: bool,
    peer_mixes_sizes: bool,
    /// The fault options of this side's device.
    faults: String,
    /// Why the last measurement has only the client's account: it was interrupted, and the server did not answer.
    stranded: Option<anyhow::Error>,
    /// The client prints a line each second.
    pub shows_progress: bool,
    /// One of the devices connects only by address and port.
    pub needs_cm: bool,
    /// The largest path MTU that both devices take.
    pub max_mtu: u32,
    /// The path MTU of the last measurement.
    pub path_mtu: Option<u32>,
    /// This side's device and the other's, as of the last measurement.
    pub devices: [DeviceUsed; 2],
}

impl<'a> Session<'a> {
    /// Both sides call this at the same point. `name` is what opened the device.
    pub fn start(device: &'a Device, name: &str, channel: &'a mut Channel) -> Result<Self> {
        let info = device.info();
        let has_one_address = matches!(info.kind, DeviceKind::Udp | DeviceKind::Xdp);
        let mine = Introduction {
            name: info.name.clone(),
            link_layer: format!("{:?}", info.link_layer),
            address: Some(info.gid.ip()).filter(|ip| has_one_address && !ip.is_unspecified()),
            mtu: info.mtu,
            swaps_endpoints: info.capabilities.contains(Capabilities::ENDPOINTS),
            boot_id: host::boot_id(),
            cpus: host::allowed_cpus()?,
            mixes_sizes: true,
        };
        let peer: Introduction = channel.exchange(&mine)?;
        ensure!(
            peer.link_layer == mine.link_layer,
            "{} speaks {}, and {} speaks {}; choose devices that match with -d",
            mine.name,
            mine.link_layer,
            printable(&peer.name),
            printable(&peer.link_layer)
        );
        Ok(Self {
            device,
            peer_address: peer.address.unwrap_or(channel.peer_address()?.ip()),
            channel,
            may_share_a_core: mine.boot_id == peer.boot_id
                && mine.cpus.iter().any(|cpu| peer.cpus.contains(cpu)),
            peer_mixes_sizes: peer.mixes_sizes,
            faults: device_name::faults(name),
            stranded: None,
            shows_progress: false,
            needs_cm: !(mine.swaps_endpoints && peer.swaps_endpoints),
            max_mtu: mine.mtu.min(peer.mtu),
            path_mtu: None,
            devices: Default::default(),
        })
    }

    /// The client's call: has the server join in `plan`.
    pub fn measure(&mut self, plan: &Plan, samples: &mut Samples) -> Result<Measurement> {
        ensure!(
            plan.mix.is_none() || self.peer_mixes_sizes,
            "the server's adverb is too old for mixed sizes"
        );
        self.channel.send(&Some(plan))?;
        self.run(plan, samples)
    }

    /// Whether Ctrl-C on either side has cut the measurements short.
    pub fn is_stopping(&self) -> bool {
        self.channel.is_stopping()
    }

    /// The client's call: there are no more plans.
    pub fn end(&mut self) -> Result<()> {
        self.stranded.take().map_or_else(|| self.channel.send(&None::<Plan>), Err)
    }

    /// The server's call: joins in the client's next plan, if it has one.
    pub fn serve(&mut self) -> Result<Option<(Plan, Measurement)>> {
        let Some(plan) = self.channel.receive::<Option<Plan>>()? else { return Ok(None) };
        let result = self.run(&plan, &mut Samples::default())?;
        Ok(Some((plan, result)))
    }

    fn run(&mut self, plan: &Plan, samples: &mut Samples) -> Result<Measurement> {
        plan.validate()?;
        let plan = Plan { cm: plan.cm || self.needs_cm, ..plan.clone() };
        let mut flow = self.connect(&plan)?;
        let mut load = plan.load_plan().map(|load| self.connect(&load)).transpose()?;
        let info = self.device.info();
        let pages = flow.rig.memory.pages().to_string();
        let (name, description) = (info.name.clone(), info.description.clone());
        let used = DeviceUsed { name, description, pages, faults: self.faults.clone() };
        self.devices = [used.clone(), self.channel.exchange(&used)?];
        self.path_mtu = flow.rig.path_mtu();

        let is_client = self.channel.role() == Role::Client;
        let progress = is_client && self.shows_progress;
        let [mine, theirs] = match plan.test {
            Test::Latency if is_client => self.phase(&mut flow, |flow, watch, tally| {
                let outcome = PingPong::new(flow, load.as_mut(), watch).probe(samples, progress, tally);
                tally.distribution = samples.round_trips.distribution();
                outcome
            })?,
            Test::Latency => {
                self.phase(&mut flow, |flow, watch, tally| PingPong::new(flow, None, watch).echo(tally))?
            }
            Test::Bandwidth => {
                let sends = is_client || plan.bidirectional;
                let mut stream = |extent, progress| {
                    self.phase(&mut flow, |flow, watch, tally| {
                        bandwidth::stream(flow, watch, sends.then_some(extent), progress, tally)
                    })
                };
                if plan.warmup_seconds > 0.0 {
                    stream(Extent::Seconds(plan.warmup_seconds), false)?;
                }
                stream(plan.extent, progress)?
            }
        };
        let wire = flow.rig.wire()?;
        let kind = info.name.split(':').next().unwrap_or_default();
        let name = format!("adverb {}", if wire == Some(Wire::Shm) { "shm" } else { kind });
        let [client, server] = if is_client { [0, 1] } else { [1, 0] };
        let faults = faults_of(&self.devices[client].faults, &self.devices[server].faults);
        let wire = wire.map(|wire| wire.to_string()).unwrap_or_default();
        let tallies = [mine, theirs];
        let result = measurement(name, &plan, &tallies[client], &tallies[server]);
        Ok(Measurement { wire, faults, server: result.server.filter(|_| self.stranded.is_none()), ..result })
    }

    fn connect(&mut self, plan: &Plan) -> Result<Flow> {
        Flow::new(Rig::connect(self.device, plan, self.channel, self.peer_address)?, self.channel.role())
    }

    /// Runs `work` while the other side runs its own, and returns this side's tally and the other's.
    fn phase(
        &mut self,
        flow: &mut Flow,
        work: impl FnOnce(&mut Flow, &mut Watch<'_>, &mut Tally) -> Result<()>,
    ) -> Result<[Tally; 2]> {
        let before = self.device.counters().unwrap_or_default();
        let qps_before = flow.rig.qp_counters();
        // The server speaks last, so that it is polling before the client starts.
        if self.channel.role() == Role::Client {
            self.channel.exchange::<()>(&())?;
        } else {
            self.channel.receive::<()>()?;
            self.channel.send(&())?;
        }
        let (meter, mut tally) = (CpuMeter::start(), Tally::default());
        let outcome = work(flow, &mut Watch::new(self.channel, self.may_share_a_core), &mut tally);
        let (cpu, counters) = (meter.read(), moved(&before, &self.device.counters().unwrap_or_default()));
        if outcome.is_err() && !counters.is_empty() {
            eprintln!("Counters: {}", list(&counters));
        }
        let qp_counters =
            qps_before.iter().zip(flow.rig.qp_counters()).map(|(old, new)| moved(old, &new)).collect();
        let mine = Tally { cpu, counters, qp_counters, ..tally };
        match outcome.and_then(|()| self.channel.exchange(&mine)) {
            Ok(theirs) => Ok([mine, theirs]),
            Err(error) if self.channel.role() == Role::Client && self.is_stopping() && mine.sent > 0 => {
                self.stranded = Some(error);
                Ok([mine, Tally::default()])
            }
            Err(error) => Err(error),
        }
    }
}

/// `drop=1` if both sides have the same faults, and otherwise each side's under its name.
fn faults_of(client: &str, server: &str) -> String {
    if client == server {
        return client.into();
    }
    let sides = [("client", client), ("server", server)].into_iter().filter(|(_, faults)| !faults.is_empty());
    sides.map(|(side, faults)| format!("{side} {}", printable(faults))).collect::<Vec<_>>().join(", ")
}

fn moved(before: &Counters, after: &Counters) -> BTreeMap<String, u64> {
    let differences =
        after.iter().zip(before.iter()).map(|((name, new), (_, old))| (name, new.saturating_sub(old)));
    differences
        .filter(|&(_, difference)| difference > 0)
        .map(|(name, difference)| (name.into(), difference))
        .collect()
}

/// Counters as `name value, name value`.
pub fn list(counters: &BTreeMap<String, u64>) -> String {
    counters.iter().map(|(name, value)| format!("{} {value}", printable(name))).collect::<Vec<_>>().join(", ")
}
