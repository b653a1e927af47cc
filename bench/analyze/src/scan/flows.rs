//! Sorts RoCE and InfiniBand packets, and the frames of channels, into flows, and matches each flow with the one that answers it.

use std::collections::BTreeSet;

use adverb::wire::channel::Frame;
use adverb::wire::{BTH_LEN, Headers, ICRC_LEN, Psn, Service};

use super::channel::{self, CHANNEL};
use super::flow::{FlowState, Packet};
use super::framing::Carried;
use super::handshakes::Handshakes;
use super::layers::{Host, Sighting};
use super::layout::Layout;
use super::sequence::Arrival;
use super::table::{MAX_ENTRIES, Table};
use super::tally::Check;
use crate::clues::Clues;
use crate::summary::{Counts, Rdma};

/// Unmatched flows between two hosts that a response is compared with.
const MAX_CANDIDATES: usize = 64;
/// The queue pair that receives connection management.
const MANAGEMENT_QP: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    destination_qp: u32,
    /// Only datagrams carry it.
    source_qp: Option<u32>,
    port: u16,
    source: Host,
    destination: Host,
    /// The index of a channel's stream.
    stream: Option<usize>,
}

/// Where in a capture's channels a frame stood.
#[derive(Clone, Copy)]
pub struct Place {
    pub stream: usize,
    /// Times so far that frames of that stream went unseen.
    pub lapses: u32,
}

pub struct Flows {
    flows: Table<Key, (&'static str, FlowState)>,
    /// Flows whose answers have not been found: their source, destination, first PSN and index.
    unmatched: BTreeSet<(Host, Host, u32, usize)>,
    /// Streams that end in vain repeats, and queue pairs that were said to take no requests.
    stuck: BTreeSet<usize>,
    closed: BTreeSet<(Host, u32)>,
    handshakes: Handshakes,
    totals: Counts,
    opcodes: [u64; 256],
    malformed: u64,
    headless: u64,
    copies: u64,
}

impl Default for Flows {
    fn default() -> Self {
        Self {
            flows: Table::default(),
            unmatched: BTreeSet::new(),
            stuck: BTreeSet::new(),
            closed: BTreeSet::new(),
            handshakes: Handshakes::default(),
            totals: Counts::default(),
            opcodes: [0; 256],
            malformed: 0,
            headless: 0,
            copies: 0,
        }
    }
}

impl Flows {
    pub fn add(&mut self, carried: Carried<'_>, sighting: Sighting) {
        let Some(packet) = parse(&carried, sighting) else {
            self.add_without_flow(&carried);
            return;
        };
        let Headers { bth, deth, .. } = packet.headers;
        let key = Key {
            destination_qp: bth.dest_qp,
            source_qp: (bth.opcode.service() == Service::Datagram).then_some(deth.source_qp),
            port: carried.port,
            source: carried.source,
            destination: carried.destination,
            stream: None,
        };
        let index = self.flows.index(key, || (carried.protocol, FlowState::default()));
        if index.is_some_and(|index| self.flows[index].1.is_copy(&packet)) {
            return self.add_copy();
        }
        self.add_packet(&carried);
        if let Some(index) = index {
            self.flows[index].1.tally.counts.add_carried(&carried);
        }
        self.follow(index, &packet);
        if bth.dest_qp == MANAGEMENT_QP
            && carried.icrc != Check::Wrong
            && let Some(payload) = carried.bytes.skip(bth.opcode.headers_len())
        {
            let message = payload.take(packet.payload_len as usize);
            self.handshakes.add([key.source, key.destination], message, sighting);
        }
    }

    /// Takes a channel's frame as the packets that it stands for. The totals count its datagrams instead.
    pub fn add_frame(
        &mut self,
        way: channel::Key,
        frame: channel::Frame,
        place: Place,
        sighting: Sighting,
        icrc: Check,
    ) {
        let channel::Key { source, destination, port, .. } = way;
        let (headers, length) = match frame.content {
            Frame::Packets(headers, length) => (headers, length as u32),
            Frame::Closed(qpn) => {
                return self.closed.extend((self.closed.len() < MAX_ENTRIES).then_some((source, qpn)));
            }
        };
        let (destination_qp, stream) = (headers.bth.dest_qp, Some(place.stream));
        let key = Key { destination_qp, source_qp: None, port, source, destination, stream };
        let Some(index) = self.flows.index(key, || (CHANNEL, FlowState::default())) else { return };
        self.flows[index].1.begin_frame(frame.path_mtu(), place.lapses);
        for (headers, payload_len) in channel::packets(headers, length, frame.path_mtu()) {
            let Some(layout) = Layout::of(headers.bth.opcode.code()) else { return };
            let packet = Packet {
                layout,
                headers,
                payload_len,
                sighting,
                icrc,
                hides_more: false,
                has_all_headers: true,
            };
            self.flows[index].1.tally.counts.add_packet(icrc);
            self.follow(Some(index), &packet);
        }
    }

    /// Adds what only the whole of a channel's stream shows.
    pub fn end_stream(&mut self, stream: usize, counts: &Counts, is_stuck: bool) {
        self.totals.retransmitted += counts.retransmitted;
        self.totals.gaps += counts.gaps;
        self.stuck.extend(is_stuck.then_some(stream));
    }

    /// Counts a packet in the totals.
    pub fn add_packet(&mut self, carried: &Carried<'_>) {
        self.totals.add_carried(carried);
        if let Some(code) = carried.bytes.u8(0) {
            self.opcodes[usize::from(code)] += 1;
        }
    }

