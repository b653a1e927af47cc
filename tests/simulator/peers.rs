//! Peers that speak the other wire, connect late, stop, die, vanish or close.

use adverb::time::Instant;
use adverb::transport::host::{Receive, Work};
use adverb::wire::ROCE_PORT;
use adverb::{CompletionKind, EventKind, Op, QpState, Status, Wire};

use crate::network::{Life, MILLISECOND, Network, SECOND, address};
use crate::node::Setup;
use crate::paths::{Cable, write};

fn nodes(cable: Cable, wires: [Wire; 2]) -> Network<Cable> {
    let mut network = Network::new(cable, 1);
    wires.into_iter().for_each(|wire| _ = network.add(Setup::new(wire), vec![0; 10_000]));
    network
}

/// Two nodes whose channel is open and idle.
fn connected() -> Network<Cable> {
    let mut network = nodes(Cable::default(), [Wire::Channel; 2]);
    network.connect([0, 1]);
    network.run(SECOND / 3, |_, _, _| {});
    network
}

/// The first node's next completion, and the milliseconds that it took, unless that is more than `limit`.
fn next(network: &mut Network<Cable>, limit: u64) -> Option<(Status, u64)> {
    let (start, mut first) = (network.now, None);
    while first.is_none() && network.now < start + limit {
        network.run(10 * MILLISECOND, |index, node, now| {
            let completion = node.completions().into_iter().next().filter(|_| index == 0);
            first = first.or(completion.map(|completion| (completion.status, (now - start) / MILLISECOND)));
        });
    }
    first
}

fn send(network: &mut Network<Cable>, pair: usize, limit: u64) -> Option<(Status, u64)> {
    network.nodes[0].post(pair, write(0, 10_000), 0);
    next(network, limit)
}

#[test]
fn two_devices_use_the_best_wire_that_both_speak() {
    use Wire::{Channel, Roce};
    for (wires, used, time) in
        [([Channel, Channel], Channel, 0), ([Channel, Roce], Roce, 10), ([Roce, Channel], Roce, 0)]
    {
        let mut network = nodes(Cable::default(), wires);
        network.connect([0, 1]);
        assert_eq!(send(&mut network, 0, SECOND), Some((Status::SUCCESS, time)));
        network.run(10 * SECOND, |_, _, _| {});
        assert_eq!([0, 1].map(|node| network.nodes[node].wire(0)), [Some(used); 2]);
        assert_eq!(network.counters().dropped_malformed, if used == Roce { 3 } else { 0 });
    }
}

#[test]
fn the_channel_needs_only_one_of_the_two_ports() {
    for dropped_port in [ROCE_PORT, 24791] {
        let mut network = nodes(Cable::default(), [Wire::Channel; 2]);
        network.medium.dropped_port = dropped_port;
        network.connect([0, 1]);
        assert!(matches!(send(&mut network, 0, SECOND), Some((Status::SUCCESS, ..100))));
        // The port that works is found again when the other begins to fail.
        network.medium.dropped_port = ROCE_PORT + 24791 - dropped_port;
        let outcome = send(&mut network, 0, SECOND);
        assert!(matches!(outcome, Some((Status::SUCCESS, ..300))), "{outcome:?}");
        assert_eq!(network.nodes[0].wire(0), Some(Wire::Channel));
    }
}

#[test]
fn a_stopped_peer_is_waited_for() {
    let mut network = connected();
    network.lives[1] = Life::Stopped;
    assert_eq!(send(&mut network, 0, 100 * SECOND), None);
    network.lives[1] = Life::Running;
    assert_eq!(next(&mut network, SECOND), Some((Status::SUCCESS, 0)));
}

#[test]
fn a_peer_that_is_stopped_in_the_middle_of_the_handshake_is_waited_for_too() {
    let interrupted = || {
        let mut network = nodes(Cable::default(), [Wire::Channel; 2]);
        network.connect([0, 1]);
        // Its first hello has left, and it has read none.
        network.run(1, |_, _, _| {});
        network.lives[1] = Life::Stopped;
        assert_eq!(send(&mut network, 0, 90 * SECOND), None);
        network
    };
    for (life, status, limit) in [
        (Life::Running, Status::SUCCESS, SECOND),
        (Life::Killed, Status::RETRY_EXCEEDED, 3 * SECOND),
        (Life::Stopped, Status::RETRY_EXCEEDED, 30 * SECOND),
    ] {
        let mut network = interrupted();
        network.lives[1] = life;
        assert_eq!(next(&mut network, limit).map(|outcome| outcome.0), Some(status));
    }
}

