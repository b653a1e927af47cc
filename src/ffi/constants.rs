//! The numbers that C knows by name. They are spelt out because they are frozen, and because cbindgen cannot read
//! the macros that declare their Rust twins. The table at the end keeps the two equal.

use crate::memory::Pages;
use crate::types::{
    Access, Capabilities, CompletionFlags, CompletionKind, DeviceKind, EventKind, LinkLayer, Op, QpState,
    QpType, SendFlags, Status,
};

/// In a configuration struct, where 0 means the default, this means a real zero: `retry_count = ADV_ZERO`.
pub const ADV_ZERO: u32 = 0xffff_ffff;

/// Receives, READs and atomics may put their result in the region.
pub const ADV_ACCESS_LOCAL_WRITE: u32 = 1;
/// Peers may WRITE. A region needs ADV_ACCESS_LOCAL_WRITE too.
pub const ADV_ACCESS_REMOTE_WRITE: u32 = 2;
/// Peers may READ.
pub const ADV_ACCESS_REMOTE_READ: u32 = 4;
/// Peers may use atomics. A region needs ADV_ACCESS_LOCAL_WRITE too.
pub const ADV_ACCESS_REMOTE_ATOMIC: u32 = 8;
/// Windows may be bound to the region.
pub const ADV_ACCESS_WINDOW_BIND: u32 = 16;

/// Writes to the peer's memory.
pub const ADV_OP_WRITE: u32 = 0;
/// A WRITE that also completes one of the peer's receives.
pub const ADV_OP_WRITE_WITH_IMMEDIATE: u32 = 1;
/// Fills the peer's next receive.
pub const ADV_OP_SEND: u32 = 2;
/// A SEND that also passes `immediate`.
pub const ADV_OP_SEND_WITH_IMMEDIATE: u32 = 3;
/// Reads the peer's memory.
pub const ADV_OP_READ: u32 = 4;
/// Stores `operand` in 8 of the peer's bytes if they equal `compare`, and fetches what they were.
pub const ADV_OP_COMPARE_SWAP: u32 = 5;
/// Adds `operand` to 8 of the peer's bytes, and fetches what they were.
pub const ADV_OP_FETCH_ADD: u32 = 6;
/// Closes this side's type 2 window whose key is `remote_key`.
pub const ADV_OP_LOCAL_INVALIDATE: u32 = 7;
/// Opens a window. adv_bind_request() makes such a request.
pub const ADV_OP_BIND_WINDOW: u32 = 8;
/// A SEND that also closes the peer's type 2 window whose key is `remote_key`.
pub const ADV_OP_SEND_WITH_INVALIDATE: u32 = 9;
/// Stores `operand` in 8 aligned bytes of the peer's at once, after all earlier WRITEs. It has no list.
pub const ADV_OP_ATOMIC_WRITE: u32 = 15;

/// Start only after earlier READs and atomics have completed.
pub const ADV_SEND_FENCE: u32 = 1;
/// Report success with a completion. Failure is always reported.
pub const ADV_SEND_SIGNALED: u32 = 2;
/// Wake a receiver that waits for solicited completions.
pub const ADV_SEND_SOLICITED: u32 = 4;
/// Copy the data while posting: it needs no region, and its buffer is free at once.
pub const ADV_SEND_INLINE: u32 = 8;

/// The request was carried out. adv_status_message() explains each of the other statuses.
pub const ADV_STATUS_SUCCESS: u32 = 0;
pub const ADV_STATUS_LOCAL_LENGTH: u32 = 1;
pub const ADV_STATUS_LOCAL_OPERATION: u32 = 2;
pub const ADV_STATUS_LOCAL_PROTECTION: u32 = 4;
pub const ADV_STATUS_FLUSHED: u32 = 5;
pub const ADV_STATUS_WINDOW: u32 = 6;
pub const ADV_STATUS_BAD_RESPONSE: u32 = 7;
pub const ADV_STATUS_LOCAL_ACCESS: u32 = 8;
pub const ADV_STATUS_REMOTE_INVALID_REQUEST: u32 = 9;
pub const ADV_STATUS_REMOTE_ACCESS: u32 = 10;
pub const ADV_STATUS_REMOTE_OPERATION: u32 = 11;
pub const ADV_STATUS_RETRY_EXCEEDED: u32 = 12;
pub const ADV_STATUS_RNR_RETRY_EXCEEDED: u32 = 13;
pub const ADV_STATUS_GENERAL: u32 = 21;

