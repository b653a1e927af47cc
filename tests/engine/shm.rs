//! Who may attach to an `shm` device, and what a peer in shared memory does by stopping, dying or scribbling.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use adverb::{QpConfig, Receive, Region, Request, Status, Wire};

use crate::child::{self, OWN_USER, Peer, play_the_peer};
use crate::rig::{Host, PATIENCE, Side, alone, join, local_name, noise, succeed};

const NAME: &str = "shm:engine-tests";

fn impatient_side(host: &Host) -> Side {
    let mut config = QpConfig::default();
    (config.timeout, config.retry_count) = (12, 2);
    host.side(&config)
}

/// The address ranges of this process's rings.
fn rings() -> Vec<(u64, u64)> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let range = |line: &str| {
        let [start, end] =
            [0, 1].map(|field| u64::from_str_radix(line.split(['-', ' ']).nth(field).unwrap(), 16).unwrap());
        (start, end)
    };
    maps.lines().filter(|line| line.contains("memfd:adverb-shm")).map(range).collect()
}

/// A side that has exchanged a message with a peer in another process.
struct Pair {
    side: Side,
    peer: Peer,
    message: Region,
}

impl Pair {
    fn new(host: &Host, device: &str) -> Self {
        let mut config = QpConfig::default();
        config.retry_count = 3;
        let side = host.side(&config);
        let peer = Peer::start(device, &side.qp, OWN_USER);
        side.qp.connect(&peer.endpoint()).unwrap();
        let mut pair = Self { side, peer, message: host.region(vec![0; 8]) };
        assert_eq!(pair.send(), Status::SUCCESS);
        assert_eq!(pair.side.qp.wire().unwrap(), Some(Wire::Shm));
        pair
    }

    fn send(&mut self) -> Status {
        self.side.qp.post_send(&[Request::send(&self.message).signaled()]).unwrap();
        self.side.cq.wait(PATIENCE).unwrap().status
    }

    fn is_quiet_for(&mut self, time: Duration) -> bool {
        self.side.cq.wait(time).is_err_and(|error| error.errno() == libc::ETIMEDOUT)
    }
}

/// Runs `check` on `shm` and on `local=shm`, with a host and the name that opened it.
fn on_both(options: &str, check: impl Fn(&Host, &str)) {
    play_the_peer();
    let _turn = alone();
    for name in [NAME.to_owned(), local_name()].map(|name| name + options) {
        println!("on {name}");
        check(&Host::open(&name), &name);
    }
}

#[test]
fn a_killed_peer_gives_an_error_completion_and_its_rings_are_freed() {
    on_both("", |host, name| {
        let mut pair = Pair::new(host, name);
        assert_eq!(rings().len(), 2);
        pair.peer.kill();
        let status = pair.send();
        // The queue pair has failed already if the device has noticed.
        assert!([Status::RETRY_EXCEEDED, Status::FLUSHED].contains(&status), "{status:?}");
        if name == NAME {
            let error = impatient_side(host).qp.connect(&pair.peer.endpoint()).unwrap_err();
            assert!(error.message().contains("it has exited"), "{error}");
        }
        let is_freed = |_| {
            std::thread::sleep(Duration::from_millis(10));
            rings().is_empty()
        };
        assert!((0..1000).any(is_freed));
    });
}

#[test]
fn a_peer_that_is_killed_with_a_request_outstanding_fails_it() {
    on_both("", |host, name| {
        let mut pair = Pair::new(host, name);
        pair.peer.stop();
        pair.side.qp.post_send(&[Request::send(&pair.message).signaled()]).unwrap();
        host.device.progress();
        pair.peer.kill();
        assert_eq!(pair.side.cq.wait(PATIENCE).unwrap().status, Status::RETRY_EXCEEDED);
    });
}

#[test]
fn a_side_that_only_waits_hears_of_a_killed_peer() {
    on_both("", |host, name| {
        let mut pair = Pair::new(host, name);
        pair.side.qp.post_recv(&[Receive::new(&pair.message)]).unwrap();
        pair.peer.kill();
        assert_eq!(pair.side.cq.wait(PATIENCE).unwrap().status, Status::FLUSHED);
    });
}

