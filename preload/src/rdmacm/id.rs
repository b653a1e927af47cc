//! What an `rdma_cm_id` pointer leads to.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use adverb::raw::{Connection, ConnectionRequest, Listener};
use adverb::{Access, Gid, Offer, QpState, QpType, Result};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use super::abi::*;
use super::sockaddr;
use crate::abi::*;
use crate::adapter::Session;
use crate::call;
use crate::registry::Unacknowledged;
use crate::verbs::qp::Qp;
use crate::verbs::{address, modify, query};

/// 0.5 s, as the kernel chooses for RoCE.
const ACK_TIMEOUT: u8 = 17;
pub const ENDLESS_RETRIES: u8 = 7;

#[derive(Default)]
#[repr(C)]
struct Public {
    id: rdma_cm_id,
    for_rsockets: LibraryFields,
    path: ibv_sa_path_rec,
}

/// What follows the id in librdmacm's own `cma_id_private`. Its rsockets run on our calls, and read these.
#[derive(Default)]
#[repr(C)]
struct LibraryFields {
    /// Null has them ask the device for its limits.
    device: usize,
    connect_data: [usize; 2],
    counts: [c_int; 2],
    is_synchronous: c_int,
}

#[derive(Default)]
pub enum Role {
    #[default]
    Idle,
    Listening(Listener),
    /// The program has yet to accept or reject.
    Requested(ConnectionRequest),
    Requesting(Connection),
    Accepting(Connection),
}

#[derive(Clone, Copy)]
pub struct Membership {
    /// The program's, which comes back in the event.
    pub context: *mut std::ffi::c_void,
    /// False for one that only sends.
    pub receives: bool,
}

pub struct Id {
    /// The program reads and writes this at any time, so no reference to it is kept.
    public: *mut Public,
    pub role: Role,
    pub unacknowledged: Arc<Unacknowledged>,
    /// What it is bound to.
    pub local: Option<SocketAddr>,
    /// The port of `local` was drawn at random.
    pub has_any_port: bool,
    /// On the IPv6 wildcard address, it takes no IPv4 request.
    pub is_family_only: bool,
    /// Where requests go, once that is resolved.
    pub peer: Option<SocketAddr>,
    pub ours: Offer,
    pub theirs: Option<Offer>,
    pub ack_timeout: Option<u8>,
    /// Its connection's last event has been taken.
    pub has_ended: bool,
    /// What `rdma_get_request` creates queue pairs from.
    pub template: Option<ibv_qp_init_attr>,
    /// After a disconnection, the timer of its `TIMEWAIT_EXIT`.
    pub time_wait: Option<OwnedFd>,
    /// The multicast groups that it has joined.
    pub groups: BTreeMap<Gid, Membership>,
    /// Keeps the device open for its role.
    pub session: Option<Arc<Session>>,
}

pub fn random() -> u32 {
    // A child of `fork` inherits the key.
    RandomState::new().hash_one(std::process::id()) as u32
}

impl Id {
    pub fn new(port_space: u32, context: *mut std::ffi::c_void) -> Result<Self> {
        let mut ours = Offer::default();
        ours.qp_type = match port_space {
            RDMA_PS_TCP => QpType::Rc,
            RDMA_PS_UDP => QpType::Ud,
            _ => return Err(call::unsupported("port spaces other than RDMA_PS_TCP and RDMA_PS_UDP")),
        };
        (ours.endpoint.psn, ours.endpoint.qkey, ours.timeout) = (random() >> 8, RDMA_UDP_QKEY, ACK_TIMEOUT);
        let id = rdma_cm_id { context, ps: port_space, qp_type: ours.qp_type as u32, ..Default::default() };
        Ok(Self {
            public: Box::into_raw(Box::new(Public { id, ..Public::default() })),
            role: Role::Idle,
            unacknowledged: Arc::default(),
            local: None,
            has_any_port: false,
            is_family_only: false,
            peer: None,
            ours,
            theirs: None,
            ack_timeout: None,
            has_ended: false,
            template: None,
            time_wait: None,
            groups: BTreeMap::new(),
            session: None,
        })
    }

    pub fn as_c(&self) -> *mut rdma_cm_id {
        self.public.cast()
    }

    /// The C struct, for the length of a statement.
    pub fn public(&mut self) -> &mut rdma_cm_id {
        // SAFETY: it lives as long as `self`, and the program leaves it alone while it calls us with it.
        unsafe { &mut *self.as_c() }
    }

    /// Whether its calls wait for their events, on a channel of its own.
    pub fn is_synchronous(&self) -> bool {
        // SAFETY: it lives as long as `self`, and only we write this field.
        unsafe { (*self.public).for_rsockets.is_synchronous != 0 }
    }

    pub fn set_channel(&mut self, channel: *mut rdma_event_channel, is_own: bool) {
        self.public().channel = channel;
        // SAFETY: as in `public`.
        unsafe { (*self.public).for_rsockets.is_synchronous = is_own.into() };
    }

