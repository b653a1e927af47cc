//! One capture gives one result, however it was taken and saved.

use std::io::Write;

use adverb::wire::{ICRC_LEN, ROCE_PORT};
use flate2::write::GzEncoder;
use serde_json::json;

use crate::command::{adverb, analyze, analyze_file, feed, kinds};
use crate::files::{Form, Frame, PLAIN, pcap, stored, timed};
use crate::network::{CLIENT, IP, PAYLOAD, SEND_ONLY, ack, headers, packet, request, udp, with_id};

const SAMPLES: [&str; 4] = ["rc-write-lossy.pcap", "rc-send-ipv6.pcap", "cm-rping.pcap", "iwarp-rping.pcap"];

fn gzip(file: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(file).unwrap();
    encoder.finish().unwrap()
}

fn rewrapped(frames: &[Frame], wrap: impl Fn(&[u8]) -> Vec<u8>) -> Vec<Frame> {
    frames.iter().map(|frame| Frame { bytes: wrap(&frame.bytes), ..*frame }).collect()
}

/// As `tcpdump -i any` has it since libpcap 1.10.
fn cooked_v2(frame: &[u8], interface: u8) -> Vec<u8> {
    [&frame[12..14], &[0, 0, 0, 0, 0, interface, 0, 1, 0, 6], &frame[6..14], &frame[14..]].concat()
}

#[test]
fn the_file_format_does_not_matter() {
    for frames in SAMPLES.map(stored) {
        let expected = analyze(&frames);
        for (big_endian, nanoseconds) in [(false, false), (false, true), (true, false), (true, true)] {
            let form = Form { big_endian, nanoseconds, ..PLAIN };
            assert_eq!(analyze_file(&form.pcap(&frames)), expected, "{form:?}");
            assert_eq!(analyze_file(&form.pcapng(&frames)), expected, "{form:?}");
        }
        let (early, late) = frames.split_at(9);
        assert_eq!(analyze_file(&[gzip(&pcap(early)), gzip(&PLAIN.pcapng(late))].concat()), expected);
    }
}

#[test]
fn the_link_layer_does_not_matter() {
    type Wrap = fn(&[u8]) -> Vec<u8>;
    let layers: [(u16, Wrap); 6] = [
        (1, |frame| [&frame[..12], &[0x88, 0xa8, 0, 7, 0x81, 0, 0, 100], &frame[12..]].concat()),
        (1, |frame| [frame, &[0xde, 0xad, 0xbe, 0xef]].concat()),
        (1, |frame| udp(CLIENT, [50000, 4789], &[&[8, 0, 0, 0, 0, 0, 1, 0], frame].concat())),
        (101, |frame| frame[IP..].to_vec()),
        (113, |frame| [&[0, 0, 0, 1, 0, 6], &frame[6..14], &frame[12..]].concat()),
        (276, |frame| cooked_v2(frame, 2)),
    ];
    for frames in SAMPLES.map(stored) {
        let expected = analyze(&frames);
        for (link_type, wrap) in layers {
            let summary = analyze_file(&Form { link_type, ..PLAIN }.pcap(&rewrapped(&frames, wrap)));
            assert_eq!(summary["rdma"], expected["rdma"], "{link_type}");
        }
    }
}

#[test]
fn a_packet_seen_on_two_interfaces_is_no_retransmission() {
    let frames = stored("rc-write-lossy.pcap");
    let twice = frames
        .iter()
        .flat_map(|frame| [2, 3].map(|at| Frame { bytes: cooked_v2(&frame.bytes, at), ..*frame }));
    let mut summary = analyze_file(&Form { link_type: 276, ..PLAIN }.pcap(&twice.collect::<Vec<_>>()));
    assert_eq!(std::mem::replace(&mut summary["rdma"]["copies"], json!(0)), 103);
    assert_eq!(summary["rdma"], analyze(&frames)["rdma"]);
}

#[test]
fn a_short_snap_length_leaves_the_counts_and_checks_no_icrc() {
    for (name, snap_length) in
        [(SAMPLES[0], 58), (SAMPLES[0], 96), (SAMPLES[1], 80), (SAMPLES[2], 128), (SAMPLES[3], 96)]
    {
        let frames = stored(name);
        let (whole, summary) = (analyze(&frames), analyze_file(&Form { snap_length, ..PLAIN }.pcap(&frames)));
        for field in [
            "packets",
            "opcodes",
            "naks",
            "retransmitted",
            "gaps",
            "icrc_bad",
            "iwarp_messages",
            "handshakes",
        ] {
            assert_eq!(summary["rdma"][field], whole["rdma"][field], "{field} of {name} at {snap_length}");
        }
        let count = |field| summary["rdma"][field].as_u64().unwrap();
        assert_eq!(count("icrc_ok") + count("icrc_not_checked"), count("packets"));
        assert!(count("icrc_not_checked") > 0 || count("iwarp_messages") > 0);
        assert_eq!(
            (&summary["findings"], kinds(&summary["warnings"])),
            (&whole["findings"], vec!["snapped"])
        );
    }
}

#[test]
fn a_file_that_is_cut_off_gives_what_came_before() {
    let frames = stored(SAMPLES[0]);
    let expected = analyze(&frames[..80]);
    for write in [Form::pcap, Form::pcapng] {
        for extra in [1, 13, 40] {
            let summary = analyze_file(&write(PLAIN, &frames)[..write(PLAIN, &frames[..80]).len() + extra]);
            assert_eq!((&summary["rdma"], kinds(&summary["warnings"])), (&expected["rdma"], vec!["cut_off"]));
        }
    }
    let compressed = gzip(&pcap(&frames));
    let summary = analyze_file(&compressed[..compressed.len() / 2]);
    assert!(summary["packets"].as_u64() > Some(0) && kinds(&summary["warnings"]) == ["cut_off"]);
}

