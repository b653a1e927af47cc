//! The whole receive path, from the socket to memory, under packets and frames that are right, nearly right, or damaged.
//!
//! Whatever comes, only memory that was offered changes or leaves, and each request completes exactly once.

use std::time::Duration;

use adverb::wire::channel::{Frame, Hello, MAX_FRAME_PAYLOAD};
use adverb::wire::{Aeth, Headers, Nak, Opcode, Operation, Psn, Reth, Syndrome};
use adverb::{QpState, QpType, QueuePair, Receive, Request, Status};

use super::choices::Choices;
use super::lies;
use super::peer::{self, Peer};
use super::rig::{self, MTU, PEER_PSN, PEER_QPN, Place, REGION_LEN, Rig, SECRET, Wires};

const LENGTHS: [usize; 10] = [MTU, MTU, MTU, MTU, 8, 8, 0, 1, MTU - 1, MTU + 1];
/// Frames may stand for several packets.
const MERGED_LENGTHS: [usize; 5] = [2 * MTU, 2 * MTU, 2 * MTU + 8, REGION_LEN, MAX_FRAME_PAYLOAD];

const PROBE_WAIT: Duration = Duration::from_millis(3);

/// How far a run got, so that a test can tell that its checks had something to check.
#[derive(Debug, Default)]
pub struct Reached {
    pub writes: usize,
    pub reads: usize,
    pub refusals: usize,
    pub successes: usize,
    /// Channels that the device gave up on, and that were opened again.
    pub resets: usize,
}

struct Session<'a> {
    rig: &'a mut Rig,
    qp: QueuePair,
    channel: Option<Peer>,
    /// A guess at what the queue pair expects next.
    next_psn: Psn,
    /// Its own latest request packet.
    asked_psn: Psn,
    outstanding: Vec<u64>,
    /// The peer has chosen the bytes in some memory that it may read, so they prove nothing.
    may_echo: bool,
}

/// Sends from the connected peer, or with `from_stranger` from someone else, when nothing at all may change.
pub fn run(rig: &mut Rig, bytes: &[u8], from_stranger: bool, reached: &mut Reached) {
    let choices = &mut Choices(bytes);
    while choices.remain() {
        let types = [QpType::Rc, QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud];
        let has_channel = rig.wires == Wires::Channel;
        let qp =
            rig.connect(choices.pick(&types[..if has_channel { 1 } else { 5 - usize::from(from_stranger) }]));
        let channel = has_channel.then(|| Peer::open(rig));
        let asked_psn = Psn::new(qp.endpoint().unwrap().psn);
        let mut session = Session {
            rig,
            qp,
            channel,
            next_psn: PEER_PSN,
            asked_psn,
            outstanding: Vec::new(),
            may_echo: false,
        };
        while choices.remain() && session.qp.state() == Ok(QpState::ReadyToSend) {
            match choices.below(8) {
                0..=1 => session.post(choices),
                2 => session.take_completions(reached),
                3 if has_channel => session.meddle(choices, from_stranger, reached),
                _ if has_channel => session.send_frame(choices, from_stranger),
                _ => session.send(choices, from_stranger),
            }
            session.inspect_answers(reached);
        }
        session.finish(from_stranger, reached);
    }
}