/// The `kind` of a completion: a SEND of any kind. The next seven are alike.
pub const ADV_COMPLETION_SEND: u32 = 0;
pub const ADV_COMPLETION_WRITE: u32 = 1;
pub const ADV_COMPLETION_READ: u32 = 2;
pub const ADV_COMPLETION_COMPARE_SWAP: u32 = 3;
pub const ADV_COMPLETION_FETCH_ADD: u32 = 4;
pub const ADV_COMPLETION_BIND_WINDOW: u32 = 5;
pub const ADV_COMPLETION_LOCAL_INVALIDATE: u32 = 6;
pub const ADV_COMPLETION_ATOMIC_WRITE: u32 = 9;
/// A receive, filled by the peer's SEND.
pub const ADV_COMPLETION_RECV: u32 = 128;
/// A receive, used up by the peer's WRITE with immediate data.
pub const ADV_COMPLETION_RECV_WRITE: u32 = 129;

/// In a completion's `flags`: the buffer's first 40 bytes hold the datagram's network header.
pub const ADV_HAS_GRH: u32 = 1;
/// In a completion's `flags`: `immediate` is valid.
pub const ADV_HAS_IMMEDIATE: u32 = 2;
/// In a completion's `flags`: the SEND closed the window whose key is in `immediate`.
pub const ADV_HAS_INVALIDATED: u32 = 8;

/// Reliable connection: every operation, exactly once and in order.
pub const ADV_QP_RC: u32 = 2;
/// Unreliable connection: SEND and WRITE.
pub const ADV_QP_UC: u32 = 3;
/// Unreliable datagram: SENDs of one packet, to and from any peer.
pub const ADV_QP_UD: u32 = 4;

/// The queue pair is empty, and takes no requests.
pub const ADV_STATE_RESET: u32 = 0;
/// It takes receives, and no packets.
pub const ADV_STATE_INIT: u32 = 1;
/// It takes receives and packets.
pub const ADV_STATE_READY_TO_RECEIVE: u32 = 2;
/// It is fully working.
pub const ADV_STATE_READY_TO_SEND: u32 = 3;
/// UC or UD after a send has failed: it still receives, and flushes sends until it is made READY_TO_SEND again.
pub const ADV_STATE_SEND_QUEUE_ERROR: u32 = 5;
/// It has failed or is disconnected: every request completes as flushed.
pub const ADV_STATE_ERROR: u32 = 6;

/// The queue pair is not connected, its peer has yet to answer, or its device is hardware.
pub const ADV_WIRE_NONE: u32 = 0;
/// Standard packets, which any RDMA stack speaks.
pub const ADV_WIRE_ROCE: u32 = 1;
/// The stream of frames between two adverb devices.
pub const ADV_WIRE_CHANNEL: u32 = 2;
/// Rings in shared memory.
pub const ADV_WIRE_SHM: u32 = 3;

/// A completion queue overflowed. Software devices wait for room instead.
pub const ADV_EVENT_CQ_ERROR: u32 = 0;
/// A queue pair failed for a local reason.
pub const ADV_EVENT_QP_FATAL: u32 = 1;
/// A queue pair failed because the peer sent an invalid request.
pub const ADV_EVENT_QP_INVALID_REQUEST: u32 = 2;
/// A queue pair failed because the peer broke a region's key, bounds or rights.
pub const ADV_EVENT_QP_ACCESS: u32 = 3;
/// A queue pair that is ready to receive got its first packet.
pub const ADV_EVENT_ESTABLISHED: u32 = 4;
/// The device failed.
pub const ADV_EVENT_DEVICE_FATAL: u32 = 8;
/// The port came up.
pub const ADV_EVENT_PORT_ACTIVE: u32 = 9;
/// The port went down.
pub const ADV_EVENT_PORT_ERROR: u32 = 10;
/// A shared receive queue failed.
pub const ADV_EVENT_SRQ_ERROR: u32 = 14;
/// A shared receive queue fell below the limit given to adv_arm_srq().
pub const ADV_EVENT_SRQ_LIMIT: u32 = 15;
/// A failed queue pair will take no more receives from its shared receive queue.
pub const ADV_EVENT_LAST_RECEIVE: u32 = 16;

/// The `kind` of a device: the part of its name before the colon.
pub const ADV_DEVICE_UDP: u32 = 1;
pub const ADV_DEVICE_XDP: u32 = 2;
pub const ADV_DEVICE_SHM: u32 = 3;
pub const ADV_DEVICE_VERBS: u32 = 4;

/// The `link_layer` of a device: what its packets travel as.
pub const ADV_LINK_ROCE_V2: u32 = 1;
pub const ADV_LINK_ROCE_V1: u32 = 2;
pub const ADV_LINK_INFINIBAND: u32 = 3;
pub const ADV_LINK_IWARP: u32 = 4;
pub const ADV_LINK_SHARED_MEMORY: u32 = 5;

