//! Queue pair states, flushing, reuse, and the lifetimes of handles.

use adverb::{Endpoint, Op, QpAttributes, QpConfig, QpState, Status};

use crate::rig::{Hosts, Side, with};
use crate::transfers::transfer;
use crate::work::Work;

cases! {
    receives_can_be_posted_before_connecting_and_sends_cannot [],
    a_connection_reports_its_attributes [ENDPOINTS],
    states_cannot_be_skipped [ENDPOINTS],
    sequence_numbers_wrap [ENDPOINTS],
    a_queue_pair_that_is_ready_to_receive_serves [ENDPOINTS],
    a_sender_waits_for_a_peer_that_connects_late [ENDPOINTS],
    the_error_state_flushes_receives_in_order [],
    the_error_state_flushes_sends_even_unsignalled [NAKS],
    a_reset_queue_pair_connects_again [ENDPOINTS],
    a_queue_pair_can_be_dropped_under_traffic [],
    handles_keep_their_parents_alive [],
    keys_and_first_sequence_numbers_vary [SOFTWARE],
}

fn ready_to_receive(side: &Side<'_>, peer: &Endpoint, recv_psn: u32) -> adverb::Result<()> {
    let changes = with(|changes: &mut QpAttributes| {
        changes.state = Some(QpState::ReadyToReceive);
        changes.destination = Some(peer.into());
        (changes.remote_qpn, changes.recv_psn, changes.mtu) = (Some(peer.qpn), Some(recv_psn), Some(256));
    });
    side.host.place.inside(|| side.qp.modify(&changes))
}

fn unconnected<'h>(hosts: &'h Hosts<'_>, config: &QpConfig) -> (Side<'h>, Side<'h>) {
    (hosts.a.side(config), hosts.b.side(config))
}

fn receives_can_be_posted_before_connecting_and_sends_cannot(hosts: &Hosts<'_>) {
    let (a, b) = unconnected(hosts, &QpConfig::default());
    assert_eq!(a.qp.state().unwrap(), QpState::Init);
    let (from, to) = (hosts.a.buffer(8).filled(1), hosts.b.buffer(8));
    b.expect(1, to.whole());
    let refusal = a.try_post(&[Work::send(from.sge(0, 3))]).unwrap_err();
    assert!(refusal.error.message().contains("connect"), "{refusal}");
    let (a, b) = hosts.join(a, b);
    assert_eq!(a.qp.state().unwrap(), QpState::ReadyToSend);
    a.run(Work::send(from.whole()));
    assert_eq!(b.received(1).length, 8);
}

fn a_connection_reports_its_attributes(hosts: &Hosts<'_>) {
    let config = with(|c: &mut QpConfig| {
        (c.timeout, c.retry_count, c.rnr_retry, c.min_rnr_timer, c.read_depth) = (17, 5, 4, 9, 4);
    });
    let (a, b) = hosts.pair_with(&config);
    let (now, peer) = (a.qp.query().unwrap(), b.endpoint());
    assert_eq!([now.timeout, now.retry_count, now.rnr_retry, now.min_rnr_timer], [17, 5, 4, 9].map(Some));
    assert_eq!([now.initiator_depth, now.responder_depth], [Some(4); 2]);
    assert_eq!(
        (now.remote_qpn, now.destination.map(|address| address.gid)),
        (Some(b.qp.qpn()), Some(peer.gid))
    );
    assert_eq!(Endpoint::from_bytes(&peer.to_bytes()), peer);
    assert_eq!(a.connect(&peer).unwrap_err().errno(), libc::EISCONN);
    a.ping(&b);
}

fn states_cannot_be_skipped(hosts: &Hosts<'_>) {
    let (a, b) = unconnected(hosts, &QpConfig::default());
    let refuse = |state: QpState, stays: QpState| {
        assert_eq!(a.qp.modify(&state.into()).unwrap_err().errno(), libc::EINVAL, "{stays:?} to {state:?}");
        assert_eq!(a.qp.state().unwrap(), stays);
    };
    refuse(QpState::ReadyToSend, QpState::Init);
    // This step is the right one, but it names no peer.
    refuse(QpState::ReadyToReceive, QpState::Init);
    assert_eq!(a.connect(&Endpoint::default()).unwrap_err().errno(), libc::EINVAL);
    a.qp.modify(&QpState::Reset.into()).unwrap();
    assert!(a.try_expect(1, &[hosts.a.buffer(8).whole()]).is_err(), "Reset takes no receives");
    assert!(ready_to_receive(&a, &b.endpoint(), 0).is_err());
    a.qp.modify(&QpState::Init.into()).unwrap();
    a.qp.modify(&QpState::Error.into()).unwrap();
    refuse(QpState::Init, QpState::Error);
    refuse(QpState::ReadyToSend, QpState::Error);
}

fn sequence_numbers_wrap(hosts: &Hosts<'_>) {
    const NEAR_THE_END: u32 = 0xff_fffa;
    for op in [Op::SEND, Op::WRITE, Op::READ] {
        let (a, b) = unconnected(hosts, &QpConfig::default());
        for (side, peer) in [(&a, &b), (&b, &a)] {
            ready_to_receive(side, &peer.endpoint(), NEAR_THE_END).unwrap();
            let go = with(|c: &mut QpAttributes| {
                (c.state, c.send_psn) = (Some(QpState::ReadyToSend), Some(NEAR_THE_END))
            });
            side.qp.modify(&go).unwrap();
        }
        transfer(&a, &b, op, &[300, 5000, 1]);
    }
}

