//! Work requests, laid out as C sees them.

use core::ffi::c_void;
use core::ptr;

use static_assertions::const_assert_eq;

use super::Access;

/// One piece of a scatter/gather list. It has the layout of `struct ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// Where the piece starts.
    pub address: u64,
    /// Its length in bytes.
    pub length: u32,
    /// The local key of the region that holds it. Inline sends ignore it.
    pub lkey: u32,
}

codes! {
    /// What a send request does. The numbers are those of `enum ibv_wr_opcode`.
    Op {
        /// Writes to the peer's memory.
        WRITE = 0,
        /// Writes to the peer's memory, and completes one of its receives with the immediate data.
        WRITE_WITH_IMMEDIATE = 1,
        /// Fills the peer's next receive.
        SEND = 2,
        /// Fills the peer's next receive, and passes it the immediate data.
        SEND_WITH_IMMEDIATE = 3,
        /// Reads the peer's memory.
        READ = 4,
        /// Replaces 8 bytes of the peer's memory if they equal `compare`, and fetches what they were.
        COMPARE_SWAP = 5,
        /// Adds to 8 bytes of the peer's memory, and fetches what they were.
        FETCH_ADD = 6,
        /// Closes this side's type 2 window whose key is `remote_key`.
        LOCAL_INVALIDATE = 7,
        /// Opens part of a region to the peer through a window. [`SendRequest::bind`] makes such a request.
        BIND_WINDOW = 8,
        /// A SEND that also closes the peer's type 2 window whose key is `remote_key`.
        SEND_WITH_INVALIDATE = 9,
        /// Stores `operand` in 8 aligned bytes of the peer's memory at once, after all earlier WRITEs. It has no list.
        ATOMIC_WRITE = 15,
    }
}

impl Op {
    /// Whether the peer answers with data: READ and the atomics.
    #[inline]
    pub const fn fetches(self) -> bool {
        matches!(self, Self::READ | Self::COMPARE_SWAP | Self::FETCH_ADD)
    }

    /// Whether only a response of its own completes it. Each such request counts toward the read depth.
    #[inline]
    pub(crate) const fn needs_response(self) -> bool {
        self.fetches() || matches!(self, Self::ATOMIC_WRITE)
    }

    /// Whether it sends no packet.
    #[inline]
    pub(crate) const fn is_local(self) -> bool {
        matches!(self, Self::LOCAL_INVALIDATE | Self::BIND_WINDOW | Self::FAILURE)
    }

    /// Stands in the send queue for a request that is to fail, with the status in `operand`.
    pub(crate) const FAILURE: Self = Self(u32::MAX);

    /// Whether it is compare-and-swap or fetch-and-add.
    #[inline]
    pub const fn is_atomic(self) -> bool {
        matches!(self, Self::COMPARE_SWAP | Self::FETCH_ADD)
    }

    /// Whether it is a SEND of any kind.
    #[inline]
    pub const fn is_send(self) -> bool {
        matches!(self, Self::SEND | Self::SEND_WITH_IMMEDIATE | Self::SEND_WITH_INVALIDATE)
    }

    /// Whether it carries immediate data.
    #[inline]
    pub const fn has_immediate(self) -> bool {
        matches!(self, Self::SEND_WITH_IMMEDIATE | Self::WRITE_WITH_IMMEDIATE)
    }
}

bitflags::bitflags! {
    /// Options of a send request. The bits are those of `enum ibv_send_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct SendFlags: u32 {
        /// Start only after all earlier READs and atomics have completed.
        const FENCE = 1;
        /// Report success with a completion. Failure is always reported.
        const SIGNALED = 2;
        /// Wake a receiver that waits for solicited completions.
        const SOLICITED = 4;
        /// Copy the data while posting: it needs no region, and its buffer is free at once.
        const INLINE = 8;
    }
}

