//! The option `local=shm`: which link each peer gets, and what polling costs.

use std::process::Command;
use std::time::Duration;

use adverb::{Completion, QpConfig, QpType, Receive, Request, Source, Wire};
use test_support::Namespace;

use crate::child::{self, Peer, play_the_peer};
use crate::rig::{Host, alone, connect, local_name, noise, succeed};

fn shared_bytes(host: &Host) -> [u64; 2] {
    let counters = host.device.counters().unwrap();
    [counters.shm_bytes_sent, counters.shm_bytes_received]
}

#[test]
fn one_completion_queue_serves_peers_on_both_links() {
    const LENGTH: usize = 20_000;
    let _turn = alone();
    let Some(places) = Namespace::pair(1500) else { return };
    let open = |place: usize| places[place].run(|| Host::open("udp:v0,local=shm"));
    let (hub, spokes) = (open(0), [0, 1].map(open));
    let mut cq = hub.cq();
    for qp_type in [QpType::Rc, QpType::Uc] {
        let mut config = QpConfig::default();
        config.qp_type = qp_type;
        let mut ours = [(); 2].map(|()| hub.pd.create_qp(&config, &cq).unwrap());
        let mut theirs = spokes.each_ref().map(|spoke| spoke.side(&config));
        let (inboxes, before) = ([(); 2].map(|()| hub.region(vec![0; LENGTH])), shared_bytes(&hub)[1]);
        for place in 0..2 {
            places[0].run(|| ours[place].connect(&theirs[place].qp.endpoint().unwrap())).unwrap();
            places[place].run(|| theirs[place].qp.connect(&ours[place].endpoint().unwrap())).unwrap();
            ours[place].post_recv(&[Receive::new(&inboxes[place]).id(place as u64)]).unwrap();
            let message = spokes[place].region(noise(place as u64, LENGTH));
            theirs[place].qp.post_send(&[Request::send(&message).signaled()]).unwrap();
            succeed(&mut theirs[place].cq);
        }
        for place in [(); 2].map(|()| succeed(&mut cq).id) {
            assert!(inboxes[place as usize].to_vec(..) == noise(place, LENGTH));
        }
        let by_network = if qp_type == QpType::Rc { Wire::Channel } else { Wire::Roce };
        assert_eq!(ours.map(|qp| qp.wire().unwrap()), [Some(Wire::Shm), Some(by_network)]);
        assert_eq!((shared_bytes(&hub)[1] - before) as usize / LENGTH, 1);
    }
    assert_eq!(shared_bytes(&spokes[1]), [0, 0]);
}

#[test]
fn xdp_reaches_this_host_through_shared_memory() {
    let _turn = alone();
    let Some([place, _far]) = Namespace::pair(1500) else { return };
    place.run(|| {
        let hosts = ["xdp:v0,local=shm", "udp:v0,local=shm"].map(Host::open);
        let (mut sides, inbox) = (connect(&hosts), hosts[1].region(vec![0; 8]));
        sides[1].qp.post_recv(&[Receive::new(&inbox)]).unwrap();
        sides[0].qp.post_send(&[Request::send(Source::inline(b"by rings")).signaled()]).unwrap();
        for side in &mut sides {
            succeed(&mut side.cq);
            assert_eq!(side.qp.wire().unwrap(), Some(Wire::Shm));
        }
        assert_eq!(inbox.to_vec(..), b"by rings");
    });
}

#[test]
fn datagrams_go_through_shared_memory_to_whichever_device_has_the_port() {
    let _turn = alone();
    let mut config = QpConfig::default();
    config.qp_type = QpType::Ud;
    let sender = Host::open(&local_name());
    let mut a = sender.side(&config);
    // As in a verbs program, it names only the host.
    let way = sender.pd.create_address_handle(a.qp.endpoint().unwrap().gid).unwrap();
    for (options, shares_memory) in [("", true), ("", true), (",local=off", false)] {
        let receiver = Host::open(&(local_name() + options));
        let (mut b, inbox) = (receiver.side(&config), receiver.region(vec![0; 48]));
        let (target, before) = (b.qp.endpoint().unwrap(), shared_bytes(&sender)[0]);
        b.qp.post_recv(&[Receive::new(&inbox)]).unwrap();
        // The sender may take a moment to hear that the last receiver has gone.
        let send = [Request::send(Source::inline(b"datagram")).to(&way, target.qpn, target.qkey)];
        let arrival = (0..50).find_map(|_| {
            a.qp.post_send(&send).unwrap();
            b.cq.wait(Duration::from_millis(200)).ok()
        });
        assert_eq!((arrival.unwrap().length, inbox.to_vec(40..)), (48, b"datagram".into()));
        assert_eq!(shared_bytes(&receiver)[1] > 0, shares_memory);
        assert!(!shares_memory || shared_bytes(&sender)[0] > before);
    }
}

