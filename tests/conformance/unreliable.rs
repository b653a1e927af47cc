//! UC and UD queue pairs.

use std::net::IpAddr;

use adverb::{
    Address, CompletionFlags, Gid, LinkLayer, Op, QpAttributes, QpState, QpType, SendFlags, Status,
};

use crate::buffer::pattern;
use crate::rig::{Hosts, Side, of_type, with};
use crate::transfers::transfer;
use crate::work::Work;

cases! {
    uc_sends_and_writes [UC],
    uc_drops_a_message_that_finds_no_receive [UC],
    uc_drops_a_write_with_a_wrong_key [UC],
    a_failed_send_stops_only_the_send_queue [SOFTWARE],
    datagrams_of_every_size [UD],
    a_datagram_can_be_answered_from_its_header [UD],
    one_queue_pair_reaches_many [UD],
    a_wrong_qkey_is_dropped [UD],
    a_datagram_that_finds_no_receive_is_dropped [UD],
    a_datagram_over_the_mtu_is_not_delivered [UD],
    a_datagram_too_long_for_its_receive_is_not_delivered [UD],
}

/// The room for the network header at the start of a UD receive.
const GRH: usize = 40;

fn datagram_sides<'h>(hosts: &'h Hosts<'_>) -> [Side<'h>; 2] {
    [&hosts.a, &hosts.b].map(|host| host.side(&of_type(QpType::Ud)))
}

fn a_failed_send_stops_only_the_send_queue(hosts: &Hosts<'_>) {
    let ((uc_a, uc_b), [ud_a, ud_b]) = (hosts.pair_with(&of_type(QpType::Uc)), datagram_sides(hosts));
    for (a, b) in [(uc_a, uc_b), (ud_a, ud_b)] {
        let [of_a, of_b] = [&a, &b].map(|side| side.host.buffer(GRH + 8));
        let (to_a, to_b) = (hosts.b.way_to(&a.endpoint()), hosts.a.way_to(&b.endpoint()));
        let from_a = |sge| Work::send(sge).to(&to_b, &b.endpoint());
        a.expect(1, of_a.whole());
        b.expect(2, of_b.whole());
        a.try_post(&[from_a(of_a.sge(GRH + 1, 8)), from_a(of_a.sge(0, 8)).id(3)]).unwrap();
        a.send_ends(0, Status::LOCAL_PROTECTION);
        a.send_ends(3, Status::FLUSHED);
        assert_eq!(a.qp.state(), Ok(QpState::SendQueueError));
        b.run(Work::send(of_b.sge(0, 8)).to(&to_a, &a.endpoint()));
        a.received(1);
        a.qp.modify(&QpState::ReadyToSend.into()).unwrap();
        a.run(from_a(of_a.sge(0, 8)));
        b.received(2);
    }
}

fn uc_sends_and_writes(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair_with(&of_type(QpType::Uc));
    let mtu = hosts.mtu();
    for op in [Op::SEND, Op::SEND_WITH_IMMEDIATE, Op::WRITE, Op::WRITE_WITH_IMMEDIATE] {
        transfer(&a, &b, op, &[0, 1, 2, 3, mtu - 1, mtu, mtu + 1, 5 * mtu + 2]);
    }
}

fn uc_drops_a_message_that_finds_no_receive(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair_with(&of_type(QpType::Uc));
    let from = hosts.a.buffer(2 * hosts.mtu() + 1).filled(1);
    a.run(Work::send(from.whole()));
    hosts.wait_for_earlier_packets();
    a.ping(&b);
    b.assert_quiet();
}

fn uc_drops_a_write_with_a_wrong_key(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair_with(&of_type(QpType::Uc));
    let (from, to) = (hosts.a.buffer(100).filled(1), hosts.b.buffer(100));
    let mut work = Work::new(Op::WRITE, from.whole()).at(&to, 0);
    work.request.remote_key ^= 0x55;
    a.run(work);
    a.ping(&b);
    to.assert_untouched();
}

