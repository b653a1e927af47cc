//! Memory follows the flows, and their number has a limit.

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;

use crate::command::{adverb, feed};
use crate::files::{pcap, timed};
use crate::network::{CLIENT, SEND_ONLY, headers, request, roce};

#[test]
fn memory_does_not_follow_the_size_of_the_capture() {
    let mut child = adverb()
        .args(["analyze", "-", "--json"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let status = format!("/proc/{}/status", child.id());
    // Every other packet is missing and none is answered, which leaves the most to remember.
    let mut peak_kib_after = |packets: std::ops::Range<u32>| {
        let file = pcap(&timed(packets.map(|at| request(SEND_ONLY, 2 * at, 64))));
        child.stdin.as_mut().unwrap().write_all(&file).unwrap();
        let status = std::fs::read_to_string(&status).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let (early, late) = (peak_kib_after(0..20_000), peak_kib_after(20_000..320_000));
    assert!(late < early + 1024, "{early} KiB grew to {late} KiB");
    let summary: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!([&summary["rdma"]["packets"], &summary["rdma"]["gaps"]], [320_000, 319_999]);
}

#[test]
fn flows_past_the_limit_are_counted_and_warned_of() {
    let frames = timed((0..65_540).map(|flow| roce(CLIENT, headers(SEND_ONLY, flow + 2, 0), 0)));
    let output = feed(adverb().args(["analyze", "-"]), &pcap(&frames));
    assert!(String::from_utf8(output.stdout).unwrap().contains("65,540 RoCEv2 packets in 65,536 flows"));
    assert!(String::from_utf8(output.stderr).unwrap().contains("Only the first 65,536 flows"));
}
