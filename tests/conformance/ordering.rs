//! Signalling, batches, fences, the order of effects, and progress while the program is away.

use adverb::{Completion, CqConfig, Op, QpConfig, RecvRequest, SendFlags, Status};

use crate::buffer::pattern;
use crate::rig::{Hosts, patiently, poll, with};
use crate::work::Work;

cases! {
    only_signalled_requests_complete [],
    signal_all_signals_all [],
    a_signalled_request_frees_the_slots_before_it [],
    batches_run_in_order [],
    both_directions_stream_at_once [],
    later_writes_win_and_a_read_sees_them [],
    reads_queue_behind_the_read_depth [],
    a_fence_waits_for_earlier_reads [],
    the_last_byte_lands_last [],
    a_peer_is_served_while_it_makes_no_call [],
    posted_requests_leave_without_a_poll [],
    queue_pairs_share_a_completion_queue [],
    a_full_completion_queue_loses_nothing [SOFTWARE],
}

fn only_signalled_requests_complete(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let (from, to) = (hosts.a.buffer(200).filled(1), hosts.b.buffer(200));
    for i in 0..20 {
        b.expect(i, to.sge(10 * i, 10));
        a.post(Work::send(from.sge(10 * i, 10)).id(i).signaled(i % 7 == 5));
    }
    (0..20).for_each(|i| _ = b.received(i));
    [5, 12, 19].into_iter().for_each(|i| _ = a.sent(i));
    a.assert_quiet();
    assert_eq!(to.contents(), from.contents());
}

fn signal_all_signals_all(hosts: &Hosts<'_>) {
    let (a, _b) = hosts.pair_with(&with(|config: &mut QpConfig| config.signal_all = true));
    let (from, to) = (hosts.a.buffer(8), hosts.b.buffer(8));
    (0..5).for_each(|i| a.post(Work::new(Op::WRITE, from.whole()).at(&to, 0).id(i).signaled(false)));
    (0..5).for_each(|i| _ = a.sent(i));
}

fn a_signalled_request_frees_the_slots_before_it(hosts: &Hosts<'_>) {
    let (a, _b) = hosts.pair_with(&with(|config: &mut QpConfig| config.send_depth = 8));
    let depth = a.qp.config().send_depth as usize;
    let (from, to) = (hosts.a.buffer(8), hosts.b.buffer(8));
    for round in 0..20 {
        for i in 1..=depth {
            a.post(Work::new(Op::WRITE, from.whole()).at(&to, 0).id(round).signaled(i == depth));
        }
        a.sent(round);
    }
}

fn batches_run_in_order(hosts: &Hosts<'_>) {
    const COUNT: usize = 99;
    const SIZE: usize = 300;
    let (a, b) = hosts.pair();
    let (local, remote) = (hosts.a.buffer(COUNT * SIZE), hosts.b.buffer(COUNT * SIZE));
    let op = |i: usize| [Op::SEND, Op::WRITE, Op::SEND, Op::READ][i % 4];
    for i in 0..COUNT {
        (if op(i) == Op::READ { &remote } else { &local }).write(i * SIZE, &pattern(i, SIZE));
    }
    let sends = || (0..COUNT).filter(|&i| op(i) == Op::SEND);
    let lists: Vec<_> = sends().map(|i| (i as u64, [remote.sge(i * SIZE, SIZE)])).collect();
    let receives: Vec<_> = lists.iter().map(|(id, list)| RecvRequest::new(*id, list)).collect();
    // SAFETY: one thread posts, and the lists outlive the call.
    unsafe { b.qp.post_recv(&receives) }.unwrap();
    let work = |i| Work::new(op(i), local.sge(i * SIZE, SIZE)).at(&remote, i * SIZE).id(i);
    a.try_post(&(0..COUNT).map(work).collect::<Vec<_>>()).unwrap();
    a.try_post(&[]).unwrap();

    let (mut all, mut count) = ([Completion::default(); COUNT + 5], 0);
    hosts.a.until("the batch", || {
        // SAFETY: one thread polls.
        count += unsafe { a.send_cq.poll(&mut all[count..]) }.unwrap();
        (count >= COUNT).then_some(())
    });
    let ended: Vec<_> = all[..count].iter().map(|completion| (completion.id, completion.status)).collect();
    assert_eq!(ended, (0..COUNT as u64).map(|id| (id, Status::SUCCESS)).collect::<Vec<_>>());
    sends().for_each(|i| _ = b.received(i));
    let expected: Vec<u8> = (0..COUNT).flat_map(|i| pattern(i, SIZE)).collect();
    local.assert_holds_only(0, &expected, "the requester's memory");
    remote.assert_holds_only(0, &expected, "the responder's memory");
}