#[test]
fn time_for_which_both_were_stopped_does_not_count() {
    let mut network = connected();
    network.lives = vec![Life::Stopped; 2];
    network.run(1000 * SECOND, |_, _, _| {});
    network.lives = vec![Life::Running; 2];
    assert_eq!(send(&mut network, 0, SECOND), Some((Status::SUCCESS, 0)));
}

#[test]
fn a_host_that_vanishes_is_reported_within_the_patience() {
    let mut network = connected();
    network.medium.loss = 1.0;
    assert!(matches!(send(&mut network, 0, 200 * SECOND), Some((Status::RETRY_EXCEEDED, 115_000..=120_000))));
}

#[test]
fn a_killed_peer_is_reported_within_two_seconds_even_to_a_side_that_only_waits() {
    let mut network = connected();
    network.lives[1] = Life::Killed;
    assert!(matches!(send(&mut network, 0, 2 * SECOND), Some((Status::RETRY_EXCEEDED, ..100))));

    let mut network = connected();
    network.lives[1] = Life::Killed;
    network.nodes[0].post_receive(0, Receive { id: 0, capacity: 8 }, 0);
    assert!(matches!(next(&mut network, 2 * SECOND), Some((Status::FLUSHED, _))));
    assert_eq!(network.nodes[0].events(), [EventKind::QP_FATAL]);
}

#[test]
fn a_process_that_takes_a_dead_ones_port_gets_only_the_new_connections() {
    let mut network = connected();
    network.nodes[1] = network.build(1, Setup::new(Wire::Channel), vec![0; 10_000]);
    let [pair, _] = network.connect([0, 1]);
    assert_eq!(send(&mut network, pair, SECOND), Some((Status::SUCCESS, 0)));
    assert_eq!(network.nodes[0].events(), [EventKind::QP_FATAL]);
    assert_eq!(send(&mut network, 0, SECOND), Some((Status::RETRY_EXCEEDED, 0)));
}

#[test]
fn an_orderly_close_is_no_error_until_something_is_sent() {
    let mut network = connected();
    network.nodes[1].engine.finish_closing();
    network.run(MILLISECOND, |_, _, _| {});
    network.lives[1] = Life::Killed;
    network.nodes[0].post_receive(0, Receive { id: 0, capacity: 8 }, 0);
    assert_eq!((next(&mut network, 200 * SECOND), network.nodes[0].events()), (None, vec![]));
    // Eight timeouts of 268 ms.
    assert_eq!(send(&mut network, 0, 10 * SECOND), Some((Status::RETRY_EXCEEDED, 2147)));
}

#[test]
fn a_queue_pair_that_takes_no_requests_uses_up_the_retries_and_stalls_no_other() {
    for state in [QpState::Error, QpState::Reset] {
        let mut network = connected();
        let [healthy, _] = network.connect([0, 1]);
        network.nodes[1].modify(0, state);
        network.nodes[0].post(0, write(0, 10_000), 0);
        assert_eq!(send(&mut network, healthy, SECOND), Some((Status::SUCCESS, 0)));
        assert!(matches!(next(&mut network, 10 * SECOND), Some((Status::RETRY_EXCEEDED, 2100..2200))));
    }
}

#[test]
fn an_ack_that_waits_for_a_reply_still_goes_when_its_queue_pair_is_reset() {
    for wire in [Wire::Roce, Wire::Channel, Wire::Shm] {
        let mut network = nodes(Cable::default(), [wire; 2]);
        network.connect([0, 1]);
        let ping = Work { op: Op::SEND, ..write(0, 8) };
        for node in &mut network.nodes {
            (0..20).for_each(|id| node.post_receive(0, Receive { id, capacity: 8 }, 0));
        }
        network.nodes[0].post(0, ping, 0);
        let (mut arrivals, mut sent) = ([0; 2], vec![]);
        network.run(SECOND, |side, node, _| {
            for completion in node.completions() {
                if completion.kind != CompletionKind::RECV {
                    sent.extend((side == 0).then_some(completion.status));
                } else if arrivals[side] < 19 {
                    arrivals[side] += 1;
                    node.post(0, ping, 0);
                } else if side == 1 {
                    node.modify(0, QpState::Reset);
                }
            }
        });
        assert_eq!(sent, [Status::SUCCESS; 20], "{wire}");
    }
}

