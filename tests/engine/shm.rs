//! Who may attach to an `shm` device, and what a peer that dies or scribbles can do to it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};

use adverb::{Endpoint, QpConfig, Receive, Request, Status};

use crate::rig::{Host, PATIENCE, Side, alone, join, noise, succeed};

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

/// Runs the calling test again as the peer, which connects to `endpoint`, and returns the last line that it prints.
fn start_peer(endpoint: &Endpoint, user: u32) -> (Child, String) {
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env("PEER", format!("{user} {}", endpoint.to_bytes().map(|byte| byte.to_string()).join(" ")))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    let answer = lines.find_map(|line| Some(line.unwrap().split_once("peer: ")?.1.to_owned())).unwrap();
    (child, answer)
}

fn endpoint_in(text: &str) -> Endpoint {
    let bytes: Vec<u8> = text.split(' ').map(|byte| byte.parse().unwrap()).collect();
    Endpoint::from_bytes(&bytes.try_into().unwrap())
}

/// In the process that `start_peer` starts: prints its endpoint or its error, and stays until its input closes.
fn play_the_peer() {
    let Ok(orders) = std::env::var("PEER") else { return };
    let (user, endpoint) = orders.split_once(' ').unwrap();
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::setuid(user.parse().unwrap()) }, 0);
    let host = Host::open(NAME);
    let (mut side, inbox) = (host.side(&QpConfig::default()), host.region(vec![0; 8]));
    side.qp.post_recv(&[Receive::new(&inbox); 8]).unwrap();
    match side.qp.connect(&endpoint_in(endpoint)) {
        Ok(()) => println!(
            "peer: {}",
            side.qp.endpoint().unwrap().to_bytes().map(|byte| byte.to_string()).join(" ")
        ),
        Err(error) => println!("peer: {error}"),
    }
    std::io::stdin().lines().count();
    std::process::exit(0);
}

#[test]
fn a_killed_peer_gives_an_error_completion_and_its_rings_are_freed() {
    play_the_peer();
    let _turn = alone();
    let host = Host::open(NAME);
    let mut config = QpConfig::default();
    config.retry_count = 3;
    let (mut side, message) = (host.side(&config), host.region(vec![0; 8]));
    let (mut peer, endpoint) = start_peer(&side.qp.endpoint().unwrap(), rustix::process::geteuid().as_raw());
    side.qp.connect(&endpoint_in(&endpoint)).unwrap();
    side.qp.post_send(&[Request::send(&message).signaled()]).unwrap();
    succeed(&mut side.cq);
    assert_eq!(rings().len(), 2);

    peer.kill().unwrap();
    peer.wait().unwrap();
    side.qp.post_send(&[Request::send(&message).signaled()]).unwrap();
    assert_eq!(side.cq.wait(PATIENCE).unwrap().status, Status::RETRY_EXCEEDED);
    let error = impatient_side(&host).qp.connect(&endpoint_in(&endpoint)).unwrap_err();
    assert!(error.message().contains("it has exited"), "{error}");
    host.device.counters().unwrap();
    let is_freed = |_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        rings().is_empty()
    };
    assert!((0..1000).any(is_freed));
}

#[test]
fn another_user_is_refused() {
    play_the_peer();
    let _turn = alone();
    if !rustix::process::geteuid().is_root() {
        return test_support::skip("becoming another user needs root");
    }
    let side = impatient_side(&Host::open(NAME));
    let (mut peer, answer) = start_peer(&side.qp.endpoint().unwrap(), 65534);
    assert!(answer.contains("belongs to another user"), "{answer}");
    assert_eq!(rings(), []);
    peer.wait().unwrap();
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
