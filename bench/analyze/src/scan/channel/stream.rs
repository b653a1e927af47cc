//! Follows the datagrams of one direction of a channel.

use adverb::wire::Psn;
use adverb::wire::channel::{CHECK_LEN, Flags, HEADER_LEN, Header, SACK_LEN};

use super::Key;
use super::deframer::Deframer;
use super::token::Token;
use crate::clues::Clues;
use crate::scan::flows::{Flows, Place};
use crate::scan::framing::Carried;
use crate::scan::layers::{Bytes, Sighting};
use crate::scan::reassembly::{Budget, Reassembly};
use crate::scan::sequence::{Arrival, Sequence};
use crate::scan::tally::Check;
use crate::summary::Channel;

/// A sender has no more than this unacknowledged, so an older hole is the capture's.
const MAX_UNACKNOWLEDGED: i64 = 8 << 20;
/// A stream whose first datagram in the capture has at most this number is followed from its very start.
const EARLY_NUMBERS: u32 = 16;
/// This many datagrams in a row with nothing new, and the sender is waiting in vain.
const REPEATS_WHEN_STUCK: u32 = 2;

pub struct Datagram<'a> {
    pub header: Header,
    pub carried: Carried<'a>,
    pub sighting: Sighting,
}

impl<'a> Datagram<'a> {
    /// Its bytes of the stream.
    fn payload(&self) -> Option<Bytes<'a>> {
        let start = HEADER_LEN + if self.header.flags.contains(Flags::SACK) { SACK_LEN } else { 0 };
        let covered = self.carried.bytes.take(usize::from(self.header.length).checked_sub(CHECK_LEN)?);
        covered.skip(start).filter(|payload| payload.length > 0)
    }
}

#[derive(Default)]
pub struct Stream {
    pub token: Token,
    summary: Channel,
    numbers: Sequence,
    /// Where the datagram with the highest number was seen.
    tap: Option<u64>,
    /// The last datagram hid others, so that the next may seem to follow a gap.
    blind: bool,
    /// The end of the furthest payload, and the datagrams sent again since it came.
    highest: i64,
    repeats: u32,
    /// The sender's count of congestion marks.
    marks: Option<u8>,
    bytes: Reassembly<(Sighting, Check)>,
    deframer: Deframer,
}

impl Stream {
    pub fn with_token(token: Token) -> Self {
        Self { token, ..Self::default() }
    }

    /// Whether this is the first datagram of a later channel. Within one, no number is used twice.
    pub fn starts_again(&self, header: &Header, sighting: Sighting) -> bool {
        let has_moved_on =
            self.numbers.lead(Psn::new(1)).is_some_and(|lead| lead < -i64::from(EARLY_NUMBERS));
        (header.number, header.offset) == (1, 0) && has_moved_on && self.tap == Some(sighting.tap)
    }

    pub fn add(
        &mut self,
        datagram: &Datagram<'_>,
        name: (Key, usize),
        budget: &mut Budget,
        flows: &mut Flows,
    ) {
        let Datagram { header, carried, sighting } = datagram;
        let payload = datagram.payload();
        let number = Psn::new(header.number);
        let is_newest = self.numbers.lead(number).is_none_or(|lead| lead >= 0);
        if self.tap.is_none() || is_newest && payload.is_some() {
            self.tap = Some(sighting.tap);
        } else if self.tap != Some(sighting.tap) && !sighting.sampled {
            return flows.add_copy();
        }
        flows.add_packet(carried);
        self.summary.counts.add_carried(carried);
        if carried.icrc == Check::Wrong {
            return;
        }
        self.note_marks(header.ack.marks);
        let Some(payload) = payload.filter(|_| !sighting.sampled) else { return };

        let was_blind = std::mem::replace(&mut self.blind, carried.hides_more);
        if was_blind {
            self.numbers.extend(self.numbers.lead(number).unwrap_or(0).max(0));
        }
        let arrival = self.numbers.insert(self.numbers.position(number));
        let start = self.bytes.position(header.offset).unwrap_or_else(|| self.begin(header));
        self.count(arrival, start..start + payload.length as i64, header.flags);

        let deliver = &mut deliverer(&mut self.deframer, name, flows);
        self.bytes.add(start, (payload, (*sighting, carried.icrc)), budget, deliver);
        // What a snap length hid will not come again.
        let settled = if was_blind { self.highest } else { self.highest - MAX_UNACKNOWLEDGED };
        self.bytes.release(settled, budget, deliver);
    }

    /// Returns the position of the first datagram seen.
    fn begin(&mut self, header: &Header) -> i64 {
        let start = i64::from(header.offset);
        let is_early = header.number <= EARLY_NUMBERS && start < MAX_UNACKNOWLEDGED;
        self.highest = if is_early { 0 } else { start };
        self.bytes.begin(self.highest);
        if !is_early {
            self.deframer = Deframer::midway();
        }
        start
    }

    fn count(&mut self, arrival: Arrival, payload: std::ops::Range<i64>, flags: Flags) {
        let summary = &mut self.summary;
        let is_newest = matches!(arrival, Arrival::InOrder | Arrival::AfterGap);
        summary.counts.gaps += u64::from(arrival == Arrival::AfterGap);
        summary.reordered += u64::from(arrival == Arrival::Late);
        if is_newest && payload.start < self.highest {
            summary.counts.retransmitted += 1;
            summary.probes += u64::from(flags.contains(Flags::PROBE));
            self.repeats = self.repeats.saturating_add(1);
        }
        if payload.end > self.highest {
            summary.stream_bytes += (payload.end - self.highest) as u64;
            (self.highest, self.repeats) = (payload.end, 0);
        }
    }

    /// The count wraps, and a late datagram has an older one.
    fn note_marks(&mut self, marks: u8) {
        let more = marks.wrapping_sub(*self.marks.get_or_insert(marks)) as i8;
        if more > 0 {
            self.summary.marks_reported += more as u64;
            self.marks = Some(marks);
        }
    }

    pub fn finish(
        mut self,
        name: (Key, usize),
        budget: &mut Budget,
        flows: &mut Flows,
        clues: &mut Clues,
    ) -> Channel {
        self.bytes.release(i64::MAX, budget, &mut deliverer(&mut self.deframer, name, flows));
        let (key, index) = name;
        clues.incomplete_channels += u64::from(self.deframer.lapses > 0);
        flows.end_stream(index, &self.summary.counts, self.repeats >= REPEATS_WHEN_STUCK);
        Channel {
            source: key.source.to_string(),
            destination: key.destination.with_port(key.port),
            ..self.summary
        }
    }
}

/// Passes the frames in each piece of the stream to their flows.
fn deliverer<'a>(
    deframer: &'a mut Deframer,
    (key, stream): (Key, usize),
    flows: &'a mut Flows,
) -> impl FnMut(Bytes<'_>, (Sighting, Check)) + 'a {
    move |piece, (sighting, check)| {
        deframer.feed(piece, |frame, lapses| {
            flows.add_frame(key, frame, Place { stream, lapses }, sighting, check)
        });
    }
}
