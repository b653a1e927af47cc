//! What a switch hands on: frames cut short, wrapped in ERSPAN, or sampled by sFlow.

use adverb::wire::{Nak, Syndrome};

use crate::command::{analyze, kinds, tshark_opcodes};
use crate::files::{Frame, pcap, stored, timed};
use crate::network::*;

const CUT: usize = 128;
const SAMPLES: [&str; 5] =
    ["rc-write-lossy.pcap", "rc-send-ipv6.pcap", "rc-read.pcap", "cm-rping.pcap", "iwarp-rping.pcap"];

fn cut(frame: &[u8]) -> &[u8] {
    &frame[..frame.len().min(CUT)]
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// GRE with a sequence number, and then the words of an ERSPAN header.
fn gre(protocol: u32, erspan: &[u32], inner: &[u8]) -> Vec<u8> {
    let mut frame = udp(CLIENT, [0, 0], &[&words(erspan), inner].concat());
    frame[IP + 9] = 47;
    frame[IP + 20..PAYLOAD].copy_from_slice(&words(&[0x1000_0000 | protocol, 1]));
    frame
}

pub fn erspan2(port: u32, frame: &[u8]) -> Vec<u8> {
    gre(0x88be, &[0x1000_0401, port], frame)
}

/// `sample` is the format: 1 for compact, 3 for expanded.
pub fn sflow(port: u16, sample: u32, frames: &[&[u8]]) -> Vec<u8> {
    let tagged = |format, body: Vec<u8>| [words(&[format, body.len() as u32]), body].concat();
    let counters = tagged(2, words(&[1, 1, 0]));
    let mut datagram = [words(&[5, 1, 0xc000_0201, 0, 1, 1, 1 + frames.len() as u32]), counters].concat();
    for frame in frames {
        let mut header = words(&[1, frame.len() as u32 + 4, 4, cut(frame).len() as u32]);
        header.extend(cut(frame));
        header.resize(header.len().next_multiple_of(4), 0);
        let fields: &[u32] =
            if sample == 1 { &[1, 1, 64, 1, 0, 1, 2, 2] } else { &[1, 0, 1, 64, 1, 0, 0, 1, 0, 2, 2] };
        let vlans = tagged(1001, words(&[0; 4]));
        datagram.extend(tagged(sample, [words(fields), vlans, tagged(1, header)].concat()));
    }
    udp(CLIENT, [50000, port], &datagram)
}

#[test]
fn frames_that_a_switch_cut_give_the_same_findings() {
    type Mirror = fn(&[u8]) -> Vec<u8>;
    let mirrors: [Mirror; 5] = [
        |frame| cut(frame).to_vec(),
        |frame| erspan2(0, cut(frame)),
        |frame| gre(0x22eb, &[0x2000_0401, 0, 0], cut(frame)),
        |frame| gre(0x22eb, &[0x2000_0401, 0, 2 << 10 | 1, 0, 0], cut(&frame[IP..])),
        // The tunnel's path was too narrow, and this is the first fragment.
        |frame| {
            let mut fragment = erspan2(0, cut(frame));
            fragment[IP + 6] = 0x20;
            fragment
        },
    ];
    for frames in SAMPLES.map(stored) {
        let whole = analyze(&frames);
        for (form, mirror) in mirrors.into_iter().enumerate() {
            let mirrored = frames.iter().map(|frame| Frame { bytes: mirror(&frame.bytes), ..*frame });
            let summary = analyze(&mirrored.collect::<Vec<_>>());
            for field in
                ["opcodes", "retransmitted", "gaps", "icrc_bad", "malformed", "iwarp_messages", "handshakes"]
            {
                assert_eq!(summary["rdma"][field], whole["rdma"][field], "{field} in form {form}");
            }
            assert_eq!(
                summary["rdma"]["flows"][0]["payload_bytes"],
                whole["rdma"]["flows"][0]["payload_bytes"]
            );
            assert_eq!(
                (&summary["findings"], kinds(&summary["warnings"])),
                (&whole["findings"], vec!["truncated"])
            );
            assert!(form > 0 || summary["bytes"] == whole["bytes"]);
        }
    }
}

#[test]
fn a_frame_mirrored_at_two_ports_is_no_retransmission() {
    let frames = [request(SEND_ONLY, 0, 64), ack(0)];
    let summary = analyze(&timed(frames.iter().flat_map(|frame| [1, 2].map(|port| erspan2(port, frame)))));
    assert_eq!([&summary["rdma"]["packets"], &summary["rdma"]["copies"]], [2, 2]);
    assert_eq!(kinds(&summary["findings"]), ["clean"]);
}

#[test]
fn sflow_samples_are_counted_in_either_format_and_on_any_port() {
    let frames = stored("rc-write.pcap");
    let whole = analyze(&frames);
    for (port, format) in [(6343, 1), (6343, 3), (9999, 1)] {
        let bytes: Vec<_> = frames.iter().map(|frame| &frame.bytes[..]).collect();
        let datagrams = timed(bytes.chunks(4).map(|frames| sflow(port, format, frames)));
        let summary = analyze(&datagrams);
        assert_eq!(summary["rdma"]["opcodes"], whole["rdma"]["opcodes"]);
        assert_eq!((&summary["protocols"], &summary["rdma"]["icrc_bad"]), (&whole["protocols"], &0.into()));
        assert_eq!(kinds(&summary["warnings"]), ["sampled"]);
        assert!(summary["warnings"].to_string().contains("1 in 64"));
    }
    // Another reader agrees that these datagrams are sFlow.
    if test_support::has_program("tshark") {
        let datagrams = timed([1, 3].map(|format| sflow(6343, format, &[&ack(0)])));
        assert_eq!(tshark_opcodes(&pcap(&datagrams))["17"], 2);
    }
}

#[test]
fn no_choice_of_samples_from_a_healthy_run_looks_like_loss() {
    let healthy =
        ["rc-send-segmented.pcap", "rc-read.pcap", "uc-send.pcap", "cm-rping.pcap", "iwarp-rping.pcap"];
    let mut random = fastrand::Rng::with_seed(1);
    for frames in healthy.map(stored) {
        for _ in 0..10 {
            // Switches report late, and two of them may pick the same frame.
            let picked: Vec<_> =
                (0..frames.len() / 3).map(|_| &frames[random.usize(..frames.len())].bytes[..]).collect();
            let summary = analyze(&timed(picked.chunks(2).map(|frames| sflow(6343, 1, frames))));
            let flows = summary["rdma"]["flows"].as_array().unwrap();
            assert!(flows.is_empty() || kinds(&summary["findings"]) == ["clean"], "{}", summary["findings"]);
            for flow in flows {
                assert_eq!([&flow["gaps"], &flow["retransmitted"]], [0, 0]);
                assert!(flow["goodput_gbit_per_s"].is_null() && flow["ack_latency_ns"].is_null());
            }
        }
    }
}

#[test]
fn a_sampled_nak_is_still_evidence() {
    let summary = analyze(&timed([sflow(6343, 1, &[&answer(1, Syndrome::Nak(Nak::Sequence))])]));
    assert_eq!(kinds(&summary["findings"]), ["loss"]);
}

#[test]
fn a_mirror_that_samples_without_saying_so_shows_no_narrow_hop() {
    let summary = analyze(&timed([request(SEND_LAST, 1, 100), request(SEND_LAST, 9, 100), ack(9)]));
    assert_eq!(kinds(&summary["findings"]), ["gaps"]);
}
