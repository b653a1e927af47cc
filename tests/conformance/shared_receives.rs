//! Shared receive queues.

use adverb::raw::SharedReceiveQueue;
use adverb::{EventKind, PostError, QpConfig, QpState, QpType, RecvRequest, Sge, SrqConfig, Status};

use crate::rig::{Hosts, Side, of_type, with};
use crate::work::Work;

cases! {
    receives_go_in_order_to_whoever_needs_one [SRQ],
    interleaved_long_messages_keep_their_own_receives [SRQ],
    datagrams_take_shared_receives [SRQ, UD],
    a_sender_waits_for_the_queue_to_be_refilled [SRQ, NAKS],
    the_limit_raises_one_event [SRQ],
    a_failed_queue_pair_leaves_the_receives_to_the_others [SRQ, NAKS],
    a_full_queue_and_a_private_receive_are_refused [SRQ],
}

fn shared(hosts: &Hosts<'_>, depth: u32) -> SharedReceiveQueue {
    hosts
        .b
        .pd
        .create_srq(&with(|c: &mut SrqConfig| (c.depth, c.max_sges, c.context) = (depth, 2, 77)))
        .unwrap()
}

fn offer(srq: &SharedReceiveQueue, id: usize, sges: &[Sge]) -> Result<(), PostError> {
    // SAFETY: one thread posts, and the list is borrowed.
    unsafe { srq.post_recv(&[RecvRequest::new(id as u64, sges)]) }
}

fn pair_on<'h>(hosts: &'h Hosts<'_>, srq: &SharedReceiveQueue) -> (Side<'h>, Side<'h>) {
    let config = QpConfig::default();
    hosts.join(hosts.a.side(&config), hosts.b.side_on(&config, &hosts.b.cq(), &hosts.b.cq(), Some(srq)))
}

fn receives_go_in_order_to_whoever_needs_one(hosts: &Hosts<'_>) {
    let srq = shared(hosts, 4);
    let pairs = [0, 1, 2].map(|_| pair_on(hosts, &srq));
    let (from, to) = (hosts.a.buffer(3000).filled(1), hosts.b.buffer(3000));
    for i in 0..30 {
        offer(&srq, i, &[to.sge(100 * i, 30), to.sge(100 * i + 30, 70)]).unwrap();
        let (a, b) = &pairs[i * i % 7 % 3];
        a.run(Work::send(from.sge(100 * i, 100)));
        assert_eq!(b.received(i).length, 100);
    }
    assert_eq!(to.contents(), from.contents());
}

fn interleaved_long_messages_keep_their_own_receives(hosts: &Hosts<'_>) {
    const SIZE: usize = 150_000;
    let srq = shared(hosts, 4);
    let pairs = [0, 1, 2].map(|i| (pair_on(hosts, &srq), hosts.a.buffer(SIZE).filled(i)));
    let to = hosts.b.buffer(3 * SIZE);
    (0..3).for_each(|i| offer(&srq, i, &[to.sge(i * SIZE, SIZE)]).unwrap());
    pairs.iter().for_each(|((a, _), from)| a.post(Work::send(from.whole())));
    for ((a, b), from) in &pairs {
        let received = hosts.b.next(&b.recv_cq);
        assert_eq!(received.status, Status::SUCCESS);
        assert!(to.read(received.id as usize * SIZE, SIZE) == from.contents());
        a.sent(0);
    }
}

fn datagrams_take_shared_receives(hosts: &Hosts<'_>) {
    let (srq, config) = (shared(hosts, 4), of_type(QpType::Ud));
    let (a, b) = (hosts.a.side(&config), hosts.b.side_on(&config, &hosts.b.cq(), &hosts.b.cq(), Some(&srq)));
    let way = hosts.a.way_to(&b.endpoint());
    let (from, to) = (hosts.a.buffer(50).filled(1), hosts.b.buffer(90));
    offer(&srq, 1, &[to.sge(50, 40), to.sge(0, 50)]).unwrap();
    a.run(Work::send(from.whole()).to(&way, &b.endpoint()));
    b.received(1);
    assert_eq!(to.read(0, 50), from.contents(), "the header fills the first piece");
}

fn a_sender_waits_for_the_queue_to_be_refilled(hosts: &Hosts<'_>) {
    let srq = shared(hosts, 4);
    let (a, b) = pair_on(hosts, &srq);
    let (from, to) = (hosts.a.buffer(50).filled(1), hosts.b.buffer(50));
    a.post(Work::send(from.whole()));
    a.assert_quiet();
    offer(&srq, 1, &[to.whole()]).unwrap();
    b.received(1);
    a.sent(0);
}

fn the_limit_raises_one_event(hosts: &Hosts<'_>) {
    let srq = shared(hosts, 16);
    let (a, b) = pair_on(hosts, &srq);
    let (from, to) = (hosts.a.buffer(8), hosts.b.buffer(8));
    (0..10).for_each(|i| offer(&srq, i, &[to.whole()]).unwrap());
    srq.arm_limit(5).unwrap();
    let events_after = |messages: std::ops::Range<usize>| {
        for i in messages {
            a.run(Work::send(from.whole()));
            b.received(i);
        }
        hosts.b.settle();
        let events = std::iter::from_fn(|| hosts.b.device.next_event().unwrap());
        events
            .filter(|event| event.kind == EventKind::SRQ_LIMIT)
            .map(|event| event.context)
            .collect::<Vec<_>>()
    };
    assert_eq!(events_after(0..3), []);
    assert_eq!(events_after(3..7), [77]);
    assert_eq!(events_after(7..10), []);
}

fn a_failed_queue_pair_leaves_the_receives_to_the_others(hosts: &Hosts<'_>) {
    let srq = shared(hosts, 4);
    let ((_, failing), (a, b)) = (pair_on(hosts, &srq), pair_on(hosts, &srq));
    let (from, to) = (hosts.a.buffer(8), hosts.b.buffer(8));
    offer(&srq, 1, &[to.whole()]).unwrap();
    failing.qp.modify(&QpState::Error.into()).unwrap();
    assert_eq!(hosts.b.event(EventKind::LAST_RECEIVE).qpn, failing.qp.qpn());
    failing.assert_quiet();
    a.run(Work::send(from.whole()));
    b.received(1);
}

fn a_full_queue_and_a_private_receive_are_refused(hosts: &Hosts<'_>) {
    let srq = shared(hosts, 5);
    let (_a, b) = pair_on(hosts, &srq);
    let to = hosts.b.buffer(8);
    assert_eq!(b.try_expect(1, &[to.whole()]).unwrap_err().error.errno(), libc::EINVAL);
    let too_many = vec![to.whole(); srq.config().max_sges as usize + 1];
    assert_eq!(offer(&srq, 1, &too_many).unwrap_err().error.errno(), libc::EINVAL);
    assert!(srq.config().depth >= 5);
    (0..srq.config().depth).for_each(|_| offer(&srq, 1, &[to.whole()]).unwrap());
    // It may hold more than it promised, up to the next power of two.
    let refusal = (0..4).find_map(|_| offer(&srq, 1, &[to.whole()]).err());
    assert_eq!(refusal.map(|refusal| refusal.error.errno()), Some(libc::ENOMEM));
    assert_eq!(srq.arm_limit(srq.config().depth + 1).unwrap_err().errno(), libc::EINVAL);
}