/// Short rings, so that they wrap many times.
fn both_directions_stream_at_once(hosts: &Hosts<'_>) {
    const DEPTH: usize = 6;
    const SLOT: usize = 6000;
    let depth = DEPTH as u32;
    let (a, b) = hosts.pair_with(&with(|c: &mut QpConfig| (c.send_depth, c.recv_depth) = (depth, depth)));
    let sides = [a, b].map(|side| (side.host.buffer(DEPTH * SLOT), side.host.buffer(DEPTH * SLOT), side));
    let message = |i: usize| pattern(i, i * 613 % SLOT);
    for round in 0..30 {
        let messages = || (0..DEPTH).map(|slot| (round * DEPTH + slot, slot * SLOT));
        for (_, inbox, side) in &sides {
            messages().for_each(|(i, offset)| side.expect(i, inbox.sge(offset, SLOT)));
        }
        for (i, offset) in messages() {
            for (outbox, _, side) in &sides {
                outbox.write(offset, &message(i));
                side.post(Work::send(outbox.sge(offset, message(i).len())).id(i));
            }
        }
        for (i, offset) in messages() {
            for (_, inbox, side) in &sides {
                let length = side.received(i).length as usize;
                assert!(inbox.read(offset, length) == message(i), "message {i}");
                side.sent(i);
            }
        }
    }
}

fn later_writes_win_and_a_read_sees_them(hosts: &Hosts<'_>) {
    let (a, _b) = hosts.pair();
    let (from, back, to) = (hosts.a.buffer(40_000).filled(1), hosts.a.buffer(20_000), hosts.b.buffer(20_000));
    let mut expected = vec![0; 20_000];
    for i in 0..20 {
        let (source, target, length) = (i * 997, i * 401, 12_000 - i * 577);
        expected[target..][..length].copy_from_slice(&from.read(source, length));
        a.post(Work::new(Op::WRITE, from.sge(source, length)).at(&to, target).signaled(false));
    }
    a.run(Work::new(Op::READ, back.whole()).at(&to, 0));
    back.assert_holds_only(0, &expected, "what the READ saw");
}

fn reads_queue_behind_the_read_depth(hosts: &Hosts<'_>) {
    const COUNT: usize = 40;
    const SIZE: usize = 5000;
    for (asks, serves) in [(16, 16), (16, 1), (2, 16)] {
        let config = |depth| with(|config: &mut QpConfig| config.read_depth = depth);
        let (a, _b) = hosts.join(hosts.a.side(&config(asks)), hosts.b.side(&config(serves)));
        let (to, from) = (hosts.a.buffer(COUNT * SIZE), hosts.b.buffer(COUNT * SIZE).filled(1));
        (0..COUNT)
            .for_each(|i| a.post(Work::new(Op::READ, to.sge(i * SIZE, SIZE)).at(&from, i * SIZE).id(i)));
        (0..COUNT).for_each(|i| _ = a.sent(i));
        to.assert_holds_only(0, &from.contents(), &format!("depths {asks} and {serves}"));
    }
}

fn a_fence_waits_for_earlier_reads(hosts: &Hosts<'_>) {
    const SIZE: usize = 100_000;
    let (a, b) = hosts.pair();
    let (relay, from, to) = (hosts.a.buffer(SIZE), hosts.b.buffer(SIZE).filled(1), hosts.b.buffer(SIZE));
    b.expect(1, to.whole());
    let read = Work::new(Op::READ, relay.whole()).at(&from, 0).id(1);
    a.try_post(&[read, Work::send(relay.whole()).with(SendFlags::FENCE).id(2)]).unwrap();
    b.received(1);
    to.assert_holds_only(0, &from.contents(), "what the READ fetched, sent back");
    a.sent(1);
    a.sent(2);
}

