//! The other end of a channel, written from `docs/wire.md`. Left alone it is honest, and checks all that it is sent.

use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::ops::Range;

use adverb::wire::channel::{
    Ack, Check, DATAGRAM, Flags, Frame, HELLO_LEN, Header, Hello, HelloFlags, OVERHEAD, SACK_LEN, Sack, Stamp,
};
use adverb::wire::{Headers, MAX_HEADERS_LEN};

use super::rig::{MTU, PEER_QPN, Rig};

/// A device sends datagrams of this length whatever its peer claims to accept.
const SHORTEST: u16 = 292;

pub struct Peer {
    pub socket: UdpSocket,
    /// What its hellos say, and the device's hello that opened the channel.
    pub ours: Hello,
    pub theirs: Hello,
    /// All of its stream so far, and how much of that the device has acknowledged.
    pub stream: Vec<u8>,
    pub acked: usize,
    /// The device has asked for a new channel.
    pub is_reset: bool,
    number: u32,
    /// The device's stream, and where its next frame starts.
    received: Vec<Option<u8>>,
    read: usize,
    seen: BTreeSet<u32>,
}

/// An ordinary hello from `socket`, with a token that has not been used.
pub fn introduction(rig: &Rig, socket: &UdpSocket) -> Hello {
    let (length, port) = (HELLO_LEN as u16, socket.local_addr().unwrap().port());
    Hello { length, port, token: rig.fresh_token(), grant: 64, largest: 1472, ..Hello::default() }
}

impl Peer {
    /// Opens a new channel from the rig's `peer` socket.
    pub fn open(rig: &Rig) -> Self {
        Self::open_as(rig, &rig.peer, introduction(rig, &rig.peer))
    }

    pub fn open_as(rig: &Rig, socket: &UdpSocket, mut ours: Hello) -> Self {
        let ask = |hello: &Hello| {
            rig.hand_over(socket, &rig.hello(socket, hello));
            let mut answers = rig.packets(socket).into_iter().filter_map(|packet| Hello::parse(&packet));
            answers.find(|it| it.flags == HelloFlags::ANSWER && it.echo == hello.token).expect("an answer")
        };
        let theirs = ask(&ours);
        ours.echo = theirs.token;
        rig.hand_over(socket, &rig.hello(socket, &ours));
        Self {
            socket: socket.try_clone().unwrap(),
            ours,
            theirs,
            stream: Vec::new(),
            acked: 0,
            is_reset: false,
            number: 0,
            received: Vec::new(),
            read: 0,
            seen: BTreeSet::new(),
        }
    }

    pub fn append(&mut self, headers: &Headers, payload: &[u8]) {
        self.stream.extend(frame(&Frame::Packets(*headers, payload.len()), payload));
    }

    /// The header of the next datagram, whose bytes belong at `offset`, with a true account of what has arrived.
    pub fn header(&mut self, offset: usize) -> (Header, Sack) {
        let arrived = self.arrived();
        let (highest, mut sack) = (self.seen.last().copied().unwrap_or(0), Sack::default());
        for age in
            self.seen.iter().rev().map(|number| (highest - number) as usize).take_while(|&age| age < 256)
        {
            sack[age / 64] |= 1 << (age % 64);
        }
        let flags = if arrived < self.received.len() { Flags::SACK } else { Flags::empty() };
        let ack = Ack { offset: arrived as u32, number: highest, grant: self.ours.grant, ..Ack::default() };
        self.number += 1;
        let (channel, number, offset) = (self.theirs.channel, self.number, offset as u32);
        (Header { channel, flags: flags | Flags::ACK_REQUEST, number, length: 0, offset, ack }, sack)
    }

    /// A right datagram with this part of the stream.
    pub fn datagram(&mut self, part: Range<usize>) -> Vec<u8> {
        let (header, sack) = self.header(part.start);
        datagram(header, &sack, &self.stream[part], self.theirs.token)
    }

