//! The headers around a datagram in a raw frame.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::net::SocketAddr;

use super::call::{guard, guard_int, guard_or};
use super::growable::known_bits;
use super::pointers::{array, array_out, required};
use crate::error::{Error, Result};
use crate::types::Gid;
use crate::xsk::Envelope;

/// For adv_xsk_write_headers(): compute the UDP checksum too, which is otherwise left out as zero.
pub const ADV_XSK_CHECKSUM: u32 = 1;

/// Everything that addresses a UDP datagram on Ethernet. Numbers are in host byte order.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct adv_xsk_envelope {
    /// The sender's IP address. An IPv4 one is written as ::ffff:a.b.c.d.
    pub source: Gid,
    /// The receiver's, in the same address family.
    pub destination: Gid,
    /// The sender's MAC address, or the last router's.
    pub source_mac: [u8; 6],
    /// The receiver's, or the next router's.
    pub destination_mac: [u8; 6],
    /// The sender's UDP port.
    pub source_port: u16,
    /// The receiver's.
    pub destination_port: u16,
    /// The 802.1Q tag's priority and VLAN ID, or 0 for no tag.
    pub vlan: u16,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// The time to live.
    pub hop_limit: u8,
    /// Must be zero.
    pub reserved: [u32; 3],
}

impl From<Envelope> for adv_xsk_envelope {
    fn from(envelope: Envelope) -> Self {
        Self {
            source: envelope.source.ip().into(),
            destination: envelope.destination.ip().into(),
            source_mac: envelope.source_mac,
            destination_mac: envelope.destination_mac,
            source_port: envelope.source.port(),
            destination_port: envelope.destination.port(),
            vlan: envelope.vlan.unwrap_or(0),
            traffic_class: envelope.traffic_class,
            hop_limit: envelope.hop_limit,
            reserved: [0; 3],
        }
    }
}

pub(super) fn read_envelope(given: Option<&adv_xsk_envelope>, name: &str) -> Result<Envelope> {
    let given = required(given, name)?;
    known_bits(given.reserved.iter().fold(0, |all, word| all | word), 0, "adv_xsk_envelope.reserved")?;
    Ok(Envelope {
        source_mac: given.source_mac,
        destination_mac: given.destination_mac,
        vlan: Some(given.vlan).filter(|&tag| tag != 0),
        source: SocketAddr::new(given.source.ip(), given.source_port),
        destination: SocketAddr::new(given.destination.ip(), given.destination_port),
        traffic_class: given.traffic_class,
        hop_limit: given.hop_limit,
    })
}

/// The bytes in front of the payload, in a frame with this envelope.
#[unsafe(no_mangle)]
pub extern "C" fn adv_xsk_headers_length(envelope: Option<&adv_xsk_envelope>) -> usize {
    guard_or(0, || Ok(read_envelope(envelope, "envelope")?.headers_len()))
}

/// Writes the headers of a datagram that fills the rest of `frame`. `flags` is 0, or ADV_XSK_CHECKSUM once the
/// payload is in place. Fails with -EMSGSIZE if `length` is less than the headers or more than a datagram has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_xsk_write_headers(
    envelope: Option<&adv_xsk_envelope>,
    frame: *mut u8,
    length: usize,
    flags: u32,
) -> c_int {
    guard(|| {
        let envelope = read_envelope(envelope, "envelope")?;
        known_bits(flags, ADV_XSK_CHECKSUM, "`flags`")?;
        if !envelope.frame_lengths().contains(&length) {
            return Err(Error::new(
                libc::EMSGSIZE,
                "`length` must hold the headers and at most one datagram",
            ));
        }
        // SAFETY: the caller's frame has that many bytes, and the payload among them is written.
        let frame = unsafe { &mut *(std::ptr::from_mut(array_out(frame, length, "frame")?) as *mut [u8]) };
        envelope.write(frame);
        if flags & ADV_XSK_CHECKSUM != 0 {
            envelope.write_checksum(frame);
        }
        Ok(())
    })
}

/// Reads a frame's envelope, points `payload` into the frame, and returns the payload's length.
/// Fails with -EBADMSG unless it holds a whole UDP datagram. Checksums are not checked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_xsk_parse(
    frame: *const u8,
    length: usize,
    envelope: Option<&mut MaybeUninit<adv_xsk_envelope>>,
    payload: Option<&mut MaybeUninit<*const u8>>,
) -> c_int {
    guard_int(|| {
        // SAFETY: the caller's frame has that many bytes.
        let frame = unsafe { array(frame, length, "frame") }?;
        let (envelope, payload) = (required(envelope, "envelope")?, required(payload, "payload")?);
        let (found, range) = Envelope::parse(frame)
            .ok_or_else(|| Error::new(libc::EBADMSG, "the frame holds no whole UDP datagram"))?;
        envelope.write(found.into());
        payload.write(frame[range.start..].as_ptr());
        Ok(range.len() as c_int)
    })
}
