//! Completion events, asynchronous events and timestamps.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use adverb::{Access, CqConfig, EventKind, Op, QpConfig, QpState, SendFlags, Status, clock};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::buffer::Buffer;
use crate::rig::{Hosts, PATIENCE, Side, poll, with};
use crate::work::Work;

cases! {
    an_armed_queue_wakes_a_sleeper_once [],
    a_sender_can_sleep_until_its_completion [],
    a_queue_that_was_full_wakes_its_sleeper [SOFTWARE],
    solicited_only_waits_for_a_solicited_message [],
    solicited_only_wakes_for_a_failure [NAKS],
    a_queue_without_events_cannot_be_armed [],
    a_queue_can_be_dropped_with_an_event_waiting [],
    a_refused_write_raises_an_event_at_the_responder [],
    timestamps_come_on_request [],
    a_wait_sleeps_until_a_completion_or_its_timeout [],
}

fn readable(fd: BorrowedFd<'_>, within: Duration) -> bool {
    let within = Timespec::try_from(within).unwrap();
    rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&within)).unwrap() == 1
}

fn pair_on<'h>(hosts: &'h Hosts<'_>, config: &CqConfig) -> (Side<'h>, Side<'h>) {
    let [a, b] = [&hosts.a, &hosts.b].map(|host| {
        let cq = host.device.create_cq(config).unwrap();
        host.side_on(&QpConfig::default(), &cq, &cq, None)
    });
    hosts.join(a, b)
}

fn sleepers<'h>(hosts: &'h Hosts<'_>) -> (Side<'h>, Side<'h>) {
    pair_on(hosts, &with(|config: &mut CqConfig| config.events = true))
}

/// Sleeps, with no call into the library, until the side's one event comes.
#[track_caller]
fn sleep_until_event(side: &Side<'_>) {
    assert!(readable(side.recv_cq.event_fd().unwrap(), PATIENCE), "no event came");
    assert!(side.recv_cq.take_event().unwrap());
    assert_no_event(side);
}

#[track_caller]
fn assert_no_event(side: &Side<'_>) {
    assert!(!readable(side.recv_cq.event_fd().unwrap(), Duration::ZERO));
    assert!(!side.recv_cq.take_event().unwrap());
}

fn an_armed_queue_wakes_a_sleeper_once(hosts: &Hosts<'_>) {
    let (a, b) = sleepers(hosts);
    let (from, to) = (hosts.a.buffer(8), hosts.b.buffer(8));
    for round in 0..5 {
        b.expect(round, to.whole());
        b.recv_cq.arm(false).unwrap();
        assert_no_event(&b);
        a.post(Work::send(from.whole()));
        sleep_until_event(&b);
        assert_eq!(poll(&b.recv_cq).map(|completion| completion.id), Some(round as u64));
        a.sent(0);
        a.ping(&b);
        assert_no_event(&b);
    }
}

fn a_queue_that_was_full_wakes_its_sleeper(hosts: &Hosts<'_>) {
    let (a, _b) = pair_on(hosts, &with(|config: &mut CqConfig| (config.events, config.depth) = (true, 4)));
    let (local, remote) = (hosts.a.buffer(8), hosts.b.buffer(8));
    (0..8).for_each(|_| a.post(Work::new(Op::WRITE, local.whole()).at(&remote, 0)));
    a.host.until("all to be sent", || (a.qp.counters().unwrap().bytes_sent >= 64).then_some(()));
    hosts.wait_for_earlier_packets();
    a.send_cq.arm(false).unwrap();
    // SAFETY: no other thread polls.
    let taken = unsafe { a.send_cq.poll(&mut [Default::default(); 16]) }.unwrap();
    // Not by some later round of the progress thread, which an idle device may never have.
    assert!(
        readable(a.send_cq.event_fd().unwrap(), Duration::ZERO),
        "no event came after {taken} completions"
    );
}

fn a_sender_can_sleep_until_its_completion(hosts: &Hosts<'_>) {
    let (a, _b) = sleepers(hosts);
    let (local, remote) = (hosts.a.buffer(300_000), hosts.b.buffer(300_000));
    for op in [Op::WRITE, Op::READ] {
        a.send_cq.arm(false).unwrap();
        a.post(Work::new(op, local.whole()).at(&remote, 0));
        sleep_until_event(&a);
        assert_eq!(poll(&a.send_cq).map(|completion| completion.status), Some(Status::SUCCESS));
    }
}