#[test]
fn what_is_no_capture_is_named() {
    let mut damaged = pcap(&stored(SAMPLES[0]));
    damaged[32..36].fill(0xff);
    let cases = [
        (Vec::new(), "it is empty"),
        (b"12:00:00.000001 IP 192.0.2.1 > 192.0.2.2".to_vec(), "tcpdump -w"),
        ([&[0x28, 0xb5, 0x2f, 0xfd][..], &[0; 40]].concat(), "compressed"),
        ([&[0xff, 0xfe][..], &[0; 40]].concat(), "PowerShell"),
        (vec![0; 100], "neither pcap nor pcapng"),
        (damaged, "damaged at byte 24"),
        (Form { link_type: 105, ..PLAIN }.pcap(&stored(SAMPLES[0])), "link type is 105"),
    ];
    for (file, cause) in cases {
        let output = feed(adverb().args(["analyze", "-", "--json"]), &file);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && output.stdout.is_empty() && message.contains(cause),
            "{message}"
        );
    }
}

/// Seven SENDs and a short one in one datagram, where segment `i` had the IPv4 ID `id(i)`.
fn merged(payload_len: usize, id: fn(u16) -> u16) -> Vec<u8> {
    let parts =
        (0..8).map(|at| with_id(request(SEND_ONLY, at.into(), if at < 7 { payload_len } else { 8 }), id(at)));
    let mut frame =
        udp(CLIENT, [49152, ROCE_PORT], &parts.flat_map(|part| part[PAYLOAD..].to_vec()).collect::<Vec<_>>());
    frame[IP + 4..][..2].copy_from_slice(&id(0).to_be_bytes());
    frame
}

#[test]
fn merged_datagrams_are_split() {
    let ids: [fn(u16) -> u16; 3] = [|at| at, |_| 7, |at| 900 + at * at];
    for (payload_len, id) in [64, 1024, 4096].into_iter().flat_map(|length| ids.map(|id| (length, id))) {
        let summary = analyze(&timed([merged(payload_len, id), ack(7)]));
        let rdma = &summary["rdma"];
        assert_eq!(
            [&summary["packets"], &rdma["packets"], &rdma["icrc_ok"], &rdma["merged_datagrams"]],
            [2, 9, 9, 1]
        );
        assert_eq!(rdma["flows"][0]["payload_bytes"], 7 * payload_len + 8);
    }
}

#[test]
fn one_bad_segment_does_not_spoil_its_datagram() {
    for segment in [0, 3] {
        let mut frame = merged(1024, |at| at);
        frame[PAYLOAD + segment * 1040 + 100] ^= 1;
        let rdma = &analyze(&timed([frame]))["rdma"];
        assert_eq!([&rdma["icrc_ok"], &rdma["icrc_bad"]], [7, 1]);
    }
}

#[test]
fn segments_that_the_snap_length_hides_are_no_loss() {
    let frames = timed([merged(1024, |at| at), request(SEND_ONLY, 8, 64), ack(8)]);
    let summary = analyze_file(&Form { snap_length: 128, ..PLAIN }.pcap(&frames));
    assert_eq!(
        (kinds(&summary["findings"]), kinds(&summary["warnings"])),
        (vec!["clean"], vec!["snapped", "merged_unseen"])
    );
}

/// A SEND behind `route`, whose ICRC covers `masked` in its place (InfiniBand specification, section 7.8.1).
fn routed(route: &[u8], masked: &[u8]) -> Vec<u8> {
    let mut packet = packet(headers(SEND_ONLY, 0x20, 1), 16);
    packet.truncate(packet.len() - ICRC_LEN);
    let icrc = crc32fast::hash(&[masked, &packet[..4], &[0xff], &packet[5..]].concat());
    [route, &packet, &icrc.to_le_bytes()].concat()
}

#[test]
fn roce_v1_and_infiniband_are_read_and_checked() {
    let gids = [[0xfe; 16], [0xfd; 16]].concat();
    let global = [&[0x60, 0, 0, 0, 0, 32, 0x1b, 64], &gids[..]].concat();
    let masked_global = [&[0xff; 8], &[0x6f, 0xff, 0xff, 0xff, 0, 32, 0x1b, 0xff], &gids[..]].concat();
    let erf = |frame: Vec<u8>| {
        let length = frame.len() as u8 + 2;
        [&[0; 8][..], &[21, 0, 0, 16 + length, 0, 0, 0, length], &frame, &[0, 0]].concat()
    };
    let cases = [
        (1, "RoCE v1", [&[0; 12][..], &[0x89, 0x15], &routed(&global, &masked_global)].concat()),
        (197, "InfiniBand", erf(routed(&[0, 2, 0, 4, 0, 10, 0, 1], &[0xf0, 2, 0, 4, 0, 10, 0, 1]))),
        (197, "InfiniBand", erf(routed(&[&[0, 3, 0, 4, 0, 20, 0, 1], &global[..]].concat(), &masked_global))),
    ];
    for (link_type, protocol, frame) in cases {
        let mut corrupt = frame.clone();
        corrupt[frame.len() - 10] ^= 1;
        let rdma = &analyze_file(&Form { link_type, ..PLAIN }.pcap(&timed([frame, corrupt])))["rdma"];
        assert_eq!([&rdma["opcodes"]["4"], &rdma["icrc_ok"], &rdma["icrc_bad"]], [2, 1, 1], "{protocol}");
        assert_eq!(rdma["flows"][0]["protocol"], protocol);
    }
}
