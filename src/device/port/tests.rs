use std::net::IpAddr;

use super::{Fabric, Path, Port, PortState, Wish, choose, largest_inline, mbit_per_s};
use crate::types::LinkLayer::{self, InfiniBand, Iwarp, RoceV1, RoceV2};
use crate::types::{Address, Gid, GidEntry};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn port(device: &str, fabric: Fabric, gbit: u32, gids: &[(&str, LinkLayer)]) -> Port {
    let entry = |(index, &(text, link_layer)): (u32, &(&str, LinkLayer))| GidEntry {
        index,
        gid: ip(text).into(),
        link_layer,
        interface: "eth2".into(),
    };
    Port {
        device: device.into(),
        number: 1,
        fabric,
        state: PortState::Active,
        lid: if fabric == Fabric::InfiniBand { 7 } else { 0 },
        mtu: 4096,
        max_message: 1 << 30,
        mbit_per_s: gbit * 1000,
        needs_grh: false,
        gids: (0..).zip(gids).map(entry).collect(),
        addresses: Vec::new(),
    }
}

/// Each address as v1 and then v2, link-local first, which is how the kernel fills a ConnectX's table.
fn roce() -> Port {
    let addresses = ["fe80::1", "2001:db8::1", "192.0.2.1", "198.51.100.1"];
    let gids: Vec<_> = addresses.into_iter().flat_map(|text| [(text, RoceV1), (text, RoceV2)]).collect();
    port("mlx5_1", Fabric::Roce, 25, &gids)
}

fn infiniband() -> Port {
    let gids = [("fe80::2:c903:1:1", InfiniBand), ("fec0::2:c903:1:2", InfiniBand)];
    Port { addresses: vec![ip("203.0.113.1")], ..port("mlx5_0", Fabric::InfiniBand, 200, &gids) }
}

fn iwarp() -> Port {
    Port {
        addresses: vec![ip("203.0.113.129")],
        ..port("cxgb4_0", Fabric::Iwarp, 400, &[("7:4300:1::", Iwarp)])
    }
}

fn chosen(ports: &[Port], wish: Wish<'_>) -> String {
    match choose(ports, &wish) {
        Ok((port, gid)) => format!("{} {}", port.name(), gid.index),
        Err(error) => error.to_string(),
    }
}

fn peer(gid: &str, lid: u16) -> Address {
    Address { lid, ..Gid::from(ip(gid)).into() }
}

#[test]
fn the_gid_follows_the_route_and_is_roce_v2() {
    for (routed, index) in [
        (None, 5),
        (Some("198.51.100.1"), 7),
        (Some("2001:db8::1"), 3),
        (Some("fe80::1"), 1),
        (Some("203.0.113.9"), 5),
    ] {
        let wish = Wish { routed: routed.map(ip), ..Wish::default() };
        assert_eq!(chosen(&[roce()], wish), format!("verbs:mlx5_1 {index}"), "from {routed:?}");
    }
}

#[test]
fn a_nic_with_only_roce_v1_uses_it_and_stays_on_the_link() {
    let old = port("mlx4_0", Fabric::Roce, 40, &[("fe80::1", RoceV1), ("192.0.2.1", RoceV1)]);
    let source = old.best_gid(None);
    assert_eq!(source.index, 1);
    assert_eq!(old.path(source, &peer("192.0.2.2", 0), None), Ok(Path { lid: 0, hop_limit: Some(1) }));
}

#[test]
fn a_gid_index_overrides_the_route_and_must_exist() {
    let wish = |index| Wish { gid_index: Some(index), routed: Some(ip("192.0.2.1")), ..Wish::default() };
    assert_eq!(chosen(&[roce()], wish(2)), "verbs:mlx5_1 2");
    assert!(chosen(&[roce()], wish(9)).contains("no GID at index 9: 0 is fe80::1"));
}

#[test]
fn the_routed_port_wins_and_otherwise_the_fastest_with_endpoints() {
    let ports = [iwarp(), roce(), infiniband()];
    for (routed, expected) in [
        (None, "verbs:mlx5_0 0"),
        (Some("192.0.2.1"), "verbs:mlx5_1 5"),
        (Some("203.0.113.129"), "verbs:cxgb4_0 0"),
        (Some("127.0.0.1"), "verbs:mlx5_0 0"),
    ] {
        assert_eq!(chosen(&ports, Wish { routed: routed.map(ip), ..Wish::default() }), expected);
    }
    let unconfigured = port("mlx5_2", Fabric::Roce, 100, &[("fe80::9", RoceV2)]);
    assert_eq!(chosen(&[unconfigured, roce()], Wish::default()), "verbs:mlx5_1 5");
}