    /// The kernel waits for as long as a packet may live, which is the ACK timeout.
    pub fn time_wait_timer() -> Result<OwnedFd> {
        let it_value = Timespec { tv_sec: 0, tv_nsec: 4096 << ACK_TIMEOUT };
        let once = Itimerspec { it_value, it_interval: Timespec::default() };
        timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)
            .and_then(|timer| timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once).map(|_| timer))
            .map_err(|e| call::os("start the timer for time-wait", e))
    }

    pub fn is_datagram(&self) -> bool {
        self.ours.qp_type == QpType::Ud
    }

    pub fn connection(&self) -> Result<&Connection> {
        match &self.role {
            Role::Requesting(connection) | Role::Accepting(connection) => Ok(connection),
            _ => Err(call::invalid("the id is not connected")),
        }
    }

    /// What its channel watches.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        match (&self.role, &self.time_wait) {
            (_, Some(timer)) => Some(timer.as_fd()),
            (Role::Listening(listener), _) => Some(listener.event_fd()),
            _ => self.connection().ok().map(Connection::event_fd),
        }
    }

    pub fn set_local(&mut self, local: SocketAddr) {
        self.local = Some(local);
        self.public().route.addr.src_storage = sockaddr::stored(local);
    }

    /// Records the way to `peer`, which the program knows as `named`.
    pub fn set_peer(&mut self, peer: SocketAddr, named: SocketAddr, mtu: u32) {
        (self.peer, self.ours.endpoint.mtu) = (Some(peer), mtu);
        let addresses = &mut self.public().route.addr;
        (addresses.dst_storage, addresses.addr.dgid.raw) = (sockaddr::stored(named), Gid::from(peer.ip()).0);
    }

    /// Shows the program the path that [`Self::set_peer`] found.
    pub fn publish_route(&mut self) {
        let rdma_ib_addr { sgid, dgid, pkey } = self.public().route.addr.addr;
        let (mtu, traffic_class) = (query::mtu_code(self.ours.endpoint.mtu) as u8, self.ours.traffic_class);
        let (hop_limit, reversible, numb_path) = (64, 1, 1);
        // SAFETY: as in `public`.
        let Public { id, path, .. } = unsafe { &mut *self.public };
        *path = ibv_sa_path_rec {
            sgid,
            dgid,
            pkey,
            mtu,
            traffic_class,
            hop_limit,
            reversible,
            numb_path,
            ..*path
        };
        (id.route.path_rec, id.route.num_paths) = (path, 1);
    }

    /// What `rdma_init_qp_attr` gives: the attributes that take a queue pair to `state`, and their mask.
    pub fn attributes(&self, state: u32) -> Result<(ibv_qp_attr, u32)> {
        const INIT: u32 = QpState::Init as u32;
        const RECEIVING: u32 = QpState::ReadyToReceive as u32;
        const SENDING: u32 = QpState::ReadyToSend as u32;
        let (ours, theirs) = (&self.ours, self.theirs.unwrap_or_default());
        let mask = match (state, self.is_datagram()) {
            (INIT, true) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
            (INIT, false) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            (RECEIVING, true) => 0,
            (SENDING, true) => IBV_QP_SQ_PSN,
            (RECEIVING | SENDING, _) if self.theirs.is_none() => {
                return Err(call::invalid(
                    "the peer's queue pair is not known until it has asked or answered",
                ));
            }
            (RECEIVING, _) => {
                let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
                path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
            }
            (SENDING, _) => {
                IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC
            }
            _ => return Err(call::invalid("qp_state must be IBV_QPS_INIT, IBV_QPS_RTR or IBV_QPS_RTS")),
        };
        let attributes = ibv_qp_attr {
            qp_state: state,
            port_num: query::PORT,
            qkey: RDMA_UDP_QKEY,
            qp_access_flags: (Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC).bits(),
            ah_attr: address::vector(ours.endpoint.gid, theirs.endpoint.gid, ours.traffic_class),
            path_mtu: query::mtu_code(ours.endpoint.mtu.min(theirs.endpoint.mtu).max(256)),
            dest_qp_num: theirs.endpoint.qpn,
            rq_psn: ours.endpoint.psn,
            sq_psn: theirs.endpoint.psn,
            max_dest_rd_atomic: ours.endpoint.read_depth,
            max_rd_atomic: ours.initiator_depth.min(theirs.endpoint.read_depth),
            // The kernel's 655 ms give a peer with few retries time. One that retries for ever need wait only 0.64 ms.
            min_rnr_timer: if ours.rnr_retry == ENDLESS_RETRIES { 12 } else { 0 },
            timeout: self.ack_timeout.unwrap_or(theirs.timeout),
            retry_cnt: theirs.retry_count,
            rnr_retry: theirs.rnr_retry,
            ..Default::default()
        };
        Ok((attributes, mask | IBV_QP_STATE))
    }

    /// Takes its queue pair, if it has one, through `states`.
    pub fn move_qp(&mut self, states: &[QpState]) -> Result<()> {
        // SAFETY: the verbs contract: it is null or alive.
        let Some(qp) = unsafe { Qp::optional(self.public().qp) }? else { return Ok(()) };
        states.iter().try_for_each(|&state| {
            let (attributes, mask) = match state {
                QpState::Error => {
                    (ibv_qp_attr { qp_state: state as u32, ..Default::default() }, IBV_QP_STATE)
                }
                _ => self.attributes(state as u32)?,
            };
            modify::modify(qp, &attributes, mask)
        })
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: `new` made the box, and the program has given the id up.
        drop(unsafe { Box::from_raw(self.public) });
    }
}
