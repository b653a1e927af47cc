//! What a peer costs, and that the queue pairs which share its channel do not hold each other up.

use std::net::IpAddr;
use std::time::Instant;

use adverb::{Address, CqConfig, QpAttributes, QpConfig, QpState, QueuePair, Receive, Request, Source, Wire};
use test_support::Namespace;

use crate::heap;
use crate::rig::{Host, LINKS, PATIENCE, alone, connect, join, noise, succeed};

/// Each of two devices has this many addresses, and each pair of addresses counts as a peer.
const ADDRESSES: usize = 32;
const PEERS: usize = ADDRESSES * ADDRESSES - 1;

fn address(index: usize) -> IpAddr {
    [198, 18, 0, index as u8 + 1].into()
}

/// Connects two queue pairs from these addresses.
fn join_at(addresses: [IpAddr; 2], pair: &[QueuePair; 2]) {
    for (ours, theirs) in [(0, 1), (1, 0)] {
        let (peer, mut ready) =
            (pair[theirs].endpoint().unwrap(), QpAttributes::from(QpState::ReadyToReceive));
        let mut way = Address::from(&peer);
        (way.source, way.gid) = (Some(addresses[ours].into()), addresses[theirs].into());
        (ready.destination, ready.remote_qpn) = (Some(way), Some(peer.qpn));
        (ready.recv_psn, ready.mtu) = (Some(peer.psn), Some(1024));
        for step in [QpState::Init.into(), ready, QpState::ReadyToSend.into()] {
            pair[ours].modify(&step).unwrap();
        }
    }
}

fn resident_bytes() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

#[test]
fn a_thousand_idle_peers_take_under_8_kib_each_and_few_descriptors() {
    let _turn = alone();
    let Some(namespace) = Namespace::new() else { return };
    (0..ADDRESSES).for_each(|index| _ = namespace.sh(&format!("ip addr add {}/32 dev lo", address(index))));
    namespace.run(|| {
        let hosts = Host::pair("udp:198.18.0.1,addresses=all");
        let ([mut cq, far_cq], mut config) = (hosts.each_ref().map(Host::cq), QpConfig::default());
        (config.send_depth, config.recv_depth) = (1, 1);
        let create = |side: usize, cq| hosts[side].pd.create_qp(&config, cq).unwrap();
        let mut pairs: Vec<_> = (0..=PEERS).map(|_| [create(0, &cq), create(1, &far_cq)]).collect();
        let [from, to] = hosts.each_ref().map(|host| host.region(vec![0; 8]));
        let mut greet = |peer: usize| {
            join_at([peer / ADDRESSES, peer % ADDRESSES].map(address), &pairs[peer]);
            let near = &mut pairs[peer][0];
            let deadline = Instant::now() + PATIENCE;
            while near.wire() != Ok(Some(Wire::Channel)) {
                assert!(Instant::now() < deadline, "peer {peer} has no channel");
                std::thread::yield_now();
            }
            near.post_send(&[Request::fetch_add(from.piece(..), to.remote(), 1).signaled()]).unwrap();
            succeed(&mut cq);
        };
        // The first reserves what all of a device's channels share.
        greet(0);
        let resident = resident_bytes();
        let (_, heap) = heap::measure(|| (1..=PEERS).for_each(&mut greet));
        let each =
            [heap as usize, resident_bytes().saturating_sub(resident)].map(|bytes| bytes / (2 * PEERS));
        let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
        println!("{each:?} bytes of heap and of memory for each peer, and {descriptors} descriptors");
        assert!((1024..8192).contains(&each[0]) && each[1] < 8192 && descriptors < 1024);
        assert_eq!(to.load_u64(0), PEERS as u64 + 1);
    });
}

#[test]
fn a_queue_pair_with_no_receive_or_a_full_completion_queue_stalls_no_other() {
    const MESSAGES: usize = 16;
    let _turn = alone();
    for name in LINKS.into_iter().chain(["udp:127.0.0.1,wire=roce"]) {
        let hosts = Host::pair(name);
        let ([mut starved, mut unready], [mut free, _far]) = (connect(&hosts), connect(&hosts));
        let mut shallow = CqConfig::default();
        shallow.depth = 1;
        let (mut full, mut blocked) =
            (hosts[1].device.create_cq(&shallow).unwrap(), hosts[0].side(&QpConfig::default()));
        let mut unread = hosts[1].pd.create_qp(&QpConfig::default(), &full).unwrap();
        join(&blocked.qp, &unread);
        let [from, to] = hosts.each_ref().map(|host| host.region(noise(1, 1 << 18)));
        unread.post_recv(&[Receive::new(&to); MESSAGES]).unwrap();
        for side in [&mut starved, &mut blocked] {
            side.qp.post_send(&[Request::send(&from).signaled(); MESSAGES]).unwrap();
        }

        let deadline = Instant::now() + PATIENCE;
        let mut after_both_stalled = 0;
        while after_both_stalled < 20 {
            assert!(Instant::now() < deadline, "{name}: they never stalled");
            free.qp.post_send(&[Request::write(&from, to.remote()).signaled()]).unwrap();
            succeed(&mut free.cq);
            let has_stalled = |qp: &QueuePair| qp.counters().unwrap().rnr_naks_received > 0;
            after_both_stalled += usize::from(has_stalled(&starved.qp) && has_stalled(&blocked.qp));
        }

        unready.qp.post_recv(&[Receive::new(&to); MESSAGES]).unwrap();
        for cq in [&mut full, &mut unready.cq, &mut starved.cq, &mut blocked.cq] {
            (0..MESSAGES).for_each(|_| _ = succeed(cq));
        }
    }
}

#[test]
fn a_burst_of_sends_gets_few_acks() {
    const MESSAGES: u64 = 100;
    let _turn = alone();
    for name in ["udp:127.0.0.1,progress=off", "udp:127.0.0.1,progress=off,wire=roce"] {
        let hosts = Host::pair(name);
        let ([mut near, mut far], inbox) = (connect(&hosts), hosts[1].region(vec![0; 8]));
        let mut exchange = |count: u64| {
            far.qp.post_recv(&vec![Receive::new(&inbox); count as usize]).unwrap();
            near.qp.post_send(&vec![Request::send(Source::inline(b"x")).signaled(); count as usize]).unwrap();
            let (deadline, mut completed) = (Instant::now() + PATIENCE, 0);
            while completed < count {
                assert!(Instant::now() < deadline, "{name}");
                hosts[1].device.progress();
                completed += near.cq.poll(&mut [Default::default(); 16]).unwrap() as u64;
            }
            far.qp.counters().unwrap().packets_sent
        };
        let (before, after) = (exchange(1), exchange(MESSAGES));
        assert!((1..=MESSAGES / 10).contains(&(after - before)), "{name}: {} ACKs", after - before);
    }
}
