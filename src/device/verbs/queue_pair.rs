//! Queue pairs: creating them, and moving them through their states.

use std::mem::zeroed;
use std::net::IpAddr;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rdma_sys::*;

use super::completion_queue::CompletionQueue;
use super::device::Device;
use super::handle::{Handle, UserContext, blame_memlock, check};
use super::post::{Receiver, Sender, post};
use super::protection_domain::ProtectionDomain;
use super::shared_receive_queue::SharedReceiveQueue;
use super::{address, mlx5, transition};
use crate::device::port::Fabric;
use crate::error::{Error, PostError, Result};
use crate::net::LocalAddress;
use crate::types::{
    Address, Capabilities, Endpoint, Gid, GidEntry, LinkLayer, Offer, QpAttributes, QpConfig, QpState,
    QpType, RecvRequest, SendRequest,
};

const PSN_MASK: u32 = 0xff_ffff;

/// A queue pair of a kernel device.
pub struct QueuePair {
    core: Arc<Core>,
    tie: Mutex<Tie>,
}

/// A connection's hold on its queue pair. A reset, a new connection or dropping the queue pair cuts it.
#[derive(Clone, Default)]
pub struct Tie(Arc<Mutex<Option<Arc<Core>>>>);

impl Tie {
    pub fn steer<T>(&self, work: impl FnOnce(&Core) -> T) -> Option<T> {
        lock(&self.0).as_deref().map(work)
    }

    fn cut(&self) {
        *lock(&self.0) = None;
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ProtectionDomain {
    /// Creates a queue pair in Reset.
    pub fn create_qp(
        &self,
        config: &QpConfig,
        send_cq: &CompletionQueue,
        recv_cq: &CompletionQueue,
        srq: Option<&SharedReceiveQueue>,
    ) -> Result<QueuePair> {
        let core = Arc::new(Core::new(self, config, [send_cq, recv_cq], srq)?);
        Ok(QueuePair { core, tie: Mutex::default() })
    }
}

impl QueuePair {
    pub fn modify(&self, changes: &QpAttributes) -> Result<()> {
        if changes.state == Some(QpState::Reset) {
            lock(&self.tie).cut();
        }
        self.change(changes)
    }

    pub fn tie(&self) -> Tie {
        let new = Tie(Arc::new(Mutex::new(Some(self.core.clone()))));
        std::mem::replace(&mut *lock(&self.tie), new.clone()).cut();
        new
    }
}

impl std::ops::Deref for QueuePair {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        &self.core
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        lock(&self.tie).cut();
    }
}

/// What the program and the connection manager's thread share.
pub struct Core {
    handle: Handle<ibv_qp>,
    sender: Sender,
    receiver: Receiver<ibv_qp>,
    qpn: u32,
    config: QpConfig,
    record: Mutex<Record>,
    _context: UserContext,
    srq: Option<SharedReceiveQueue>,
    _cqs: [CompletionQueue; 2],
    pd: ProtectionDomain,
}

/// What the queue pair has been told, and what it has told its peer.
struct Record {
    attributes: QpAttributes,
    /// The GID and MTU of the latest endpoint. The peer expects packets to keep to them.
    source: GidEntry,
    mtu: u32,
}

impl Core {
    fn new(
        pd: &ProtectionDomain,
        config: &QpConfig,
        cqs: [&CompletionQueue; 2],
        srq: Option<&SharedReceiveQueue>,
    ) -> Result<Self> {
        let (device, info) = (pd.device(), pd.device().info());
        if !cqs
            .iter()
            .map(|cq| cq.device())
            .chain(srq.map(|srq| srq.pd().device()))
            .all(|other| other.is(device))
        {
            return Err(Error::invalid(
                "a queue pair's queues must belong to the same device as its protection domain",
            ));
        }
        for (qp_type, capability, name) in
            [(QpType::Uc, Capabilities::UC, "UC"), (QpType::Ud, Capabilities::UD, "UD")]
        {
            if config.qp_type == qp_type && !info.capabilities.contains(capability) {
                return Err(Error::unsupported(format!("{} has no {name} queue pairs; use RC", info.name)));
            }
        }
        let context = UserContext::new(config.context);
        let own_receives = |wanted: u32| if srq.is_some() { 0 } else { wanted.max(1) };
        let mut wish = ibv_qp_init_attr {
            qp_context: context.as_ptr(),
            send_cq: cqs[0].as_ptr(),
            recv_cq: cqs[1].as_ptr(),
            srq: srq.map_or(null_mut(), SharedReceiveQueue::as_ptr),
            cap: ibv_qp_cap {
                max_send_wr: config.send_depth.max(1),
                max_recv_wr: own_receives(config.recv_depth),
                max_send_sge: config.max_send_sges.max(1),
                max_recv_sge: own_receives(config.max_recv_sges),
                max_inline_data: config.max_inline,
            },
            qp_type: config.qp_type as _,
            sq_sig_all: config.signal_all.into(),
        };
        // SAFETY: the queue pair keeps all that `wish` points to, and is destroyed first.
        let handle = unsafe {
            Handle::new(mlx5::create_qp(pd.as_ptr(), &mut wish), ibv_destroy_qp, "create a queue pair")
        };
        let handle = handle.map_err(|error| match error.errno() {
            libc::EINVAL => error.cure("the device cannot meet all of its limits at once: lower send_depth, max_send_sges or max_inline"),
            _ => blame_memlock(error),
        })?;
        let config = QpConfig {
            send_depth: wish.cap.max_send_wr,
            recv_depth: wish.cap.max_recv_wr,
            max_send_sges: wish.cap.max_send_sge,
            max_recv_sges: wish.cap.max_recv_sge,
            max_inline: wish.cap.max_inline_data,
            access: pd.supported(config.access),
            ..*config
        };
        // SAFETY: both objects are alive, and these fields do not change.
        let (qpn, operations) = unsafe { ((*handle.as_ptr()).qp_num, &(*device.as_ptr()).ops) };
        let max_read_sges = device.context.attributes.max_sge_rd.max(1) as u32;
        let qp = Self {
            handle,
            sender: Sender::new(operations.post_send, &config, info.capabilities, max_read_sges),
            receiver: Receiver::new(operations.post_recv, config.max_recv_sges, device.port.fabric),
            qpn,
            config,
            record: Mutex::new(Record::new(device, &config)),
            _context: context,
            srq: srq.cloned(),
            _cqs: cqs.map(Clone::clone),
            pd: pd.clone(),
        };
        qp.open_queues(QpState::Reset);
        Ok(qp)
    }

