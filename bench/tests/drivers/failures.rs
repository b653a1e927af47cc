//! Mistakes, dead peers and wrong bytes.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Child;
use std::thread;

use serde_json::{Value, json};

use crate::pair::{Ending, Server, address, adverb, shm, signal, udp};

#[test]
fn mistakes_are_named_before_anything_is_opened() {
    let cases = [
        ("lat -s 2G", "the size (-s)"),
        ("lat -s many", "such as 1500"),
        ("bw -s 8K-64", "the smaller comes first"),
        ("lat --op fetch-add -s 4-8", "works on 8 bytes"),
        ("lat -n 0", "iterations (-n)"),
        ("lat -D nan", "duration"),
        ("lat --op fetch-add -s 64", "works on 8 bytes"),
        ("lat -c ud --op write", "UD has only SEND"),
        ("bw -m 1500", "not the interface's MTU"),
        ("bw -t 4 -l 5", "post list (-l)"),
        ("bw -q 10000 -t 4096", "queue slots"),
        ("bw -s 1G -t 8 --verify", "the buffers would take"),
        ("compare -d tcp", "must begin with udp"),
        ("compare --repeats 0", "--repeats"),
        ("compare --skip latency,bandwidth", "nothing is left"),
    ];
    for (arguments, words) in cases {
        Ending::of(adverb(&format!("{arguments} 127.0.0.1"))).failed(2, words);
    }
}

#[test]
fn a_server_turns_strangers_away_and_still_serves_its_run() {
    let device = udp();
    let server = Server::start(&format!("lat -d {device}"));
    TcpStream::connect(server.address).unwrap().write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    Ending::of(server.client(&format!("bw -d {device}"))).failed(1, "it runs `adverb lat`");
    assert_eq!(Ending::of(server.client(&format!("lat -d {device} -n 5 --warmup 0"))).status, Some(0));
    server.end().failed(0, "is not adverb");
}

#[test]
fn devices_that_cannot_talk_are_named_on_both_sides() {
    let server = Server::start(&format!("bw -d {}", udp()));
    Ending::of(server.client(&format!("bw -d {}", shm()))).failed(1, "choose devices that match");
    server.end().failed(1, "choose devices that match");
}

/// Runs `bw` with the client's plan changed on its way, and returns how the client and the server end.
fn with_changed_plan(options: &str, field: &str, value: Value) -> [Ending; 2] {
    let device = udp();
    let server = Server::start(&format!("bw -d {device}"));
    let relay = TcpListener::bind((address(), 0)).unwrap();
    let (ip, port) = (relay.local_addr().unwrap().ip(), relay.local_addr().unwrap().port());
    let client = adverb(&format!("bw -d {device} {ip} -p {port} {options}")).spawn().unwrap();
    let (near, far) = (relay.accept().unwrap().0, TcpStream::connect(server.address).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = std::io::copy(&mut &far, &mut &near);
            let _ = near.shutdown(Shutdown::Write);
        });
        for line in BufReader::new(&near).lines().map_while(Result::ok) {
            let mut message: Value = serde_json::from_str(&line).unwrap();
            if message["Value"].get("seed").is_some() {
                message["Value"][field] = value.clone();
            }
            let _ = (&far).write_all(format!("{message}\n").as_bytes());
        }
    });
    [client.wait_with_output().unwrap().into(), server.end()]
}

#[test]
fn wrong_bytes_fail_both_sides() {
    for op in ["send", "write", "read"] {
        for side in with_changed_plan(&format!("--op {op} -s 100 -n 10 --verify"), "seed", json!(1)) {
            side.failed(1, "verification failed: message 0 has");
        }
    }
}

#[test]
fn a_server_refuses_a_plan_past_its_limits_by_name() {
    for side in with_changed_plan("-n 10", "qps", json!(4_000_000_000u32)) {
        side.failed(1, "the number of queue pairs (-q) is 4000000000");
    }
    for side in with_changed_plan("-n 10 -s 64-128", "size", json!(100)) {
        side.failed(1, "the mixed sizes (-s) leave their range");
    }
    for side in with_changed_plan("-n 10", "qps", json!(0)) {
        side.failed(1, "the number of queue pairs (-q) is 0");
    }
}

/// Kills the command that `timeout` runs, once it has printed the first row of its table.
fn kill_in_mid_run(timeout: &mut Child) {
    let mut lines = BufReader::new(timeout.stdout.as_mut().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().contains('%')).unwrap().unwrap();
    signal(timeout, "KILL");
}

#[test]
fn the_survivor_says_what_probably_happened() {
    let sizes = vec!["64"; 1000].join(",");
    for (command, kills_server) in [("lat", true), ("lat", false), ("bw", true), ("bw", false)] {
        let device = udp();
        let mut server = Server::start(&format!("{command} -d {device}"));
        let mut client =
            server.client(&format!("{command} -d {device} -s {sizes} -D 0.1 --warmup 0")).spawn().unwrap();
        kill_in_mid_run(if kills_server { &mut server.child } else { &mut client });
        let [client, server] = [client.wait_with_output().unwrap().into(), server.end()];
        let survivor: Ending = if kills_server { client } else { server };
        survivor.failed(1, "probably killed");
    }
}
