//! What queues are created with, and what can change later.

use super::Address;
#[cfg(feature = "std")]
use super::Endpoint;

bitflags::bitflags! {
    /// Rights to a region, or those that a queue pair serves. The bits are those of `enum ibv_access_flags`.
    ///
    /// Local reading is always allowed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct Access: u32 {
        /// Receives, READs and atomics may put their result here.
        const LOCAL_WRITE = 1;
        /// Peers may WRITE. A region needs `LOCAL_WRITE` too.
        const REMOTE_WRITE = 2;
        /// Peers may READ.
        const REMOTE_READ = 4;
        /// Peers may use atomics. A region needs `LOCAL_WRITE` too.
        const REMOTE_ATOMIC = 8;
        /// Windows may be bound to the region.
        const WINDOW_BIND = 16;
    }
}

/// How a memory window is tied and closed. The numbers are those of `enum ibv_mw_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WindowType {
    /// Any queue pair of its domain reaches it. Binding it again moves or closes it.
    One = 1,
    /// Only the queue pair that bound it reaches it. It must be invalidated before it is bound again.
    Two = 2,
}

/// A queue pair's transport service. The numbers are those of `enum ibv_qp_type`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpType {
    /// Reliable connection: every operation, exactly once and in order.
    #[default]
    Rc = 2,
    /// Unreliable connection: SEND and WRITE. A message that loses a packet is dropped.
    Uc = 3,
    /// Unreliable datagram: SENDs of one packet, to and from any peer.
    Ud = 4,
}

/// A queue pair's state. The numbers are those of `enum ibv_qp_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpState {
    /// Empty, and takes no requests.
    #[default]
    Reset = 0,
    /// Takes receives, and no packets.
    Init = 1,
    /// Takes receives and packets.
    ReadyToReceive = 2,
    /// Fully working.
    ReadyToSend = 3,
    /// UC or UD after a send has failed: it still receives, and flushes sends until it is made ReadyToSend again.
    SendQueueError = 5,
    /// Failed or disconnected: every request completes as flushed.
    Error = 6,
}

/// What a completion queue is created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqConfig {
    /// Completions that it holds. Default 1024.
    pub depth: u32,
    /// Give it a descriptor to sleep on.
    pub events: bool,
    /// Fill in each completion's `timestamp`.
    pub timestamps: bool,
    /// Any value. It comes back in asynchronous events.
    pub context: u64,
}

impl Default for CqConfig {
    fn default() -> Self {
        Self { depth: 1024, events: false, timestamps: false, context: 0 }
    }
}

/// What a shared receive queue is created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqConfig {
    /// Receives that it holds. Default 512.
    pub depth: u32,
    /// Entries in a receive's scatter list. Default 1.
    pub max_sges: u32,
    /// Any value. It comes back in asynchronous events.
    pub context: u64,
}

impl Default for SrqConfig {
    fn default() -> Self {
        Self { depth: 512, max_sges: 1, context: 0 }
    }
}

/// What a queue pair is created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpConfig {
    /// The transport service. Default RC.
    pub qp_type: QpType,
    /// Send requests outstanding at once. Default 128.
    pub send_depth: u32,
    /// Receives posted at once. Default 512; unused with a shared receive queue.
    pub recv_depth: u32,
    /// Entries in a send request's list. Default 1.
    pub max_send_sges: u32,
    /// Entries in a receive's list. Default 1.
    pub max_recv_sges: u32,
    /// Bytes in an inline send. Default 64; up to that, it is lowered to the device's limit.
    pub max_inline: u32,
    /// Treat every send request as signalled.
    pub signal_all: bool,
    /// What peers may do, within each region's own rights. Default everything that the device supports.
    pub access: Access,
    /// A cap on the path MTU in bytes. Default 0: follow the route.
    pub mtu: u32,
    /// UD: the Q_Key that incoming datagrams must carry. Default `0x11111111`.
    pub qkey: u32,
    /// RC: wait 4.096 µs × 2^`timeout` for an answer before a retry; 0 waits for ever. Default 16 (268 ms).
    pub timeout: u8,
    /// RC: retries after a timeout, at most 7. Default 7.
    pub retry_count: u8,
    /// RC: retries when the peer has no receive; 7 means without limit. Default 7.
    pub rnr_retry: u8,
    /// RC: how long a peer must wait when there is no receive, as InfiniBand's 5-bit code. Default 7 (0.12 ms).
    pub min_rnr_timer: u8,
    /// RC: READs and atomics in flight in each direction, lowered to the device's limit. Default 16.
    pub read_depth: u8,
    /// Any value. It comes back in asynchronous events.
    pub context: u64,
}

impl Default for QpConfig {
    fn default() -> Self {
        Self {
            qp_type: QpType::Rc,
            send_depth: 128,
            recv_depth: 512,
            max_send_sges: 1,
            max_recv_sges: 1,
            max_inline: 64,
            signal_all: false,
            access: Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC),
            mtu: 0,
            qkey: 0x1111_1111,
            timeout: 16,
            retry_count: 7,
            rnr_retry: 7,
            min_rnr_timer: 7,
            read_depth: 16,
            context: 0,
        }
    }
}

/// Changes to a queue pair, as in `ibv_modify_qp`. What is `None` keeps its value, first taken from [`QpConfig`].
///
/// The states go Reset → Init → ReadyToReceive → ReadyToSend, and from anywhere to Error or Reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpAttributes {
    /// The state to move to.
    pub state: Option<QpState>,
    /// As in [`QpConfig`].
    pub access: Option<Access>,
    /// As in [`QpConfig`].
    pub qkey: Option<u32>,
    /// The peer's device. RC and UC need it for ReadyToReceive.
    pub destination: Option<Address>,
    /// The peer's queue pair. RC and UC need it for ReadyToReceive.
    pub remote_qpn: Option<u32>,
    /// The first PSN that the peer sends. RC and UC need it for ReadyToReceive.
    pub recv_psn: Option<u32>,
    /// The path MTU in bytes, the same on both sides. RC and UC need it for ReadyToReceive.
    pub mtu: Option<u32>,
    /// The first PSN to send, if not the one in this queue pair's endpoint.
    pub send_psn: Option<u32>,
    /// As in [`QpConfig`].
    pub timeout: Option<u8>,
    /// As in [`QpConfig`].
    pub retry_count: Option<u8>,
    /// As in [`QpConfig`].
    pub rnr_retry: Option<u8>,
    /// As in [`QpConfig`].
    pub min_rnr_timer: Option<u8>,
    /// READs and atomics that this side may have in flight.
    pub initiator_depth: Option<u8>,
    /// READs and atomics that this side serves at once.
    pub responder_depth: Option<u8>,
}

impl From<QpState> for QpAttributes {
    fn from(state: QpState) -> Self {
        Self { state: Some(state), ..Self::default() }
    }
}

#[cfg(feature = "std")]
impl QpAttributes {
    /// The two steps from Init to ReadyToSend, for a side that can use up to `mtu` and `read_depth`.
    pub(crate) fn connecting_to(peer: &Endpoint, mtu: u32, read_depth: u8) -> [Self; 2] {
        let receive = Self {
            destination: Some(peer.into()),
            remote_qpn: Some(peer.qpn),
            recv_psn: Some(peer.psn),
            mtu: Some(mtu.min(peer.mtu)),
            ..QpState::ReadyToReceive.into()
        };
        [
            receive,
            Self { initiator_depth: Some(read_depth.min(peer.read_depth)), ..QpState::ReadyToSend.into() },
        ]
    }
}