    /// Sends what the device lacks, or else a bare ACK. Returns the frames that come back.
    pub fn flush(&mut self, rig: &Rig) -> Vec<(Frame, Vec<u8>)> {
        let datagram = self.datagram(self.acked..self.stream.len().min(self.acked + 60_000));
        rig.hand_over(&self.socket, &datagram);
        self.listen(rig, || false)
    }

    /// Takes in what the device has sent, but for the datagrams that `is_lost`. Returns the new frames.
    pub fn listen(&mut self, rig: &Rig, mut is_lost: impl FnMut() -> bool) -> Vec<(Frame, Vec<u8>)> {
        for packet in rig.packets(&self.socket) {
            if let Some(hello) = Hello::parse(&packet) {
                assert_eq!(usize::from(hello.length), packet.len());
                self.is_reset |=
                    hello.echo == 0 && hello.flags.is_empty() && hello.token != self.theirs.token;
            }
            // One that fails the check belongs to an earlier channel.
            if packet[0] == DATAGRAM && Check::new(self.ours.token).passes(&packet) && !is_lost() {
                self.take_datagram(&packet);
            }
        }
        let arrived: Vec<u8> = self.received[self.read..].iter().map_while(|&byte| byte).collect();
        let mut rest = &arrived[..];
        let frames = std::iter::from_fn(|| take_frame(&mut rest)).collect();
        self.read += arrived.len() - rest.len();
        frames
    }

    fn arrived(&self) -> usize {
        self.read + self.received[self.read..].iter().take_while(|byte| byte.is_some()).count()
    }

    fn take_datagram(&mut self, packet: &[u8]) {
        let header = Header::parse(packet).expect("the device's datagrams parse");
        assert_eq!((usize::from(header.length), header.channel), (packet.len(), self.ours.channel));
        assert!(header.length <= self.ours.largest.max(SHORTEST), "{header:?} is too long");
        self.acked = self.acked.max(self.stream.len().min(header.ack.offset as usize));
        let (bytes, offset) = (header.body(packet).expect("a body").1, header.offset as usize);
        if bytes.is_empty() {
            return;
        }
        assert!(self.seen.insert(header.number), "{header:?} has a used number");
        self.received.resize(self.received.len().max(offset + bytes.len()), None);
        for (place, &byte) in self.received[offset..].iter_mut().zip(bytes) {
            assert_eq!(*place.get_or_insert(byte), byte, "{header:?} contradicts an earlier datagram");
        }
    }
}

fn take_frame(stream: &mut &[u8]) -> Option<(Frame, Vec<u8>)> {
    let headers_len = Frame::headers_len(*stream.first()?).expect("the device's frames have an opcode");
    let frame = Frame::parse(stream.get(..headers_len)?).expect("the device's frames parse");
    let length = if let Frame::Packets(_, length) = frame { length } else { 0 };
    Some((frame, stream.split_off(..headers_len + length)?[headers_len..].to_vec()))
}

/// The bytes of a frame from the peer's queue pair.
pub fn frame(frame: &Frame, payload: &[u8]) -> Vec<u8> {
    let mut head = [0; MAX_HEADERS_LEN];
    let length = frame.write(&mut head);
    if let Frame::Packets(headers, _) = frame {
        Stamp::new(PEER_QPN, MTU as u32).write(headers, &mut head);
    }
    [&head[..length], payload].concat()
}

/// A datagram with its length, and with the check that `token` gives.
pub fn datagram(header: Header, sack: &Sack, bytes: &[u8], token: u64) -> Vec<u8> {
    let length = OVERHEAD + bytes.len() + if header.flags.contains(Flags::SACK) { SACK_LEN } else { 0 };
    let mut datagram = vec![0; length];
    Header { length: length as u16, ..header }.write(sack, &mut datagram).copy_from_slice(bytes);
    Check::new(token).seal(&mut datagram);
    datagram
}
