//! iWARP, however TCP cuts it up.

use serde_json::json;

use crate::command::{analyze, kinds};
use crate::files::timed;
use crate::network::{CLIENT, SERVER, tcp};

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const SEND: u8 = 3;
const TERMINATE: u8 = 7;
const SIZES: [usize; 5] = [1, 700, 64, 1301, 0];
/// Sequence numbers wrap soon after.
const FIRST: u32 = u32::MAX - 900;

fn greeting(kind: &str, flags: u8) -> Vec<u8> {
    [format!("MPA ID {kind} Frame").as_bytes(), &[flags, 1, 0, 0]].concat()
}

/// Appends an untagged message in one frame to the stream that follows the greeting.
fn append(stream: &mut Vec<u8>, flags: u8, opcode: u8, payload: &[u8]) {
    let mut frame =
        [&(18 + payload.len() as u16).to_be_bytes()[..], &[0x41, 0x40 | opcode], &[0; 16], payload].concat();
    frame.resize(frame.len().next_multiple_of(4), 0);
    let start = stream.len();
    for word in frame.chunks(4).map(Some).chain([None]) {
        if flags & MARKERS != 0 && stream.len().is_multiple_of(512) {
            stream.extend(((stream.len() - start) as u32).to_be_bytes());
        }
        let crc = crc32c::crc32c(&stream[start..]).to_le_bytes();
        stream.extend(word.unwrap_or(&crc));
    }
}

fn sends(flags: u8) -> Vec<u8> {
    let mut stream = Vec::new();
    SIZES.iter().for_each(|&size| append(&mut stream, flags, SEND, &vec![0x5a; size]));
    stream
}

/// The greetings, then the client's stream in segments.
fn connection(flags: u8, stream: &[u8], segment_len: usize) -> Vec<Vec<u8>> {
    let mut frames = vec![
        tcp(CLIENT, [40000, 80], FIRST - 20, &greeting("Req", flags)),
        tcp(SERVER, [80, 40000], 0, &greeting("Rep", flags)),
    ];
    let segments = (0..).step_by(segment_len).zip(stream.chunks(segment_len));
    frames.extend(segments.map(|(at, bytes)| tcp(CLIENT, [40000, 80], FIRST.wrapping_add(at), bytes)));
    frames
}

#[test]
fn segments_may_be_cut_swapped_and_repeated() {
    for (flags, segment_len) in
        [CRC, CRC | MARKERS].into_iter().flat_map(|flags| [1, 7, 500].map(|len| (flags, len)))
    {
        let mut frames = connection(flags, &sends(flags), segment_len);
        frames.swap(3, 5);
        frames.push(frames[4].clone());
        let rdma = &analyze(&timed(frames))["rdma"];
        let flow = &rdma["flows"][0];
        assert_eq!(
            [&rdma["iwarp_messages"], &flow["icrc_ok"], &flow["retransmitted"]],
            [5, 5, 1],
            "{flags} {segment_len}"
        );
        assert_eq!(flow["payload_bytes"], SIZES.iter().sum::<usize>());
    }
}

#[test]
fn a_capture_that_starts_late_finds_frames_by_their_crc() {
    let frames = connection(CRC, &sends(CRC), 1000).split_off(2);
    assert_eq!(analyze(&timed(frames))["rdma"]["iwarp_messages"], 5);
}

#[test]
fn a_wrong_crc_and_a_termination_are_reported() {
    let mut stream = sends(CRC);
    stream[200] ^= 1;
    append(&mut stream, CRC, TERMINATE, &[0x12, 0x02, 0, 0]);
    let summary = analyze(&timed(connection(CRC, &stream, 1400)));
    assert_eq!(kinds(&summary["findings"]), ["terminated", "bad_icrc"]);
    assert!(summary["findings"][0]["text"].to_string().contains("ran out of buffers"));
    assert_eq!(summary["rdma"]["flows"][0]["operations"], json!({"send": 5, "terminate": 1}));
}
