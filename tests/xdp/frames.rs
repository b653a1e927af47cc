//! Frames in and out.

use std::collections::BTreeSet;

use adverb::xsk::{self, Mode};
use test_support::{Namespace, has_program, skip};

use super::*;

#[test]
fn the_kernel_and_a_socket_understand_each_other_in_each_mode_and_family() {
    let Some([here, there]) = Namespace::pair(9000) else { return };
    for (mode, expected) in [(None, Mode::Native), (Some(Mode::Generic), Mode::Generic)] {
        let mut socket =
            try_open(&here, |config| (config.mode, config.ring_size) = (mode, Some(64))).unwrap();
        assert_eq!((socket.info().mode, socket.info().max_frame), (expected, 9014));
        for (ours, theirs) in [("192.0.2.1", "192.0.2.2:7"), ("2001:db8::1", "[2001:db8::2]:7")] {
            let peer = kernel_socket(&there, theirs);
            let envelope = socket.envelope_to(theirs.parse().unwrap()).unwrap();
            // Frames of one, two and three pieces, often enough to meet the end of each ring in every way.
            for (seed, length) in [0, 1, 3798, 3799, 4054, 4055, 8952].repeat(20).into_iter().enumerate() {
                let payload = pattern(length, seed);
                send(&mut socket, &envelope, &payload);
                assert!(read(&peer) == payload, "sending {length} bytes");
                peer.send_to(&payload, (ours, PORT)).unwrap();
                let got = receive(&mut socket);
                assert!(got.payload == payload, "receiving {length} bytes");
                assert_eq!(socket.envelope_back(&got.envelope), envelope);
            }
        }
        assert_eq!(socket.statistics(), Default::default());
    }
}

#[test]
fn full_rings_refuse_or_count_and_then_recover() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    let mut sender = try_open(&here, |config| config.ring_size = Some(256)).unwrap();
    let mut receiver = try_open(&there, |config| config.ring_size = Some(64)).unwrap();
    let envelope = sender.envelope_to(([192, 0, 2, 2], PORT).into()).unwrap();
    for length in [13, 1515] {
        assert_refused(sender.reserve(length), libc::EMSGSIZE, "max_frame");
    }
    for number in 0..128 {
        reserve(&mut sender, &envelope, &[number]);
    }
    assert_refused(sender.reserve(64), libc::ENOMEM, "full");
    until("the burst to leave", || sender.flush().unwrap().then_some(()));
    until("the overflow to be counted", || (receiver.statistics().dropped == 64).then_some(()));
    for number in 0..64 {
        assert_eq!(receive(&mut receiver).payload, [number]);
    }
    send(&mut sender, &envelope, b"again");
    assert_eq!(receive(&mut receiver).payload, b"again");
}

#[test]
fn every_queue_is_heard() {
    let (Some(here), Some(there)) = (Namespace::new(), Namespace::new()) else { return };
    let queues = "numtxqueues 4 numrxqueues 4";
    here.sh(&format!("ip link add v0 {queues} type veth peer name v0 {queues} netns {}", there.path()));
    here.sh("ip addr add 192.0.2.1/24 dev v0; ip link set v0 up");
    there.sh("ip addr add 192.0.2.2/24 dev v0; ip link set v0 up");
    for (mode, busy_poll) in [(Mode::Native, false), (Mode::Native, true), (Mode::Generic, false)] {
        let mut socket =
            try_open(&here, |it| (it.mode, it.busy_poll, it.queue) = (Some(mode), busy_poll, 2)).unwrap();
        assert_eq!(socket.info().queues, 4);
        let mut heard = BTreeSet::new();
        for flow in 0..100 {
            let peer = kernel_socket(&there, "192.0.2.2:0");
            peer.send_to(&[flow], ("192.0.2.1", PORT)).unwrap();
            let request = receive(&mut socket);
            heard.insert(request.queue);
            let back = socket.envelope_back(&request.envelope);
            send(&mut socket, &back, &request.payload);
            assert_eq!(read(&peer), [flow]);
        }
        // veth tells generic XDP no queue.
        assert!(mode == Mode::Generic || heard.len() == 4, "{heard:?}");
    }
    assert_refused(try_open(&here, |config| config.queue = 4), libc::EINVAL, "0 to 3");
}

