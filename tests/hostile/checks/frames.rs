//! The `xdp` link's receive path, from an Ethernet frame to the packets that the engine gets.

use std::net::SocketAddr;

use adverb::link::{Arrived, Unpacker};
use adverb::wire::icrc::{self, Seed};
use adverb::xsk::Envelope;

use super::choices::Choices;

/// Unpacks frames that hold a batch of packets each, some of them damaged. Returns how many packets came out.
pub fn run(bytes: &[u8]) -> usize {
    let (mut choices, mut unpacker) = (Choices(bytes), Unpacker::default());
    let mut total = unpack(&mut unpacker, bytes).len();
    while choices.remain() {
        let (whole, sent) = batch(&mut choices);
        let mut frame = whole.clone();
        for _ in 0..choices.pick(&[0, 0, 1, 3]) {
            let within = choices.pick(&[80, usize::MAX]).min(frame.len());
            let at = choices.word() as usize % within;
            match choices.below(8) {
                0 => frame.truncate(at + 1),
                1 => frame.extend(std::iter::repeat_n(choices.byte(), at)),
                _ => frame[at] = choices.byte(),
            }
        }
        let received = unpack(&mut unpacker, &frame);
        assert!(frame != whole || received == sent, "an undamaged batch was cut elsewhere");
        // The ICRC leaves out the fifth byte, which switches may change.
        let was_sent =
            |packet: &Vec<u8>| sent.iter().any(|it| it[..4] == packet[..4] && it[5..] == packet[5..]);
        assert!(received.iter().all(was_sent), "a damaged packet got in");
        total += received.len();
    }
    total
}

/// A frame as a `udp` device's batch reaches generic XDP, and its packets.
fn batch(choices: &mut Choices<'_>) -> (Vec<u8>, Vec<Vec<u8>>) {
    let ends = choices.pick(&[["192.0.2.1:7", "192.0.2.2:4791"], ["[2001:db8::1]:7", "[2001:db8::2]:4791"]]);
    let [from, to]: [SocketAddr; 2] = ends.map(|address| address.parse().unwrap());
    let mut envelope = Envelope::new([2; 6], [4; 6], from, to);
    envelope.vlan = choices.rarely(4).then_some(100);
    let (count, words) = (1 + choices.below(6), 4 + choices.below(256) * choices.pick(&[1, 4]));
    let last_words = words - choices.below(words - 3);
    let packet = |index: usize| {
        let mut packet = [4, 0, 0xff, 0xff].repeat(if index + 1 == count { last_words } else { words });
        packet[8..12].copy_from_slice(&choices.word().to_be_bytes());
        let id = if from.is_ipv4() { index as u16 } else { 0 };
        icrc::seal(Seed::of_datagram(from, to, packet.len()).with_id(id), &mut packet);
        packet
    };
    let packets: Vec<_> = (0..count).map(packet).collect();
    let mut frame = [vec![0; envelope.headers_len()], packets.concat()].concat();
    envelope.write(&mut frame);
    (frame, packets)
}

/// The RoCEv2 packets in `frame`. No frame may vanish uncounted.
fn unpack(unpacker: &mut Unpacker, frame: &[u8]) -> Vec<Vec<u8>> {
    let (before, mut packets, mut is_delivered) = (unpacker.counters, Vec::new(), false);
    unpacker.unpack(frame, &mut |_, arrived| {
        is_delivered = true;
        if let Arrived::Packet(packet) = arrived {
            let mut bytes = vec![0; packet.len()];
            packet.copy_to(&mut bytes);
            packets.push(bytes);
        }
    });
    assert!(is_delivered || unpacker.counters != before);
    packets
}
