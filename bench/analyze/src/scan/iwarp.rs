//! Finds iWARP in TCP connections on any port, and puts their segments back in order.

use super::layers::{Bytes, Host, Ip, Sighting};
use super::mpa::{self, Deframer, Framing};
use super::reassembly::{Budget, Reassembly};
use super::table::Table;
use super::tally::Tally;
use super::traffic::End;
use crate::clues::{Clues, FlowClues};
use crate::summary::{Flow, Handshake, Outcome, Rdma};

pub const IWARP: &str = "iWARP";
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

#[derive(Default)]
struct Direction {
    deframer: Deframer,
    tally: Tally,
    segments: Reassembly<()>,
    /// The end of the furthest segment.
    highest: i64,
    /// Where the furthest segment was seen.
    tap: u64,
    greeted_ns: u64,
    late: u64,
}

impl Direction {
    fn add(
        &mut self,
        sequence: u32,
        bytes: Bytes<'_>,
        sighting: Sighting,
        framing: Framing,
        held: &mut Budget,
    ) {
        let start = self.segments.position(sequence).unwrap_or(sequence.into());
        if self.segments.next().is_none() {
            self.highest = start;
        }
        let end = start + bytes.length as i64;
        if end > self.highest {
            self.tally.counts.gaps += u64::from(start > self.highest);
            (self.highest, self.tap) = (end, sighting.tap);
            self.tally.await_ack(end, sighting.time_ns);
        } else if Some(end) > self.segments.next() && !self.segments.holds(start) {
            self.late += 1;
        } else if sighting.tap == self.tap {
            self.tally.counts.retransmitted += 1;
            self.tally.stop_timing();
        }
        let deliver = &mut |piece: Bytes<'_>, ()| self.deframer.feed(piece, framing, &mut self.tally);
        self.segments.add(start, (bytes, ()), held, deliver);
    }

    /// Gives up on holes that end before `limit`.
    fn release(&mut self, limit: i64, framing: Framing, held: &mut Budget) {
        self.segments
            .release(limit, held, &mut |piece, ()| self.deframer.feed(piece, framing, &mut self.tally));
    }
}

struct Connection {
    /// From the lesser end, and from the greater.
    directions: [Direction; 2],
    /// It was recognised by a frame's CRC.
    midway: bool,
}

impl Connection {
    fn new(midway: bool) -> Self {
        let deframer = || if midway { Deframer::midway() } else { Deframer::default() };
        Self {
            directions: [(); 2].map(|()| Direction { deframer: deframer(), ..Direction::default() }),
            midway,
        }
    }

    fn is_iwarp(&self) -> bool {
        self.midway || self.directions.iter().any(|direction| direction.deframer.greeting.is_some())
    }

    /// Each end asks for markers in what it receives. Either may ask for CRCs both ways.
    fn framing(&self, side: usize) -> Framing {
        let greetings = self.directions.each_ref().map(|direction| direction.deframer.greeting);
        Framing {
            markers: greetings[1 - side].is_some_and(|greeting| greeting.wants_markers),
            crc: self.midway || greetings.iter().flatten().any(|greeting| greeting.wants_crc),
        }
    }

    fn handshake(&self, ends: [End; 2]) -> Option<Handshake> {
        let greeting = |side: usize, is_reply| {
            self.directions[side].deframer.greeting.filter(|greeting| greeting.is_reply == is_reply)
        };
        let client = (0..2).find(|&side| greeting(side, false).is_some())?;
        let (server, reply) = (1 - client, greeting(1 - client, true));
        let outcome = match reply {
            None => Outcome::Unanswered,
            Some(reply) if reply.rejects => Outcome::Rejected,
            Some(_) => Outcome::Established,
        };
        let setup_ns = self.directions[server].greeted_ns.checked_sub(self.directions[client].greeted_ns);
        Some(Handshake {
            client: ends[client].0.to_string(),
            server: ends[server].0.to_string(),
            port: Some(ends[server].1),
            messages: [Some("MPA request"), reply.map(|_| "MPA reply")]
                .into_iter()
                .flatten()
                .map(Into::into)
                .collect(),
            outcome,
            reason: None,
            setup_ns: setup_ns.filter(|_| outcome == Outcome::Established),
        })
    }
}

