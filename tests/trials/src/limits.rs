//! Goes to each of a device's limits and past it. The suite runs this under a memory cap, where a request that is
//! allocated before it is refused ends the process.

use adverb::raw::ProtectionDomain;
use adverb::{
    Access, Capabilities, ConnectConfig, CqConfig, ListenConfig, Op, QpConfig, SendRequest, Sge, SrqConfig,
};
use anyhow::{Result, bail, ensure};

use crate::verbs::{self, Buffer, Queues};

pub fn run(device: &str) -> Result<()> {
    let pd = verbs::open(device)?;
    queue_sizes(&pd)?;
    requests(&pd)?;
    memory(&pd)?;
    object_counts(&pd)?;
    if pd.device().info().capabilities.contains(Capabilities::CONNECTION_MANAGER) {
        connections(&pd)?;
    }
    Ok(())
}

/// Requires an error that holds `name`.
fn refused<T>(name: &str, outcome: adverb::Result<T>) -> Result<()> {
    let Err(error) = outcome else { bail!("going past {name} was not refused") };
    ensure!(error.message().contains(name), "the refusal does not name {name}: {error}");
    println!("{name}: {error}");
    Ok(())
}

fn small_qp() -> QpConfig {
    let mut config = QpConfig::default();
    (config.send_depth, config.recv_depth) = (1, 1);
    config
}

fn queue_sizes(pd: &ProtectionDomain) -> Result<()> {
    let limits = pd.device().info().limits;
    let cq = pd.device().create_cq(&CqConfig::default())?;
    let qp_with = |field: fn(&mut QpConfig) -> &mut u32, value| {
        let mut config = small_qp();
        *field(&mut config) = value;
        pd.create_qp(&config, (&cq).into()).map(drop)
    };
    let srq_with = |field: fn(&mut SrqConfig) -> &mut u32, value| {
        let mut config = SrqConfig::default();
        *field(&mut config) = value;
        pd.create_srq(&config).map(drop)
    };
    let cq_with = |depth| {
        let mut config = CqConfig::default();
        config.depth = depth;
        pd.device().create_cq(&config).map(drop)
    };
    let edge = |name, limit: u32, create: &dyn Fn(u32) -> adverb::Result<()>| {
        create(limit)?;
        refused(name, create(limit + 1))?;
        refused(name, create(u32::MAX))
    };
    edge("max_cq_depth", limits.max_cq_depth, &cq_with)?;
    edge("max_queue_depth", limits.max_queue_depth, &|n| qp_with(|config| &mut config.send_depth, n))?;
    edge("max_queue_depth", limits.max_queue_depth, &|n| qp_with(|config| &mut config.recv_depth, n))?;
    edge("max_queue_depth", limits.max_queue_depth, &|n| srq_with(|config| &mut config.depth, n))?;
    edge("max_sges", limits.max_sges, &|n| qp_with(|config| &mut config.max_send_sges, n))?;
    edge("max_sges", limits.max_sges, &|n| qp_with(|config| &mut config.max_recv_sges, n))?;
    edge("max_sges", limits.max_sges, &|n| srq_with(|config| &mut config.max_sges, n))?;
    edge("max_inline", limits.max_inline, &|n| qp_with(|config| &mut config.max_inline, n))
}

fn requests(pd: &ProtectionDomain) -> Result<()> {
    let limits = pd.device().info().limits;
    let mut buffer = Buffer::new(4096)?;
    let sge = buffer.register(pd, 4096, Access::all())?.sge(0, 8);
    let queues = Queues::new(pd, &small_qp())?;
    queues.qp.connect(&queues.qp.endpoint()?)?;
    let send = SendRequest::new(0, Op::SEND, &[]);

    for length in [limits.max_message + 1, u32::MAX] {
        refused("max_message", queues.send(send, &[Sge { length, ..sge }]))?;
    }
    let granted = *queues.qp.config();
    refused("max_send_sges", queues.send(send, &vec![sge; granted.max_send_sges as usize + 1]))?;
    refused("max_recv_sges", queues.receive(0, &vec![sge; granted.max_recv_sges as usize + 1]))?;
    let inline = SendRequest { flags: adverb::SendFlags::INLINE, ..send };
    refused("max_inline", queues.send(inline, &[Sge { length: granted.max_inline + 1, ..sge }]))?;

    let mut changes = adverb::QpAttributes::default();
    changes.initiator_depth = Some(u8::MAX);
    refused("max_read_depth", queues.qp.modify(&changes))?;

    // With no receive posted, these never complete.
    (0..granted.send_depth).try_for_each(|_| queues.send(send, &[sge]))?;
    refused("send_depth", queues.send(send, &[sge]))?;
    let idle = Queues::new(pd, &small_qp())?;
    (0..granted.recv_depth).try_for_each(|_| idle.receive(0, &[sge]))?;
    refused("recv_depth", idle.receive(0, &[sge]))
}

fn connections(pd: &ProtectionDomain) -> Result<()> {
    let listen = |backlog| {
        let mut config = ListenConfig::default();
        config.backlog = backlog;
        pd.device().listen(0, &config)
    };
    refused("backlog", listen(4097))?;
    refused("backlog", listen(u32::MAX))?;
    let (listener, queues) = (listen(4096)?, Queues::new(pd, &small_qp())?);
    let connect =
        |data: &[u8]| queues.qp.start_connect(listener.local_addr(), data, &ConnectConfig::default());
    refused("private data", connect(&[0; 57]))?;
    connect(&[0; 56])?;
    Ok(())
}

/// Queues within the limits, but more of them than the cap has room for.
fn memory(pd: &ProtectionDomain) -> Result<()> {
    fn exhaust<T>(create: impl Fn() -> adverb::Result<T>) -> Result<()> {
        refused("no memory", (0..100).map(|_| create()).collect::<adverb::Result<Vec<_>>>())
    }
    let limits = pd.device().info().limits;
    let cq = pd.device().create_cq(&CqConfig::default())?;
    let (mut cq_config, mut qp_config, mut srq_config) =
        (CqConfig::default(), small_qp(), SrqConfig::default());
    cq_config.depth = limits.max_cq_depth;
    (qp_config.send_depth, qp_config.max_inline) = (limits.max_queue_depth, limits.max_inline);
    (srq_config.depth, srq_config.max_sges) = (limits.max_queue_depth, limits.max_sges);
    exhaust(|| pd.device().create_cq(&cq_config))?;
    exhaust(|| pd.create_qp(&qp_config, (&cq).into()))?;
    exhaust(|| pd.create_srq(&srq_config))
}

fn object_counts(pd: &ProtectionDomain) -> Result<()> {
    let limits = pd.device().info().limits;
    let cq = pd.device().create_cq(&CqConfig::default())?;
    let create = || pd.create_qp(&small_qp(), (&cq).into());
    let mut qps = (0..limits.max_qps).map(|_| create()).collect::<adverb::Result<Vec<_>>>()?;
    refused("max_qps", create())?;
    qps.pop();
    create()?;
    drop(qps);

    let mut buffer = Buffer::new(4096)?;
    (0..limits.max_regions).try_for_each(|_| buffer.register(pd, 8, Access::empty()).map(drop))?;
    refused("max_regions", buffer.register(pd, 8, Access::empty()))?;
    buffer.deregister();
    buffer.register(pd, 8, Access::empty())?;
    Ok(())
}
