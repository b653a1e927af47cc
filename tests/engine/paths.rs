//! Networks that drop a port or long packets, spread flows by port, or lose hosts.

use std::time::{Duration, Instant};

use adverb::{Request, Wire};
use test_support::Namespace;

use crate::rig::{Host, Side, alone, noise, succeed};

const DEVICES: [&str; 2] = ["udp:v0", "xdp:v0"];

fn open(name: &str, places: [&Namespace; 2]) -> [Host; 2] {
    places.map(|namespace| namespace.run(|| Host::open(name)))
}

/// Each side connects in its own namespace, where its sockets are made.
fn connect_across(hosts: [&Host; 2], places: [&Namespace; 2]) -> [Side; 2] {
    let sides = hosts.map(|host| host.side(&Default::default()));
    for end in [0, 1] {
        places[end].run(|| sides[end].qp.connect(&sides[1 - end].qp.endpoint().unwrap())).unwrap();
    }
    sides
}

/// WRITEs to the far host and READs it back.
fn echo(hosts: [&Host; 2], near: &mut Side, length: usize) {
    let [source, back] = [noise(1, length), vec![0; length]].map(|bytes| hosts[0].region(bytes));
    let target = hosts[1].region(vec![0; length]);
    let requests =
        [Request::write(&source, target.remote()), Request::read(&back, target.remote()).signaled()];
    near.qp.post_send(&requests).unwrap();
    succeed(&mut near.cq);
    assert!(back.to_vec(..) == source.to_vec(..));
}

fn transfer_through(mtu: u32, rule: &str) {
    let _turn = alone();
    for name in DEVICES {
        let Some([a, b, router]) = Namespace::routed(mtu).filter(|[.., router]| router.filter(rule)) else {
            return;
        };
        let hosts = open(name, [&a, &b]);
        let [mut near, _far] = connect_across(hosts.each_ref(), [&a, &b]);
        echo(hosts.each_ref(), &mut near, 1 << 20);
        assert_eq!(near.qp.wire(), Ok(Some(Wire::Channel)), "{name}");
        assert!(!router.sh("nft list ruleset").contains("packets 0 "), "{name}: nothing was dropped");
    }
}

#[test]
fn a_path_that_drops_port_4791_carries_the_channel() {
    transfer_through(1500, "udp dport 4791 counter drop");
}

#[test]
fn so_does_one_that_drops_it_toward_one_host() {
    transfer_through(1500, "ip daddr 198.51.100.1 udp dport 4791 counter drop");
}

#[test]
fn so_does_one_that_drops_long_packets_without_a_word() {
    transfer_through(1500, "meta length > 1000 counter drop");
    transfer_through(9000, "meta length > 1500 counter drop");
}

#[test]
fn sixteen_queue_pairs_send_from_several_ports() {
    let _turn = alone();
    for name in DEVICES {
        let rule = "ip saddr 192.0.2.1 udp length > 1000 meter ports { udp sport counter }";
        let Some([a, b, router]) = Namespace::routed(1500).filter(|[.., router]| router.filter(rule)) else {
            return;
        };
        let hosts = open(name, [&a, &b]);
        let mut pairs: Vec<_> = (0..16).map(|_| connect_across(hosts.each_ref(), [&a, &b])).collect();
        pairs.iter_mut().for_each(|[near, _]| echo(hosts.each_ref(), near, 8192));
        let ports = router.sh("nft list meter ip t ports 2>/dev/null || nft list set ip t ports");
        assert!(ports.matches("counter packets").count() >= 4, "{name}: {ports}");
    }
}

#[test]
fn hosts_that_go_off_the_air_do_not_hold_up_a_healthy_one() {
    /// The kernel keeps what waits for a neighbour for three seconds, which a shared socket would pass on to all.
    const HELD_UP: Duration = Duration::from_millis(1500);
    let _turn = alone();
    // That buffer is what a user without root usually gets. RoCEv2 on `udp` has only the shared socket.
    for name in ["udp:v0,buffer=212992", "xdp:v0"] {
        let Some([a, b]) = Namespace::pair(1500) else { return };
        let near = a.run(|| Host::open(name));
        b.sh("for host in 101 102 103; do ip addr add 192.0.2.$host/24 dev v0; done");
        let [healthy, doomed @ ..] =
            [2, 101, 102, 103].map(|host| b.run(|| Host::open(&format!("udp:192.0.2.{host}"))));
        let [mut to_healthy, _far] = connect_across([&near, &healthy], [&a, &b]);
        let mut to_doomed = doomed.each_ref().map(|host| connect_across([&near, host], [&a, &b]));
        doomed.iter().zip(&mut to_doomed).for_each(|(host, [side, _])| echo([&near, host], side, 1 << 20));

        b.sh("for host in 101 102 103; do ip addr del 192.0.2.$host/24 dev v0; done");
        a.sh("ip neigh flush dev v0");
        let source = near.region(vec![0; 1 << 20]);
        for [side, _] in &mut to_doomed {
            side.qp.post_send(&[Request::write(&source, Default::default())]).unwrap();
        }
        let end = Instant::now() + HELD_UP;
        while Instant::now() < end {
            let start = Instant::now();
            echo([&near, &healthy], &mut to_healthy, 64);
            assert!(start.elapsed() < HELD_UP, "{name}: {:?}", start.elapsed());
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
