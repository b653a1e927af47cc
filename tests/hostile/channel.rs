//! Named faults on the channel. Each spoils at most the channel that it came by.

use std::time::{Duration, Instant};

use adverb::wire::channel::{Frame, Hello, HelloFlags};
use adverb::wire::{Headers, Opcode, Reth};
use adverb::{QpState, QpType, QueuePair, Request, Source, Wire};

use crate::checks::peer::{self, Peer};
use crate::checks::rig::{self, PATIENCE, PEER_PSN, Place, Rig, Wires};

fn connected() -> (Rig, QueuePair, Peer) {
    let mut rig = Rig::open(Wires::Channel);
    let qp = rig.connect(QpType::Rc);
    let peer = Peer::open(&rig);
    assert_eq!(qp.wire(), Ok(Some(Wire::Channel)));
    (rig, qp, peer)
}

/// A right WRITE of eight bytes to the start of the open region.
fn write(rig: &Rig, qp: &QueuePair) -> Headers {
    let (mut headers, remote) =
        (Headers::new(Opcode::new(10).unwrap(), qp.qpn(), PEER_PSN), rig.remote(Place::Open));
    headers.reth = Reth { address: remote.address, rkey: remote.key, length: 8 };
    headers
}

fn is_written(rig: &Rig) -> bool {
    rig.memory.to_vec(Place::Open.range())[..8] == [2; 8]
}

#[test]
fn a_frame_is_executed_when_its_last_byte_has_come() {
    let (rig, qp, mut peer) = connected();
    peer.append(&write(&rig, &qp), &[2; 8]);
    let end = peer.stream.len();
    for at in (0..end).step_by(2).chain((1..end).step_by(2).rev()) {
        assert!(!is_written(&rig));
        rig.hand_over(&rig.peer, &peer.datagram(at..at + 1));
    }
    assert!(is_written(&rig));
}

#[test]
fn a_datagram_with_any_two_bits_flipped_is_dropped() {
    let (rig, qp, mut peer) = connected();
    peer.append(&write(&rig, &qp), &[2; 8]);
    let right = peer.datagram(0..peer.stream.len());
    let bits = 8 * right.len();
    for (first, second) in (0..bits).flat_map(|bit| [1, 8, 16, 77].map(|apart| (bit, (bit + apart) % bits))) {
        let mut damaged = right.clone();
        [first, second].into_iter().for_each(|bit| damaged[bit / 8] ^= 1 << (bit % 8));
        rig.hand_over(&rig.peer, &damaged);
    }
    assert_eq!(qp.counters().unwrap().packets_received, 0);
    rig.hand_over(&rig.peer, &right);
    assert!(is_written(&rig));
}

#[test]
fn a_stream_that_makes_no_sense_starts_afresh_and_loses_no_request() {
    let (rig, mut qp, mut peer) = connected();
    qp.post_send(&[Request::send(Source::inline(b"again"))]).unwrap();
    peer.stream.push(0x1f);
    assert_eq!(peer.flush(&rig)[0].1, b"again");
    assert!(peer.is_reset && rig.counters().dropped_malformed == 1);
    assert_eq!(Peer::open(&rig).flush(&rig)[0].1, b"again");
    assert_eq!(qp.state(), Ok(QpState::ReadyToSend));
}

#[test]
fn the_datagrams_and_hellos_of_an_earlier_channel_change_nothing() {
    let (rig, qp, mut earlier) = connected();
    earlier.append(&write(&rig, &qp), &[2; 8]);
    let mut peer = Peer::open(&rig);
    rig.hand_over(&rig.peer, &earlier.datagram(0..earlier.stream.len()));
    for flags in [HelloFlags::empty(), HelloFlags::ANSWER, HelloFlags::ABSENT] {
        rig.hand_over(&rig.peer, &rig.hello(&rig.peer, &Hello { flags, ..earlier.ours }));
    }
    assert!(!is_written(&rig));
    peer.stream = earlier.stream;
    peer.flush(&rig);
    assert!(is_written(&rig));
}

