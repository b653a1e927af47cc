//! Peers that are processes: they exit, are stopped, are killed, and have neighbours on their host.

mod peer;

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use adverb::wire::icrc::{self, Seed};
use adverb::wire::{Headers, Opcode, Psn, ROCE_PORT};
use adverb::{QpState, Status};
use libtest_mimic::{Arguments, Completion, Trial};
use rustix::process::Signal;
use test_support::Namespace;

use peer::{End, Peer};

/// A case runs in one namespace, and is given the other and the name of the devices.
type Case = fn(&Namespace, &str);

const CHANNEL: &[&str] = &["udp:v0", "xdp:v0"];
const BOTH_WIRES: &[&str] = &["udp:v0", "xdp:v0", "udp:v0,wire=roce", "xdp:v0,wire=roce"];

macro_rules! cases {
    ($($case:ident on $devices:expr,)*) => {
        const CASES: &[(&str, Case, &[&str])] = &[$((stringify!($case), $case, $devices)),*];
    };
}

cases! {
    a_send_succeeds_though_its_receiver_ends_at_once on BOTH_WIRES,
    a_stopped_peer_is_waited_for on CHANNEL,
    but_only_until_patience_runs_out on CHANNEL,
    a_send_to_a_killed_peer_fails on BOTH_WIRES,
    so_does_a_receive_while_nothing_is_sent on CHANNEL,
    another_process_cannot_pose_as_the_peer on CHANNEL,
    listeners_are_reached_while_the_owner_of_port_4791_is_stopped on ["udp:v0", "udp:v0,wire=roce"].as_slice(),
}

fn a_send_succeeds_though_its_receiver_ends_at_once(far: &Namespace, device: &str) {
    for ending in ["exit", "_exit", "close", "exec"].repeat(3) {
        let mut end = End::open(device);
        let peer = Peer::connected(far, device, ending, &mut end);
        // By then the peer is polling, and its progress thread stands back.
        std::thread::sleep(Duration::from_millis(10));
        end.send();
        assert_eq!(end.next().status, Status::SUCCESS, "after {ending}");
        assert!(peer.has_succeeded());
    }
}

fn a_stopped_peer_is_waited_for(far: &Namespace, device: &str) {
    let mut end = End::open(device);
    let peer = Peer::connected(far, device, "close", &mut end);
    peer.stop();
    end.send();
    // RoCEv2's retries would have run out several times over.
    assert!(end.cq.wait(Duration::from_secs(3)).is_err());
    peer.signal(Signal::CONT);
    assert_eq!(end.next().status, Status::SUCCESS);
    assert!(peer.has_succeeded());
}

fn but_only_until_patience_runs_out(far: &Namespace, device: &str) {
    let mut end = End::open(&format!("{device},patience=1"));
    let peer = Peer::connected(far, device, "close", &mut end);
    peer.stop();
    end.send();
    assert_eq!(end.next().status, Status::RETRY_EXCEEDED);
}

fn a_send_to_a_killed_peer_fails(far: &Namespace, device: &str) {
    let mut end = End::open(device);
    drop(Peer::connected(far, device, "close", &mut end));
    end.send();
    let statuses = [end.next().status, end.next().status];
    assert!(statuses.contains(&Status::FLUSHED) && !statuses.contains(&Status::SUCCESS), "{statuses:?}");
}

fn so_does_a_receive_while_nothing_is_sent(far: &Namespace, device: &str) {
    let mut end = End::open(device);
    let peer = Peer::connected(far, device, "close", &mut end);
    assert!(end.cq.wait(Duration::from_millis(300)).is_err());
    drop(peer);
    assert_eq!((end.next().status, end.qp.state()), (Status::FLUSHED, Ok(QpState::Error)));
}

fn another_process_cannot_pose_as_the_peer(far: &Namespace, device: &str) {
    const SEND_ONLY: u8 = 4;
    let mut end = End::open(device);
    let mut peer = Peer::connected(far, device, "send", &mut end);
    let expected = Psn::new(end.qp.query().unwrap().recv_psn.unwrap());
    let headers = Headers::new(Opcode::new(SEND_ONLY).unwrap(), end.qp.qpn(), expected);
    let socket = far.run(|| UdpSocket::bind("192.0.2.2:0")).unwrap();
    let (to, mut packet) = (SocketAddr::from(([192, 0, 2, 1], ROCE_PORT)), vec![0; headers.packet_len(7)]);
    headers.write(&mut packet, 7).copy_from_slice(b"made up");
    icrc::seal(Seed::of_datagram(socket.local_addr().unwrap(), to, packet.len()), &mut packet);
    // The ICRC is for ID 0, which a socket that is not connected sends only with Don't Fragment.
    rustix::net::sockopt::set_ip_mtu_discover(&socket, rustix::net::sockopt::Ipv4PathMtuDiscovery::DO)
        .unwrap();
    socket.send_to(&packet, to).unwrap();
    assert!(end.cq.wait(Duration::from_millis(200)).is_err());
    peer.prompt();
    assert_eq!((end.next().status, end.inbox.to_vec(..)), (Status::SUCCESS, b"genuine".into()));
    assert_eq!(end.qp.counters().unwrap().dropped_wrong_source, 1);
}

fn listeners_are_reached_while_the_owner_of_port_4791_is_stopped(far: &Namespace, device: &str) {
    let servers = [7470, 7471, 7472].map(|port| Peer::listening(far, device, port));
    servers[0].stop();
    for port in [7471, 7472] {
        End::open(device).qp.connect_to(([192, 0, 2, 2], port).into(), &[], &Default::default()).unwrap();
    }
}

fn trial(name: &str, case: Case, device: &'static str) -> Trial {
    Trial::ignorable_test(format!("{device}::{name}"), move || {
        let Some([near, far]) = Namespace::pair(1500) else {
            return Ok(Completion::ignored_with("needs a veth pair"));
        };
        near.run(|| case(&far, device));
        Ok(Completion::Completed)
    })
}

fn main() {
    if let [_, command, device, role] = &std::env::args().collect::<Vec<_>>()[..]
        && command == "peer"
    {
        return peer::play(device, role);
    }
    let trials =
        CASES.iter().flat_map(|&(name, case, devices)| devices.iter().map(move |it| trial(name, case, it)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