#[test]
fn an_active_port_wins_and_an_inactive_one_says_why() {
    let ports = [Port { state: PortState::Unmanaged, ..infiniband() }, Port { number: 2, ..infiniband() }];
    let named = |port| Wish { device: Some("mlx5_0"), port, ..Wish::default() };
    assert_eq!(chosen(&ports, named(None)), "verbs:mlx5_0,port=2 0");
    assert!(chosen(&ports, named(Some(1))).contains("opensm"));
    assert!(chosen(&ports, named(Some(3))).ends_with("it has verbs:mlx5_0 and verbs:mlx5_0,port=2"));
    assert!(
        chosen(&[Port { state: PortState::Down, ..roce() }], Wish::default()).contains("ip link set eth2 up")
    );
    assert!(chosen(&[Port { gids: Vec::new(), ..roce() }], Wish::default()).contains("no IP address"));
}

#[test]
fn an_address_names_its_port() {
    let (ports, wish) = ([infiniband(), roce()], |text| Wish { address: Some(ip(text)), ..Wish::default() });
    assert_eq!(chosen(&ports, wish("198.51.100.1")), "verbs:mlx5_1 7");
    assert_eq!(chosen(&ports, wish("203.0.113.1")), "verbs:mlx5_0 0");
    assert!(chosen(&ports, wish("127.0.0.1")).starts_with("no RDMA port"));
}

#[test]
fn each_peer_is_reached_from_a_gid_like_its_own() {
    let port = roce();
    let toward = |peer, routed: Option<&str>| port.gid_toward(&port.gids[5], ip(peer), routed.map(ip)).index;
    assert_eq!(toward("198.51.100.2", Some("198.51.100.1")), 7);
    assert_eq!(toward("203.0.113.2", Some("203.0.113.1")), 5);
    assert_eq!(toward("2001:db8::2", None), 3);
    assert_eq!(toward("fe80::2", None), 1);
    let port = infiniband();
    assert_eq!(port.gid_toward(&port.gids[1], ip("203.0.113.2"), Some(ip("203.0.113.1"))).index, 1);
}

#[test]
fn infiniband_adds_a_route_header_only_where_it_must() {
    let path = |port: Port, gid| port.path(&port.gids[0], &peer(gid, 9), Some(3)).unwrap();
    assert_eq!(path(infiniband(), "fe80::2:c903:9:9"), Path { lid: 9, hop_limit: None });
    assert_eq!(path(infiniband(), "::"), Path { lid: 9, hop_limit: None });
    assert_eq!(path(infiniband(), "fec0:0:0:1:2:c903:9:9"), Path { lid: 3, hop_limit: Some(64) });
    assert_eq!(path(Port { needs_grh: true, ..infiniband() }, "fe80::2:c903:9:9").hop_limit, Some(64));
}

#[test]
fn a_peer_that_cannot_be_reached_is_refused_with_the_reason() {
    let refusal = |port: Port, peer| port.path(port.best_gid(None), &peer, None).unwrap_err().to_string();
    assert!(refusal(infiniband(), peer("192.0.2.2", 0)).contains("not on InfiniBand"));
    assert!(refusal(infiniband(), peer("fec0:0:0:1::2", 9)).contains("router_lid="));
    assert!(refusal(roce(), peer("fe80::2", 9)).contains("is on InfiniBand"));
    assert!(refusal(roce(), peer("2001:db8::2", 0)).contains("other IP version"));
    assert!(refusal(roce(), Address { udp_port: 24792, ..peer("192.0.2.2", 0) }).contains("port 24792"));
}

#[test]
fn rates_are_lanes_times_lane_speed() {
    assert_eq!(
        [(1, 1), (2, 32), (16, 64), (2, 128), (0, 0)].map(|(w, s)| mbit_per_s(w, s)),
        [2500, 100_000, 100_000, 400_000, 0]
    );
}

#[test]
fn the_inline_limit_is_found_to_the_word() {
    for limit in 0..=4096 {
        assert_eq!(largest_inline(|size| size <= limit), limit / 4 * 4);
    }
}