#[derive(Default)]
pub struct Iwarp {
    connections: Table<[End; 2], Connection>,
    held: Budget,
}

impl Iwarp {
    /// Takes a TCP segment. Returns `Some` if its connection is known to carry iWARP.
    pub fn add(&mut self, ip: &Ip<'_>, sighting: Sighting) -> Option<()> {
        let tcp = ip.payload;
        let (from, to) = ((Host::Ip(ip.source), tcp.u16(0)?), (Host::Ip(ip.destination), tcp.u16(2)?));
        let (key, side) = ([from.min(to), from.max(to)], usize::from(from > to));
        let (flags, bytes) = (tcp.u8(13)?, tcp.skip(usize::from(tcp.u8(12)? >> 4) * 4)?);
        if sighting.sampled {
            return self.add_sample(ip, [from, to], bytes, sighting);
        }
        if flags & SYN != 0 {
            self.connections.retire(&key);
            return None;
        }
        let index = self.connections.find(&key).or_else(|| {
            let greets = mpa::starts_greeting(bytes.captured);
            (greets || mpa::starts_checked_frame(bytes.captured)).then_some(())?;
            self.connections.index(key, || Connection::new(!greets))
        })?;
        let connection = &mut self.connections[index];
        let framings = [0, 1].map(|side| connection.framing(side));

        let reverse = &mut connection.directions[1 - side];
        if let Some(acknowledged) = reverse.segments.position(tcp.u32(8)?).filter(|_| flags & ACK != 0) {
            reverse.tally.acknowledge(acknowledged, sighting.time_ns);
            // What the receiver has and the capture lacks will not be sent again.
            reverse.release(acknowledged, framings[1 - side], &mut self.held);
        }
        if bytes.length > 0 {
            let direction = &mut connection.directions[side];
            if direction.deframer.greeting.is_none() {
                direction.greeted_ns = sighting.time_ns;
            }
            direction.tally.seen(sighting);
            direction.tally.counts.add_ecn(ip.traffic_class);
            direction.add(tcp.u32(4)?, bytes, sighting, framings[side], &mut self.held);
        }
        connection.is_iwarp().then_some(())
    }

    /// A sample is not part of a stream: it counts if it starts with a frame that proves itself.
    fn add_sample(
        &mut self,
        ip: &Ip<'_>,
        [from, to]: [End; 2],
        bytes: Bytes<'_>,
        sighting: Sighting,
    ) -> Option<()> {
        let key = [from.min(to), from.max(to)];
        if !mpa::starts_checked_frame(bytes.captured) {
            return self.connections.find(&key).map(drop);
        }
        let index = self.connections.index(key, || Connection::new(true))?;
        let direction = &mut self.connections[index].directions[usize::from(from > to)];
        direction.tally.seen(sighting);
        direction.tally.counts.add_ecn(ip.traffic_class);
        let mut deframer = Deframer::midway();
        deframer.feed(bytes, Framing { markers: false, crc: true }, &mut direction.tally);
        direction.deframer.messages += deframer.messages;
        direction.segments.begin(0);
        Some(())
    }

    pub fn finish(mut self, rdma: &mut Rdma, clues: &mut Clues) {
        clues.untracked_packets += self.connections.refused();
        for (ends, mut connection) in self.connections.into_entries() {
            if !connection.is_iwarp() {
                continue;
            }
            rdma.handshakes.extend(connection.handshake(ends));
            for side in 0..2 {
                let framing = connection.framing(side);
                let direction = &mut connection.directions[side];
                if direction.segments.next().is_none() {
                    continue;
                }
                direction.release(i64::MAX, framing, &mut self.held);
                rdma.iwarp_messages += direction.deframer.messages;
                let [source, destination] =
                    [ends[side], ends[1 - side]].map(|(host, port)| host.with_port(port));
                let (protocol, service) = (IWARP.into(), "RC".into());
                rdma.flows.push(Flow { protocol, service, source, destination, ..direction.tally.flow() });
                let terminated = direction.deframer.terminated;
                clues.flows.push(FlowClues { terminated, late: direction.late, ..FlowClues::default() });
            }
        }
    }
}
