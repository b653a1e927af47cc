//! The channel, adverb's own wire (`docs/wire.md`): datagrams in, frames out.
//!
//! `token` checks a datagram, `stream` follows one direction's datagrams, and `deframer` cuts their bytes into frames.

mod deframer;
mod stream;
mod token;

use adverb::wire::channel::{DATAGRAM, HELLO, HELLO_LEN, Header, Hello, OVERHEAD};
use adverb::wire::{Headers, Opcode, Operation, Position, Service};

pub use self::deframer::Frame;
use self::stream::{Datagram, Stream};
use self::token::{Tokens, Verdict};
use super::flows::Flows;
use super::framing::Carried;
use super::layers::{Bytes, Host, Sighting};
use super::reassembly::Budget;
use super::table::Table;
use super::tally::Check;
use crate::clues::Clues;
use crate::summary::Channel;

pub const CHANNEL: &str = "adverb channel";

/// The length that a datagram or a hello at the start of `bytes` gives itself, if it is one.
pub fn stated_length(bytes: Bytes<'_>) -> Option<usize> {
    let shortest = match bytes.array(0)? {
        [DATAGRAM, 0, 0xff, 0xff] => OVERHEAD,
        [HELLO, 0, 0xff, 0xff] => HELLO_LEN,
        _ => return None,
    };
    Some(bytes.u16(12)?.into()).filter(|length| (shortest..=bytes.length).contains(length))
}

/// The RC packets that a frame stands for, with their payloads' lengths.
pub fn packets(frame: Headers, length: u32, path_mtu: u32) -> impl Iterator<Item = (Headers, u32)> {
    const SEND_LAST_WITH_INVALIDATE: u8 = 22;
    let (whole, count) = (frame.bth.opcode, length.div_ceil(path_mtu).max(1));
    (0..count).filter_map(move |index| {
        let is_last = index + 1 == count;
        let position =
            Position::new(whole.position().starts() && index == 0, whole.position().ends() && is_last);
        let mut headers = frame;
        headers.bth.opcode = match whole.operation() {
            _ if count == 1 => whole,
            Operation::Send if is_last && whole.has_invalidate() => Opcode::new(SEND_LAST_WITH_INVALIDATE)?,
            Operation::Send => Opcode::send(Service::Reliable, position, whole.has_immediate())?,
            Operation::Write => Opcode::write(Service::Reliable, position, whole.has_immediate())?,
            _ => Opcode::read_response(position),
        };
        headers.bth.psn = frame.bth.psn + index;
        headers.bth.ack_request &= is_last;
        Some((headers, path_mtu.min(length - index * path_mtu)))
    })
}

/// Names one direction of a channel. Its source port is arbitrary.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub source: Host,
    pub destination: Host,
    pub port: u16,
    number: u32,
}

#[derive(Default)]
pub struct Channels {
    streams: Table<Key, Stream>,
    tokens: Tokens,
    budget: Budget,
    hellos: u64,
}

impl Channels {
    /// Takes a packet whose protocol is [`CHANNEL`].
    pub fn add(&mut self, carried: Carried<'_>, sighting: Sighting, flows: &mut Flows) {
        let Carried { source, destination, port, bytes, .. } = carried;
        let Some(header) = Header::parse(bytes.captured) else {
            if let Some(hello) = Hello::parse(bytes.captured) {
                self.tokens.learn(&hello);
            }
            self.hellos += u64::from(flows.add_without_flow(&carried));
            return;
        };
        let key = Key { source, destination, port, number: header.channel };
        let Some(mut index) = self.streams.index(key, Stream::default) else {
            flows.add_without_flow(&carried);
            return;
        };
        let stream = &mut self.streams[index];
        let Verdict { check, is_new } = stream.token.check(bytes, &self.tokens);
        if is_new || check == Check::NotMade && stream.starts_again(&header, sighting) {
            let token = stream.token;
            self.streams.retire(&key);
            index = self.streams.index(key, || Stream::with_token(token)).unwrap_or(index);
        }
        let datagram = Datagram { header, carried: Carried { icrc: check, ..carried }, sighting };
        self.streams[index].add(&datagram, (key, index), &mut self.budget, flows);
    }

    /// Delivers what still waits behind holes, and adds the streams' counts to the totals.
    pub fn finish(mut self, flows: &mut Flows, clues: &mut Clues) -> Vec<Channel> {
        clues.untracked_packets += self.streams.refused();
        clues.hellos = self.hellos;
        let streams = self.streams.into_entries().into_iter().enumerate();
        streams
            .map(|(index, (key, stream))| stream.finish((key, index), &mut self.budget, flows, clues))
            .collect()
    }
}
