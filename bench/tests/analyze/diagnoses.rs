//! Each kind of trouble gives its own finding, and no other.

use adverb::wire::{Nak, Opcode, Psn, Syndrome};
use serde_json::{Value, json};

use crate::command::{analyze, kinds};
use crate::files::timed;
use crate::network::*;

#[track_caller]
fn expect(frames: impl IntoIterator<Item = Vec<u8>>, findings: &[&str], words: &str) -> Value {
    let summary = analyze(&timed(frames));
    assert_eq!(kinds(&summary["findings"]), findings);
    assert!(summary["findings"].to_string().contains(words), "{}", summary["findings"]);
    summary
}

fn send(psn: u32) -> Vec<u8> {
    request(SEND_ONLY, psn, 64)
}

#[test]
fn without_rdma_it_gives_reasons_and_names_the_services() {
    let (ssh, https) = (tcp(CLIENT, [40000, 22], 0, &[1; 300]), tcp(SERVER, [443, 40001], 0, &[1; 200]));
    let frames = [ssh, https, udp(CLIENT, [40002, 53], &[1; 100]), tcp(CLIENT, [40003, 18515], 0, b"0000:1")];
    let summary =
        expect(frames, &["only_set_up", "wrong_interface", "bypassed_tap", "same_host"], "a tool did run");
    assert_eq!(summary["verdict"], "This capture holds no RDMA.");
    let services = [0, 1, 2, 3].map(|rank| &summary["conversations"][rank]["service"]);
    assert_eq!(services, ["SSH", "HTTPS", "DNS", "RDMA tool set-up"]);
    assert_eq!(summary["protocols"][0], json!({"protocol": "TCP", "packets": 3, "bytes": 668}));
    assert_eq!([&summary["mean_packet_bytes"], &summary["mean_gap_ns"]], [202.5, 1000.0]);
    assert_eq!(analyze(&[])["packets"], 0);
}

#[test]
fn a_healthy_flow_is_measured_across_the_wrap() {
    let frames = [request(SEND_FIRST, Psn::MAX, 1024), request(SEND_LAST, 0, 476), ack(0), send(1), ack(1)];
    let flow = &expect(frames, &["clean"], "")["rdma"]["flows"][0];
    assert_eq!(
        [&flow["message_bytes"]["min"], &flow["message_bytes"]["p99"], &flow["source_qp"]],
        [64, 1500, 0x10]
    );
    assert_eq!([&flow["ack_latency_ns"]["count"], &flow["ack_latency_ns"]["max"]], [2, 1000]);
    assert_eq!(flow["goodput_gbit_per_s"], 1564.0 * 8.0 / 3000.0);
}

#[test]
fn a_read_uses_the_psns_of_its_answer() {
    let read = |psn| {
        let mut headers = headers(Opcode::READ_REQUEST.code(), 0x20, psn);
        headers.reth.length = 4096;
        roce(CLIENT, headers, 0)
    };
    assert_eq!(expect([read(0), read(4), read(8)], &["clean"], "")["rdma"]["gaps"], 0);
}

#[test]
fn each_nak_is_put_into_words() {
    let cases = [
        (Syndrome::ReceiverNotReady(12), "receiver_not_ready", "ran out of buffers"),
        (Syndrome::Nak(Nak::RemoteAccess), "remote_access", "remote key"),
        (Syndrome::Nak(Nak::InvalidRequest), "invalid_request", "longer than its receive"),
        (Syndrome::Nak(Nak::RemoteOperation), "remote_operation", "its own"),
    ];
    for (syndrome, kind, words) in cases {
        let refused = [request(SEND_ONLY, 5, 1024), answer(5, syndrome)];
        let rdma = &expect([&refused[..]; 3].concat(), &[kind], words)["rdma"];
        assert_eq!([&rdma["naks"], &rdma["naks_by_kind"][kind], &rdma["retransmitted"]], [3, 3, 2]);
    }
}

