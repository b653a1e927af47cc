//! The checks of `fuzz/`, on seeded bytes and on each input that fuzzing has found a fault with.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::checks::receiving::{self, Reached};
use crate::checks::rig::{Rig, Wires};
use crate::checks::{handshakes, parsers, streams};

/// Calls `check` with `count` inputs of up to `most` bytes, and sums what it returns.
fn for_seeds(count: u64, most: usize, mut check: impl FnMut(&[u8]) -> usize) -> usize {
    let with_seed = |seed: u64| {
        let mut state = seed;
        let mut next = || {
            state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
            (state >> 40) as usize
        };
        let bytes: Vec<u8> = (0..next() % (most + 1)).map(|_| next() as u8).collect();
        catch_unwind(AssertUnwindSafe(|| check(&bytes))).unwrap_or_else(|_| panic!("seed {seed} fails"))
    };
    (0..count).map(with_seed).sum()
}

#[test]
fn any_bytes_parse_as_a_packet_or_are_refused() {
    let packets = for_seeds(200_000, 80, |bytes| parsers::packet(bytes).into());
    assert!(packets > 50, "only {packets} were packets");
}

#[test]
fn any_bytes_parse_as_a_management_datagram_or_are_refused() {
    let messages = for_seeds(10_000, 300, |bytes| parsers::management_datagram(bytes).into());
    assert!(messages > 1000, "only {messages} were messages");
}

#[test]
fn xdp_passes_on_only_the_packets_that_were_sent() {
    let packets = for_seeds(300, 400, crate::checks::frames::run);
    assert!(packets > 1000, "only {packets} came out");
}

#[test]
fn no_scribble_leads_the_reader_out_of_its_ring() {
    let mut spoilt = 0;
    let whole = for_seeds(3000, 1000, |bytes| {
        let [before, after] = crate::checks::ring::run(bytes);
        spoilt += after;
        before
    });
    assert!(whole > 1000 && spoilt > 1000, "{whole} and {spoilt} records");
}

#[test]
fn handshakes_end_cleanly_whatever_arrives() {
    let established = for_seeds(2000, 1000, handshakes::run);
    assert!(established > 100, "only {established} were established");
}

fn receive(wires: Wires, count: u64, from_stranger: bool) -> Reached {
    let (mut rig, mut reached) = (Rig::open(wires), Reached::default());
    for_seeds(count, 1000, |bytes| {
        receiving::run(&mut rig, bytes, from_stranger, &mut reached);
        0
    });
    reached
}

#[test]
fn a_peer_reaches_only_the_memory_that_it_was_offered() {
    for (wires, count) in [(Wires::Roce, 400), (Wires::Fallback, 400)] {
        let reached @ Reached { writes, reads, refusals, successes, .. } = receive(wires, count, false);
        assert!(
            [writes, reads, refusals, successes].iter().all(|&count| count >= 10),
            "{wires:?}: {reached:?}"
        );
    }
}

#[test]
fn nor_does_it_reach_more_through_a_channel() {
    let reached @ Reached { writes, reads, refusals, successes, resets } =
        receive(Wires::Channel, 1500, false);
    assert!([writes, reads, refusals, successes, resets].iter().all(|&count| count >= 10), "{reached:?}");
}

#[test]
fn strangers_change_nothing() {
    for wires in [Wires::Roce, Wires::Fallback, Wires::Channel] {
        let Reached { writes, reads, refusals, .. } = receive(wires, 100, true);
        assert_eq!([writes, reads, refusals], [0; 3]);
    }
}

#[test]
fn streams_arrive_whole_however_they_are_cut_repeated_and_lost() {
    let mut rig = Rig::open(Wires::Channel);
    let messages = for_seeds(200, 600, |bytes| streams::run(&mut rig, bytes));
    let counters = rig.counters();
    assert!(
        messages > 500 && counters.duplicates > 100 && counters.retransmissions > 100,
        "{messages}, {counters:?}"
    );
}

#[test]
fn any_bytes_parse_as_parts_of_a_channel_or_are_refused() {
    let parts = for_seeds(20_000, 120, parsers::channel);
    assert!(parts > 10_000, "only {parts} parsed");
}
