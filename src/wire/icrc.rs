//! The invariant CRC: CRC-32 over a packet and its IP and UDP headers, with the fields that routers change
//! masked to ones (InfiniBand specification, annex A17.3.3).
//!
//! It covers the IPv4 ID, which a UDP socket neither chooses nor reports. CRC is linear, so [`Seed::with_id`]
//! applies an ID without hashing the headers again, and [`solve_id`] finds the one that explains a mismatch.

use core::net::{IpAddr, SocketAddr};

use crc32fast::Hasher;

use super::{ICRC_LEN, MAX_HEADERS_LEN};

/// The BTH byte that holds FECN and BECN, which switches may set.
const VARIANT_BTH_BYTE: usize = 4;
/// Bytes from the IPv4 ID to the end of the UDP header.
const ID_TO_BTH: usize = 24;
const MAX_PACKET_LEN: usize = MAX_HEADERS_LEN + 4096 + ICRC_LEN;
const POLYNOMIAL: u32 = 0xedb8_8320;
/// The polynomial 1, in CRC-32's reflected bit order.
const ONE: u32 = 1 << 31;

/// The CRC of everything before the BTH. It depends on addresses, ports, length and the IPv4 ID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seed(u32);

impl Seed {
    /// From a packet's IPv4 or IPv6 header and the UDP header after it. `None` if their length is impossible.
    pub fn of_headers(ip_and_udp: &[u8]) -> Option<Self> {
        // Eight bytes of ones stand in for InfiniBand's local route header.
        let mut buffer = [0xff; 8 + 60 + 8];
        let masked = buffer.get_mut(..8 + ip_and_udp.len()).filter(|_| ip_and_udp.len() >= 28)?;
        let headers = &mut masked[8..];
        headers.copy_from_slice(ip_and_udp);
        let udp_checksum = headers.len() - 2;
        headers[udp_checksum..].fill(0xff);
        if headers[0] >> 4 == 4 {
            // Type of service, time to live and checksum.
            [headers[1], headers[8], headers[10], headers[11]] = [0xff; 4];
        } else {
            // Traffic class, flow label and hop limit.
            headers[0] |= 0x0f;
            [headers[1], headers[2], headers[3], headers[7]] = [0xff; 4];
        }
        Some(Self(crc32fast::hash(masked)))
    }

    /// For a packet of `packet_len` bytes (BTH to ICRC) with plain headers: on IPv4, ID 0 and Don't Fragment.
    pub fn of_datagram(source: SocketAddr, destination: SocketAddr, packet_len: usize) -> Self {
        let (headers, length) = super::ip::headers(source, destination, 0, 0, packet_len);
        Self::of_headers(&headers[..length]).unwrap_or_default()
    }

    /// Turns the seed of an IPv4 packet with ID 0 and no options into that of the same packet with `id`.
    #[inline]
    pub fn with_id(self, id: u16) -> Self {
        let [high, low] = id.to_be_bytes();
        Self(self.0 ^ ID_EFFECT[0][usize::from(high)] ^ ID_EFFECT[1][usize::from(low)])
    }
}

/// Remembers the last [`Seed::of_datagram`], since a burst's packets nearly all share one.
#[derive(Clone, Copy, Debug)]
pub struct SeedCache {
    key: (IpAddr, u16, usize),
    seed: Seed,
}

impl Default for SeedCache {
    fn default() -> Self {
        Self { key: (IpAddr::from([0; 4]), 0, 0), seed: Seed(0) }
    }
}

impl SeedCache {
    /// The seed for this peer and length, from `compute` unless it was the last one asked for.
    #[inline]
    pub fn get(&mut self, peer: SocketAddr, packet_len: usize, compute: impl FnOnce() -> Seed) -> Seed {
        let key = (peer.ip(), peer.port(), packet_len);
        if self.key != key {
            *self = Self { key, seed: compute() };
        }
        self.seed
    }
}

/// Hashes in one pass over the bytes as they are: the masking of the BTH is folded into the seed.
#[inline]
fn compute(seed: Seed, covered: &[u8]) -> u32 {
    let mut hasher =
        Hasher::new_with_initial(seed.0 ^ MASKING_EFFECT[usize::from(!covered[VARIANT_BTH_BYTE])]);
    hasher.update(covered);
    hasher.finalize()
}

/// Fills in the last four bytes of `packet`, which starts at the BTH.
///
/// # Panics
/// If `packet` is too short for a BTH and an ICRC.
#[inline]
pub fn seal(seed: Seed, packet: &mut [u8]) {
    let (covered, icrc) = packet.split_at_mut(packet.len() - ICRC_LEN);
    icrc.copy_from_slice(&compute(seed, covered).to_le_bytes());
}