    #[inline]
    pub fn qpn(&self) -> u32 {
        self.qpn
    }

    pub fn config(&self) -> &QpConfig {
        &self.config
    }

    pub fn device(&self) -> &Device {
        self.pd.device()
    }

    /// What it tells a peer through the connection manager, which fills in the addresses.
    pub fn offer(&self) -> Offer {
        let QpConfig { qp_type, timeout, retry_count, rnr_retry, read_depth, .. } = self.config;
        Offer {
            endpoint: Endpoint { qpn: self.qpn, read_depth, ..Endpoint::default() },
            qp_type,
            initiator_depth: read_depth,
            timeout,
            retry_count,
            rnr_retry,
            traffic_class: self.device().settings.traffic_class,
            srq: self.srq.is_some(),
        }
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        lock(&self.record)
    }

    fn need_endpoints(&self) -> Result<()> {
        if self.device().port.fabric != Fabric::Iwarp {
            return Ok(());
        }
        Err(Error::unsupported(
            "iWARP runs over TCP and has no endpoints to swap: connect by IP address, with listen and connect",
        ))
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        self.need_endpoints()?;
        let record = self.record();
        Ok(Endpoint {
            gid: record.source.gid,
            qpn: self.qpn,
            psn: record.attributes.send_psn.unwrap_or(0),
            mtu: record.mtu,
            qkey: record.attributes.qkey.unwrap_or(0),
            lid: self.device().port.lid,
            read_depth: record.attributes.responder_depth.unwrap_or(0),
            ..Endpoint::default()
        })
    }

    pub fn endpoint_toward(&self, peer: IpAddr) -> Result<Endpoint> {
        let mut record = self.record();
        if record.attributes.destination.is_none() {
            let source = self.device().gid_toward(peer);
            // The peer may have been named by an address on another network, which says nothing of this one's MTU.
            let route_mtu = || LocalAddress::find(&source.gid.to_string()).ok()?.path_mtu_toward(peer).ok();
            let route_mtu = (source.link_layer == LinkLayer::RoceV2).then(route_mtu).flatten();
            record.mtu = largest_mtu(self.device(), &self.config).min(route_mtu.unwrap_or(u32::MAX));
            record.source = source.clone();
        }
        drop(record);
        self.endpoint()
    }

    /// The MTU that the peer was told, so that both sides arrive at the same.
    pub fn mtu_toward(&self, _peer: &Endpoint) -> Result<u32> {
        self.need_endpoints().map(|()| self.record().mtu)
    }

