//! The channel, made up datagram by datagram: it gives the operations and findings that RoCEv2 gives.

use adverb::wire::channel::{self, Check, Flags, HELLO_LEN, Header, Hello, OVERHEAD, Sack, Stamp};
use adverb::wire::{Headers, MAX_HEADERS_LEN, Nak, Opcode, Position, ROCE_PORT, Service, Syndrome};
use serde_json::{Value, json};

use crate::command::{analyze, analyze_file, kinds};
use crate::files::{Form, PLAIN, timed};
use crate::network::{CLIENT, IP, PAYLOAD, SEND_ONLY, SERVER, headers, udp, with_id};

const QP: u32 = 0xc0_0020;
const PATH_MTU: usize = 1024;
const FULL: usize = 1472 - OVERHEAD;
/// Of the SENDs in [`mixed`].
pub const SIZES: [usize; 8] = [64, 0, 1025, 40_000, 7, 16_384, 3000, 1];

/// One direction: its stream, and how much of that has been sent.
pub struct Sender {
    host: u8,
    token: u64,
    stream: Vec<u8>,
    sent: usize,
    number: u32,
    psn: u32,
    marks: u8,
}

impl Sender {
    pub fn new(host: u8) -> Self {
        Self {
            host,
            token: 0x1234_5600 + u64::from(host),
            stream: Vec::new(),
            sent: 0,
            number: 0,
            psn: 100,
            marks: 0,
        }
    }

    fn push(&mut self, frame: channel::Frame) {
        let mut head = [0; MAX_HEADERS_LEN];
        let length = frame.write(&mut head);
        let channel::Frame::Packets(headers, payload_len) = frame else {
            return self.stream.extend(&head[..length]);
        };
        Stamp::new(QP + u32::from(self.host == CLIENT), PATH_MTU as u32).write(&headers, &mut head);
        self.stream.extend(&head[..length]);
        let mut random = fastrand::Rng::with_seed(self.stream.len() as u64);
        self.stream.extend((0..payload_len).map(|_| random.u8(..)));
    }

    /// A SEND in frames of at most `frame_len` bytes. Returns its last PSN.
    fn send(&mut self, size: usize, frame_len: usize) -> u32 {
        for start in (0..size.max(1)).step_by(frame_len) {
            let length = frame_len.min(size - start);
            let opcode =
                Opcode::send(Service::Reliable, Position::new(start == 0, start + length == size), false);
            self.push(channel::Frame::Packets(headers(opcode.unwrap().code(), QP, self.psn), length));
            self.psn += length.div_ceil(PATH_MTU).max(1) as u32;
        }
        self.psn - 1
    }

    fn answer(&mut self, psn: u32, syndrome: Syndrome) -> Vec<u8> {
        let mut headers = headers(Opcode::ACKNOWLEDGE.code(), QP + 1, psn);
        headers.aeth.syndrome = syndrome;
        self.push(channel::Frame::Packets(headers, 0));
        self.flush().remove(0)
    }

    /// The next datagram, with the stream's bytes from `start` to at most what has been sent.
    fn datagram(&mut self, start: usize, flags: Flags) -> Vec<u8> {
        let payload = &self.stream[start..self.sent.min(start + FULL)];
        let length =
            OVERHEAD + payload.len() + if flags.contains(Flags::SACK) { size_of::<Sack>() } else { 0 };
        self.number += u32::from(!payload.is_empty());
        let mut header = Header { channel: 3, flags, number: self.number, ..Header::default() };
        (header.length, header.offset, header.ack.marks) = (length as u16, start as u32, self.marks);
        let mut datagram = vec![0; length];
        header.write(&Sack::default(), &mut datagram).copy_from_slice(payload);
        Check::new(self.token).seal(&mut datagram);
        udp(self.host, [50_000 + self.number as u16 % 4, ROCE_PORT], &datagram)
    }

    pub fn flush(&mut self) -> Vec<Vec<u8>> {
        let unsent = std::mem::replace(&mut self.sent, self.stream.len())..self.stream.len();
        unsent.step_by(FULL).map(|start| self.datagram(start, Flags::empty())).collect()
    }

    /// The hello in which the receiver issues this direction's token.
    pub fn hello(&self) -> Vec<u8> {
        let mut packet = [0; HELLO_LEN];
        Hello { length: HELLO_LEN as u16, token: self.token, channel: 3, ..Hello::default() }
            .write(&mut packet);
        with_id(udp(CLIENT + SERVER - self.host, [ROCE_PORT; 2], &packet), 0)
    }
}

/// A client that has SENDs of mixed sizes to send, the hellos, and the server's ACK of them all.
pub fn mixed() -> (Sender, Vec<Vec<u8>>, Vec<u8>) {
    let (mut client, mut server) = (Sender::new(CLIENT), Sender::new(SERVER));
    let last = SIZES.map(|size| client.send(size, 16_384))[SIZES.len() - 1];
    let hellos = vec![client.hello(), server.hello()];
    (client, hellos, server.answer(last, Syndrome::ACK))
}

