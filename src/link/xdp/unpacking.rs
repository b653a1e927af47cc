//! Takes the packets out of received frames, and checks their ICRC.
//!
//! A frame normally holds one. But a virtual link hands a `udp` device's whole GSO batch to generic XDP as one
//! datagram, and does not say how long its segments are. The ICRC of the first one tells.

use std::iter;

use super::MAX_PACKET;
use crate::link::{Arrived, Origin};
use crate::types::Counters;
use crate::wire::channel::DATAGRAM;
use crate::wire::icrc::{self, Seed};
use crate::wire::{BTH_LEN, ICRC_LEN};
use crate::xsk::Envelope;

const MIN_PACKET: usize = BTH_LEN + ICRC_LEN;

/// Public for the fuzzer.
#[derive(Default)]
pub struct Unpacker {
    /// The segment length of the last batch, which the next one probably shares.
    segment: usize,
    /// What it has dropped.
    pub counters: Counters,
}

impl Unpacker {
    /// Passes what `frame` holds to `deliver`.
    #[inline]
    pub fn unpack(&mut self, frame: &[u8], deliver: &mut impl FnMut(&Origin, Arrived<'_>)) {
        let Some((envelope, payload)) =
            Envelope::parse(frame).filter(|(_, payload)| payload.len() >= MIN_PACKET)
        else {
            self.counters.dropped_malformed += 1;
            return;
        };
        let Envelope { source, traffic_class, hop_limit, source_mac, .. } = envelope;
        let origin = Origin {
            source,
            traffic_class,
            hop_limit,
            next_hop: super::framing::next_hop(source_mac),
            destination: None,
        };
        let (headers, packet) = (&frame[envelope.ip_at()..payload.start], &frame[payload]);
        if packet[0] == DATAGRAM {
            deliver(&origin, Arrived::Datagrams(packet));
        } else if packet.len() <= MAX_PACKET
            && Seed::of_headers(headers).is_some_and(|seed| is_sealed(seed, packet))
        {
            deliver(&origin, Arrived::Packet(packet.into()));
        } else {
            let first_id = u16::from_be_bytes([headers[4], headers[5]]);
            self.unpack_batch(&envelope, first_id, packet, &mut |packet| {
                deliver(&origin, Arrived::Packet(packet.into()))
            });
        }
    }

    #[cold]
    fn unpack_batch(
        &mut self,
        envelope: &Envelope,
        first_id: u16,
        batch: &[u8],
        deliver: &mut dyn FnMut(&[u8]),
    ) {
        let is_right = |index: usize, packet: &[u8]| {
            let seed = Seed::of_datagram(envelope.source, envelope.destination, packet.len());
            // Segmentation would have counted the IPv4 ID up.
            let id = if envelope.source.is_ipv4() { first_id.wrapping_add(index as u16) } else { 0 };
            is_sealed(seed.with_id(id), packet)
        };
        // Every BTH of a batch has version 0 and the same P_Key, which rules out nearly all lengths unhashed.
        let starts_packet = |&at: &usize| {
            batch
                .get(at..at + MIN_PACKET)
                .is_some_and(|next| next[1] & 0x0f == 0 && next[2..4] == batch[2..4])
        };
        let lengths = iter::once(self.segment).chain((MIN_PACKET..=MAX_PACKET).step_by(4));
        let Some(segment) = lengths.filter(starts_packet).find(|&length| is_right(0, &batch[..length]))
        else {
            self.counters.dropped_bad_icrc += 1;
            return;
        };
        self.segment = segment;
        for (index, packet) in batch.chunks(segment).enumerate() {
            if index == 0 || is_right(index, packet) {
                deliver(packet);
            } else {
                self.counters.dropped_bad_icrc += 1;
            }
        }
    }
}

#[inline]
fn is_sealed(seed: Seed, packet: &[u8]) -> bool {
    icrc::mismatch(seed, packet) == Some(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A frame as a `udp` device's batch reaches generic XDP. The payloads look like BTHs throughout.
    fn batch(lengths: &[usize]) -> Vec<u8> {
        let (from, to) = (([192, 0, 2, 1], 4791).into(), ([192, 0, 2, 2], 4791).into());
        let envelope = Envelope::new([2; 6], [4; 6], from, to);
        let mut frame = vec![0; envelope.headers_len()];
        for (id, &length) in (0..).zip(lengths) {
            let mut packet = [4, 0, 0xff, 0xff].repeat(length / 4);
            icrc::seal(Seed::of_datagram(from, to, length).with_id(id), &mut packet);
            frame.extend(packet);
        }
        envelope.write(&mut frame);
        frame
    }

    fn lengths_in(unpacker: &mut Unpacker, frame: &[u8]) -> Vec<usize> {
        let mut lengths = Vec::new();
        unpacker.unpack(frame, &mut |_, arrived| {
            if let Arrived::Packet(packet) = arrived {
                lengths.push(packet.len())
            }
        });
        lengths
    }

    #[test]
    fn a_batch_is_cut_where_its_sender_meant() {
        let mut unpacker = Unpacker::default();
        for lengths in [&[80][..], &[80, 20], &[80; 128], &[16, 16], &[4112, 4112, 100], &[MAX_PACKET; 15]] {
            assert_eq!(lengths_in(&mut unpacker, &batch(lengths)), lengths);
        }
        assert_eq!(unpacker.counters, Counters::default());
    }

    #[test]
    fn damage_loses_its_packet_and_is_counted() {
        let mut unpacker = Unpacker::default();
        for (lengths, at, left) in
            [(&[80][..], 70, 0), (&[80], 19, 0), (&[80, 80, 20], 150, 2), (&[80, 80], 70, 0)]
        {
            let mut frame = batch(lengths);
            frame[at] ^= 1;
            assert_eq!(lengths_in(&mut unpacker, &frame).len(), left);
        }
        assert!(lengths_in(&mut unpacker, &batch(&[])).is_empty());
        assert_eq!((unpacker.counters.dropped_bad_icrc, unpacker.counters.dropped_malformed), (4, 1));
    }
}