fn solicited_only_waits_for_a_solicited_message(hosts: &Hosts<'_>) {
    let (a, b) = sleepers(hosts);
    let (from, to) = (hosts.a.buffer(10_000), hosts.b.buffer(10_000));
    b.recv_cq.arm(true).unwrap();
    a.ping(&b);
    assert_no_event(&b);
    b.expect(1, to.whole());
    a.post(Work::send(from.whole()).with(SendFlags::SOLICITED));
    sleep_until_event(&b);
    b.received(1);
    a.sent(0);
}

fn solicited_only_wakes_for_a_failure(hosts: &Hosts<'_>) {
    let (_a, b) = sleepers(hosts);
    let to = hosts.b.buffer(8);
    b.expect(1, to.whole());
    b.recv_cq.arm(true).unwrap();
    b.qp.modify(&QpState::Error.into()).unwrap();
    sleep_until_event(&b);
    b.receive_ends(1, Status::FLUSHED);
}

fn a_queue_without_events_cannot_be_armed(hosts: &Hosts<'_>) {
    let cq = hosts.a.cq();
    assert!(cq.event_fd().is_none());
    let refusal = cq.arm(false).unwrap_err();
    assert!(refusal.errno() == libc::EINVAL && refusal.message().contains("events"), "{refusal}");
}

/// libibverbs waits for ever to destroy a queue whose events were not all acknowledged.
fn a_queue_can_be_dropped_with_an_event_waiting(hosts: &Hosts<'_>) {
    let (a, b) = sleepers(hosts);
    for take in [true, false] {
        b.recv_cq.arm(false).unwrap();
        a.ping(&b);
        assert!(readable(b.recv_cq.event_fd().unwrap(), PATIENCE));
        assert!(!take || b.recv_cq.take_event().unwrap());
    }
}

fn a_refused_write_raises_an_event_at_the_responder(hosts: &Hosts<'_>) {
    let (a, b) = hosts.pair_with(&with(|config: &mut QpConfig| config.context = 0xfeed_0000_0042));
    let (from, to) = (hosts.a.buffer(8).filled(1), Buffer::new(&hosts.b.pd, 8, Access::LOCAL_WRITE));
    a.post(Work::new(Op::WRITE, from.whole()).at(&to, 0));
    assert!(readable(hosts.b.device.event_fd(), PATIENCE));
    let event = hosts.b.event(EventKind::QP_ACCESS);
    assert_eq!((event.qpn, event.context), (b.qp.qpn(), 0xfeed_0000_0042));
    hosts.b.settle();
    while hosts.b.device.next_event().unwrap().is_some() {}
    assert!(!readable(hosts.b.device.event_fd(), Duration::ZERO));
    to.assert_untouched();
}

fn timestamps_come_on_request(hosts: &Hosts<'_>) {
    let (local, remote) = (hosts.a.buffer(8), hosts.b.buffer(8));
    for timestamps in [true, false] {
        let (a, _b) = pair_on(hosts, &with(|config: &mut CqConfig| config.timestamps = timestamps));
        let before = clock::now();
        let stamp = a.run(Work::new(Op::READ, local.whole()).at(&remote, 0)).timestamp;
        let expected = if timestamps { before..=clock::now() } else { 0..=0 };
        assert!(expected.contains(&stamp), "{stamp} is outside {expected:?}");
    }
}

fn a_wait_sleeps_until_a_completion_or_its_timeout(hosts: &Hosts<'_>) {
    const PAUSE: Duration = Duration::from_millis(30);
    for events in [false, true] {
        let (a, b) = pair_on(hosts, &with(|config: &mut CqConfig| config.events = events));
        let (from, to, cq) = (hosts.a.buffer(8), hosts.b.buffer(8), &b.recv_cq);
        // SAFETY: one thread at a time waits.
        let wait = |timeout| unsafe { cq.wait(&mut [MaybeUninit::uninit(); 2], timeout) }.unwrap();
        let start = Instant::now();
        assert_eq!([Duration::ZERO, PAUSE].map(wait), [0, 0]);
        assert!(start.elapsed() >= PAUSE);
        b.expect(0, to.whole());
        std::thread::scope(|threads| {
            let waiter = threads.spawn(|| wait(2 * PATIENCE));
            std::thread::sleep(PAUSE);
            a.run(Work::send(from.whole()));
            assert_eq!(waiter.join().unwrap(), 1);
        });
        assert!(start.elapsed() < PATIENCE, "the completion did not wake it");
        if hosts.have(crate::rig::Needs::SOFTWARE) && events {
            assert_no_event(&b);
        }
    }
}
