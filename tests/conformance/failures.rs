//! Each way in which a request can fail gives its status, touches no memory, and flushes what follows.

use adverb::raw::CompletionQueue;
use adverb::{Access, Op, QpConfig, QpState, Status};

use crate::buffer::Buffer;
use crate::deviations::blurs_local_faults;
use crate::rig::{Hosts, Needs, Side, poll, with};
use crate::work::Work;

cases! {
    a_wrong_remote_key [],
    a_range_outside_the_remote_region [],
    a_remote_region_without_the_right [],
    a_remote_region_of_another_domain [],
    a_deregistered_remote_region [],
    a_queue_pair_without_the_right [NAKS],
    a_wrong_local_key_or_range [],
    a_read_into_memory_without_local_write [],
    a_receive_that_is_too_short [],
    a_receive_with_a_wrong_key [NAKS],
    a_late_receive_is_waited_for [NAKS],
    a_missing_receive_exhausts_rnr_retries [NAKS],
    a_dead_peer_exhausts_retries [NAKS],
    a_remote_fault_spares_earlier_requests [NAKS],
    a_local_fault_spares_earlier_requests [NAKS],
    a_remote_fault_spares_an_earlier_read [SOFTWARE],
    a_refused_write_with_immediate_fails_its_receive [SOFTWARE],
    the_error_state_ends_a_read_at_once [SOFTWARE],
}

/// Several packets at any MTU, so that a check of the first alone would let some through.
const SIZE: usize = 9000;

fn one_sided(hosts: &Hosts<'_>) -> Vec<(Op, usize, Access)> {
    let mut all = vec![(Op::WRITE, SIZE, Access::REMOTE_WRITE), (Op::READ, SIZE, Access::REMOTE_READ)];
    all.extend(hosts.have(Needs::ATOMICS).then_some((Op::FETCH_ADD, 8, Access::REMOTE_ATOMIC)));
    all
}

fn await_error_state(side: &Side<'_>) {
    side.host.until("the error state", || (side.qp.state().unwrap() == QpState::Error).then_some(()));
}

#[track_caller]
fn assert_local_fault(side: &Side<'_>, cq: &CompletionQueue, id: u64) {
    let failed = side.host.next(cq);
    let blurred = blurs_local_faults(side.host.info()) && failed.status != Status::SUCCESS;
    assert!(failed.id == id && (failed.status == Status::LOCAL_PROTECTION || blurred), "{failed:?}");
}

/// Runs a one-sided request that the responder must refuse, once `aim` has aimed it.
fn assert_refused(hosts: &Hosts<'_>, op: Op, length: usize, aim: impl FnOnce(Work) -> Work) {
    let (a, b) = hosts.pair();
    let local = hosts.a.buffer(length).filled(9);
    let before = local.contents();
    a.post(aim(Work::new(op, local.whole()).operands(1, 0)));
    let status = hosts.a.next(&a.send_cq).status;
    if hosts.have(Needs::NAKS) {
        assert_eq!(status, Status::REMOTE_ACCESS, "{op:?}");
    } else {
        // An iWARP WRITE has completed by the time that the peer objects.
        assert!(op == Op::WRITE || status != Status::SUCCESS, "{op:?}");
    }
    await_error_state(&a);
    await_error_state(&b);
    assert!(local.contents() == before, "a refused {op:?} changed local memory");
}

fn a_wrong_remote_key(hosts: &Hosts<'_>) {
    let remote = hosts.b.buffer(SIZE);
    for (op, length, _) in one_sided(hosts) {
        for flipped in [0x01, 0x0040_0000] {
            assert_refused(hosts, op, length, |work| {
                let mut work = work.at(&remote, 0);
                work.request.remote_key ^= flipped;
                work
            });
        }
    }
    remote.assert_untouched();
}

fn a_range_outside_the_remote_region(hosts: &Hosts<'_>) {
    let remote = hosts.b.buffer(SIZE);
    for (op, length, _) in one_sided(hosts) {
        // iWARP checks each segment as it comes, so only a short message is refused whole.
        let length = if hosts.have(Needs::NAKS) { length } else { 16 };
        let start = remote.region.address();
        for address in [start - 8, start + (SIZE - length + 8) as u64, u64::MAX - 7] {
            assert_refused(hosts, op, length, |work| {
                let mut work = work.at(&remote, 0);
                work.request.remote_address = address;
                work
            });
        }
    }
    remote.assert_untouched();
}

fn a_remote_region_without_the_right(hosts: &Hosts<'_>) {
    for (op, length, right) in one_sided(hosts) {
        let remote = Buffer::new(&hosts.b.pd, SIZE, Access::all() - right);
        assert_refused(hosts, op, length, |work| work.at(&remote, 0));
        remote.assert_untouched();
    }
}

