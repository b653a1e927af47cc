//! Memory windows, their invalidation, and ATOMIC WRITE.

use adverb::raw::MemoryWindow;
use adverb::{Access, Binding, CompletionFlags, CompletionKind, Op, QpType, SendRequest, Status, WindowType};

use crate::buffer::{Buffer, pattern};
use crate::rig::{Hosts, Side, of_type};
use crate::work::Work;

cases! {
    a_window_gives_its_own_rights_within_its_own_bounds [WINDOWS],
    a_window_of_type_2_belongs_to_the_queue_pair_that_bound_it [WINDOWS],
    a_window_closes_in_every_way [WINDOWS],
    a_send_of_any_length_invalidates [WINDOWS],
    a_bad_bind_fails_after_earlier_requests [WINDOWS],
    binds_keep_their_place_when_requests_are_repeated [WINDOWS],
    an_unreliable_connection_binds_too [WINDOWS, UC],
    an_atomic_write_follows_earlier_writes [ATOMIC_WRITE],
    an_atomic_write_needs_alignment_and_the_right_to_write [ATOMIC_WRITE],
}

/// Memory that no peer reaches by the region's own key.
fn private(hosts: &Hosts<'_>) -> Buffer {
    Buffer::new(&hosts.b.pd, 100, Access::LOCAL_WRITE | Access::WINDOW_BIND)
}

/// Bytes 10 to 29, for writing.
fn middle(buffer: &Buffer) -> Binding {
    let (region, address) = (buffer.region.lkey(), buffer.region.address() + 10);
    Binding { region, address, length: 20, access: Access::REMOTE_WRITE, zero_based: false }
}

fn bind(window: &MemoryWindow, to: &Binding) -> Work {
    let mut work = Work::list(Op::BIND_WINDOW, &[]);
    work.request = SendRequest::bind(0, window.next_key(), to);
    work.signaled(true)
}

fn keyed(mut work: Work, key: u32, address: u64) -> Work {
    (work.request.remote_key, work.request.remote_address) = (key, address);
    work
}

fn invalidate(key: u32) -> Work {
    keyed(Work::list(Op::LOCAL_INVALIDATE, &[]), key, 0)
}

#[track_caller]
fn ends(side: &Side<'_>, op: Op, (key, address): (u32, u64), length: usize, status: Status) {
    let local = side.host.buffer(length).filled(1);
    side.post(keyed(Work::new(op, local.whole()), key, address));
    side.send_ends(0, status);
}

fn a_window_gives_its_own_rights_within_its_own_bounds(hosts: &Hosts<'_>) {
    let ((_a, b), target) = (hosts.pair(), private(hosts));
    let (window, to) = (hosts.b.pd.create_window(WindowType::One).unwrap(), middle(&target));
    let first_key = window.key();
    assert_eq!(b.run(bind(&window, &to)).kind, CompletionKind::BIND_WINDOW);
    let key = window.key();
    assert_eq!((key >> 8, key as u8), (first_key >> 8, (first_key as u8).wrapping_add(1)));
    for (op, place, length, status) in [
        (Op::WRITE, (key, to.address), 20, Status::SUCCESS),
        (Op::WRITE, (key, to.address - 1), 1, Status::REMOTE_ACCESS),
        (Op::WRITE, (key, to.address + 1), 20, Status::REMOTE_ACCESS),
        (Op::READ, (key, to.address), 1, Status::REMOTE_ACCESS),
        (Op::WRITE, (first_key, to.address + 1), 1, Status::REMOTE_ACCESS),
    ] {
        let (a, _b) = hosts.pair();
        ends(&a, op, place, length, status);
    }
    target.assert_holds_only(10, &pattern(1, 20), "the one WRITE that was allowed");

    // It is no local key.
    b.post(Work::send(adverb::Sge { address: to.address, length: 1, lkey: key }));
    b.send_ends(0, Status::LOCAL_PROTECTION);
}