#[test]
fn a_narrow_hop_is_found_from_either_side() {
    let small = [request(SEND_ONLY, 0, 1024), ack(0)];
    let at_sender = [&small[..], &vec![request(SEND_ONLY, 1, 2048); 4]].concat();
    expect(at_sender, &["mtu"], "Only packets over 1024 bytes are lost: check the MTU");
    let tail = [request(SEND_LAST, 2, 100), answer(1, Syndrome::Nak(Nak::Sequence))];
    expect([&small[..], &tail, &tail].concat(), &["mtu"], "over 1024 bytes");
    let whole = [request(SEND_FIRST, 1, 4096), tail[0].clone(), tail[1].clone()];
    expect([&whole[..]; 3].concat(), &["mtu"], "Only packets of 4096 bytes");
}

#[test]
fn loss_is_told_from_silence_reordering_and_a_lossy_capture() {
    let nak = answer(1, Syndrome::Nak(Nak::Sequence));
    expect([send(0), send(2), nak, send(1), send(2), ack(2)], &["loss"], "1 sequence NAK, and 1 request");
    expect([send(0), send(0), ack(0)], &["timeouts"], "1 request");
    expect([send(0), ack(0), send(1), send(1), send(1)], &["peer_silent"], "stopped");
    expect([send(0), send(0), send(0)], &["unanswered"], "firewall");
    expect([send(0), send(2), send(1), ack(2)], &["reordered"], "1 packet");
    expect([send(0), send(5), ack(5)], &["gaps"], "capture that missed");
}

#[test]
fn congestion_marks_are_counted_and_leave_the_icrc_right() {
    let marked = (0..4).map(|code_point| {
        let mut frame = send(code_point.into());
        frame[IP + 1] = code_point;
        frame
    });
    let cnp = roce(SERVER, headers(Opcode::CNP.code(), 0x10, 0), 0);
    let rdma = &expect(marked.chain([cnp]), &["congestion"], "1 packet marked by ECN, and 1 CNP")["rdma"];
    assert_eq!(rdma["flows"][0]["ecn"], json!({"not_ect": 1, "ect1": 1, "ect0": 1, "ce": 1}));
    assert_eq!([&rdma["icrc_ok"], &rdma["cnps"]], [5, 1]);
}

#[test]
fn corruption_is_told_from_renumbering() {
    for (changed_byte, words) in [(PAYLOAD + 20, "bad link"), (IP + 5, "gso=off")] {
        let mut frame = send(0);
        frame[changed_byte] ^= 1;
        assert_eq!(expect([frame], &["bad_icrc"], words)["rdma"]["icrc_bad"], 1);
    }
}

#[test]
fn on_another_port_only_a_right_icrc_makes_roce() {
    let unsealed = udp(CLIENT, [40000, 9000], &packet(headers(SEND_ONLY, 0x20, 0), 64));
    assert_eq!(analyze(&timed([unsealed.clone()]))["rdma"]["packets"], 0);
    assert_eq!(analyze(&timed([with_id(unsealed, 0)]))["rdma"]["packets"], 1);
}

#[test]
fn xrc_and_rd_have_flows_as_rc_has() {
    // The service's opcodes, and the bytes that it puts after the BTH of a request and of a response.
    for (service, base, extensions) in [("XRC", 0xa0, [4, 0]), ("RD", 0x40, [12, 4])] {
        let convert = |from, mut packet: Vec<u8>, extension| {
            packet[0] |= base;
            packet.splice(12..12, vec![0xee; extension]);
            with_id(udp(from, [49152, 9000], &packet), 0)
        };
        let mut write = headers(10, 0x20, 7);
        write.reth.length = 100;
        let mut refusal = headers(17, 0x10, 7);
        refusal.aeth.syndrome = Syndrome::Nak(Nak::RemoteAccess);
        let frames = [
            convert(CLIENT, packet(write, 100), extensions[0]),
            convert(SERVER, packet(refusal, 0), extensions[1]),
        ];
        let rdma = &expect(frames, &["remote_access"], "")["rdma"];
        assert_eq!(rdma["opcodes"], json!({(base + 10).to_string(): 1, (base + 17).to_string(): 1}));
        let flow = &rdma["flows"][0];
        assert_eq!((&flow["service"], &flow["operations"]), (&json!(service), &json!({"write": 1})));
        assert_eq!([&flow["payload_bytes"], &flow["message_bytes"]["max"], &rdma["icrc_ok"]], [100, 100, 2]);
    }
}
