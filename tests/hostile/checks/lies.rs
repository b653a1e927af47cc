//! Hellos and datagrams that are right, nearly right, or damaged.

use std::net::UdpSocket;

use adverb::wire::channel::{Check, Flags, HELLO_LEN, Hello, HelloFlags};

use super::choices::Choices;
use super::peer::{self, Peer};
use super::rig::Rig;

/// Small steps, the size of the stream's ring, and each side of where numbers and offsets wrap.
const SLIPS: [i32; 14] =
    [1, -1, 2, -2, 12, -12, 255, 256, -256, 16_384, 511 << 14, 1 << 23, i32::MAX, i32::MIN];

fn slip(choices: &mut Choices<'_>, value: &mut u32) {
    *value = value.wrapping_add_signed(choices.pick(&SLIPS));
}

/// A hello that opens a channel on odd terms.
pub fn introduction(rig: &Rig, choices: &mut Choices<'_>) -> Hello {
    Hello {
        grant: choices.pick(&[64, 64, 0, 1, u16::MAX]),
        largest: choices.pick(&[1472, 1472, 0, 293, 9000, u16::MAX]),
        channel: choices.pick(&[0, 0xff_ffff]),
        device: choices.rarely(16).into(),
        ..peer::introduction(rig, &rig.peer)
    }
}

/// Sends a hello from `socket` that is much like `right`.
pub fn send_hello(rig: &Rig, socket: &UdpSocket, right: Hello, choices: &mut Choices<'_>) {
    let flags = [HelloFlags::empty(), HelloFlags::ANSWER, HelloFlags::from_bits_truncate(choices.byte())];
    let hello = Hello {
        flags: choices.pick(&flags),
        token: choices.pick(&[right.token, right.token, 0, !right.token]),
        echo: choices.pick(&[right.echo, right.echo, 0, right.echo ^ 1 << 63]),
        length: choices.pick(&[HELLO_LEN as u16, HELLO_LEN as u16, 64, 1472]),
        answered: choices.pick(&[0, 60, 288, 292, 294, 1472, 9000, 65_400, u16::MAX]),
        ..right
    };
    let mut packet = rig.hello(socket, &hello);
    if choices.rarely(8) {
        choices.damage(&mut packet);
        rig.seal(socket, &mut packet);
    }
    rig.hand_over(socket, &packet);
}

/// A datagram with a part of the peer's stream, cut anywhere, and checked with `token`. Its account of what has arrived
/// may be false. Returns too whether it may put other bytes in the stream than the peer wrote there.
pub fn datagram(peer: &mut Peer, token: u64, choices: &mut Choices<'_>) -> (Vec<u8>, bool) {
    let (end, anywhere) = (peer.stream.len(), choices.word() as usize);
    let start = choices.pick(&[peer.acked, peer.acked, peer.acked, anywhere % (end + 1), end]);
    let some = usize::from(choices.byte());
    let length = choices.pick(&[20_000, 20_000, 1, some]).min(end - start);
    let ((mut header, mut sack), mut is_garbled) = (peer.header(start), false);
    while choices.rarely(2) {
        match choices.below(10) {
            0 | 1 => slip(choices, &mut header.ack.offset),
            2 => header.ack.offset = choices.pick(&[0, header.ack.offset / 2]),
            3 => slip(choices, &mut header.ack.number),
            4 => slip(choices, &mut header.number),
            5 => {
                (header.flags, sack) =
                    (header.flags | Flags::SACK, [u64::from(choices.word()) * 0x1_0000_0001; 4])
            }
            6 => header.flags = Flags::from_bits_truncate(choices.byte()),
            7 => header.ack.grant = choices.pick(&[0, 1, u16::MAX]),
            8 => {
                [header.ack.marks, header.ack.needless] = [choices.byte(), choices.byte()];
                header.ack.delay = choices.pick(&[1, u16::MAX]);
            }
            _ if choices.rarely(2) => slip(choices, &mut header.channel),
            _ => {
                slip(choices, &mut header.offset);
                is_garbled = true;
            }
        }
    }
    let mut datagram = peer::datagram(header, &sack, &peer.stream[start..][..length], token);
    if choices.rarely(16) {
        choices.damage(&mut datagram);
        if datagram.len() >= 4 && choices.rarely(2) {
            Check::new(token).seal(&mut datagram);
            is_garbled = true;
        }
    }
    (datagram, is_garbled)
}