fn the_last_byte_lands_last(hosts: &Hosts<'_>) {
    let (a, _b) = hosts.pair();
    let (from, to) = (hosts.a.buffer(30_000), hosts.b.buffer(30_000));
    for (round, size) in [2, 64, 257, 4096, 4097, 30_000].into_iter().cycle().take(24).enumerate() {
        let data = pattern(round, size);
        from.write(0, &data);
        to.clear();
        a.post(Work::new(Op::WRITE, from.sge(0, size)).at(&to, 0));
        // Another thread than this one does the writing, as this one does not drive the receiver.
        patiently("the last byte", || {
            hosts.a.device.progress();
            (to.read(size - 1, 1)[0] != 0).then_some(())
        });
        assert!(to.read(0, size) == data, "a WRITE of {size} bytes showed its last byte early");
        a.sent(0);
    }
}

fn a_peer_is_served_while_it_makes_no_call(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let (local, remote) = (hosts.a.buffer(300_000), hosts.b.buffer(300_000).filled(1));
    let inbox = hosts.b.buffer(300_000);
    b.expect(1, inbox.whole());
    for work in [Work::new(Op::READ, local.whole()).at(&remote, 0), Work::send(local.whole())] {
        a.post(work);
        assert_eq!(patiently("an absent peer", || poll(&a.send_cq)).status, Status::SUCCESS);
    }
    b.received(1);
    inbox.assert_holds_only(0, &remote.contents(), "the data, read and sent back");
}

fn posted_requests_leave_without_a_poll(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair();
    let (from, to) = (hosts.a.buffer(50 * 3000).filled(1), hosts.b.buffer(50 * 3000));
    for i in 0..50 {
        b.expect(i, to.sge(i * 3000, 3000));
        a.post(Work::send(from.sge(i * 3000, 3000)).signaled(false));
    }
    for i in 0..50 {
        let received = patiently("an absent sender", || poll(&b.recv_cq));
        assert_eq!((received.id, received.status), (i, Status::SUCCESS));
    }
    to.assert_holds_only(0, &from.contents(), "the messages");
}

fn queue_pairs_share_a_completion_queue(hosts: &Hosts<'_>) {
    const PAIRS: usize = 8;
    const EACH: usize = 5;
    const SIZE: usize = 2000;
    let (config, near, far) = (QpConfig::default(), hosts.a.cq(), hosts.b.cq());
    let join = |_| {
        hosts.join(hosts.a.side_on(&config, &near, &near, None), hosts.b.side_on(&config, &far, &far, None))
    };
    let pairs: Vec<_> = (0..PAIRS).map(join).collect();
    let (from, to) = (hosts.a.buffer(PAIRS * EACH * SIZE).filled(1), hosts.b.buffer(PAIRS * EACH * SIZE));
    for id in 0..PAIRS * EACH {
        let (a, b) = &pairs[id % PAIRS];
        b.expect(id, to.sge(id * SIZE, SIZE));
        a.post(Work::send(from.sge(id * SIZE, SIZE)).id(id));
    }
    for (cq, sending) in [(&near, true), (&far, false)] {
        let mut next: Vec<_> = (0..PAIRS).collect();
        for _ in 0..PAIRS * EACH {
            let completion = hosts.a.next(cq);
            let pair = completion.id as usize % PAIRS;
            let qpn = if sending { pairs[pair].0.qp.qpn() } else { pairs[pair].1.qp.qpn() };
            assert_eq!(
                (completion.id as usize, completion.status, completion.qpn),
                (next[pair], Status::SUCCESS, qpn)
            );
            next[pair] += PAIRS;
        }
    }
    to.assert_holds_only(0, &from.contents(), "the messages");
}

fn a_full_completion_queue_loses_nothing(hosts: &Hosts<'_>) {
    let [a, b] = [&hosts.a, &hosts.b].map(|host| {
        let cq = host.device.create_cq(&with(|config: &mut CqConfig| config.depth = 2)).unwrap();
        host.side_on(&QpConfig::default(), &cq, &cq, None)
    });
    let (a, b) = hosts.join(a, b);
    let count = a.send_cq.depth() as usize + 40;
    let (from, to) = (hosts.a.buffer(count).filled(1), hosts.b.buffer(count));
    for i in 0..count {
        b.expect(i, to.sge(i, 1));
        a.post(Work::send(from.sge(i, 1)).id(i));
    }
    hosts.a.settle();
    (0..count).for_each(|i| _ = b.received(i));
    (0..count).for_each(|i| _ = a.sent(i));
    assert_eq!(to.contents(), from.contents());
}