/// How the ICRC that ends `packet` differs from the right one: 0 if it is right, `None` if there is no room for
/// one.
#[inline]
pub fn mismatch(seed: Seed, packet: &[u8]) -> Option<u32> {
    let (covered, icrc) = packet.split_last_chunk()?;
    (covered.len() >= super::BTH_LEN).then(|| compute(seed, covered) ^ u32::from_le_bytes(*icrc))
}

/// The change of IPv4 ID (as an XOR) that explains a [`mismatch`], if one does.
///
/// One in 2^16 corrupted packets has such an explanation, where one in 2^32 passes a plain check.
pub fn solve_id(mismatch: u32, packet_len: usize) -> Option<u16> {
    let distance = (ID_TO_BTH + packet_len).checked_sub(ICRC_LEN).filter(|bytes| bytes % 4 == 0)?;
    let [high, low, 0, 0] = multiply(mismatch, *REWIND_WORDS.get(distance / 4)?).to_le_bytes() else {
        return None;
    };
    Some(u16::from_be_bytes([high, low]))
}

const fn times_x(value: u32) -> u32 {
    value >> 1 ^ POLYNOMIAL & (value & 1).wrapping_neg()
}

const fn over_x(value: u32) -> u32 {
    if value & ONE == 0 { value << 1 } else { (value ^ POLYNOMIAL) << 1 | 1 }
}

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let (mut product, mut bit) = (0, 0);
    while bit < 32 {
        product ^= right & (left >> 31).wrapping_neg();
        (left, right, bit) = (left << 1, times_x(right), bit + 1);
    }
    product
}

/// What each value of the ID's two bytes does to a seed.
static ID_EFFECT: [[u32; 256]; 2] = {
    let (mut to_bth, mut bit) = (ONE, 0);
    while bit < 8 * ID_TO_BTH {
        (to_bth, bit) = (times_x(to_bth), bit + 1);
    }
    let (mut table, mut byte) = ([[0; 256]; 2], 0);
    while byte < 256 {
        table[0][byte] = multiply(byte as u32, to_bth);
        table[1][byte] = multiply((byte as u32) << 8, to_bth);
        byte += 1;
    }
    table
};

/// The change of seed that stands for each change of the BTH's variant byte, one word further on.
static MASKING_EFFECT: [u32; 256] = {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < 256 {
        table[byte] = multiply(byte as u32, REWIND_WORDS[VARIANT_BTH_BYTE / 4]);
        byte += 1;
    }
    table
};

/// Entry n is x^(-32 n): multiplying by it undoes the hashing of n words.
static REWIND_WORDS: [u32; (ID_TO_BTH + MAX_PACKET_LEN) / 4] = {
    let (mut table, mut power, mut bit) = ([0; _], ONE, 0);
    while bit < 8 * (ID_TO_BTH + MAX_PACKET_LEN) {
        if bit % 32 == 0 {
            table[bit / 32] = power;
        }
        (power, bit) = (over_x(power), bit + 1);
    }
    table
};

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    fn sealed(id: u16, packet_len: usize) -> (Seed, Vec<u8>) {
        let (from, to) = (([192, 0, 2, 1], 50000).into(), ([192, 0, 2, 2], 4791).into());
        let (mut headers, length) = crate::wire::ip::headers(from, to, 0, 64, packet_len);
        headers[4..6].copy_from_slice(&id.to_be_bytes());
        let mut packet: Vec<u8> = (0..packet_len).map(|i| (i * 7) as u8).collect();
        seal(Seed::of_headers(&headers[..length]).unwrap(), &mut packet);
        (Seed::of_datagram(from, to, packet_len), packet)
    }

    #[test]
    fn an_id_can_be_applied_and_solved_at_every_length() {
        for packet_len in (16..=MAX_PACKET_LEN).step_by(4) {
            let id = (packet_len as u16).wrapping_mul(40503);
            let (seed, packet) = sealed(id, packet_len);
            assert_eq!(mismatch(seed.with_id(id), &packet), Some(0));
            assert_eq!(solve_id(mismatch(seed, &packet).unwrap(), packet_len), Some(id));
        }
    }

    #[test]
    fn switches_may_change_the_variant_byte() {
        let (seed, mut packet) = sealed(0, 80);
        for byte in 0..=255 {
            packet[VARIANT_BTH_BYTE] = byte;
            assert_eq!(mismatch(seed, &packet), Some(0));
        }
    }

    #[test]
    fn a_flipped_bit_is_not_taken_for_an_id() {
        let (seed, mut packet) = sealed(0, 80);
        for bit in (0..80 * 8).filter(|bit| bit / 8 != VARIANT_BTH_BYTE) {
            packet[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(solve_id(mismatch(seed, &packet).unwrap(), 80), None, "bit {bit}");
            packet[bit / 8] ^= 1 << (bit % 8);
        }
    }
}
