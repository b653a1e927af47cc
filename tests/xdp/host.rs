//! The host is left as it was found, and what it lacks is named.

use adverb::xsk::Mode;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use test_support::{Namespace, has_program};

use super::*;

#[test]
fn other_traffic_passes_and_closing_leaves_no_trace() {
    let Some([here, there]) = Namespace::pair(1500).filter(|_| has_program("ethtool")) else { return };
    let state =
        || here.sh("ip -details link show v0 | grep -c xdp || true; ethtool -k v0; ethtool -l v0; ss -Hula");
    let before = state();
    for mode in [Mode::Native, Mode::Generic] {
        let socket = try_open(&here, |config| (config.mode, config.timestamps) = (Some(mode), true)).unwrap();
        assert_ne!(state(), before);
        let (ours, theirs) = (kernel_socket(&here, "[::]:9001"), kernel_socket(&there, "[::]:9000"));
        for address in ["[::ffff:192.0.2.1]:9001", "[2001:db8::1]:9001"] {
            // This one comes in fragments.
            theirs.send_to(&pattern(4000, 0), address).unwrap();
            assert_eq!(read(&ours), pattern(4000, 0));
        }
        theirs.send_to(&pattern(4000, 0), "[2001:db8::1]:9000").unwrap();
        until("fragments for our port to be counted", || (socket.statistics().bypassed == 1).then_some(()));
        drop((socket, ours));
        assert_eq!(state(), before);
    }
}

#[test]
fn an_attached_program_is_never_replaced() {
    let Some([here, there]) = Namespace::pair(1500) else { return };
    let peer = kernel_socket(&there, "192.0.2.2:7");
    for first_mode in [Mode::Native, Mode::Generic] {
        let mut first = try_open(&here, |config| config.mode = Some(first_mode)).unwrap();
        for (port, mode) in [(PORT, None), (PORT + 1, Some(Mode::Generic))] {
            assert_refused(try_open(&here, |it| (it.port, it.mode) = (port, mode)), libc::EBUSY, "udp:v0");
        }
        peer.send_to(b"still here", ("192.0.2.1", PORT)).unwrap();
        assert_eq!(receive(&mut first).payload, b"still here");
    }
}

#[test]
fn each_refusal_names_its_cause_and_leaves_nothing_attached() {
    let Some([here, _there]) = Namespace::pair(1500) else { return };
    let named = |name| here.run(|| Socket::open(name, &Config::new(PORT)));
    assert_refused(named("eth9"), libc::ENODEV, "no interface \"eth9\"");
    assert_refused(named("lo"), libc::EOPNOTSUPP, "udp:lo");
    here.sh("ip link add br0 type bridge");
    assert_refused(named("br0"), libc::ENETDOWN, "ip link set br0 up");
    here.sh("ip link set br0 addrgenmode none; ip link set br0 up");
    assert_refused(named("br0"), libc::EADDRNOTAVAIL, "no IP address");
    here.sh("ip addr add 198.51.100.1/24 dev br0");
    let description = named("br0").unwrap().info().description.clone();
    assert!(description.starts_with("generic XDP") && description.contains("no native XDP"), "{description}");

    assert_refused(
        try_open(&here, |it| it.mode = Some(Mode::ZeroCopy)),
        libc::EOPNOTSUPP,
        "refuses zero-copy",
    );
    assert_refused(try_open(&here, |it| it.steer = true), libc::EOPNOTSUPP, "do without steering");
    assert_refused(try_open(&here, |it| it.ring_size = Some(1000)), libc::EINVAL, "power of two");
    let taken = kernel_socket(&here, "0.0.0.0:9000");
    assert_refused(try_open(&here, |_| {}), libc::EADDRINUSE, "ss -ulpn");
    drop(taken);
    assert!(!here.sh("ip link").contains("xdp"));
}

#[test]
fn a_missing_capability_is_named_and_those_three_are_enough() {
    let Some([here, _there]) = Namespace::pair(1500) else { return };
    let open_with = |effective| {
        let all = capabilities(None).unwrap();
        here.run(|| {
            set_capabilities(None, rustix::thread::CapabilitySets { effective, ..all }).unwrap();
            let mut config = Config::new(PORT);
            (config.timestamps, config.busy_poll) = (true, true);
            let outcome = Socket::open("v0", &config);
            set_capabilities(None, all).unwrap();
            outcome
        })
    };
    // Without the last, the result would depend on `ulimit -l` and on this user's other sockets.
    let enough =
        CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN | CapabilitySet::BPF | CapabilitySet::IPC_LOCK;
    for (name, capability) in (enough - CapabilitySet::IPC_LOCK).iter_names() {
        assert_refused(open_with(enough - capability), libc::EPERM, &format!("needs CAP_{name}, which"));
    }
    open_with(enough).unwrap();
}