fn a_remote_region_of_another_domain(hosts: &Hosts<'_>) {
    let remote = Buffer::new(&hosts.b.device.create_pd().unwrap(), SIZE, Access::all());
    for (op, length, _) in one_sided(hosts) {
        assert_refused(hosts, op, length, |work| work.at(&remote, 0));
    }
    remote.assert_untouched();
}

fn a_deregistered_remote_region(hosts: &Hosts<'_>) {
    for (op, length, _) in one_sided(hosts) {
        let (remote, mut memory) = (hosts.b.buffer(SIZE), Box::default());
        assert_refused(hosts, op, length, |work| {
            let work = work.at(&remote, 0);
            memory = remote.deregister();
            work
        });
        assert!(memory.into_iter().all(|word| word.into_inner() == 0));
    }
}

fn a_queue_pair_without_the_right(hosts: &Hosts<'_>) {
    let remote = hosts.b.buffer(SIZE);
    for (op, length, right) in one_sided(hosts) {
        let (a, _b) = hosts.pair_with(&with(|config: &mut QpConfig| config.access -= right));
        let local = hosts.a.buffer(length).filled(1);
        a.post(Work::new(op, local.whole()).at(&remote, 0).operands(1, 0));
        // The specification asks for the first, and NVIDIA's NICs give the second.
        let status = hosts.a.next(&a.send_cq).status;
        assert!(
            [Status::REMOTE_INVALID_REQUEST, Status::REMOTE_ACCESS].contains(&status),
            "{op:?}: {status:?}"
        );
    }
    remote.assert_untouched();
}

fn a_wrong_local_key_or_range(hosts: &Hosts<'_>) {
    let (local, remote) = (hosts.a.buffer(100).filled(1), hosts.b.buffer(200));
    let foreign = Buffer::new(&hosts.a.device.create_pd().unwrap(), 100, Access::all()).filled(1);
    let wrong_key = adverb::Sge { lkey: local.region.lkey() ^ 0x0040_0001, ..local.whole() };
    for sge in [wrong_key, local.sge(1, 100), foreign.whole()] {
        for op in [Op::SEND, Op::WRITE] {
            let (a, b) = hosts.pair();
            b.expect(1, remote.whole());
            // Unsignalled: a failure is reported all the same.
            a.post(Work::new(op, sge).at(&remote, 0).id(5).signaled(false));
            assert_local_fault(&a, &a.send_cq, 5);
            await_error_state(&a);
            assert!(poll(&b.recv_cq).is_none_or(|completion| completion.status != Status::SUCCESS));
        }
    }
    remote.assert_untouched();
}

fn a_read_into_memory_without_local_write(hosts: &Hosts<'_>) {
    let (a, _b) = hosts.pair();
    let (local, remote) = (Buffer::new(&hosts.a.pd, 100, Access::empty()), hosts.b.buffer(100).filled(1));
    a.post(Work::new(Op::READ, local.whole()).at(&remote, 0));
    let status = hosts.a.next(&a.send_cq).status;
    assert!(
        status == Status::LOCAL_PROTECTION || !hosts.have(Needs::NAKS) && status != Status::SUCCESS,
        "{status:?}"
    );
    local.assert_untouched();
}

fn a_receive_that_is_too_short(hosts: &Hosts<'_>) {
    for size in [100, SIZE] {
        let (a, b) = hosts.pair();
        let (from, to) = (hosts.a.buffer(size).filled(1), hosts.b.buffer(size));
        b.expect(1, to.sge(0, size - 1));
        b.expect(2, to.whole());
        a.post(Work::send(from.whole()));
        // The specification has the first of each pair, and Soft-RoCE the second.
        let status = hosts.b.next(&b.recv_cq).status;
        assert!([Status::LOCAL_LENGTH, Status::LOCAL_OPERATION].contains(&status), "{status:?}");
        assert!(status == Status::LOCAL_LENGTH || !hosts.have(Needs::SOFTWARE));
        b.receive_ends(2, Status::FLUSHED);
        if hosts.have(Needs::NAKS) {
            let by_length = status == Status::LOCAL_LENGTH;
            a.send_ends(0, if by_length { Status::REMOTE_INVALID_REQUEST } else { Status::REMOTE_OPERATION });
        }
        assert_eq!(to.read(size - 1, 1), [0]);
    }
}

fn a_receive_with_a_wrong_key(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let (from, to) = (hosts.a.buffer(100).filled(1), Buffer::new(&hosts.b.pd, 100, Access::empty()));
    b.expect(1, to.whole());
    a.post(Work::send(from.whole()));
    assert_local_fault(&b, &b.recv_cq, 1);
    a.send_ends(0, Status::REMOTE_OPERATION);
    to.assert_untouched();
}