    pub fn add_copy(&mut self) {
        self.copies += 1;
    }

    /// Counts hellos, later extensions, and packets cut off inside the BTH. Returns false if it is no packet at all.
    pub fn add_without_flow(&mut self, carried: &Carried<'_>) -> bool {
        let bytes = carried.bytes;
        let is_plausible =
            bytes.length >= BTH_LEN + ICRC_LEN && bytes.u8(1).is_none_or(|flags| flags & 0x0f == 0);
        if !is_plausible || carried.icrc == Check::Wrong && carried.protocol != CHANNEL {
            self.malformed += 1;
            return false;
        }
        self.add_packet(carried);
        self.headless += u64::from(bytes.captured.len() < BTH_LEN);
        true
    }

    /// Puts a packet in its flow, if that found room, and counts what it says.
    fn follow(&mut self, index: Option<usize>, packet: &Packet) {
        let arrival = index.and_then(|index| self.add_and_match(index, packet));
        let of_flow = index.map(|index| &mut self.flows[index].1.tally.counts);
        for counts in [Some(&mut self.totals), of_flow].into_iter().flatten() {
            counts.add_signals(&packet.headers);
            counts.retransmitted += u64::from(arrival == Some(Arrival::Repeat));
            counts.gaps += u64::from(arrival == Some(Arrival::AfterGap));
        }
    }

    fn add_and_match(&mut self, index: usize, packet: &Packet) -> Option<Arrival> {
        let (bth, Key { source, destination, .. }) = (packet.headers.bth, *self.flows.key(index));
        let flow = &mut self.flows[index].1;
        let had_requests = flow.has_requests();
        let arrival = flow.add(packet);
        if !had_requests && flow.has_requests() && flow.peer.is_none() {
            self.unmatched.insert((source, destination, bth.psn.get(), index));
        }
        let path_mtu = flow.path_mtu;
        if bth.opcode.is_response()
            && packet.is_sequenced()
            && let Some(peer) = flow.peer.or_else(|| self.find_requester(index, bth.psn))
        {
            let requester = &mut self.flows[peer].1;
            requester.path_mtu = requester.path_mtu.or(path_mtu);
            requester.answer(packet);
        }
        arrival
    }

    /// RC packets do not name their sender, so a response belongs to the flow that has used its PSN.
    fn find_requester(&mut self, responder: usize, psn: Psn) -> Option<usize> {
        let Key { source: to, destination: from, .. } = *self.flows.key(responder);
        let starting =
            |low, high| self.unmatched.range((from, to, low, 0)..=(from, to, high, usize::MAX)).rev();
        // The nearest first PSN below, or after a wrap the highest. Among equals, the oldest flow is answered first.
        let nearest = starting(0, psn.get()).chain(starting(psn.get(), Psn::MAX)).take(MAX_CANDIDATES);
        let entry = *nearest
            .filter(|&&(.., index)| {
                let flow = &self.flows[index].1;
                index != responder && flow.peer.is_none() && flow.expects(psn)
            })
            .min_by_key(|&&(.., first, index)| (psn.since(Psn::new(first)), index))?;
        self.unmatched.remove(&entry);
        let (.., requester) = entry;
        self.flows[requester].1.peer = Some(responder);
        self.flows[responder].1.peer = Some(requester);
        Some(requester)
    }

    pub fn finish(self, clues: &mut Clues) -> Rdma {
        clues.untracked_packets += self.flows.refused() + self.handshakes.refused();
        clues.headless = self.headless;
        let flows = self.flows.iter().map(|(key, (protocol, state))| {
            let (mut flow, mut flow_clues) = state.finish();
            if let Some(stream) = key.stream {
                // A channel cuts frames to fit the path, so their size is never the trouble.
                let is_stuck =
                    flow_clues.stuck_payload.is_some() || self.stuck.contains(&stream) && state.is_waiting();
                (flow_clues.stuck_payload, flow_clues.only_tails) = (is_stuck.then_some(0), None);
            }
            flow_clues.closed = self.closed.contains(&(key.destination, key.destination_qp));
            clues.flows.push(flow_clues);
            flow.protocol = (*protocol).into();
            (flow.source, flow.destination) = (key.source.to_string(), key.destination.to_string());
            flow.source_qp = key.source_qp.or(state.peer.map(|peer| self.flows.key(peer).destination_qp));
            flow.destination_qp = Some(key.destination_qp);
            flow
        });
        let used = self.opcodes.iter().enumerate().filter(|&(_, &count)| count > 0);
        Rdma {
            flows: flows.collect(),
            counts: self.totals,
            opcodes: used.map(|(code, &count)| (code.to_string(), count)).collect(),
            malformed: self.malformed,
            merged_datagrams: clues.merged,
            copies: self.copies,
            iwarp_messages: 0,
            channels: Vec::new(),
            handshakes: self.handshakes.finish(),
        }
    }
}

fn parse(carried: &Carried<'_>, sighting: Sighting) -> Option<Packet> {
    let Carried { bytes, icrc, hides_more, .. } = *carried;
    let layout = Layout::of(bytes.u8(0)?)?;
    let is_alone = hides_more && !layout.opcode.has_payload();
    let (headers, payload_len) =
        layout.parse(if is_alone { bytes.take(layout.headers_len() + ICRC_LEN) } else { bytes })?;
    let has_all_headers = bytes.captured.len() >= layout.headers_len();
    Some(Packet {
        layout,
        headers,
        payload_len: payload_len as u32,
        sighting,
        icrc,
        hides_more,
        has_all_headers,
    })
}