impl Session<'_> {
    fn post(&mut self, choices: &mut Choices<'_>) {
        let (id, anywhere) =
            (self.outstanding.last().map_or(0, |last| last + 1), self.rig.remote(Place::Open));
        // These end with the region, where one byte too many shows.
        let tail = |length: usize| self.rig.local().piece(REGION_LEN - length..);
        let piece = tail(choices.pick(&[8, MTU, 2 * MTU, 2 * MTU + 8]));
        let posted = match choices.below(6) {
            0 => self.qp.post_send(&[Request::send(piece).id(id)]),
            1 => self.qp.post_send(&[Request::read(piece, anywhere).id(id)]),
            2 => self.qp.post_send(&[Request::fetch_add(tail(8), anywhere, 1).id(id)]),
            _ => self.qp.post_recv(&[Receive::new(piece).id(id)]),
        };
        self.outstanding.extend(posted.is_ok().then_some(id));
    }

    fn headers(&mut self, choices: &mut Choices<'_>, length: usize) -> Headers {
        let code = match self.qp.config().qp_type {
            _ if choices.rarely(16) => choices.byte(),
            QpType::Rc => choices.below(21) as u8,
            QpType::Uc => 0x20 + choices.below(12) as u8,
            _ => 0x64 + choices.below(2) as u8,
        };
        let opcode = Opcode::new(code).unwrap_or(Opcode::CNP);
        let (expected, slip) = match opcode.is_response() {
            true => (self.asked_psn, choices.pick(&[0, 0, 0, 1, 2, -1, -2, 1 << 23])),
            false => (self.next_psn, choices.pick(&[0, 0, 0, 0, 0, 0, 0, 0, 1, -1, -3, 1 << 23])),
        };
        self.next_psn += u32::from(slip == 0 && !opcode.is_response());
        let mut headers =
            Headers::new(opcode, self.qp.qpn(), Psn::new(expected.get().wrapping_add_signed(slip)));
        headers.bth.ack_request = choices.rarely(2);
        headers.deth.qkey = self.qp.config().qkey;

        let remote = self.rig.remote(if choices.rarely(3) { choices.pick(&Place::ALL) } else { Place::Open });
        let length =
            choices.pick(&[length, length, length, 2 * MTU, REGION_LEN, REGION_LEN + 1, u32::MAX as usize]);
        let last = (REGION_LEN as u64).wrapping_sub(if opcode.code() >= 19 && !opcode.has_payload() {
            8
        } else {
            length as u64
        });
        let offsets =
            [0, 0, last, last, last.wrapping_add(1), last.wrapping_add(8), u64::MAX, !remote.address];
        let address = remote.address.wrapping_add(choices.pick(&offsets));
        headers.reth = Reth { address, rkey: remote.key, length: length as u32 };
        (headers.atomic, headers.compare) = (1, u64::from_ne_bytes([choices.pick(&[1, SECRET]); 8]));

        let naks = [Nak::Sequence, Nak::Sequence, Nak::RemoteAccess, Nak::Other(9)];
        let others =
            [Syndrome::ReceiverNotReady(1), Syndrome::Nak(choices.pick(&naks)), Syndrome::Reserved(0)];
        headers.aeth =
            Aeth { syndrome: if choices.rarely(4) { choices.pick(&others) } else { Syndrome::ACK }, msn: 0 };
        headers
    }

    fn send(&mut self, choices: &mut Choices<'_>, from_stranger: bool) {
        let length = choices.pick(&LENGTHS);
        let mut packet = rig::packet(&self.headers(choices, length), length);
        if choices.rarely(8) {
            self.may_echo = true;
            choices.damage(&mut packet);
        }
        let socket = if from_stranger { &self.rig.stranger } else { &self.rig.peer };
        self.rig.seal(socket, &mut packet);
        let raised = self.rig.deliver(socket, &packet);
        assert!(!from_stranger || !raised.contains(&"packets_received"), "a stranger raised {raised:?}");
    }

    fn send_frame(&mut self, choices: &mut Choices<'_>, from_stranger: bool) {
        let length = if choices.rarely(4) { choices.pick(&MERGED_LENGTHS) } else { choices.pick(&LENGTHS) };
        let before = self.next_psn;
        let headers = self.headers(choices, length);
        let length = if headers.bth.opcode.has_payload() { length } else { 0 };
        if self.next_psn != before {
            self.next_psn += (length.saturating_sub(1) / MTU) as u32;
        }
        let mut frame = match choices.rarely(16) {
            true => peer::frame(&Frame::Closed(choices.pick(&[PEER_QPN, 0, 0xff_ffff])), &[]),
            false => peer::frame(&Frame::Packets(headers, length), &vec![2; length]),
        };
        if choices.rarely(16) {
            self.may_echo = true;
            choices.damage(&mut frame);
        }
        self.channel.iter_mut().for_each(|peer| peer.stream.extend(&frame));
        self.send_datagrams(choices, from_stranger);
    }

    /// Sends one or several at once, as receive offload would bring them.
    fn send_datagrams(&mut self, choices: &mut Choices<'_>, from_stranger: bool) {
        let (Some(peer), rig) = (&mut self.channel, &*self.rig) else { return };
        let (socket, token) = match (from_stranger, choices.rarely(2)) {
            (false, _) => (&rig.peer, peer.theirs.token),
            (true, false) => (&rig.neighbour, peer.theirs.token ^ 1 << choices.below(32)),
            (true, true) => (&rig.stranger, peer.theirs.token),
        };
        let mut batch = Vec::new();
        for _ in 0..choices.pick(&[1, 1, 2, 3]) {
            let (datagram, is_garbled) = lies::datagram(peer, token, choices);
            self.may_echo |= is_garbled;
            batch.extend(datagram);
        }
        rig.hand_over(socket, &batch);
    }

    /// Does something to the channel other than add a frame.
    fn meddle(&mut self, choices: &mut Choices<'_>, from_stranger: bool, reached: &mut Reached) {
        let (Some(peer), rig) = (&mut self.channel, &*self.rig) else { return };
        match choices.below(8) {
            _ if !from_stranger && (peer.is_reset || choices.rarely(8)) => {
                reached.resets += usize::from(peer.is_reset);
                *peer = Peer::open_as(rig, &rig.peer, lies::introduction(rig, choices));
            }
            0..=2 if from_stranger => {
                let guess =
                    Hello { token: rig.fresh_token(), echo: rig.fresh_token(), device: 7, ..peer.ours };
                lies::send_hello(rig, choices.pick(&[&rig.neighbour, &rig.stranger]), guess, choices);
            }
            0..=2 => lies::send_hello(rig, &rig.peer, peer.ours, choices),
            // Long enough for the device to probe.
            3 if choices.rarely(4) => _ = rig.device.create_cq(&Default::default()).unwrap().wait(PROBE_WAIT),
            _ => self.send_datagrams(choices, from_stranger),
        }
    }

    fn answers(&mut self) -> Vec<(Headers, Vec<u8>)> {
        let Some(peer) = &mut self.channel else { return self.rig.answers() };
        let packets = |(frame, payload)| match frame {
            Frame::Packets(headers, _) => Some((headers, payload)),
            Frame::Closed(_) => None,
        };
        peer.listen(self.rig, || false).into_iter().filter_map(packets).collect()
    }

    fn inspect_answers(&mut self, reached: &mut Reached) {
        for (headers, payload) in self.answers() {
            let opcode = headers.bth.opcode;
            let leaks = payload.contains(&SECRET) || headers.atomic == u64::from_ne_bytes([SECRET; 8]);
            assert!(!leaks || self.may_echo, "memory that the peer may not read left in {headers:?}");
            self.may_echo |=
                payload.first().is_some_and(|&counter| counter > 0x80) || headers.atomic as u8 > 0x80;
            if !opcode.is_response() {
                self.asked_psn = headers.bth.psn;
            }
            reached.reads += usize::from(opcode.operation() == Operation::ReadResponse);
            reached.refusals += usize::from(headers.aeth.syndrome == Syndrome::Nak(Nak::RemoteAccess));
        }
    }

    fn take_completions(&mut self, reached: &mut Reached) {
        for completion in self.rig.completions() {
            let at = self.outstanding.iter().position(|&id| id == completion.id);
            self.outstanding.remove(at.unwrap_or_else(|| panic!("{completion:?} was not asked for")));
            reached.successes += usize::from(completion.status == Status::SUCCESS);
        }
    }

    fn finish(mut self, from_stranger: bool, reached: &mut Reached) {
        assert!(!from_stranger || self.qp.state() == Ok(QpState::ReadyToSend));
        if let Some(peer) = self.channel.as_mut().filter(|_| from_stranger) {
            assert_eq!((peer.acked, self.qp.counters().unwrap().packets_received), (0, 0));
            // The channel is still the same one, and still at its start.
            peer.stream = peer::frame(&Frame::Closed(0), &[]);
            peer.flush(self.rig);
            assert_eq!((peer.acked, peer.is_reset), (peer.stream.len(), false));
        }
        self.qp.modify(&QpState::Error.into()).unwrap();
        self.take_completions(reached);
        assert_eq!(self.outstanding, [], "these never completed");
        let (mut memory, pristine) = (self.rig.memory.to_vec(..), self.rig.pristine());
        reached.writes += usize::from(memory[Place::Open.range()] != pristine[Place::Open.range()]);
        if !from_stranger {
            [Place::Open, Place::Local].into_iter().for_each(|place| memory[place.range()].fill(1));
        }
        assert_eq!(
            memory.iter().zip(&pristine).position(|(now, before)| now != before),
            None,
            "this byte changed"
        );
    }
}
