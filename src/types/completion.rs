//! How requests end, and events that belong to no request.

use core::fmt;

use static_assertions::const_assert_eq;

codes! {
    /// How a request ended. The numbers are those of `enum ibv_wc_status`.
    Status {
        /// It was carried out.
        SUCCESS = 0,
        /// The message does not fit the local buffers.
        LOCAL_LENGTH = 1,
        /// The request does not suit this queue pair.
        LOCAL_OPERATION = 2,
        /// A local buffer is outside its region, or the region lacks a right.
        LOCAL_PROTECTION = 4,
        /// The queue pair had already failed.
        FLUSHED = 5,
        /// A window could not be bound or invalidated.
        WINDOW = 6,
        /// The peer's answer does not match the request.
        BAD_RESPONSE = 7,
        /// The peer's WRITE with immediate data was refused here.
        LOCAL_ACCESS = 8,
        /// The peer found the request invalid, or its receive too short.
        REMOTE_INVALID_REQUEST = 9,
        /// The peer refused the key, bounds or rights.
        REMOTE_ACCESS = 10,
        /// The peer's receive is wrong, or it failed for a reason of its own.
        REMOTE_OPERATION = 11,
        /// The peer never answered.
        RETRY_EXCEEDED = 12,
        /// The peer never posted a receive.
        RNR_RETRY_EXCEEDED = 13,
        /// The device failed.
        GENERAL = 21,
    }
}

impl Status {
    /// The likely cause and its cure, in a sentence or two.
    pub const fn explanation(self) -> &'static core::ffi::CStr {
        match self {
            Self::SUCCESS => c"success",
            Self::LOCAL_LENGTH => c"the message is longer than the receive buffer: post larger receives (UD needs 40 bytes more than the message)",
            Self::LOCAL_OPERATION => c"the request does not suit this queue pair: check its operation against the queue pair's type and read depth",
            Self::LOCAL_PROTECTION => c"a local buffer is not inside the region that its lkey names, or that region is deregistered, in another protection domain, or lacks LOCAL_WRITE",
            Self::FLUSHED => c"the queue pair was already in the error state, or was disconnected: the first failed completion or the asynchronous event has the cause",
            Self::WINDOW => c"the window cannot be bound or invalidated: check its key and domain, that the range lies in a region with WINDOW_BIND (and LOCAL_WRITE, for writing), that a type 2 window was invalidated since its last bind, and that only type 2 is invalidated",
            Self::BAD_RESPONSE => c"the peer's answer does not match the request: check that both sides use the same path MTU",
            Self::LOCAL_ACCESS => c"the peer wrote outside a region or without the right: check the address and rkey that it was given",
            Self::REMOTE_INVALID_REQUEST => c"the peer found the request invalid: its receive buffer is too short, its queue pair does not allow the operation, an atomic is not 8-byte aligned, or the two sides' path MTUs or read depths differ",
            Self::REMOTE_ACCESS => c"the peer refused access: check the rkey, that address and length lie inside its region, and that the region has the REMOTE_ right for this operation",
            Self::REMOTE_OPERATION => c"the peer could not carry the request out: usually its receive buffer has a bad lkey or lacks LOCAL_WRITE. From Soft-RoCE, it may also be too short",
            Self::RETRY_EXCEEDED => c"the peer never answered: it has exited or failed, it is not connected to this queue pair, a firewall drops its UDP port, or the path MTU is above the network's",
            Self::RNR_RETRY_EXCEEDED => c"the peer had no receive posted: post receives before the sender starts, or set rnr_retry to 7 to wait without limit",
            _ => c"the device reported a failure of its own: see the vendor error and the kernel log",
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (status {} {})", self.explanation().to_string_lossy(), self.0, self.name())
    }
}

codes! {
    /// What completed. The numbers are those of `enum ibv_wc_opcode`.
    CompletionKind {
        /// A SEND.
        SEND = 0,
        /// A WRITE.
        WRITE = 1,
        /// A READ.
        READ = 2,
        /// A compare-and-swap.
        COMPARE_SWAP = 3,
        /// A fetch-and-add.
        FETCH_ADD = 4,
        /// The binding of a window.
        BIND_WINDOW = 5,
        /// The invalidation of one of this side's windows.
        LOCAL_INVALIDATE = 6,
        /// An ATOMIC WRITE.
        ATOMIC_WRITE = 9,
        /// A receive, filled by the peer's SEND.
        RECV = 128,
        /// A receive, used up by the peer's WRITE with immediate data.
        RECV_WRITE = 129,
    }
}

bitflags::bitflags! {
    /// What a receive completion carries. The bits are those of `enum ibv_wc_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct CompletionFlags: u32 {
        /// The buffer's first 40 bytes hold the datagram's network header.
        const GRH = 1;
        /// `immediate` is valid.
        const IMMEDIATE = 2;
        /// The SEND closed the window whose key is in `immediate`.
        const INVALIDATED = 8;
    }
}

/// The end of a request. After a failure only `id`, `status`, `vendor_error` and `qpn` are valid.
///
/// Its first 48 bytes line up with `struct ibv_wc`, so that hardware completions need next to no conversion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Completion {
    /// The request's `id`.
    pub id: u64,
    /// How it ended.
    pub status: Status,
    /// What it was.
    pub kind: CompletionKind,
    /// A hardware vendor's detail on a failure.
    pub vendor_error: u32,
    /// Bytes received or read. For UD this includes the 40 bytes of the GRH.
    pub length: u32,
    /// The sender's immediate data, in host byte order.
    pub immediate: u32,
    /// The local queue pair.
    pub qpn: u32,
    /// UD: the sender's queue pair.
    pub source_qpn: u32,
    /// Which fields are valid.
    pub flags: CompletionFlags,
    /// The P_Key index, on InfiniBand.
    pub pkey_index: u16,
    /// UD: the sender's LID, on InfiniBand.
    pub source_lid: u16,
    /// UD: the service level on InfiniBand. On RoCEv2, 1 if the header is IPv6 and 2 if it is IPv4.
    pub service_level: u8,
    /// UD: the low bits of the destination LID, on InfiniBand.
    pub path_bits: u8,
    /// Unused.
    pub reserved: u16,
    /// Nanoseconds on the library's clock if the queue asked for timestamps, else 0. Taken in software.
    pub timestamp: u64,
}

const_assert_eq!(size_of::<Completion>(), 56);

codes! {
    /// What an asynchronous event reports. The numbers are those of `enum ibv_event_type`.
    EventKind {
        /// A completion queue overflowed. Software devices wait for room instead.
        CQ_ERROR = 0,
        /// A queue pair failed for a local reason.
        QP_FATAL = 1,
        /// A queue pair failed because the peer sent an invalid request.
        QP_INVALID_REQUEST = 2,
        /// A queue pair failed because the peer broke a region's key, bounds or rights.
        QP_ACCESS = 3,
        /// A queue pair that is ready to receive got its first packet.
        ESTABLISHED = 4,
        /// The device failed.
        DEVICE_FATAL = 8,
        /// The port came up.
        PORT_ACTIVE = 9,
        /// The port went down.
        PORT_ERROR = 10,
        /// A shared receive queue failed.
        SRQ_ERROR = 14,
        /// A shared receive queue fell below the limit that it was armed with.
        SRQ_LIMIT = 15,
        /// A failed queue pair will take no more receives from its shared receive queue.
        LAST_RECEIVE = 16,
    }
}

/// Something that happened outside any request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// The queue pair concerned, or 0.
    pub qpn: u32,
    /// The `context` that the queue concerned was created with, or 0.
    pub context: u64,
}