    pub fn change(&self, changes: &QpAttributes) -> Result<()> {
        let mut record = self.record();
        let from = self.current_state(&record)?;
        let to = changes.state.unwrap_or(from);
        let mut mask = transition::mask(self.config.qp_type, from, to, changes)?;
        let next = QpAttributes { state: Some(to), ..transition::merge(&record.attributes, changes) };
        let mut raw = self.to_raw(&next);
        let connecting = mask.0 & ibv_qp_attr_mask::IBV_QP_AV.0 != 0;
        if connecting {
            self.need_endpoints()?;
            let (Some(peer), Some(_), Some(_), Some(mtu)) =
                (next.destination, next.remote_qpn, next.recv_psn, next.mtu)
            else {
                return Err(Error::invalid(
                    "ReadyToReceive needs the peer's destination, remote_qpn and recv_psn, and the mtu",
                ));
            };
            if mtu > self.device().port.mtu {
                return Err(Error::invalid(format!(
                    "the path MTU {mtu} is above the port's, {}",
                    self.device().port.mtu
                )));
            }
            raw.ah_attr = address::vector(self.device(), &record.source, &peer)?;
        }
        if self.device().port.fabric == Fabric::Iwarp {
            mask.0 &= !ibv_qp_attr_mask::IBV_QP_PKEY_INDEX.0;
        }
        self.apply(&mut raw, mask).map_err(|error| match next.destination {
            Some(peer) if connecting => address::blame_route(error, &record.source, &peer),
            _ => error,
        })?;
        match to {
            QpState::Reset => *record = Record::new(self.device(), &self.config),
            _ => record.attributes = next,
        }
        self.open_queues(to);
        Ok(())
    }

    fn to_raw(&self, attributes: &QpAttributes) -> ibv_qp_attr {
        ibv_qp_attr {
            qp_state: attributes.state.unwrap_or_default() as _,
            path_mtu: attributes.mtu.map_or(0, |mtu| (mtu / 128).ilog2()),
            qkey: attributes.qkey.unwrap_or(0),
            rq_psn: attributes.recv_psn.unwrap_or(0) & PSN_MASK,
            sq_psn: attributes.send_psn.unwrap_or(0) & PSN_MASK,
            dest_qp_num: attributes.remote_qpn.unwrap_or(0),
            qp_access_flags: self.pd.supported(attributes.access.unwrap_or_default()).bits(),
            pkey_index: self.device().pkey_index,
            // mlx5 and others round up to a power of two, which would be more than the peer serves.
            max_rd_atomic: attributes.initiator_depth.and_then(u8::checked_ilog2).map_or(0, |bits| 1 << bits),
            max_dest_rd_atomic: attributes.responder_depth.unwrap_or(0),
            min_rnr_timer: attributes.min_rnr_timer.unwrap_or(0),
            port_num: self.device().port.number,
            timeout: attributes.timeout.unwrap_or(0),
            retry_cnt: attributes.retry_count.unwrap_or(0),
            rnr_retry: attributes.rnr_retry.unwrap_or(0),
            // SAFETY: the rest are numbers, which the mask leaves out.
            ..unsafe { zeroed() }
        }
    }

    fn apply(&self, raw: &mut ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        // SAFETY: the queue pair is alive.
        check(
            unsafe { ibv_modify_qp(self.handle.as_ptr(), raw, mask.0 as _) },
            "change the queue pair's state",
        )
    }

    fn open_queues(&self, state: QpState) {
        self.sender
            .set_open(matches!(state, QpState::ReadyToSend | QpState::SendQueueError | QpState::Error));
        self.receiver.set_open(state != QpState::Reset && self.srq.is_none());
    }

    /// Takes one step of a connection, with the path and sequence numbers that the connection manager has agreed.
    ///
    /// The rights and timers stay the queue pair's own. The READ depths are those of `ours`, and of each retry count
    /// the lower of both sides'.
    pub fn follow(&self, to: QpState, agreed: &ibv_qp_attr, ours: &Offer) -> Result<()> {
        let mut record = self.record();
        let (from, mut changes) = (self.current_state(&record)?, QpAttributes::default());
        if to == QpState::ReadyToReceive {
            // SAFETY: every view of a GID is plain bytes.
            let gid = Gid(unsafe { agreed.ah_attr.grh.dgid.raw });
            changes.destination = Some(Address { lid: agreed.ah_attr.dlid, ..gid.into() });
            (changes.remote_qpn, changes.recv_psn) = (Some(agreed.dest_qp_num), Some(agreed.rq_psn));
            (changes.mtu, changes.responder_depth) =
                (Some(128 << agreed.path_mtu), Some(ours.endpoint.read_depth));
        } else if to == QpState::ReadyToSend {
            (changes.send_psn, changes.initiator_depth) = (Some(agreed.sq_psn), Some(ours.initiator_depth));
            changes.retry_count = Some(ours.retry_count.min(agreed.retry_cnt));
            changes.rnr_retry = Some(ours.rnr_retry.min(agreed.rnr_retry));
        }
        let mut mask = transition::mask(self.config.qp_type, from, to, &changes)?;
        let next = QpAttributes { state: Some(to), ..transition::merge(&record.attributes, &changes) };
        let mut raw =
            ibv_qp_attr { ah_attr: agreed.ah_attr, pkey_index: agreed.pkey_index, ..self.to_raw(&next) };
        if to == QpState::Init {
            // On InfiniBand, the IP interface decides the partition.
            mask |= ibv_qp_attr_mask::IBV_QP_PKEY_INDEX;
        }
        self.apply(&mut raw, mask)?;
        record.attributes = next;
        self.open_queues(to);
        Ok(())
    }

