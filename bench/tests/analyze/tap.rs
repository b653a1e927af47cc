//! The captures that software devices write of themselves.

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use adverb::raw::Device;
use test_support::{Namespace, has_program};

use crate::command::{adverb, analyze_file, tshark_opcodes};

const SIZE: u64 = 20_000;

/// Runs a short ping-pong, and checks both sides' captures. `start` starts the server (0) or the client (1).
fn check(devices: [&str; 2], server: &str, start: impl Fn(usize, &mut Command) -> std::process::Child) {
    let folder = tempfile::tempdir().unwrap();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let files = ["server", "client"].map(|side| folder.path().join(side));
    let mut commands = [0, 1].map(|side| {
        let mut command = adverb();
        command
            .args(["lat", "-d", devices[side], "-p", &port, "--pcap"])
            .arg(&files[side])
            .stdout(Stdio::null());
        command
    });
    commands[1].args([server, "-n", "5", "--warmup", "0", "-s", &SIZE.to_string()]);
    let (mut server, mut client) = (start(0, &mut commands[0]), start(1, &mut commands[1]));
    let succeeded = client.wait().unwrap().success();
    if !succeeded {
        server.kill().unwrap();
    }
    assert!(server.wait().unwrap().success() && succeeded);

    let files = files.map(|file| fs::read(file).unwrap());
    for file in &files {
        let summary = analyze_file(file);
        assert_eq!([&summary["rdma"]["packets"], &summary["rdma"]["icrc_ok"]], [&summary["packets"]; 2]);
        let flows = summary["rdma"]["flows"].as_array().unwrap();
        assert_eq!(flows.len(), 2);
        for flow in flows {
            assert!(
                flow["operations"]["send"].as_u64() >= Some(5) && flow["message_bytes"]["max"] == SIZE,
                "{flow}"
            );
        }
    }
    if has_program("tshark") {
        assert_eq!(tshark_opcodes(&files[1]), analyze_file(&files[1])["rdma"]["opcodes"]);
    }
}

#[test]
fn udp_on_one_address() {
    check(["udp:127.0.6.1"; 2], "127.0.6.1", |_, command| command.spawn().unwrap());
}

#[test]
fn shm() {
    check([&format!("shm:tap-{}", std::process::id()); 2].map(String::as_str), "127.0.0.1", |_, command| {
        command.spawn().unwrap()
    });
}

#[test]
fn xdp_against_udp_over_ipv6() {
    let Some(hosts) = Namespace::pair(1500) else { return };
    let devices = ["udp:2001:db8::1,gso=off", "xdp:2001:db8::2"];
    check(devices, "2001:db8::1", |side, command| hosts[side].run(|| command.spawn().unwrap()));
}

#[test]
fn a_file_is_not_spoilt_by_a_second_device_or_a_wrong_option() {
    let folder = tempfile::tempdir().unwrap();
    let open = |rest: &str| Device::open(&format!("udp:127.0.6.2,pcap={}/{rest}", folder.path().display()));
    let failure = |rest| open(rest).err().unwrap().to_string();
    let _first = open("rank-%p").unwrap();
    assert!(failure("rank-%p").contains("another device is writing"));
    assert_eq!(
        analyze_file(&fs::read(folder.path().join(format!("rank-{}", std::process::id()))).unwrap())["packets"],
        0
    );
    assert!(failure("missing/file").contains("missing/file: No such file"));

    fs::write(folder.path().join("kept"), "earlier").unwrap();
    assert!(failure("kept,gos=off").contains("no option"));
    assert_eq!(fs::read_to_string(folder.path().join("kept")).unwrap(), "earlier");
}
