//! An honest peer behind the worst network: both streams are cut at any byte, and lost, repeated and reordered.
//!
//! Every WRITE of the peer's lands, and every SEND of the device's arrives and completes, once and in order.

use std::collections::VecDeque;
use std::time::Instant;

use adverb::wire::channel::{Frame, MAX_FRAME_PAYLOAD};
use adverb::wire::{Aeth, Headers, Opcode, Psn, Reth, Syndrome};
use adverb::{Access, Buffer, QpType, QueuePair, Region, Request, Status};

use super::choices::Choices;
use super::peer::{self, Peer};
use super::rig::{MTU, PATIENCE, PEER_PSN, Rig};

const WRITE_ONLY: u8 = 10;
const ACKNOWLEDGE: u8 = 17;
const SIZE: usize = 2 * MAX_FRAME_PAYLOAD;

struct Streams<'a> {
    rig: &'a mut Rig,
    qp: QueuePair,
    peer: Peer,
    /// Bytes to send, in either direction.
    pattern: Vec<u8>,
    source: Region,
    target: Region,
    /// What `target` is to hold in the end.
    written: Vec<u8>,
    next_psn: Psn,
    /// What the peer has yet to receive of the SENDs.
    awaited: VecDeque<u8>,
    posted: u64,
    completed: u64,
}

/// Returns how many SENDs arrived.
pub fn run(rig: &mut Rig, bytes: &[u8]) -> usize {
    let (choices, qp) = (&mut Choices(bytes), rig.connect(QpType::Rc));
    let mut hello = peer::introduction(rig, &rig.peer);
    (hello.largest, hello.grant) = (choices.pick(&[1472, 292, 1000]), choices.pick(&[32, 4]));
    let peer = Peer::open_as(rig, &rig.peer, hello);
    let pattern: Vec<u8> = (0..SIZE).map(|at| (at % 251) as u8).collect();
    let [source, target] = [pattern.clone(), vec![0; SIZE]]
        .map(|bytes| rig.pd.register(&Buffer::from(bytes), Access::all()).unwrap());
    let (written, awaited) = (vec![0; SIZE], VecDeque::new());
    let mut streams = Streams {
        rig,
        qp,
        peer,
        pattern,
        source,
        target,
        written,
        next_psn: PEER_PSN,
        awaited,
        posted: 0,
        completed: 0,
    };
    while choices.remain() {
        match choices.below(8) {
            0 => streams.write(choices),
            1 => streams.post(choices),
            _ => streams.send_parts(choices),
        }
        let frames = streams.peer.listen(streams.rig, || choices.rarely(4));
        streams.take(frames);
    }
    streams.finish()
}

impl Streams<'_> {
    fn length(choices: &mut Choices<'_>) -> usize {
        1 + choices.word() as usize % choices.pick(&[16, 2 * MTU, 4000, MAX_FRAME_PAYLOAD])
    }

    fn write(&mut self, choices: &mut Choices<'_>) {
        let (length, from, to) =
            (Self::length(choices), choices.below(251), choices.word() as usize % (SIZE / 2));
        let mut headers = Headers::new(Opcode::new(WRITE_ONLY).unwrap(), self.qp.qpn(), self.next_psn);
        let remote = self.target.remote();
        headers.reth = Reth { address: remote.address + to as u64, rkey: remote.key, length: length as u32 };
        self.next_psn += length.div_ceil(MTU) as u32;
        self.peer.append(&headers, &self.pattern[from..][..length]);
        self.written[to..][..length].copy_from_slice(&self.pattern[from..][..length]);
    }

    fn post(&mut self, choices: &mut Choices<'_>) {
        let (length, from) = (Self::length(choices), choices.below(251));
        if self.qp.post_send(&[Request::send(self.source.piece(from..from + length)).id(self.posted)]).is_ok()
        {
            self.posted += 1;
            self.awaited.extend(&self.pattern[from..][..length]);
        }
    }

    /// Sends a run of datagrams at once, from where the device stands or from anywhere.
    fn send_parts(&mut self, choices: &mut Choices<'_>) {
        let (acked, end, anywhere) = (self.peer.acked, self.peer.stream.len(), choices.word() as usize);
        let mut start = choices.pick(&[acked, acked + anywhere % (end - acked + 1), anywhere % (end + 1)]);
        let (step, gap) = (1 + choices.below(256) * choices.pick(&[0, 1, 4]), choices.pick(&[0, 0, 1]));
        let mut batch = Vec::new();
        for _ in 0..choices.pick(&[1, 2, 5, 50]) {
            batch.extend(self.peer.datagram(start..end.min(start + step)));
            start = end.min(start + step + gap);
        }
        self.rig.hand_over(&self.rig.peer, &batch);
    }

    fn take(&mut self, frames: Vec<(Frame, Vec<u8>)>) {
        for (frame, payload) in frames {
            let Frame::Packets(headers, length) = frame else { panic!("the queue pair has closed") };
            if headers.bth.opcode.is_response() {
                assert!(matches!(headers.aeth.syndrome, Syndrome::Ack(_)), "{headers:?}");
                continue;
            }
            assert!(self.awaited.drain(..length).eq(payload), "a SEND has the wrong bytes");
            let last = headers.bth.psn + (length.div_ceil(MTU) - 1) as u32;
            let mut ack = Headers::new(Opcode::new(ACKNOWLEDGE).unwrap(), self.qp.qpn(), last);
            ack.aeth = Aeth { syndrome: Syndrome::ACK, msn: 0 };
            self.peer.append(&ack, &[]);
        }
        for completion in self.rig.completions() {
            assert_eq!((completion.id, completion.status), (self.completed, Status::SUCCESS));
            self.completed += 1;
        }
    }

    fn finish(mut self) -> usize {
        let deadline = Instant::now() + PATIENCE;
        while self.completed < self.posted || self.peer.acked < self.peer.stream.len() {
            assert!(Instant::now() < deadline && !self.peer.is_reset, "a stream is stuck");
            let frames = self.peer.flush(self.rig);
            self.take(frames);
        }
        assert!(self.awaited.is_empty() && self.target.to_vec(..) == self.written, "bytes are missing");
        self.completed as usize
    }
}