fn a_window_of_type_2_belongs_to_the_queue_pair_that_bound_it(hosts: &Hosts<'_>) {
    let ((a, b), target) = (hosts.pair(), private(hosts).filled(2));
    let window = hosts.b.pd.create_window(WindowType::Two).unwrap();
    b.run(bind(&window, &Binding { zero_based: true, access: Access::REMOTE_READ, ..middle(&target) }));

    let (stranger, _its_peer) = hosts.pair();
    ends(&stranger, Op::READ, (window.key(), 0), 1, Status::REMOTE_ACCESS);
    let ((stranger, its_peer), inbox) = (hosts.pair(), hosts.b.buffer(1));
    its_peer.expect(0, inbox.whole());
    ends(&stranger, Op::SEND_WITH_INVALIDATE, (window.key(), 0), 1, Status::REMOTE_ACCESS);
    its_peer.receive_ends(0, Status::WINDOW);

    let copy = hosts.a.buffer(15);
    a.run(keyed(Work::new(Op::READ, copy.whole()), window.key(), 5));
    assert_eq!(copy.contents(), target.read(15, 15));
}

fn a_window_closes_in_every_way(hosts: &Hosts<'_>) {
    for way in ["invalidated", "bound to nothing", "dropped", "its region dropped"] {
        let ((a, b), target) = (hosts.pair(), private(hosts));
        let kind = if way == "bound to nothing" { WindowType::One } else { WindowType::Two };
        let (window, to) = (hosts.b.pd.create_window(kind).unwrap(), middle(&target));
        b.run(bind(&window, &to));
        let place = (window.key(), to.address);
        ends(&a, Op::WRITE, place, 1, Status::SUCCESS);
        assert!(target.region.has_windows().unwrap());
        match way {
            "invalidated" => assert_eq!(b.run(invalidate(place.0)).kind, CompletionKind::LOCAL_INVALIDATE),
            "bound to nothing" => _ = b.run(bind(&window, &Binding::default())),
            "dropped" => drop(window),
            _ => {
                let _memory = target.deregister();
                return ends(&a, Op::WRITE, place, 1, Status::REMOTE_ACCESS);
            }
        }
        assert!(!target.region.has_windows().unwrap(), "{way}");
        ends(&a, Op::WRITE, place, 2, Status::REMOTE_ACCESS);
        target.assert_holds_only(10, &pattern(1, 1), way);
    }
}

fn a_send_of_any_length_invalidates(hosts: &Hosts<'_>) {
    let ((a, b), target, inbox) = (hosts.pair(), private(hosts), hosts.b.buffer(70_000));
    let window = hosts.b.pd.create_window(WindowType::Two).unwrap();
    for length in [1, hosts.mtu() + 1, 70_000] {
        b.run(bind(&window, &middle(&target)));
        b.expect(0, inbox.whole());
        ends(&a, Op::SEND_WITH_INVALIDATE, (window.key(), 0), length, Status::SUCCESS);
        let done = b.received(0);
        assert_eq!((done.flags, done.immediate), (CompletionFlags::INVALIDATED, window.key()));
        assert_eq!(inbox.read(0, done.length as usize), pattern(1, length));
    }
    ends(&a, Op::WRITE, (window.key(), middle(&target).address), 1, Status::REMOTE_ACCESS);
}

fn a_bad_bind_fails_after_earlier_requests(hosts: &Hosts<'_>) {
    let (target, other_domain) = (private(hosts), hosts.b.device.create_pd().unwrap());
    let unfit = [
        Buffer::new(&hosts.b.pd, 100, Access::LOCAL_WRITE),
        Buffer::new(&hosts.b.pd, 100, Access::WINDOW_BIND),
        Buffer::new(&other_domain, 100, Access::all()),
    ];
    let [one, two, bound] = [WindowType::One, WindowType::Two, WindowType::Two]
        .map(|kind| hosts.b.pd.create_window(kind).unwrap());
    let foreign = other_domain.create_window(WindowType::Two).unwrap();
    let ((_a, b), good) = (hosts.pair(), middle(&target));
    b.run(bind(&bound, &good));
    let wrong = [
        invalidate(one.key()),
        invalidate(bound.key() ^ 1),
        invalidate(target.region.rkey()),
        bind(&two, &Binding { length: 91, ..good }),
        bind(&two, &Binding { length: u64::MAX, ..good }),
        bind(&two, &Binding { length: 0, ..good }),
        bind(&one, &Binding { zero_based: true, ..good }),
        bind(&bound, &good),
        bind(&foreign, &good),
    ];
    for work in wrong.into_iter().chain(unfit.iter().map(|buffer| bind(&two, &middle(buffer)))) {
        let ((_a, b), far) = (hosts.pair(), hosts.a.buffer(8));
        let write = Work::new(Op::WRITE, target.sge(0, 8)).at(&far, 0);
        b.try_post(&[write.clone().id(1), work.id(2), write.id(3)]).unwrap();
        for (id, status) in [(1, Status::SUCCESS), (2, Status::WINDOW), (3, Status::FLUSHED)] {
            b.send_ends(id, status);
        }
    }
}