/// As veth shows a segmentation batch.
pub fn batch(datagrams: &[Vec<u8>]) -> Vec<u8> {
    udp(
        CLIENT,
        [50_000, ROCE_PORT],
        &datagrams.iter().flat_map(|frame| frame[PAYLOAD..].to_vec()).collect::<Vec<_>>(),
    )
}

#[track_caller]
fn expect(frames: impl IntoIterator<Item = Vec<u8>>, findings: &[&str], words: &str) -> Value {
    let summary = analyze(&timed(frames));
    assert_eq!(kinds(&summary["findings"]), findings, "{}", summary["findings"]);
    assert!(summary["findings"].to_string().contains(words), "{}", summary["findings"]);
    summary
}

/// Checks that each message of [`mixed`] counts once.
#[track_caller]
fn expect_mixed(frames: impl IntoIterator<Item = Vec<u8>>, findings: &[&str], words: &str) -> Value {
    let summary = expect(frames, findings, words);
    let flows = summary["rdma"]["flows"].as_array().unwrap();
    let flow = flows.iter().find(|flow| flow["destination_qp"] == QP).unwrap();
    assert_eq!((&flow["protocol"], &flow["operations"]), (&json!("adverb channel"), &json!({"send": 8})));
    let total = SIZES.iter().sum::<usize>();
    assert_eq!([&flow["payload_bytes"], &flow["message_bytes"]["max"]], [total, 40_000]);
    assert_eq!(flow["message_bytes"]["mean"], total as f64 / 8.0);
    summary
}

#[test]
fn messages_are_found_in_datagrams_and_in_batches() {
    let (mut client, hellos, ack) = mixed();
    let datagrams = client.flush();
    for data in [datagrams.clone(), datagrams.chunks(30).map(batch).collect()] {
        let summary = expect_mixed([hellos.clone(), data, vec![ack.clone()]].concat(), &["clean"], "");
        let (rdma, packets) = (&summary["rdma"], datagrams.len() + 3);
        assert_eq!([&rdma["packets"], &rdma["icrc_ok"], &rdma["opcodes"]["193"]], [packets, packets, 2]);
        assert_eq!(
            [&rdma["flows"][0]["source_qp"], &rdma["flows"][0]["ack_latency_ns"]["count"]],
            [QP + 1, 1]
        );
        assert_eq!(rdma["channels"][0]["stream_bytes"], client.stream.len());
        assert_eq!(
            summary["verdict"],
            format!("This capture holds RDMA: {packets} adverb channel packets in 2 flows.")
        );
        assert_eq!(summary["warnings"], json!([]));
    }
}

#[test]
fn every_operation_has_the_name_that_it_has_on_roce() {
    let mut client = Sender::new(CLIENT);
    for (psn, code, length, payload) in
        [(0, 11, 5000, 5000), (5, 12, 8192, 0), (13, 19, 8, 0), (14, 20, 8, 0), (15, 5, 0, 2000)]
    {
        let mut headers: Headers = headers(code, QP, psn);
        headers.reth.length = length;
        client.push(channel::Frame::Packets(headers, payload));
    }
    let flow = &expect(client.flush(), &["clean"], "")["rdma"]["flows"][0];
    let operations = json!({"write_with_immediate": 1, "read": 1, "compare_swap": 1, "fetch_add": 1, "send_with_immediate": 1});
    assert_eq!((&flow["operations"], &flow["message_bytes"]["max"]), (&operations, &json!(8192)));
}

#[test]
fn loss_is_told_from_reordering_probes_and_damage() {
    type Change = fn(&mut Sender, &mut Vec<Vec<u8>>);
    let cases: [(Change, &[&str], &str); 6] = [
        // Lost behind the capture, and before it, where the bytes come again cut elsewhere.
        (|client, all| all.push(client.datagram(FULL, Flags::empty())), &["loss"], "1 datagram again"),
        (
            |client, all| {
                all.remove(0);
                all.extend([700, 0].map(|start| client.datagram(start, Flags::SACK)));
            },
            &["loss"],
            "2 datagrams again",
        ),
        (|_, all| all.swap(0, 5), &["reordered"], "5 packets"),
        (|client, all| all.push(client.datagram(0, Flags::PROBE)), &["timeouts"], "1 probe"),
        (
            |client, all| {
                all[1][PAYLOAD + 50] ^= 1;
                all.push(client.datagram(FULL, Flags::empty()));
            },
            &["loss", "bad_icrc"],
            "wrong on 1 packet",
        ),
        (|_, all| all[2][IP + 1] = 3, &["congestion"], "marked 1 datagram"),
    ];
    for (change, findings, words) in cases {
        let (mut client, hellos, ack) = mixed();
        let mut datagrams = client.flush();
        change(&mut client, &mut datagrams);
        expect_mixed([hellos, datagrams, vec![ack]].concat(), findings, words);
    }
}

#[test]
fn marks_that_only_the_receiver_saw_are_found_in_its_reports() {
    let mut server = Sender::new(SERVER);
    let reports = [250, 254, 252, 3].map(|marks| {
        server.marks = marks;
        server.datagram(0, Flags::empty())
    });
    expect(reports, &["congestion"], "marked 9 datagrams");
}