#[test]
fn software_stamps_follow_a_frame_and_none_poses_as_hardware() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    for mode in [Mode::Native, Mode::Generic] {
        let [mut sender, mut receiver] = [&here, &there]
            .map(|place| try_open(place, |it| (it.mode, it.timestamps) = (Some(mode), true)).unwrap());
        assert!(!sender.info().hardware_rx_timestamps && !sender.info().hardware_tx_timestamps);
        assert_refused(sender.request_timestamps(0), libc::EINVAL, "after reserving");
        let envelope = sender.envelope_to(([192, 0, 2, 2], PORT).into()).unwrap();
        for tag in 0..10 {
            reserve(&mut sender, &envelope, b"when?");
            sender.request_timestamps(tag).unwrap();
            assert_eq!(sender.collect_timestamps(), None);
            let before = xsk::now();
            sender.flush().unwrap();
            let (collected, sent) = until("a TX stamp", || sender.collect_timestamps());
            let received = receive(&mut receiver).timestamps;
            assert_eq!((collected, sent.hardware, received.hardware), (tag, None, None));
            for stamp in [sent.software, received.software] {
                assert!((before..xsk::now()).contains(&stamp.unwrap()));
            }
        }
    }
}

#[test]
fn an_offloaded_checksum_is_right() {
    let Some([here, there]) = Namespace::pair(1500).filter(|_| has_program("ethtool")) else { return };
    // Otherwise veth would pass the sum on unfinished, and nobody would check it.
    here.sh("ethtool -K v0 tx off");
    let mut socket = try_open(&here, |config| config.timestamps = true).unwrap();
    if !socket.info().checksum_offload {
        return skip("TX metadata needs Linux 6.11");
    }
    for theirs in ["192.0.2.2:7", "[2001:db8::2]:7"] {
        let (peer, envelope) =
            (kernel_socket(&there, theirs), socket.envelope_to(theirs.parse().unwrap()).unwrap());
        reserve(&mut socket, &envelope, b"odd");
        socket.request_checksum().unwrap();
        socket.flush().unwrap();
        assert_eq!(read(&peer), b"odd");
    }
}

#[test]
fn a_routed_peer_is_reached_through_its_gateway_and_an_absent_one_is_named() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    there.sh("ip addr add 198.51.100.7/32 dev lo; echo 1 >/proc/sys/net/ipv4/conf/v0/arp_ignore");
    here.sh("ip route add 198.51.100.0/25 via 192.0.2.2; ip route add 198.51.100.128/25 via 192.0.2.9");
    let mut socket = try_open(&here, |_| {}).unwrap();
    let peer = kernel_socket(&there, "198.51.100.7:7");
    let envelope = socket.envelope_to(peer.local_addr().unwrap()).unwrap();
    send(&mut socket, &envelope, b"routed");
    assert_eq!(read(&peer), b"routed");

    let to = |peer: &str| socket.envelope_to(peer.parse().unwrap());
    assert_refused(to("198.51.100.200:7"), libc::EHOSTUNREACH, "the gateway 192.0.2.9 does not answer");
    assert_refused(to("203.0.113.1:7"), libc::ENETUNREACH, "ip route get");
    assert_refused(to("192.0.2.1:7"), libc::EHOSTUNREACH, "own address");
}

#[test]
fn a_frame_from_another_vlan_is_not_taken_when_its_tag_was_stripped() {
    let Some([here, switch]) = Namespace::pair(1500) else { return };
    let Some(there) = Namespace::new() else { return };
    // A bridge sets each tag aside, and veth passes it on so, as a NIC that strips tags does.
    there.sh(&format!("ip link add v0 up type veth peer name v1 netns {}", switch.path()));
    there.sh("ip addr add 192.0.2.3/24 dev v0");
    switch.sh("ip link add br0 up type bridge; ip link set v0 master br0; ip link set v1 up master br0");
    let (mut receiver, mut sender) = (try_open(&here, |_| ()).unwrap(), try_open(&there, |_| ()).unwrap());
    if receiver.info().description.contains("VLAN tags cannot be checked") {
        return test_support::skip("this kernel does not tell XDP programs of stripped tags");
    }
    let envelope = sender.envelope_to(([192, 0, 2, 1], PORT).into()).unwrap();
    for (vlan, text) in [(Some(7), "another VLAN"), (Some(0x6000), "only a priority"), (None, "untagged")] {
        let mut tagged = envelope;
        tagged.vlan = vlan;
        send(&mut sender, &tagged, text.as_bytes());
    }
    let mut taken = [(); 2].map(|()| String::from_utf8(receive(&mut receiver).payload).unwrap());
    taken.sort();
    assert_eq!(taken, ["only a priority", "untagged"]);
}