fn datagrams_of_every_size(hosts: &Hosts<'_>) {
    let [a, b] = datagram_sides(hosts);
    assert_eq!(a.qp.state().unwrap(), QpState::ReadyToSend);
    let (peer, mtu) = (b.endpoint(), hosts.mtu());
    let way = hosts.a.way_to(&peer);
    let (from, to) = (hosts.a.buffer(mtu), hosts.b.buffer(GRH + mtu + 1));
    for size in [0, 1, 2, 3, 4, 64, mtu - 1, mtu] {
        for op in [Op::SEND, Op::SEND_WITH_IMMEDIATE] {
            from.write(0, &pattern(size, size));
            to.clear();
            b.expect(size, to.sge(0, GRH + size));
            let flags = if size == 64 { SendFlags::INLINE } else { SendFlags::empty() };
            a.run(Work::new(op, from.sge(0, size)).to(&way, &peer).immediate(0xa1b2_c3d4).with(flags));
            let received = b.received(size);
            assert_eq!((received.length as usize, received.source_qpn), (GRH + size, a.qp.qpn()));
            let immediate = received.flags.contains(CompletionFlags::IMMEDIATE).then_some(received.immediate);
            assert_eq!(immediate, op.has_immediate().then_some(0xa1b2_c3d4));
            to.write(0, &[0; GRH]);
            to.assert_holds_only(GRH, &pattern(size, size), &format!("a datagram of {size} bytes"));
        }
    }
}

fn a_datagram_can_be_answered_from_its_header(hosts: &Hosts<'_>) {
    let [a, b] = datagram_sides(hosts);
    let (peer, near, far) = (b.endpoint(), hosts.a.buffer(GRH + 8), hosts.b.buffer(GRH + 8));
    let way = hosts.a.way_to(&peer);
    b.expect(1, far.whole());
    a.run(Work::send(near.sge(0, 8)).to(&way, &peer));
    let received = b.received(1);

    let mut sender = adverb::Endpoint {
        qpn: received.source_qpn,
        lid: received.source_lid,
        qkey: peer.qkey,
        ..Default::default()
    };
    if hosts.b.info().link_layer != LinkLayer::InfiniBand {
        assert!(received.flags.contains(CompletionFlags::GRH));
        // An IPv4 header takes the last 20 of the 40 bytes.
        let gid_at = |v4: usize, v6: usize| match peer.gid.ip() {
            IpAddr::V4(_) => Gid::from(IpAddr::from(<[u8; 4]>::try_from(far.read(v4, 4)).unwrap())),
            IpAddr::V6(_) => Gid(far.read(v6, 16).try_into().unwrap()),
        };
        assert_eq!((gid_at(32, 8), gid_at(36, 24)), (a.endpoint().gid, peer.gid));
        assert_ne!(far.read(if peer.gid.ip().is_ipv4() { 28 } else { 7 }, 1), [0], "the hop limit");
        sender.gid = gid_at(32, 8);
    }
    // With no UDP port in the address, the port follows from the queue pair number.
    let address = with(|address: &mut Address| (address.gid, address.lid) = (sender.gid, sender.lid));
    let way_back = hosts.b.place.inside(|| hosts.b.pd.create_address_handle(&address)).unwrap();
    far.write(GRH, b"answered");
    a.expect(2, near.whole());
    b.run(Work::send(far.sge(GRH, 8)).to(&way_back, &sender));
    a.received(2);
    assert_eq!(near.read(GRH, 8), b"answered");
}