/// A request for the send queue.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SendRequest {
    /// Any value. It comes back in the completion.
    pub id: u64,
    /// The local memory. The list itself is copied while posting.
    pub sges: *const Sge,
    /// Entries in `sges`.
    pub sge_count: u32,
    /// What to do.
    pub op: Op,
    /// Options.
    pub flags: SendFlags,
    /// Immediate data, in host byte order.
    pub immediate: u32,
    /// WRITE, READ and atomics: the address in the peer's region.
    pub remote_address: u64,
    /// WRITE, READ and atomics: the key of the peer's region. UD: the peer's Q_Key. Invalidating: the window's key.
    pub remote_key: u32,
    /// UD: the peer's queue pair number.
    pub remote_qpn: u32,
    /// Atomics: the value to add, swap in or write.
    pub operand: u64,
    /// Compare-and-swap: the value to expect.
    pub compare: u64,
    /// UD: the way to the peer, from `AddressHandle::as_ptr`.
    pub address_handle: *const c_void,
}

impl SendRequest {
    /// An unsignalled request on `sges`, with every other field zero.
    #[inline]
    pub const fn new(id: u64, op: Op, sges: &[Sge]) -> Self {
        Self {
            id,
            sges: sges.as_ptr(),
            sge_count: sges.len() as u32,
            op,
            flags: SendFlags::empty(),
            immediate: 0,
            remote_address: 0,
            remote_key: 0,
            remote_qpn: 0,
            operand: 0,
            compare: 0,
            address_handle: ptr::null(),
        }
    }
}

/// What a window is bound to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Binding {
    /// The local key of a region with `WINDOW_BIND`.
    pub region: u32,
    /// What that region calls the window's first byte.
    pub address: u64,
    /// Bytes in the window. 0 closes a window of type 1.
    pub length: u64,
    /// What peers may do, whatever the region's own remote rights. Writing needs a region with `LOCAL_WRITE`.
    pub access: Access,
    /// Peers call the first byte 0, and not `address`. For type 2 only.
    pub zero_based: bool,
}

/// `IBV_ACCESS_ZERO_BASED`.
const ZERO_BASED: u64 = 1 << 5;

impl SendRequest {
    /// An unsignalled request that binds a window, and gives it the new `key`. Only the key's low byte may change.
    pub const fn bind(id: u64, key: u32, to: &Binding) -> Self {
        Self {
            remote_key: key,
            immediate: to.region,
            remote_address: to.address,
            operand: to.length,
            compare: to.access.bits() as u64 | if to.zero_based { ZERO_BASED } else { 0 },
            ..Self::new(id, Op::BIND_WINDOW, &[])
        }
    }
}

impl Binding {
    /// Undoes [`SendRequest::bind`], from the fields of the same names.
    pub(crate) fn unpack(immediate: u32, remote_address: u64, operand: u64, compare: u64) -> Self {
        let (access, zero_based) = (Access::from_bits_truncate(compare as u32), compare & ZERO_BASED != 0);
        Self { region: immediate, address: remote_address, length: operand, access, zero_based }
    }
}

/// A request for a receive queue.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RecvRequest {
    /// Any value. It comes back in the completion.
    pub id: u64,
    /// Where the message goes. The list itself is copied while posting.
    pub sges: *const Sge,
    /// Entries in `sges`.
    pub sge_count: u32,
    /// Must be zero.
    pub reserved: u32,
}

impl RecvRequest {
    /// A receive into `sges`.
    #[inline]
    pub const fn new(id: u64, sges: &[Sge]) -> Self {
        Self { id, sges: sges.as_ptr(), sge_count: sges.len() as u32, reserved: 0 }
    }
}

const_assert_eq!(size_of::<Sge>(), 16);
#[cfg(target_pointer_width = "64")]
const_assert_eq!(size_of::<SendRequest>(), 72);
#[cfg(target_pointer_width = "64")]
const_assert_eq!(size_of::<RecvRequest>(), 24);
