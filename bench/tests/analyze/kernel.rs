//! The captures of Soft-RoCE and Soft-iWARP.

use std::fs;

use serde_json::{Value, json};

use crate::command::{adverb, analyze, kinds, tshark_opcodes};
use crate::files::{pcap, stored, stored_path};

/// The rows of the captures' README: each file with its packets and opcodes.
pub fn documented() -> Vec<(String, u64, Value)> {
    let readme = fs::read_to_string(stored_path("README.md")).unwrap();
    let rows = readme.lines().filter(|line| line.contains(".pcap |")).map(|line| {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let opcodes = cells[3].split(", ").filter_map(|pair| pair.split_once('×'));
        let opcodes = opcodes.map(|(code, count)| (code, count.parse::<u64>().unwrap()));
        (cells[1].to_owned(), cells[2].parse().unwrap(), opcodes.collect())
    });
    let rows: Vec<_> = rows.collect();
    assert_eq!(rows.len(), 14);
    rows
}

#[test]
fn counts_are_those_documented() {
    for (name, packets, opcodes) in documented() {
        let frames = stored(&name);
        let summary = analyze(&frames);
        let rdma = &summary["rdma"];
        assert_eq!(summary["packets"], frames.len(), "{name}");
        assert_eq!(summary["bytes"], frames.iter().map(|frame| frame.bytes.len()).sum::<usize>());
        assert_eq!(summary["duration_ns"], frames[frames.len() - 1].time_ns - frames[0].time_ns);
        assert_eq!([&rdma["packets"], &rdma["icrc_ok"], &rdma["icrc_bad"]], [packets, packets, 0], "{name}");
        assert_eq!(rdma["opcodes"], opcodes, "{name}");
        let (expected, finding) = match name.as_str() {
            "rc-write-lossy.pcap" => ([5, 62, 0], "loss"),
            "iwarp-rping.pcap" => ([0, 0, 14], "clean"),
            "cm-reject.pcap" => ([0, 0, 0], "rejected"),
            _ => ([0, 0, 0], "clean"),
        };
        assert_eq!([&rdma["naks"], &rdma["retransmitted"], &rdma["iwarp_messages"]], expected, "{name}");
        assert_eq!(
            (kinds(&summary["findings"]), kinds(&summary["warnings"])),
            (vec![finding], vec![]),
            "{name}"
        );
    }
}

#[test]
fn tshark_counts_the_same_opcodes() {
    if test_support::has_program("tshark") {
        let frames: Vec<_> = documented().iter().flat_map(|(name, ..)| stored(name)).collect();
        assert_eq!(analyze(&frames)["rdma"]["opcodes"], tshark_opcodes(&pcap(&frames)));
    }
}

#[test]
fn a_message_counts_once_however_often_it_is_sent() {
    let flow = &analyze(&stored("rc-write-lossy.pcap"))["rdma"]["flows"][0];
    assert_eq!(flow["operations"], json!({"write": 12}));
    assert_eq!(
        [&flow["message_bytes"]["p50"], &flow["payload_bytes"], &flow["path_mtu"]],
        [2048, 12 * 2048, 1024]
    );
}

#[test]
fn handshakes_are_followed_to_their_end() {
    let handshake = |name| analyze(&stored(name))["rdma"]["handshakes"][0].clone();
    let (whole, rejected) = (handshake("cm-rping.pcap"), handshake("cm-reject.pcap"));
    assert_eq!(whole["messages"], json!(["REQ", "REP", "RTU", "DREQ", "DREP"]));
    assert_eq!((&whole["outcome"], &whole["port"]), (&json!("disconnected"), &json!(7174)));
    assert_eq!(rejected["reason"], "nothing listens on that port");
    assert_eq!(kinds(&analyze(&stored("cm-reject.pcap")[..1])["findings"]), ["connect_unanswered"]);
}

#[test]
fn text_and_page_say_the_same_and_a_name_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let (capture, page) = (folder.path().join("<img src=x>.pcap"), folder.path().join("page.html"));
    fs::copy(stored_path("rc-write-lossy.pcap"), &capture).unwrap();
    let output = adverb().arg("analyze").arg(&capture).arg("--html").arg(&page).output().unwrap();
    let (text, page) = (String::from_utf8(output.stdout).unwrap(), fs::read_to_string(page).unwrap());
    for words in ["holds RDMA: 103 RoCEv2 packets in 2 flows", "62 retransmitted", "5 sequence", "12 write"] {
        assert!(text.contains(words) && page.contains(words), "{words}");
    }
    assert!(page.contains("&lt;img src=x&gt;.pcap") && !page.contains("<img"));

    let onto_itself = adverb().arg("analyze").arg(&capture).arg("--html").arg(&capture).output().unwrap();
    assert_eq!(onto_itself.status.code(), Some(2));
    assert_eq!(fs::read(capture).unwrap(), fs::read(stored_path("rc-write-lossy.pcap")).unwrap());
}