/// The peer has no receive at first, so the requester goes back over binds that it must not carry out twice.
fn binds_keep_their_place_when_requests_are_repeated(hosts: &Hosts<'_>) {
    const ROUNDS: usize = 20;
    let ((a, b), target, far) = (hosts.pair(), private(hosts), hosts.a.buffer(8));
    let window = hosts.b.pd.create_window(WindowType::Two).unwrap();
    let round = |_| {
        let read = Work::new(Op::READ, target.sge(50, 8)).at(&far, 0);
        [bind(&window, &middle(&target)), Work::send(target.sge(0, 8)), read, invalidate(window.key())]
    };
    let batch: Vec<_> = (0..ROUNDS).flat_map(round).enumerate().map(|(id, work)| work.id(id)).collect();
    b.try_post(&batch).unwrap();
    for round in 0..ROUNDS {
        b.sent(4 * round);
        if round % 8 == 0 {
            b.assert_quiet();
        }
        a.expect(round, far.whole());
        a.received(round);
        (1..4).for_each(|step| _ = b.sent(4 * round + step));
    }
    assert!(!target.region.has_windows().unwrap());
}

fn an_unreliable_connection_binds_too(hosts: &Hosts<'_>) {
    let ((a, b), target) = (hosts.pair_with(&of_type(QpType::Uc)), private(hosts));
    let (window, to) = (hosts.b.pd.create_window(WindowType::Two).unwrap(), middle(&target));
    b.run(bind(&window, &to));
    ends(&a, Op::WRITE, (window.key(), to.address), 20, Status::SUCCESS);
    a.ping(&b);
    target.assert_holds_only(10, &pattern(1, 20), "the WRITE");
}

fn an_atomic_write_follows_earlier_writes(hosts: &Hosts<'_>) {
    const VALUE: u64 = 0x0102_0304_0506_0708;
    let ((a, _b), local) = (hosts.pair(), hosts.a.buffer(8).filled(1));
    let target = Buffer::new(&hosts.b.pd, 24, Access::LOCAL_WRITE | Access::REMOTE_WRITE);
    for id in 0..40 {
        a.post(Work::new(Op::WRITE, local.whole()).at(&target, 8).signaled(false));
        a.post(Work::list(Op::ATOMIC_WRITE, &[]).at(&target, 8).operands(VALUE + id as u64, 0).id(id));
    }
    (0..40).for_each(|id| assert_eq!(a.sent(id).kind, CompletionKind::ATOMIC_WRITE));
    target.assert_holds_only(8, &(VALUE + 39).to_ne_bytes(), "the last word");
}

fn an_atomic_write_needs_alignment_and_the_right_to_write(hosts: &Hosts<'_>) {
    for (rights, offset, status) in [
        (Access::all(), 4, Status::REMOTE_INVALID_REQUEST),
        (Access::all() - Access::REMOTE_WRITE, 8, Status::REMOTE_ACCESS),
    ] {
        let ((a, _b), target) = (hosts.pair(), Buffer::new(&hosts.b.pd, 24, rights));
        a.post(Work::list(Op::ATOMIC_WRITE, &[]).at(&target, offset).operands(7, 0));
        a.send_ends(0, status);
        target.assert_untouched();
    }
}