#[test]
fn an_orderly_exit_fails_only_the_next_request() {
    on_both("", |host, name| {
        let mut pair = Pair::new(host, name);
        pair.side.qp.post_recv(&[Receive::new(&pair.message)]).unwrap();
        pair.peer.dismiss();
        assert!(pair.is_quiet_for(Duration::from_millis(200)));
        assert_eq!(pair.send(), Status::RETRY_EXCEEDED);
    });
}

#[test]
fn a_stopped_peer_is_waited_for() {
    on_both("", |host, name| {
        let mut pair = Pair::new(host, name);
        pair.peer.stop();
        // More than the ring holds.
        let long = host.region(noise(1, child::INBOX_BYTES));
        pair.side.qp.post_send(&[Request::send(&long).signaled()]).unwrap();
        assert!(pair.is_quiet_for(Duration::from_millis(700)));
        pair.peer.resume();
        succeed(&mut pair.side.cq);
    });
}

#[test]
fn patience_with_a_stopped_peer_ends() {
    on_both(",patience=0.5", |host, name| {
        let mut pair = Pair::new(host, name);
        assert!(pair.is_quiet_for(Duration::from_millis(700)));
        pair.peer.stop();
        assert_eq!(pair.send(), Status::RETRY_EXCEEDED);
    });
}

#[test]
fn a_successor_gets_nothing_that_was_meant_for_its_predecessor() {
    for end in [Peer::kill, Peer::dismiss] {
        on_both("", |host, name| {
            let mut first = Pair::new(host, name);
            end(&mut first.peer);
            let mut second = Pair::new(host, name);
            assert_eq!(first.peer.endpoint().udp_port, second.peer.endpoint().udp_port);
            assert_ne!(first.send(), Status::SUCCESS);
            assert_eq!(second.send(), Status::SUCCESS);
        });
    }
}

#[test]
fn another_user_is_refused() {
    play_the_peer();
    let _turn = alone();
    let Some(nobody) = child::another_user() else { return };
    let side = impatient_side(&Host::open(NAME));
    let peer = Peer::start(NAME, &side.qp, Some(nobody));
    assert!(peer.answer.contains("belongs to another user"), "{}", peer.answer);
    assert_eq!(rings(), []);
}

#[test]
fn devices_of_other_names_and_kinds_are_refused_with_the_reason() {
    let _turn = alone();
    let side = impatient_side(&Host::open(NAME));
    for (other, reason) in [("shm:another", "another name"), ("udp:127.0.0.1", "not that of an shm device")] {
        let other = impatient_side(&Host::open(other));
        let error = side.qp.connect(&other.qp.endpoint().unwrap()).unwrap_err();
        assert!(error.message().contains(reason), "{error}");
    }
}

#[test]
fn scribbling_on_the_rings_ends_in_error_completions() {
    let _turn = alone();
    let memory = File::options().write(true).open("/proc/self/mem").unwrap();
    let mut failures = 0;
    for seed in 0..10 {
        let hosts = Host::pair(&format!("{NAME},buffer=262144,patience=0.8"));
        let [mut a, b] = hosts.each_ref().map(impatient_side);
        join(&a.qp, &b.qp);
        let [from, to] = hosts.each_ref().map(|host| host.region(vec![0; 1 << 20]));
        let requests =
            [Request::write(&from, to.remote()).signaled(), Request::read(&from, to.remote()).signaled()];
        let (rings, garbage) = (rings(), noise(seed, 2 << 20));
        let has_failed = |_| {
            a.qp.post_send(&requests).unwrap();
            for &(start, end) in &rings {
                memory.write_all_at(&garbage[..(end - start) as usize], start).unwrap();
            }
            [(); 2].map(|()| a.cq.wait(PATIENCE).unwrap().status) != [Status::SUCCESS; 2]
        };
        failures += usize::from((0..20).any(has_failed));
    }
    assert!(failures > 0);
}