fn a_queue_pair_that_is_ready_to_receive_serves(hosts: &Hosts<'_>) {
    let (a, b) = unconnected(hosts, &with(|config: &mut QpConfig| config.mtu = 256));
    ready_to_receive(&b, &a.endpoint(), a.endpoint().psn).unwrap();
    a.connect(&b.endpoint()).unwrap();
    for op in [Op::SEND, Op::READ] {
        transfer(&a, &b, op, &[1000]);
    }
    assert_eq!(b.qp.state().unwrap(), QpState::ReadyToReceive);
    assert!(b.try_post(&[Work::list(Op::SEND, &[])]).is_err());
}

fn a_sender_waits_for_a_peer_that_connects_late(hosts: &Hosts<'_>) {
    let (a, b) = unconnected(hosts, &QpConfig::default());
    let (from, to, to_a) = (hosts.a.buffer(8).filled(1), hosts.b.buffer(8), a.endpoint());
    b.expect(1, to.whole());
    a.connect(&b.endpoint()).unwrap();
    a.post(Work::send(from.whole()));
    b.assert_quiet();
    b.connect(&to_a).unwrap();
    b.received(1);
    a.sent(0);
}

fn the_error_state_flushes_receives_in_order(hosts: &Hosts<'_>) {
    let (_a, b) = hosts.pair();
    let to = hosts.b.buffer(8);
    (0..10).for_each(|i| b.expect(i, to.whole()));
    b.qp.modify(&QpState::Error.into()).unwrap();
    (0..10).for_each(|i| _ = b.receive_ends(i, Status::FLUSHED));
    assert_eq!(b.qp.state().unwrap(), QpState::Error);
    b.assert_quiet();
}

fn the_error_state_flushes_sends_even_unsignalled(hosts: &Hosts<'_>) {
    // The peer has no receive, so they all stay outstanding.
    let (a, _b) = hosts.pair();
    let from = hosts.a.buffer(8);
    (0..10).for_each(|i| a.post(Work::send(from.whole()).id(i).signaled(i % 2 == 0)));
    a.assert_quiet();
    a.qp.modify(&QpState::Error.into()).unwrap();
    (0..10).for_each(|i| _ = a.send_ends(i, Status::FLUSHED));
    a.post(Work::send(from.whole()).id(10));
    a.send_ends(10, Status::FLUSHED);
    a.assert_quiet();
}

fn a_reset_queue_pair_connects_again(hosts: &Hosts<'_>) {
    let (mut a, first_peer) = hosts.pair();
    let (stale, qpn) = (hosts.a.buffer(24), a.qp.qpn());
    a.ping(&first_peer);
    for through_error in [false, true, false] {
        if through_error {
            a.qp.modify(&QpState::Error.into()).unwrap();
        } else {
            // A reset discards these, with no completion.
            a.expect(1, stale.whole());
            a.post(Work::send(stale.whole()));
        }
        a.qp.modify(&QpState::Reset.into()).unwrap();
        assert_eq!((a.qp.state().unwrap(), a.qp.qpn()), (QpState::Reset, qpn));
        if crate::deviations::needs_rest_after_reset(hosts.a.info()) {
            hosts.a.settle();
        }
        let b;
        (a, b) = hosts.join(a, hosts.b.side(&QpConfig::default()));
        a.ping(&b);
        b.ping(&a);
        stale.assert_untouched();
    }
}

fn a_queue_pair_can_be_dropped_under_traffic(hosts: &Hosts<'_>) {
    let (bystander, its_peer) = hosts.pair();
    let (local, remote) = (hosts.a.buffer(200_000), hosts.b.buffer(200_000).filled(1));
    for op in [Op::READ, Op::WRITE] {
        let (a, _b) = hosts.pair();
        (0..4).for_each(|_| a.post(Work::new(op, local.whole()).at(&remote, 0)));
        drop(a);
        local.clear();
        bystander.ping(&its_peer);
        local.assert_untouched();
    }
}

fn handles_keep_their_parents_alive(hosts: &Hosts<'_>) {
    let (pd, cq) = (hosts.b.device.create_pd().unwrap(), hosts.b.cq());
    let remote = crate::buffer::Buffer::new(&pd, 100, adverb::Access::all()).filled(1);
    let mut b = hosts.b.side(&QpConfig::default());
    b.qp = pd.create_qp(&QpConfig::default(), (&cq).into()).unwrap();
    drop((pd, cq));
    let (a, _b) = hosts.join(hosts.a.side(&QpConfig::default()), b);
    let local = hosts.a.buffer(100);
    a.run(Work::new(Op::READ, local.whole()).at(&remote, 0));
    assert_eq!(local.contents(), remote.contents());
}

fn keys_and_first_sequence_numbers_vary(hosts: &Hosts<'_>) {
    let steps = |values: Vec<u32>| {
        let steps: std::collections::HashSet<_> =
            values.windows(2).map(|two| two[1].wrapping_sub(two[0])).collect();
        steps.len()
    };
    let keys = (0..20).map(|_| hosts.a.buffer(8).region.rkey());
    assert!(steps(keys.collect()) > 12, "keys follow a pattern");
    let psns = (0..20).map(|_| hosts.a.side(&QpConfig::default()).endpoint().psn);
    assert!(steps(psns.collect()) > 12, "first PSNs follow a pattern");
}