fn one_queue_pair_reaches_many(hosts: &Hosts<'_>) {
    let a = hosts.a.side(&of_type(QpType::Ud));
    let peers = [0, 1, 2].map(|_| (hosts.b.side(&of_type(QpType::Ud)), hosts.b.buffer(GRH + 100)));
    let way = hosts.a.way_to(&peers[0].0.endpoint());
    let from = hosts.a.buffer(300).filled(1);
    peers.iter().for_each(|(b, inbox)| b.expect(1, inbox.whole()));
    let batch = [0, 1, 2].map(|i| Work::send(from.sge(100 * i, 100)).to(&way, &peers[i].0.endpoint()).id(i));
    a.try_post(&batch).unwrap();
    for (i, (b, inbox)) in peers.iter().enumerate() {
        a.sent(i);
        b.received(1);
        assert_eq!(inbox.read(GRH, 100), from.read(100 * i, 100));
    }
}

/// Sends a datagram that `b` must drop, after `prepare`, and then one that it must take.
fn second_datagram_arrives_alone(
    hosts: &Hosts<'_>,
    first: impl FnOnce(&Side<'_>, &Side<'_>, Work, &dyn Fn()),
) {
    let [a, b] = datagram_sides(hosts);
    let (from, to) = (hosts.a.buffer(16).filled(1), hosts.b.buffer(GRH + 2 * hosts.a.info().mtu as usize));
    let way = hosts.a.way_to(&b.endpoint());
    first(&a, &b, Work::send(from.sge(0, 5)).to(&way, &b.endpoint()), &|| b.expect(1, to.whole()));
    a.run(Work::send(from.sge(5, 11)).to(&way, &b.endpoint()));
    assert_eq!(b.received(1).length as usize, GRH + 11);
    assert_eq!(to.read(GRH, 11), from.read(5, 11));
}

fn a_wrong_qkey_is_dropped(hosts: &Hosts<'_>) {
    second_datagram_arrives_alone(hosts, |a, b, with_old_key, post_receive| {
        b.qp.modify(&with(|changes: &mut QpAttributes| changes.qkey = Some(0x2222))).unwrap();
        assert_eq!(b.endpoint().qkey, 0x2222);
        post_receive();
        a.run(with_old_key);
    });
}

fn a_datagram_that_finds_no_receive_is_dropped(hosts: &Hosts<'_>) {
    second_datagram_arrives_alone(hosts, |a, _, early, post_receive| {
        a.run(early);
        hosts.wait_for_earlier_packets();
        post_receive();
    });
}

/// Devices differ in whether they refuse it, fail it or drop it.
fn a_datagram_over_the_mtu_is_not_delivered(hosts: &Hosts<'_>) {
    let [a, b] = datagram_sides(hosts);
    let (peer, size) = (b.endpoint(), hosts.a.info().mtu as usize + 1);
    let way = hosts.a.way_to(&peer);
    let (from, to) = (hosts.a.buffer(size).filled(1), hosts.b.buffer(GRH + size));
    b.expect(1, to.whole());
    if a.try_post(&[Work::send(from.whole()).to(&way, &peer)]).is_ok() {
        hosts.a.next(&a.send_cq);
    }
    b.assert_quiet();
    to.assert_untouched();
}

fn a_datagram_too_long_for_its_receive_is_not_delivered(hosts: &Hosts<'_>) {
    let [a, b] = datagram_sides(hosts);
    let peer = b.endpoint();
    let way = hosts.a.way_to(&peer);
    let (from, to) = (hosts.a.buffer(100).filled(1), hosts.b.buffer(200));
    b.expect(1, to.sge(0, GRH + 99));
    a.run(Work::send(from.whole()).to(&way, &peer));
    a.run(Work::send(from.sge(0, 1)).to(&way, &peer));
    // NICs fail the receive. Soft-RoCE and the software devices keep it for the next datagram.
    let done = hosts.b.next(&b.recv_cq);
    let kept = (done.status, done.length as usize) == (Status::SUCCESS, GRH + 1);
    assert!(kept || done.status == Status::LOCAL_LENGTH, "{done:?}");
    assert_eq!(to.read(GRH + 99, 61), [0; 61]);
}
