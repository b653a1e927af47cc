//! Two open devices, queue pairs between them, and ways to wait.

use std::time::{Duration, Instant};

use adverb::raw::{
    AddressHandle, CompletionQueue, Connection, Device, ProtectionDomain, QpQueues, QueuePair,
    SharedReceiveQueue,
};
use adverb::{
    Access, Capabilities, Completion, CqConfig, DeviceInfo, DeviceKind, Endpoint, Event, EventKind,
    LinkLayer, PostError, QpConfig, QpType, RecvRequest, Sge, Status,
};

use crate::buffer::Buffer;
use crate::targets::{Place, Target};
use crate::work::Work;

/// How long anything may take, on an overloaded machine or an emulated one.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// How long to watch for something that must not happen.
const QUIET: Duration = Duration::from_millis(15);

bitflags::bitflags! {
    /// What a case needs of both devices.
    #[derive(Clone, Copy)]
    pub struct Needs: u32 {
        const ATOMICS = Capabilities::ATOMICS.bits();
        const IMMEDIATE = Capabilities::IMMEDIATE.bits();
        const UC = Capabilities::UC.bits();
        const UD = Capabilities::UD.bits();
        const SRQ = Capabilities::SRQ.bits();
        const ENDPOINTS = Capabilities::ENDPOINTS.bits();
        const CONNECTION_MANAGER = Capabilities::CONNECTION_MANAGER.bits();
        const COUNTERS = Capabilities::COUNTERS.bits();
        const WINDOWS = Capabilities::WINDOWS.bits();
        const ATOMIC_WRITE = Capabilities::ATOMIC_WRITE.bits();
        /// InfiniBand's transport, which RoCE shares. iWARP has no NAKs: any fault closes the connection.
        const NAKS = 1 << 30;
        /// What a software device promises beyond the verbs specification.
        const SOFTWARE = 1 << 31;
    }
}

/// A changed default. The configuration structs cannot be written as literals outside the library.
pub fn with<T: Default>(change: impl FnOnce(&mut T)) -> T {
    let mut value = T::default();
    change(&mut value);
    value
}

pub fn of_type(qp_type: QpType) -> QpConfig {
    with(|config: &mut QpConfig| config.qp_type = qp_type)
}

/// One device with a protection domain.
pub struct Host<'t> {
    pub place: &'t Place,
    pub device: Device,
    pub pd: ProtectionDomain,
    other: Device,
}

impl Host<'_> {
    pub fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    /// Blank memory with every right.
    pub fn buffer(&self, size: usize) -> Buffer {
        Buffer::new(&self.pd, size, Access::all())
    }

    pub fn cq(&self) -> CompletionQueue {
        self.device.create_cq(&CqConfig::default()).unwrap()
    }

    /// An unconnected queue pair with a completion queue for each direction.
    pub fn side(&self, config: &QpConfig) -> Side<'_> {
        self.side_on(config, &self.cq(), &self.cq(), None)
    }

    pub fn side_on(
        &self,
        config: &QpConfig,
        send_cq: &CompletionQueue,
        recv_cq: &CompletionQueue,
        srq: Option<&SharedReceiveQueue>,
    ) -> Side<'_> {
        let qp = self.pd.create_qp(config, QpQueues { send_cq, recv_cq, srq }).unwrap();
        Side { host: self, qp, connection: None, send_cq: send_cq.clone(), recv_cq: recv_cq.clone() }
    }

    pub fn way_to(&self, peer: &Endpoint) -> AddressHandle {
        self.place.inside(|| self.pd.create_address_handle(&peer.into())).unwrap()
    }

    /// Drives this device until `attempt` yields something. The other is left to its progress thread.
    #[track_caller]
    pub fn until<T>(&self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        patiently(what, || {
            self.device.progress();
            attempt()
        })
    }

    /// Drives both devices long enough for whatever was sent to have had its effect.
    pub fn settle(&self) {
        let (start, mut rounds) = (Instant::now(), 0);
        self.until("a pause", || {
            self.other.progress();
            rounds += 1;
            (rounds > 8 && start.elapsed() > QUIET).then_some(())
        });
    }

    #[track_caller]
    pub fn next(&self, cq: &CompletionQueue) -> Completion {
        self.until("a completion", || poll(cq))
    }

    /// The next asynchronous event of `kind`, passing over others.
    #[track_caller]
    pub fn event(&self, kind: EventKind) -> Event {
        self.until(kind.name(), || self.device.next_event().unwrap().filter(|event| event.kind == kind))
    }
}

/// Repeats `attempt` until it yields something.
#[track_caller]
pub fn patiently<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::yield_now();
    }
}

pub fn poll(cq: &CompletionQueue) -> Option<Completion> {
    let mut one = [Completion::default()];
    // SAFETY: a case polls from one thread.
    (unsafe { cq.poll(&mut one) }.unwrap() == 1).then_some(one[0])
}

/// The two ends of a case. Requests mostly go from `a` to `b`.
pub struct Hosts<'t> {
    pub a: Host<'t>,
    pub b: Host<'t>,
}

impl<'t> Hosts<'t> {
    pub fn open(target: &'t Target) -> Self {
        let devices = target.open();
        let [a, b] = [0, 1].map(|i| Host {
            place: &target.places[i],
            device: devices[i].clone(),
            pd: devices[i].create_pd().unwrap(),
            other: devices[1 - i].clone(),
        });
        Self { a, b }
    }