#[test]
fn on_roce_an_ack_is_never_overtaken_by_the_reply() {
    let mut network = nodes(Cable::default(), [Wire::Roce; 2]);
    network.connect([0, 1]);
    let ping = Work { op: Op::SEND, ..write(0, 8) };
    for node in &mut network.nodes {
        (0..20).for_each(|id| node.post_receive(0, Receive { id, capacity: 8 }, 0));
    }
    network.nodes[0].post(0, ping, 0);
    let mut seen = vec![];
    network.run(SECOND, |side, node, _| {
        for completion in node.completions() {
            seen.extend((side == 0).then_some(completion.kind));
            if completion.kind == CompletionKind::RECV && seen.len() < 40 {
                node.post(0, ping, 0);
            }
        }
    });
    assert_eq!(seen, [CompletionKind::SEND, CompletionKind::RECV].repeat(20));
}

#[test]
fn a_closing_device_stays_until_its_last_frames_have_arrived() {
    let mut network = connected();
    network.medium.loss = 1.0;
    assert_eq!(send(&mut network, 0, 1), None);
    let until = network.nodes[0].engine.begin_closing().as_nanos();
    assert!(!network.nodes[0].engine.is_drained());
    network.medium.loss = 0.0;
    network.run(until.checked_sub(network.now).unwrap(), |_, _, _| {});
    assert!(network.nodes[0].engine.is_drained());
}

#[test]
fn requests_are_flushed_even_while_the_channel_has_no_room() {
    let mut network = connected();
    network.lives[1] = Life::Stopped;
    (0..200).for_each(|_| network.nodes[0].post(0, write(0, 10_000), 0));
    network.run(MILLISECOND, |_, _, _| {});
    network.nodes[0].modify(0, QpState::Error);
    assert_eq!(network.nodes[0].completions().len(), 200);
}

#[test]
fn a_peer_is_forgotten_with_its_last_queue_pair() {
    for wire in [Wire::Channel, Wire::Shm] {
        let mut network = nodes(Cable::default(), [wire; 2]);
        for _ in 0..2 {
            let [pair, _] = network.connect([0, 1]);
            assert_eq!(send(&mut network, pair, SECOND), Some((Status::SUCCESS, 0)));
        }
        for pair in 0..2 {
            network.nodes.iter_mut().for_each(|node| node.modify(pair, QpState::Reset));
        }
        network.run(2 * SECOND, |_, _, _| {});
        let packets = network.packets;
        network.run(10 * SECOND, |_, _, _| {});
        assert_eq!(network.packets, packets);
        // A channel's record stays until the next connection comes or goes.
        assert!(wire == Wire::Channel || network.nodes[0].engine.next_deadline() == Instant::NEVER);
    }
}

#[test]
fn a_peer_may_connect_late_but_not_wrongly() {
    // The peer's idea of our number, PSN and MTU.
    for (wrong, mtu, status) in [
        ([0, 0], 1024, Status::SUCCESS),
        ([1, 0], 1024, Status::RETRY_EXCEEDED),
        ([0, 5000], 1024, Status::RETRY_EXCEEDED),
        ([0, (1 << 24) - 5000], 1024, Status::RETRY_EXCEEDED),
        ([0, 0], 512, Status::REMOTE_INVALID_REQUEST),
    ] {
        let mut network = nodes(Cable::default(), [Wire::Channel; 2]);
        network.nodes[1].setup.mtu = mtu;
        let [(_, ours), (_, theirs)] = [0, 1].map(|node| network.nodes[node].create());
        network.nodes[0].connect(0, address(1), theirs, [0, 0]);
        assert_eq!(send(&mut network, 0, SECOND), None);
        network.nodes[1].connect(0, address(0), ours ^ wrong[0], [0, wrong[1]]);
        assert_eq!(next(&mut network, 10 * SECOND).map(|(status, _)| status), Some(status), "{wrong:?}");
    }
}