#[test]
fn a_datagram_from_the_network_reaches_a_device_whose_connections_are_all_in_shared_memory() {
    let _turn = alone();
    let hosts = Host::pair(&local_name());
    let _connected = connect(&hosts);
    let mut config = QpConfig::default();
    config.qp_type = QpType::Ud;
    let sender = Host::open(&(local_name() + ",local=off"));
    let [mut a, mut b] = [&sender, &hosts[1]].map(|host| host.side(&config));
    let (inbox, target) = (hosts[1].region(vec![0; 48]), b.qp.endpoint().unwrap());
    let way = sender.pd.create_address_handle(&target).unwrap();
    // The second comes once the device has gone back to looking at the network seldom.
    for message in [b"datagram", b"and more"] {
        b.qp.post_recv(&[Receive::new(&inbox)]).unwrap();
        a.qp.post_send(&[Request::send(Source::inline(message)).to(&way, target.qpn, target.qkey)]).unwrap();
        succeed(&mut b.cq);
        assert_eq!(inbox.to_vec(40..), message);
        assert!(b.cq.wait(Duration::from_millis(30)).is_err());
    }
}

fn falls_back_to_the_network(options: &str, user: Option<u32>, wire: Wire) {
    let host = Host::open(&local_name());
    let (mut side, message) = (host.side(&QpConfig::default()), host.region(vec![0; 100_000]));
    let peer = Peer::start(&(local_name() + options), &side.qp, user);
    side.qp.connect(&peer.endpoint()).unwrap();
    side.qp.post_send(&[Request::send(&message).signaled()]).unwrap();
    succeed(&mut side.cq);
    assert_eq!((side.qp.wire().unwrap(), shared_bytes(&host)), (Some(wire), [0, 0]), "{options}");
}

#[test]
fn a_peer_without_rings_is_reached_by_the_network() {
    play_the_peer();
    let _turn = alone();
    falls_back_to_the_network(",local=off", child::OWN_USER, Wire::Channel);
    falls_back_to_the_network(",wire=roce", child::OWN_USER, Wire::Roce);
}

#[test]
fn another_user_is_reached_by_the_network() {
    play_the_peer();
    let _turn = alone();
    child::another_user()
        .into_iter()
        .for_each(|user| falls_back_to_the_network("", Some(user), Wire::Channel));
}

const POLLS: usize = 20_000;
/// A name that is looked up before and after the polls, to find them in the trace.
const MARK: &str = "/nonexistent/polls";

/// Polls both ends, with a message now and then.
fn poll_under_trace(name: &str) {
    let hosts = Host::pair(name);
    let ([mut a, mut b], inbox) = (connect(&hosts), hosts[1].region(vec![0; 8]));
    let mut out = [Completion::default(); 4];
    let mut received = 0;
    let _ = std::fs::metadata(MARK);
    for round in 0..POLLS / 2 {
        if round % 100 == 0 {
            b.qp.post_recv(&[Receive::new(&inbox)]).unwrap();
            a.qp.post_send(&[Request::send(Source::inline(&[1; 8])).signaled()]).unwrap();
        }
        a.cq.poll(&mut out).unwrap();
        received += b.cq.poll(&mut out).unwrap();
    }
    let _ = std::fs::metadata(MARK);
    assert!(received > 0);
}

#[test]
fn polling_makes_next_to_no_system_calls_while_all_peers_are_local() {
    if let Ok(name) = std::env::var("TRACED") {
        return poll_under_trace(&name);
    }
    let _turn = alone();
    if !test_support::has_program("strace") {
        return;
    }
    let calls_on = |name: &str| {
        let mut strace = Command::new("strace");
        strace.args(["-f", "-o", "/dev/stderr"]).arg(std::env::current_exe().unwrap());
        let output = strace.args(child::this_test()).env("TRACED", name).output().unwrap();
        let trace = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{trace}");
        let mut lines = trace.lines().filter(|line| !line.contains("resumed>"));
        let thread = lines.find(|line| line.contains(MARK)).unwrap().split(' ').next();
        lines.filter(|line| line.split(' ').next() == thread).take_while(|line| !line.contains(MARK)).count()
    };
    let [local, network] = [local_name(), local_name() + ",local=off"].map(|name| calls_on(&name));
    println!("{POLLS} polls made {local} system calls, and {network} with local=off");
    assert!(local < POLLS / 20 && network > POLLS / 2);
}