    /// Notes that an iWARP driver has made the queue pair ready, as it does by itself on connecting.
    pub fn mark_connected(&self) {
        let state = &mut self.record().attributes.state;
        if *state == Some(QpState::Init) {
            *state = Some(QpState::ReadyToSend);
            self.open_queues(QpState::ReadyToSend);
        }
    }

    /// The recorded state, unless the device has since given up on the queue pair.
    fn current_state(&self, record: &Record) -> Result<QpState> {
        let recorded = record.attributes.state.unwrap_or_default();
        if matches!(recorded, QpState::Reset | QpState::Error) {
            return Ok(recorded);
        }
        // SAFETY: the queue pair is alive, and the query fills plain structs.
        let actual = unsafe {
            let (mut raw, mut created): (ibv_qp_attr, ibv_qp_init_attr) = zeroed();
            let mask = ibv_qp_attr_mask::IBV_QP_STATE.0 as _;
            check(ibv_query_qp(self.handle.as_ptr(), &mut raw, mask, &mut created), "query the queue pair")?;
            state_of(raw.qp_state)
        };
        // An iWARP queue pair goes back to idle when its connection closes.
        let ended = actual == QpState::Error || (recorded, actual) == (QpState::ReadyToSend, QpState::Init);
        Ok(match actual {
            _ if ended => QpState::Error,
            QpState::SendQueueError => actual,
            _ => recorded,
        })
    }

    pub fn query(&self) -> Result<QpAttributes> {
        let record = self.record();
        Ok(QpAttributes { state: Some(self.current_state(&record)?), ..record.attributes })
    }

    /// # Safety
    /// All that the requests point to must be valid.
    #[inline]
    pub unsafe fn post_send(&self, requests: &[SendRequest]) -> std::result::Result<(), PostError> {
        // SAFETY: the queue pair is alive, and the caller vouches for the rest.
        unsafe { post(&self.sender, self.handle.as_ptr(), requests) }
    }

    /// # Safety
    /// Each request's list must be readable.
    #[inline]
    pub unsafe fn post_recv(&self, requests: &[RecvRequest]) -> std::result::Result<(), PostError> {
        // SAFETY: the queue pair is alive, and the caller vouches for the rest.
        unsafe { post(&self.receiver, self.handle.as_ptr(), requests) }
    }

    /// # Safety
    /// As for [`Self::post_send`].
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub unsafe fn try_post_send(
        &self,
        request: &SendRequest,
    ) -> Option<std::result::Result<(), super::Declined>> {
        // Leaving other lists to `post_send` frees five registers here.
        if request.sge_count != 1 {
            return None;
        }
        // SAFETY: the queue is alive, and the caller vouches for the rest.
        unsafe { super::post::try_post(&self.sender, || self.handle.as_ptr(), request) }
    }

    /// # Safety
    /// As for [`Self::post_recv`].
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub unsafe fn try_post_recv(
        &self,
        request: &RecvRequest,
    ) -> Option<std::result::Result<(), super::Declined>> {
        // SAFETY: the queue is alive, and the caller vouches for the rest.
        unsafe { super::post::try_post(&self.receiver, || self.handle.as_ptr(), request) }
    }
}

impl Record {
    fn new(device: &Device, config: &QpConfig) -> Self {
        let attributes = QpAttributes {
            state: Some(QpState::Reset),
            access: Some(config.access),
            qkey: Some(config.qkey),
            send_psn: Some(crate::random::u64() as u32 & PSN_MASK),
            timeout: Some(config.timeout),
            retry_count: Some(config.retry_count),
            rnr_retry: Some(config.rnr_retry),
            min_rnr_timer: Some(config.min_rnr_timer),
            initiator_depth: Some(config.read_depth),
            responder_depth: Some(config.read_depth),
            ..QpAttributes::default()
        };
        Self { attributes, source: device.gid.clone(), mtu: largest_mtu(device, config) }
    }
}

fn largest_mtu(device: &Device, config: &QpConfig) -> u32 {
    if config.mtu == 0 { device.info().mtu } else { config.mtu.min(device.info().mtu) }
}

/// Nothing here drains a send queue, so that state means an iWARP connection that is closing.
fn state_of(raw: ibv_qp_state::Type) -> QpState {
    let working = [QpState::Reset, QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
    if raw == ibv_qp_state::IBV_QPS_SQE {
        return QpState::SendQueueError;
    }
    working.get(raw as usize).copied().unwrap_or(QpState::Error)
}