/// The device has fetch-and-add and compare-and-swap.
pub const ADV_CAP_ATOMICS: u32 = 1;
/// It has immediate data.
pub const ADV_CAP_IMMEDIATE: u32 = 2;
/// It has UC queue pairs.
pub const ADV_CAP_UC: u32 = 4;
/// It has UD queue pairs.
pub const ADV_CAP_UD: u32 = 8;
/// It has shared receive queues.
pub const ADV_CAP_SRQ: u32 = 16;
/// It connects by swapping endpoints.
pub const ADV_CAP_ENDPOINTS: u32 = 32;
/// It connects by IP address and port.
pub const ADV_CAP_CONNECTION_MANAGER: u32 = 64;
/// It has counters.
pub const ADV_CAP_COUNTERS: u32 = 128;
/// It has memory windows, and their invalidation.
pub const ADV_CAP_WINDOWS: u32 = 256;
/// It has ATOMIC WRITE.
pub const ADV_CAP_ATOMIC_WRITE: u32 = 512;

/// The arena is on ordinary pages.
pub const ADV_PAGES_PLAIN: u32 = 0;
/// It is on transparent hugepages, as far as the kernel finds them.
pub const ADV_PAGES_TRANSPARENT_HUGE: u32 = 1;
/// It is on reserved 2 MiB pages.
pub const ADV_PAGES_HUGETLB: u32 = 2;

macro_rules! assert_twins {
    ($($c:ident = $rust:expr,)*) => {
        $(static_assertions::const_assert_eq!($c, $rust);)*
    };
}