#[test]
fn a_refused_message_counts_once_however_it_is_cut_next() {
    let (mut client, mut server, mut frames) = (Sender::new(CLIENT), Sender::new(SERVER), Vec::new());
    for frame_len in [2048, 16_384, 1024] {
        client.psn = 100;
        let last = [5000, 64].map(|size| client.send(size, frame_len))[1];
        frames.extend(client.flush());
        let (psn, syndrome) =
            if frame_len == 1024 { (last, Syndrome::ACK) } else { (100, Syndrome::ReceiverNotReady(1)) };
        frames.push(server.answer(psn, syndrome));
    }
    let rdma = &expect(frames, &["receiver_not_ready"], "2 RNR NAKs")["rdma"];
    assert_eq!([&rdma["flows"][0]["operations"]["send"], &rdma["flows"][0]["payload_bytes"]], [2, 5064]);

    let refusal = server.answer(100, Syndrome::Nak(Nak::RemoteAccess));
    assert_eq!(analyze(&timed([refusal]))["rdma"]["naks_by_kind"]["remote_access"], 1);
}

#[test]
fn a_silent_peer_is_told_from_a_closed_queue_pair() {
    let (mut client, mut server) = (Sender::new(CLIENT), Sender::new(SERVER));
    let first = client.send(64, 64);
    let mut frames = [client.flush(), vec![server.answer(first, Syndrome::ACK)]].concat();
    let start = client.sent;
    client.send(64, 64);
    frames.extend(client.flush());
    frames.extend([(); 3].map(|()| client.datagram(start, Flags::PROBE)));
    expect(frames, &["peer_silent"], "The peer ended");

    let (mut client, mut server, mut frames) = (Sender::new(CLIENT), Sender::new(SERVER), Vec::new());
    for _ in 0..3 {
        client.push(channel::Frame::Packets(headers(SEND_ONLY, QP, 5), 64));
        server.push(channel::Frame::Closed(QP));
        frames.extend([client.flush(), server.flush()].concat());
    }
    expect(frames, &["unanswered"], "is not connected");
}

#[test]
fn a_capture_may_start_anywhere_and_miss_datagrams() {
    let mut client = Sender::new(CLIENT);
    (0..200).for_each(|_| _ = client.send(1000, 1024));
    let datagrams = client.flush();
    // Frames of 1012 bytes that start within these datagrams.
    let starting = |from: usize, to: usize| {
        (0..200).filter(|at| (from * FULL..to * FULL).contains(&(at * 1012))).count()
    };

    let rdma = &expect(datagrams[50..].to_vec(), &["clean"], "")["rdma"];
    assert_eq!(rdma["flows"].as_array().unwrap().len(), 1);
    assert_eq!(rdma["flows"][0]["operations"]["send"], starting(50, 200));
    assert_eq!([&rdma["icrc_not_checked"], &rdma["icrc_ok"]], [1, datagrams.len() - 51]);

    let summary = expect([&datagrams[..20], &datagrams[30..]].concat(), &["gaps"], "capture that missed");
    assert_eq!(summary["rdma"]["flows"][0]["operations"]["send"], 200 - starting(20, 30));
    assert_eq!(kinds(&summary["warnings"]), ["frames_unseen"]);
}

#[test]
fn a_short_snap_length_is_no_loss() {
    let (mut client, hellos, ack) = mixed();
    let datagrams = client.flush();
    for data in [datagrams.clone(), datagrams.chunks(7).map(batch).collect()] {
        let frames = timed([hellos.clone(), data, vec![ack.clone()]].concat());
        let summary = analyze_file(&Form { snap_length: 128, ..PLAIN }.pcap(&frames));
        assert_eq!(kinds(&summary["findings"]), ["clean"]);
        assert!(kinds(&summary["warnings"]).contains(&"frames_unseen"));
        assert_eq!(summary["rdma"]["flows"][0]["message_bytes"]["max"], 64);
    }
}

#[test]
fn payload_is_not_taken_for_frames() {
    let mut client = Sender::new(CLIENT);
    (0..600).for_each(|_| _ = client.send(8000, 16_384));
    // Every other datagram is missing, so the search goes through a megabyte of noise.
    let summary = expect(client.flush().into_iter().step_by(2), &["gaps"], "");
    let [flow] = &summary["rdma"]["flows"].as_array().unwrap()[..] else { panic!("{summary}") };
    assert_eq!([&flow["message_bytes"]["min"], &flow["message_bytes"]["max"]], [8000; 2]);
    assert!(flow["operations"]["send"].as_u64() > Some(250), "{flow}");
}

#[test]
fn a_later_channel_with_the_same_number_is_no_retransmission() {
    let runs = [1, 2].map(|token| {
        let (mut client, ..) = mixed();
        client.token = token;
        [vec![client.hello()], client.flush()].concat()
    });
    for snap_length in [128, PLAIN.snap_length] {
        let summary = analyze_file(&Form { snap_length, ..PLAIN }.pcap(&timed(runs.concat())));
        assert_eq!(kinds(&summary["findings"]), ["clean"]);
        assert_eq!(summary["rdma"]["channels"].as_array().unwrap().len(), 2);
    }
}
