//! The memory and queues of one measurement, connected to the other side's.

use std::net::IpAddr;

use adverb::raw::{
    AddressHandle, CompletionQueue, Connection, Device, QpQueues, QueuePair, SharedReceiveQueue,
};
use adverb::{
    Access, Capabilities, Counters, CqConfig, DeviceInfo, DeviceKind, Endpoint, LinkLayer, QpConfig, QpType,
    SrqConfig, Wire,
};
use anyhow::{Context, Result, ensure};

use super::layout::Layout;
use super::meeting::{connect_by_address, swap_endpoints};
use super::memory::Memory;
use super::plan::{Operation, Plan, Test, Transport};
use crate::control::Channel;

pub struct Rig {
    pub plan: Plan,
    pub layout: Layout,
    pub device: Device,
    _connections: Vec<Connection>,
    pub qps: Vec<QueuePair>,
    pub srq: Option<SharedReceiveQueue>,
    pub cq: CompletionQueue,
    /// UD: the way to the other side.
    pub address_handle: Option<AddressHandle>,
    pub memory: Memory,
    /// The other side's queue pairs, unless the connection manager joined them.
    pub peers: Vec<Endpoint>,
    pub remote_address: u64,
    pub remote_key: u32,
    /// Messages up to this size go inline.
    pub inline_limit: u32,
    /// iWARP ends a connection on a SEND that finds no receive, so a receiver must say how many it has posted.
    pub uses_credits: bool,
}

impl Rig {
    /// Both sides call this at the same point. `peer` is the address of the other side's device.
    pub fn connect(device: &Device, plan: &Plan, channel: &mut Channel, peer: IpAddr) -> Result<Self> {
        let info = device.info();
        check_capabilities(info, plan)?;
        let layout = Layout::new(plan)?;
        let iwarp = info.link_layer == LinkLayer::Iwarp;
        let uses_credits = iwarp && plan.test == Test::Bandwidth && plan.uses_receives();
        let inline_limit = plan.inline_limit(info.limits.max_inline);
        let remote_access = match plan.op {
            Operation::Send => Access::empty(),
            Operation::Write => Access::REMOTE_WRITE,
            Operation::Read => Access::REMOTE_READ,
            Operation::FetchAdd | Operation::CompareSwap => Access::REMOTE_ATOMIC,
        };
        // iWARP delivers a READ's data as it does a WRITE's.
        let remote_access = remote_access | if iwarp { Access::REMOTE_WRITE } else { Access::empty() };

        let mut config = QpConfig::default();
        config.qp_type = match plan.transport {
            Transport::Rc => QpType::Rc,
            Transport::Uc => QpType::Uc,
            Transport::Ud => QpType::Ud,
        };
        config.send_depth = plan.tx_depth() * requests_per_message(plan) + u32::from(uses_credits);
        config.recv_depth = if plan.uses_receives() { plan.rx_depth() } else { 1 };
        config.max_inline = inline_limit;
        config.access = remote_access;
        config.mtu = plan.mtu.unwrap_or(0);
        config.read_depth = plan.read_depth.unwrap_or(config.read_depth);
        config.timeout = plan.timeout.unwrap_or(config.timeout);
        config.retry_count = plan.retry_count.unwrap_or(config.retry_count);

        let mut cq_config = CqConfig::default();
        let signalled = plan.tx_depth().div_ceil(plan.cq_mod()) + 2;
        cq_config.depth = plan.qps * (signalled + config.recv_depth);
        cq_config.events = plan.events;
        let mut srq_config = SrqConfig::default();
        srq_config.depth = plan.qps * config.recv_depth;

        let pd = device.create_pd()?;
        let memory = Memory::new(&pd, &layout, remote_access | Access::LOCAL_WRITE, plan.seed)?;
        let cq = device.create_cq(&cq_config).context("-q × -r completions must fit one queue")?;
        let srq = plan.srq.then(|| pd.create_srq(&srq_config)).transpose()?;
        let queues = QpQueues { srq: srq.as_ref(), ..QpQueues::from(&cq) };
        let qps = (0..plan.qps).map(|_| pd.create_qp(&config, queues)).collect::<Result<Vec<_>, _>>()?;

        let (remote_address, remote_key) =
            channel.exchange(&(memory.region.address(), memory.region.rkey()))?;
        let (mut connections, mut peers, mut address_handle) = (Vec::new(), Vec::new(), None);
        if plan.cm {
            connections = connect_by_address(device, &qps, channel, peer)?;
        } else {
            let [mine, theirs] = swap_endpoints(info, &qps, channel, peer)?;
            if plan.transport == Transport::Ud {
                let mtu = mine[0].mtu.min(theirs[0].mtu);
                ensure!(plan.size <= mtu, "a UD message is one packet, and the path MTU is {mtu}; lower -s");
                address_handle = Some(pd.create_address_handle(&(&theirs[0]).into())?);
            } else {
                qps.iter().zip(&theirs).try_for_each(|(qp, peer)| qp.connect(peer))?;
            }
            peers = theirs;
        }
        Ok(Self {
            plan: plan.clone(),
            layout,
            device: device.clone(),
            _connections: connections,
            qps,
            srq,
            cq,
            address_handle,
            memory,
            peers,
            remote_address,
            remote_key,
            inline_limit,
            uses_credits,
        })
    }

    /// Each queue pair's counters, if the plan asks for them.
    pub fn qp_counters(&self) -> Vec<Counters> {
        let wanted = self.qps.iter().filter(|_| self.plan.qp_counters);
        wanted.map(|qp| qp.counters().unwrap_or_default()).collect()
    }

    /// How the messages travel. InfiniBand and iWARP hardware have none of adverb's wires.
    pub fn wire(&self) -> Result<Option<Wire>> {
        let info = self.device.info();
        let is_roce_nic = info.kind == DeviceKind::Verbs && info.link_layer == LinkLayer::RoceV2;
        Ok(self.qps[0].wire()?.or(is_roce_nic.then_some(Wire::Roce)))
    }

    /// The path MTU in use, if the device tells.
    pub fn path_mtu(&self) -> Option<u32> {
        self.qps[0].query().ok()?.mtu
    }
}

/// A verified RC WRITE is followed by an empty SEND that announces it, because iWARP has no immediate data.
pub fn requests_per_message(plan: &Plan) -> u32 {
    1 + u32::from(plan.op == Operation::Write && plan.uses_receives() && plan.is_reliable())
}

fn check_capabilities(info: &DeviceInfo, plan: &Plan) -> Result<()> {
    let needs = [
        (plan.op.is_atomic(), Capabilities::ATOMICS, "atomics"),
        (plan.transport == Transport::Uc, Capabilities::UC, "UC queue pairs"),
        (plan.transport == Transport::Ud, Capabilities::UD, "UD queue pairs"),
        (plan.srq, Capabilities::SRQ, "shared receive queues"),
        (plan.qp_counters, Capabilities::COUNTERS, "counters"),
        (plan.cm, Capabilities::CONNECTION_MANAGER, "connection manager"),
    ];
    for (needed, capability, name) in needs {
        ensure!(!needed || info.capabilities.contains(capability), "{} has no {name}", info.name);
    }
    let (inline, most) = (plan.inline.unwrap_or(0), info.limits.max_inline);
    ensure!(inline <= most, "-I is {inline}, and {} sends at most {most} bytes inline", info.name);
    let most = info.limits.max_message;
    ensure!(plan.size <= most, "-s is {}, and {}'s max_message is {most}", plan.size, info.name);
    Ok(())
}
