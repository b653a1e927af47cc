//! Fetch-and-add and compare-and-swap.

use adverb::{CompletionKind, Op, SendFlags, Status};

use crate::rig::Hosts;
use crate::work::Work;

cases! {
    fetch_and_add_wraps_and_returns_the_old_value [ATOMICS],
    compare_and_swap_swaps_only_on_a_match [ATOMICS],
    additions_from_several_queue_pairs_each_count_once [ATOMICS],
    an_atomic_keeps_its_place_among_writes_and_reads [ATOMICS],
    a_misaligned_atomic_changes_nothing [ATOMICS],
}

fn fetch_and_add_wraps_and_returns_the_old_value(hosts: &Hosts<'_>) {
    let (a, _b) = hosts.pair();
    let (result, target) = (hosts.a.buffer(24), hosts.b.buffer(24));
    let mut value = 0u64;
    for add in [0x0102_0304_0506_0708, 0, 0xffff_ffff, u64::MAX] {
        let done = a.run(Work::new(Op::FETCH_ADD, result.sge(8, 8)).at(&target, 8).operands(add, 99));
        assert_eq!((done.kind, done.length), (CompletionKind::FETCH_ADD, 8));
        result.assert_holds_only(8, &value.to_ne_bytes(), "the old value");
        value = value.wrapping_add(add);
        target.assert_holds_only(8, &value.to_ne_bytes(), "the sum");
    }
}

fn compare_and_swap_swaps_only_on_a_match(hosts: &Hosts<'_>) {
    const BIG: u64 = 0x1122_3344_5566_7788;
    let (a, _b) = hosts.pair();
    let (result, target) = (hosts.a.buffer(8), hosts.b.buffer(8));
    for (compare, swap, old, new) in [(0, BIG, 0, BIG), (BIG ^ 1 << 63, 5, BIG, BIG), (BIG, 7, BIG, 7)] {
        let done = a.run(Work::new(Op::COMPARE_SWAP, result.whole()).at(&target, 0).operands(swap, compare));
        assert_eq!((done.kind, result.word(0), target.word(0)), (CompletionKind::COMPARE_SWAP, old, new));
    }
}

fn additions_from_several_queue_pairs_each_count_once(hosts: &Hosts<'_>) {
    const COUNT: usize = 150;
    let pairs = [hosts.pair(), hosts.pair(), hosts.pair()];
    let (results, target) = (hosts.a.buffer(8 * COUNT), hosts.b.buffer(8));
    for i in 0..COUNT {
        pairs[i % 3]
            .0
            .post(Work::new(Op::FETCH_ADD, results.sge(8 * i, 8)).at(&target, 0).operands(1, 0).id(i));
    }
    (0..COUNT).for_each(|i| _ = pairs[i % 3].0.sent(i));
    let mut seen: Vec<_> = (0..COUNT).map(|i| results.word(8 * i)).collect();
    seen.sort_unstable();
    assert_eq!(seen, (0..COUNT as u64).collect::<Vec<_>>());
    assert_eq!(target.word(0), COUNT as u64);
}

fn an_atomic_keeps_its_place_among_writes_and_reads(hosts: &Hosts<'_>) {
    let (a, _b) = hosts.pair();
    let (local, target) = (hosts.a.buffer(24), hosts.b.buffer(8));
    local.write(0, &40u64.to_ne_bytes());
    a.try_post(&[
        Work::new(Op::WRITE, local.sge(0, 8)).at(&target, 0).signaled(false),
        Work::new(Op::FETCH_ADD, local.sge(8, 8)).at(&target, 0).operands(2, 0).signaled(false),
        Work::new(Op::READ, local.sge(16, 8)).at(&target, 0).with(SendFlags::FENCE),
    ])
    .unwrap();
    a.sent(0);
    assert_eq!([local.word(8), local.word(16)], [40, 42]);
}

/// A requester may notice while posting, or leave it to the responder.
fn a_misaligned_atomic_changes_nothing(hosts: &Hosts<'_>) {
    let (a, _b) = hosts.pair();
    let (result, target) = (hosts.a.buffer(8), hosts.b.buffer(16));
    match a.try_post(&[Work::new(Op::FETCH_ADD, result.whole()).at(&target, 4).operands(1, 0)]) {
        Ok(()) => _ = a.send_ends(0, Status::REMOTE_INVALID_REQUEST),
        Err(refusal) => assert_eq!(refusal.error.errno(), libc::EINVAL),
    }
    target.assert_untouched();
}
