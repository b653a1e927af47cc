//! Queue pair numbers: two marker bits, the device's port slot, and an index into its table.

use crate::wire::ports;

const INDEX_BITS: u32 = 14;
/// NICs and Soft-RoCE number from the bottom, so these bits hint at an adverb queue pair.
const MARKER: u32 = 0xc0_0000;

/// Entries in a device's table.
pub const TABLE_LEN: u32 = 1 << INDEX_BITS;
/// The connection manager's queue pair, which has this number on every device.
pub const MANAGEMENT: u32 = 1;
/// What datagrams for a group are addressed to.
pub const MULTICAST: u32 = 0xff_ffff;
/// The indices of ordinary queue pairs. The last is left out, for [`MULTICAST`].
pub const ORDINARY: core::ops::Range<u32> = 2..TABLE_LEN - 1;

/// The number of the queue pair at `index` of the device on `port`.
pub fn qpn(port: u16, index: u32) -> u32 {
    match ports::slot_of(port) {
        Some(slot) => MARKER | u32::from(slot) << INDEX_BITS | index,
        None => index,
    }
}

#[inline]
pub fn index_of(qpn: u32) -> u32 {
    qpn % TABLE_LEN
}

/// The port of the adverb device that gave out this number, if it looks like one's.
#[inline]
pub fn port_of(qpn: u32) -> Option<u16> {
    let slot = (qpn >> INDEX_BITS) as u8;
    (qpn & MARKER == MARKER && slot < ports::SLOTS).then(|| ports::port_of(slot))
}