assert_twins! {
    ADV_ACCESS_LOCAL_WRITE = Access::LOCAL_WRITE.bits(),
    ADV_ACCESS_REMOTE_WRITE = Access::REMOTE_WRITE.bits(),
    ADV_ACCESS_REMOTE_READ = Access::REMOTE_READ.bits(),
    ADV_ACCESS_REMOTE_ATOMIC = Access::REMOTE_ATOMIC.bits(),
    ADV_ACCESS_WINDOW_BIND = Access::WINDOW_BIND.bits(),
    ADV_OP_WRITE = Op::WRITE.0,
    ADV_OP_WRITE_WITH_IMMEDIATE = Op::WRITE_WITH_IMMEDIATE.0,
    ADV_OP_SEND = Op::SEND.0,
    ADV_OP_SEND_WITH_IMMEDIATE = Op::SEND_WITH_IMMEDIATE.0,
    ADV_OP_READ = Op::READ.0,
    ADV_OP_COMPARE_SWAP = Op::COMPARE_SWAP.0,
    ADV_OP_FETCH_ADD = Op::FETCH_ADD.0,
    ADV_OP_LOCAL_INVALIDATE = Op::LOCAL_INVALIDATE.0,
    ADV_OP_BIND_WINDOW = Op::BIND_WINDOW.0,
    ADV_OP_SEND_WITH_INVALIDATE = Op::SEND_WITH_INVALIDATE.0,
    ADV_OP_ATOMIC_WRITE = Op::ATOMIC_WRITE.0,
    ADV_SEND_FENCE = SendFlags::FENCE.bits(),
    ADV_SEND_SIGNALED = SendFlags::SIGNALED.bits(),
    ADV_SEND_SOLICITED = SendFlags::SOLICITED.bits(),
    ADV_SEND_INLINE = SendFlags::INLINE.bits(),
    ADV_STATUS_SUCCESS = Status::SUCCESS.0,
    ADV_STATUS_LOCAL_LENGTH = Status::LOCAL_LENGTH.0,
    ADV_STATUS_LOCAL_OPERATION = Status::LOCAL_OPERATION.0,
    ADV_STATUS_LOCAL_PROTECTION = Status::LOCAL_PROTECTION.0,
    ADV_STATUS_FLUSHED = Status::FLUSHED.0,
    ADV_STATUS_WINDOW = Status::WINDOW.0,
    ADV_STATUS_BAD_RESPONSE = Status::BAD_RESPONSE.0,
    ADV_STATUS_LOCAL_ACCESS = Status::LOCAL_ACCESS.0,
    ADV_STATUS_REMOTE_INVALID_REQUEST = Status::REMOTE_INVALID_REQUEST.0,
    ADV_STATUS_REMOTE_ACCESS = Status::REMOTE_ACCESS.0,
    ADV_STATUS_REMOTE_OPERATION = Status::REMOTE_OPERATION.0,
    ADV_STATUS_RETRY_EXCEEDED = Status::RETRY_EXCEEDED.0,
    ADV_STATUS_RNR_RETRY_EXCEEDED = Status::RNR_RETRY_EXCEEDED.0,
    ADV_STATUS_GENERAL = Status::GENERAL.0,
    ADV_COMPLETION_SEND = CompletionKind::SEND.0,
    ADV_COMPLETION_WRITE = CompletionKind::WRITE.0,
    ADV_COMPLETION_READ = CompletionKind::READ.0,
    ADV_COMPLETION_COMPARE_SWAP = CompletionKind::COMPARE_SWAP.0,
    ADV_COMPLETION_FETCH_ADD = CompletionKind::FETCH_ADD.0,
    ADV_COMPLETION_BIND_WINDOW = CompletionKind::BIND_WINDOW.0,
    ADV_COMPLETION_LOCAL_INVALIDATE = CompletionKind::LOCAL_INVALIDATE.0,
    ADV_COMPLETION_ATOMIC_WRITE = CompletionKind::ATOMIC_WRITE.0,
    ADV_COMPLETION_RECV = CompletionKind::RECV.0,
    ADV_COMPLETION_RECV_WRITE = CompletionKind::RECV_WRITE.0,
    ADV_HAS_GRH = CompletionFlags::GRH.bits(),
    ADV_HAS_IMMEDIATE = CompletionFlags::IMMEDIATE.bits(),
    ADV_HAS_INVALIDATED = CompletionFlags::INVALIDATED.bits(),
    ADV_QP_RC = QpType::Rc as u32,
    ADV_QP_UC = QpType::Uc as u32,
    ADV_QP_UD = QpType::Ud as u32,
    ADV_STATE_RESET = QpState::Reset as u32,
    ADV_STATE_INIT = QpState::Init as u32,
    ADV_STATE_READY_TO_RECEIVE = QpState::ReadyToReceive as u32,
    ADV_STATE_READY_TO_SEND = QpState::ReadyToSend as u32,
    ADV_STATE_SEND_QUEUE_ERROR = QpState::SendQueueError as u32,
    ADV_STATE_ERROR = QpState::Error as u32,
    ADV_WIRE_ROCE = crate::Wire::Roce as u32,
    ADV_WIRE_CHANNEL = crate::Wire::Channel as u32,
    ADV_WIRE_SHM = crate::Wire::Shm as u32,
    ADV_EVENT_CQ_ERROR = EventKind::CQ_ERROR.0,
    ADV_EVENT_QP_FATAL = EventKind::QP_FATAL.0,
    ADV_EVENT_QP_INVALID_REQUEST = EventKind::QP_INVALID_REQUEST.0,
    ADV_EVENT_QP_ACCESS = EventKind::QP_ACCESS.0,
    ADV_EVENT_ESTABLISHED = EventKind::ESTABLISHED.0,
    ADV_EVENT_DEVICE_FATAL = EventKind::DEVICE_FATAL.0,
    ADV_EVENT_PORT_ACTIVE = EventKind::PORT_ACTIVE.0,
    ADV_EVENT_PORT_ERROR = EventKind::PORT_ERROR.0,
    ADV_EVENT_SRQ_ERROR = EventKind::SRQ_ERROR.0,
    ADV_EVENT_SRQ_LIMIT = EventKind::SRQ_LIMIT.0,
    ADV_EVENT_LAST_RECEIVE = EventKind::LAST_RECEIVE.0,
    ADV_DEVICE_UDP = DeviceKind::Udp as u32,
    ADV_DEVICE_XDP = DeviceKind::Xdp as u32,
    ADV_DEVICE_SHM = DeviceKind::Shm as u32,
    ADV_DEVICE_VERBS = DeviceKind::Verbs as u32,
    ADV_LINK_ROCE_V2 = LinkLayer::RoceV2 as u32,
    ADV_LINK_ROCE_V1 = LinkLayer::RoceV1 as u32,
    ADV_LINK_INFINIBAND = LinkLayer::InfiniBand as u32,
    ADV_LINK_IWARP = LinkLayer::Iwarp as u32,
    ADV_LINK_SHARED_MEMORY = LinkLayer::SharedMemory as u32,
    ADV_CAP_ATOMICS = Capabilities::ATOMICS.bits(),
    ADV_CAP_IMMEDIATE = Capabilities::IMMEDIATE.bits(),
    ADV_CAP_UC = Capabilities::UC.bits(),
    ADV_CAP_UD = Capabilities::UD.bits(),
    ADV_CAP_SRQ = Capabilities::SRQ.bits(),
    ADV_CAP_ENDPOINTS = Capabilities::ENDPOINTS.bits(),
    ADV_CAP_CONNECTION_MANAGER = Capabilities::CONNECTION_MANAGER.bits(),
    ADV_CAP_COUNTERS = Capabilities::COUNTERS.bits(),
    ADV_CAP_WINDOWS = Capabilities::WINDOWS.bits(),
    ADV_CAP_ATOMIC_WRITE = Capabilities::ATOMIC_WRITE.bits(),
    ADV_PAGES_PLAIN = Pages::Plain as u32,
    ADV_PAGES_TRANSPARENT_HUGE = Pages::TransparentHuge as u32,
    ADV_PAGES_HUGETLB = Pages::Hugetlb as u32,
}