#[test]
fn roce_does_not_reach_a_queue_pair_that_has_a_channel() {
    let (rig, qp, _peer) = connected();
    let mut packet = rig::packet(&write(&rig, &qp), 8);
    rig.seal(&rig.peer, &mut packet);
    assert!(rig.deliver(&rig.peer, &packet).contains(&"dropped_wrong_source"));
    assert!(!is_written(&rig) && qp.wire() == Ok(Some(Wire::Channel)));
}

#[test]
fn one_peer_neither_reaches_nor_closes_the_queue_pair_of_another() {
    let (rig, qp, mut peer) = connected();
    let _its_own = rig.connect_to(&rig.stranger, QpType::Rc);
    let mut other = Peer::open_as(&rig, &rig.stranger, peer::introduction(&rig, &rig.stranger));
    other.append(&write(&rig, &qp), &[2; 8]);
    assert_eq!(other.flush(&rig), [(Frame::Closed(qp.qpn()), vec![])]);
    // The same refusal is still unsent when this channel breaks.
    other.append(&write(&rig, &qp), &[2; 8]);
    other.stream.push(0x1f);
    other.flush(&rig);
    assert!(other.is_reset && !is_written(&rig));
    assert_eq!(peer.flush(&rig), []);
}

#[test]
fn a_hello_in_the_name_of_a_roce_peer_does_not_cut_it_off() {
    for pause in [Duration::ZERO, Duration::from_millis(20)] {
        let mut rig = Rig::open(Wires::Fallback);
        let mut qp = rig.connect(QpType::Rc);
        assert!(rig.cq.wait(pause).is_err());
        let forged = rig.hello(&rig.neighbour, &peer::introduction(&rig, &rig.peer));
        rig.hand_over(&rig.neighbour, &forged);
        qp.post_send(&[Request::send(Source::inline(b"plain"))]).unwrap();
        let deadline = Instant::now() + PATIENCE;
        while !rig.answers().iter().any(|(_, payload)| payload == b"plain") {
            assert!(Instant::now() < deadline, "the request waits for a channel");
            rig.hand_over(&rig.neighbour, &forged);
            assert!(rig.cq.wait(Duration::from_millis(2)).is_err());
        }
    }
}

#[test]
fn a_peer_that_leaves_endless_gaps_is_dropped_from_and_then_served() {
    let (rig, qp, mut peer) = connected();
    (0..100).for_each(|_| peer.stream.extend(peer::frame(&Frame::Closed(0), &[])));
    peer.append(&write(&rig, &qp), &[2; 8]);
    for at in (1..1200).step_by(2) {
        rig.hand_over(&rig.peer, &peer.datagram(at..at + 1));
    }
    for offset in [8 << 20, i32::MAX as usize] {
        let (header, sack) = peer.header(offset);
        rig.hand_over(&rig.peer, &peer::datagram(header, &sack, &[0x1f], peer.theirs.token));
    }
    assert_eq!(rig.counters().dropped_out_of_sequence, 600 - 256 + 2);
    peer.flush(&rig);
    assert!(is_written(&rig));
}

#[test]
fn a_peer_that_dies_in_the_handshake_is_not_waited_for() {
    let mut rig = Rig::open(Wires::Channel);
    let socket = std::net::UdpSocket::bind("127.0.0.2:0").unwrap();
    let qp = rig.connect_to(&socket, QpType::Rc);
    socket.set_nonblocking(true).unwrap();
    let (ours, offer) = (peer::introduction(&rig, &socket), Hello::parse(&rig.packets(&socket)[0]).unwrap());
    for hello in [Hello { flags: HelloFlags::ABSENT | HelloFlags::ANSWER, echo: offer.token, ..ours }, ours] {
        rig.hand_over(&socket, &rig.hello(&socket, &hello));
    }
    assert_eq!(qp.wire(), Ok(Some(Wire::Channel)));
    drop(socket);
    let deadline = Instant::now() + PATIENCE;
    while qp.wire() != Ok(Some(Wire::Roce)) {
        assert!(Instant::now() < deadline, "its requests still wait with no timer");
        assert!(rig.cq.wait(Duration::from_millis(2)).is_err());
    }
}