    /// What both devices have.
    pub fn offer(&self) -> Needs {
        let [a, b] = [self.a.info(), self.b.info()].map(|info| {
            let mut offer = Needs::from_bits_truncate(info.capabilities.bits());
            offer.set(Needs::NAKS, info.link_layer != LinkLayer::Iwarp);
            offer.set(Needs::SOFTWARE, info.kind != DeviceKind::Verbs);
            offer
        });
        a & b
    }

    pub fn have(&self, needs: Needs) -> bool {
        self.offer().contains(needs)
    }

    /// The largest path MTU that both take and that InfiniBand defines.
    pub fn mtu(&self) -> usize {
        self.a.info().mtu.min(self.b.info().mtu).min(4096) as usize
    }

    /// A connected pair with the default configuration.
    pub fn pair(&self) -> (Side<'_>, Side<'_>) {
        self.pair_with(&QpConfig::default())
    }

    pub fn pair_with(&self, config: &QpConfig) -> (Side<'_>, Side<'_>) {
        self.join(self.a.side(config), self.b.side(config))
    }

    /// Returns once `b` has handled all that `a` has sent, which unreliable sends do not report.
    pub fn wait_for_earlier_packets(&self) {
        let (a, b) = self.pair();
        a.ping(&b);
        self.a.settle();
    }

    /// Connects two queue pairs in whichever way the devices have.
    pub fn join<'h>(&self, mut a: Side<'h>, mut b: Side<'h>) -> (Side<'h>, Side<'h>) {
        if !self.have(Needs::ENDPOINTS) {
            [a.connection, b.connection] = crate::connections::connect(self, &a, &b).map(Some);
            return (a, b);
        }
        let (to_a, to_b) = (a.endpoint(), b.endpoint());
        a.connect(&to_b).unwrap();
        b.connect(&to_a).unwrap();
        (a, b)
    }
}

/// A queue pair with its completion queues.
pub struct Side<'h> {
    pub host: &'h Host<'h>,
    pub qp: QueuePair,
    /// What holds it to its peer, on a device without endpoints.
    connection: Option<Connection>,
    pub send_cq: CompletionQueue,
    pub recv_cq: CompletionQueue,
}

impl Side<'_> {
    pub fn endpoint(&self) -> Endpoint {
        self.host.place.inside(|| self.qp.endpoint()).unwrap()
    }

    pub fn connect(&self, peer: &Endpoint) -> adverb::Result<()> {
        self.host.place.inside(|| self.qp.connect(peer))
    }

    pub fn try_post(&self, batch: &[Work]) -> Result<(), PostError> {
        let requests: Vec<_> = batch.iter().map(Work::build).collect();
        // SAFETY: a case posts from one thread, and each list lives in its `Work`.
        unsafe { self.qp.post_send(&requests) }
    }

    #[track_caller]
    pub fn post(&self, work: Work) {
        self.try_post(&[work]).unwrap();
    }

    pub fn try_expect(&self, id: usize, sges: &[Sge]) -> Result<(), PostError> {
        // SAFETY: a case posts from one thread, and the list is borrowed.
        unsafe { self.qp.post_recv(&[RecvRequest::new(id as u64, sges)]) }
    }

    /// Posts a receive.
    #[track_caller]
    pub fn expect(&self, id: usize, sge: Sge) {
        self.try_expect(id, &[sge]).unwrap();
    }

    /// The next send completion, which must have this id and status.
    #[track_caller]
    pub fn send_ends(&self, id: usize, status: Status) -> Completion {
        self.checked(self.host.next(&self.send_cq), id, status)
    }

    /// The next receive completion, which must have this id and status.
    #[track_caller]
    pub fn receive_ends(&self, id: usize, status: Status) -> Completion {
        self.checked(self.host.next(&self.recv_cq), id, status)
    }

    #[track_caller]
    pub fn sent(&self, id: usize) -> Completion {
        self.send_ends(id, Status::SUCCESS)
    }

    #[track_caller]
    pub fn received(&self, id: usize) -> Completion {
        self.receive_ends(id, Status::SUCCESS)
    }

    /// Posts one request and waits for its success.
    #[track_caller]
    pub fn run(&self, work: Work) -> Completion {
        let id = work.request.id as usize;
        self.post(work);
        self.sent(id)
    }

    #[track_caller]
    fn checked(&self, completion: Completion, id: usize, status: Status) -> Completion {
        assert_eq!((completion.id, completion.status, completion.qpn), (id as u64, status, self.qp.qpn()));
        completion
    }

    /// Asserts that nothing more completes.
    #[track_caller]
    pub fn assert_quiet(&self) {
        self.host.settle();
        assert_eq!((poll(&self.send_cq), poll(&self.recv_cq)), (None, None));
    }

    /// Passes one SEND to `peer` and checks it. Every earlier WRITE has then landed, even on iWARP, where a
    /// WRITE completes as soon as TCP has taken it.
    #[track_caller]
    pub fn ping(&self, peer: &Side<'_>) {
        const ID: usize = 0x9196;
        let (from, to) = (self.host.buffer(24).filled(ID), peer.host.buffer(24));
        peer.expect(ID, to.whole());
        self.run(Work::send(from.whole()).id(ID));
        peer.received(ID);
        assert_eq!(to.contents(), from.contents());
    }
}
