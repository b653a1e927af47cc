//! `break_after=`: counts the messages in what a device sends, on either wire, and lets nothing out after the last.
//!
//! On RoCEv2 the next request then runs out of retries. A channel would wait for its silent peer with all its patience,
//! so its hellos are returned as refused, which fails its requests in the same way and about as soon.

use std::collections::HashMap;
use std::net::SocketAddr;

use crate::engine::numbering::MANAGEMENT;
use crate::link::Route;
use crate::time::{Instant, Interval};
use crate::wire::channel::{Check, Frame, HELLO_LEN, Header, Hello};
use crate::wire::{Bth, Headers, MAX_HEADERS_LEN, Psn, Service};

/// Peers and queue pairs for which room is made beforehand.
const EXPECTED: usize = 1024;
/// No window is larger, so a PSN further back belongs to a later connection of the same queue pair.
const MAX_REWIND: u32 = 1 << 16;
/// After the break, the answers to earlier messages have this long to arrive, on top of any delay.
const GRACE: Interval = Interval::millis(250);

pub struct Breaker {
    messages: Messages,
    /// By the peer's address and its number for the channel.
    streams: HashMap<(SocketAddr, u32), Stream>,
    /// Each peer's token, which a datagram that is cut short needs for its new check.
    tokens: HashMap<SocketAddr, u64>,
    grace: Interval,
    /// When the last packet passed.
    passed_at: Instant,
    bounced: Vec<(Route, [u8; HELLO_LEN])>,
}

struct Messages {
    /// `None` once it has broken.
    left: Option<u64>,
    /// The first PSN of the newest message to each queue pair, which tells a repeat.
    newest: HashMap<(SocketAddr, u32), Psn>,
}

/// How far a channel's stream has been read.
struct Stream {
    offset: u32,
    payload_left: usize,
    head: [u8; MAX_HEADERS_LEN],
    head_len: usize,
}

impl Breaker {
    pub fn new(messages: u64, delay: Interval) -> Self {
        Self {
            messages: Messages { left: Some(messages), newest: HashMap::with_capacity(EXPECTED) },
            streams: HashMap::with_capacity(EXPECTED),
            tokens: HashMap::with_capacity(EXPECTED),
            grace: GRACE + delay * 2,
            passed_at: Instant::NEVER,
            bounced: Vec::with_capacity(EXPECTED),
        }
    }

    /// Returns the length that `packet` leaves with: 0 after the break, and less than its own if that falls within it.
    pub fn pass(&mut self, route: &Route, packet: &mut [u8], now: Instant) -> usize {
        if self.messages.left.is_some() {
            self.passed_at = now;
            return self.count(route.peer, packet);
        }
        if now >= self.passed_at + self.grace
            && self.bounced.len() < EXPECTED
            && Hello::parse(packet).is_some()
        {
            self.bounced.extend(packet.first_chunk().map(|&hello| (*route, hello)));
        }
        0
    }

    pub fn has_bounced(&self) -> bool {
        !self.bounced.is_empty()
    }

    pub fn take_bounced(&mut self) -> impl Iterator<Item = (Route, [u8; HELLO_LEN])> {
        self.bounced.drain(..)
    }

    fn count(&mut self, peer: SocketAddr, packet: &mut [u8]) -> usize {
        if let Some(header) = Header::parse(packet) {
            return self.count_frames(peer, header, packet);
        }
        if let Some(hello) = Hello::parse(packet).filter(|hello| hello.echo != 0) {
            self.tokens.insert(peer, hello.echo);
        }
        let headers = Headers::parse(packet, packet.len());
        if headers.is_ok_and(|(headers, _)| !self.messages.admit(peer, &headers.bth)) {
            0
        } else {
            packet.len()
        }
    }

    fn count_frames(&mut self, peer: SocketAddr, header: Header, datagram: &mut [u8]) -> usize {
        let Some((sack, bytes)) = header.body(datagram).filter(|(_, bytes)| !bytes.is_empty()) else {
            return datagram.len();
        };
        let stream = self.streams.entry((peer, header.channel)).or_insert(Stream::START);
        if (header.number, header.offset) == (1, 0) {
            *stream = Stream::START;
        }
        let old = stream.offset.wrapping_sub(header.offset) as usize;
        let Some(kept) =
            bytes.get(old..).and_then(|new| stream.read(new, |bth| self.messages.admit(peer, bth)))
        else {
            return datagram.len();
        };
        let Some(&token) = self.tokens.get(&peer).filter(|_| old + kept > 0) else { return 0 };
        let length = datagram.len() - bytes.len() + old + kept;
        let datagram = &mut datagram[..length];
        Header { length: length as u16, ..header }.write(&sack.unwrap_or_default(), datagram);
        Check::new(token).seal(datagram);
        length
    }
}

impl Messages {
    /// Returns false, and breaks, if this packet starts one message too many.
    fn admit(&mut self, peer: SocketAddr, bth: &Bth) -> bool {
        let opcode = bth.opcode;
        let starts_message = opcode.position().starts() && !opcode.is_response() && bth.dest_qp != MANAGEMENT;
        let key = (peer, bth.dest_qp);
        let is_new = match opcode.service() {
            Service::Congestion => false,
            Service::Reliable => {
                self.newest.get(&key).is_none_or(|newest| newest.since(bth.psn) > MAX_REWIND)
            }
            _ => true,
        };
        if starts_message && is_new {
            self.newest.insert(key, bth.psn);
            self.left = self.left.and_then(|left| left.checked_sub(1));
        }
        self.left.is_some()
    }
}

impl Stream {
    const START: Self = Self { offset: 0, payload_left: 0, head: [0; MAX_HEADERS_LEN], head_len: 0 };

    /// Reads on. If `admit` refuses a frame, returns how many of `bytes` come before it.
    fn read(&mut self, bytes: &[u8], mut admit: impl FnMut(&Bth) -> bool) -> Option<usize> {
        self.offset = self.offset.wrapping_add(bytes.len() as u32);
        let mut at = 0;
        loop {
            let skipped = self.payload_left.min(bytes.len() - at);
            (self.payload_left, at) = (self.payload_left - skipped, at + skipped);
            self.head[self.head_len] = *bytes.get(at)?;
            (self.head_len, at) = (self.head_len + 1, at + 1);
            if Frame::headers_len(self.head[0]).is_some_and(|needed| self.head_len < needed) {
                continue;
            }
            let length = std::mem::take(&mut self.head_len);
            if let Some(Frame::Packets(headers, payload_len)) = Frame::parse(&self.head[..length]) {
                if !admit(&headers.bth) {
                    return Some(at.saturating_sub(length));
                }
                self.payload_left = payload_len;
            }
        }
    }
}