fn a_late_receive_is_waited_for(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    for op in [Op::SEND, Op::WRITE_WITH_IMMEDIATE] {
        let (from, to) = (hosts.a.buffer(SIZE).filled(1), hosts.b.buffer(SIZE));
        a.post(Work::new(op, from.whole()).at(&to, 0));
        a.assert_quiet();
        b.expect(1, to.whole());
        assert_eq!(b.received(1).length as usize, SIZE);
        a.sent(0);
        to.assert_holds_only(0, &from.contents(), "the message that waited");
    }
}

fn a_missing_receive_exhausts_rnr_retries(hosts: &Hosts<'_>) {
    for retries in [0, 3] {
        let (a, b) = hosts.pair_with(&with(|config: &mut QpConfig| config.rnr_retry = retries));
        let from = hosts.a.buffer(8);
        a.post(Work::send(from.whole()));
        a.send_ends(0, Status::RNR_RETRY_EXCEEDED);
        assert_eq!(b.qp.state().unwrap(), QpState::ReadyToSend, "the receiver did nothing wrong");
    }
}

fn a_dead_peer_exhausts_retries(hosts: &Hosts<'_>) {
    let (local, remote) = (hosts.a.buffer(SIZE), hosts.b.buffer(SIZE));
    for op in [Op::SEND, Op::WRITE, Op::READ] {
        let (a, b) =
            hosts.pair_with(&with(|config: &mut QpConfig| (config.timeout, config.retry_count) = (10, 2)));
        drop(b);
        a.expect(3, local.whole());
        a.try_post(&[1, 2].map(|id| Work::new(op, local.whole()).at(&remote, 0).id(id))).unwrap();
        a.send_ends(1, Status::RETRY_EXCEEDED);
        a.send_ends(2, Status::FLUSHED);
        a.receive_ends(3, Status::FLUSHED);
    }
}

fn a_remote_fault_spares_earlier_requests(hosts: &Hosts<'_>) {
    fail_in_mid_batch(hosts, Status::REMOTE_ACCESS);
}

fn a_local_fault_spares_earlier_requests(hosts: &Hosts<'_>) {
    fail_in_mid_batch(hosts, Status::LOCAL_PROTECTION);
}

fn a_remote_fault_spares_an_earlier_read(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let (local, remote) = (hosts.a.buffer(60_000), hosts.b.buffer(60_000).filled(1));
    let outside = Work::new(Op::WRITE, local.sge(0, 8)).at(&remote, 60_000).id(1);
    a.try_post(&[Work::new(Op::READ, local.whole()).at(&remote, 0), outside]).unwrap();
    a.sent(0);
    a.send_ends(1, Status::REMOTE_ACCESS);
    assert!(local.contents() == remote.contents());
    await_error_state(&b);
}

fn a_refused_write_with_immediate_fails_its_receive(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let (from, to) = (hosts.a.buffer(8), hosts.b.buffer(8));
    b.expect(1, to.whole());
    a.post(Work::new(Op::WRITE_WITH_IMMEDIATE, from.whole()).at(&to, 1));
    a.send_ends(0, Status::REMOTE_ACCESS);
    b.receive_ends(1, Status::LOCAL_ACCESS);
}

fn the_error_state_ends_a_read_at_once(hosts: &Hosts<'_>) {
    const LONG: usize = 8 << 20;
    let (a, b) =
        hosts.pair_with(&with(|config: &mut QpConfig| (config.timeout, config.retry_count) = (12, 3)));
    let (local, remote) = (hosts.a.buffer(LONG), hosts.b.buffer(LONG));
    a.post(Work::new(Op::READ, local.whole()).at(&remote, 0));
    hosts.b.until("the first answer", || (b.qp.counters().unwrap().bytes_sent > 0).then_some(()));
    b.qp.modify(&QpState::Error.into()).unwrap();
    let sent = b.qp.counters().unwrap().bytes_sent;
    hosts.a.next(&a.send_cq);
    assert_eq!(b.qp.counters().unwrap().bytes_sent, sent);
}

fn fail_in_mid_batch(hosts: &Hosts<'_>, status: Status) {
    let (a, _b) = hosts.pair();
    let (from, to) = (hosts.a.buffer(700).filled(1), hosts.b.buffer(700));
    let write = |i: usize| Work::new(Op::WRITE, from.sge(100 * i, 100)).at(&to, 100 * i).id(i);
    let mut batch: Vec<_> = (0..7).map(write).collect();
    batch[3] = if status == Status::LOCAL_PROTECTION {
        Work::new(Op::WRITE, from.sge(700, 100)).at(&to, 300).id(3)
    } else {
        write(3).at(&to, 700)
    };
    a.try_post(&batch).unwrap();
    (0..3).for_each(|i| _ = a.sent(i));
    a.send_ends(3, status);
    (4..7).for_each(|i| _ = a.send_ends(i, Status::FLUSHED));
    a.assert_quiet();
    to.assert_holds_only(0, &from.read(0, 300), "only what came before the failure");
}
