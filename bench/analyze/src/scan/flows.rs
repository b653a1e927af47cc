//! Sorts RoCE and InfiniBand packets into flows, and matches each flow with the one that answers it.

use std::collections::BTreeSet;

use adverb::wire::{BTH_LEN, Headers, ICRC_LEN, Psn, Service};

use super::flow::{FlowState, Packet};
use super::framing::Carried;
use super::handshakes::Handshakes;
use super::layers::{Host, Sighting};
use super::layout::Layout;
use super::sequence::Arrival;
use super::table::Table;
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
}

pub struct Flows {
    flows: Table<Key, (&'static str, FlowState)>,
    /// Flows whose answers have not been found: their source, destination, first PSN and index.
    unmatched: BTreeSet<(Host, Host, u32, usize)>,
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
        let Some(packet) = parse(&carried, sighting) else { return self.add_unparsed(&carried) };
        let Headers { bth, deth, .. } = packet.headers;
        let key = Key {
            destination_qp: bth.dest_qp,
            source_qp: (bth.opcode.service() == Service::Datagram).then_some(deth.source_qp),
            port: carried.port,
            source: carried.source,
            destination: carried.destination,
        };
        let index = self.flows.index(key, || (carried.protocol, FlowState::default()));
        if index.is_some_and(|index| self.flows[index].1.is_copy(&packet)) {
            self.copies += 1;
            return;
        }
        self.opcodes[usize::from(carried.bytes.captured[0])] += 1;
        let arrival = index.and_then(|index| self.follow(index, &packet));
        let of_flow = index.map(|index| &mut self.flows[index].1.tally.counts);
        for counts in [Some(&mut self.totals), of_flow].into_iter().flatten() {
            count(counts, &carried);
            counts.add_signals(&packet.headers);
            counts.retransmitted += u64::from(arrival == Some(Arrival::Repeat));
            counts.gaps += u64::from(arrival == Some(Arrival::AfterGap));
        }
        if bth.dest_qp == MANAGEMENT_QP
            && carried.icrc != Check::Wrong
            && let Some(payload) = carried.bytes.skip(bth.opcode.headers_len())
        {
            let message = payload.take(packet.payload_len as usize);
            self.handshakes.add([key.source, key.destination], message, sighting);
        }
    }

    /// Counts what has an opcode and no flow: later extensions, and packets cut off inside the BTH.
    fn add_unparsed(&mut self, carried: &Carried<'_>) {
        let bytes = carried.bytes;
        let is_plausible =
            bytes.length >= BTH_LEN + ICRC_LEN && bytes.u8(1).is_none_or(|flags| flags & 0x0f == 0);
        if carried.icrc == Check::Wrong || !is_plausible {
            self.malformed += 1;
            return;
        }
        count(&mut self.totals, carried);
        self.headless += u64::from(bytes.captured.len() < BTH_LEN);
        if let Some(code) = bytes.u8(0) {
            self.opcodes[usize::from(code)] += 1;
        }
    }

    fn follow(&mut self, index: usize, packet: &Packet) -> Option<Arrival> {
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
            let (mut flow, flow_clues) = state.finish();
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
            handshakes: self.handshakes.finish(),
        }
    }
}

fn count(counts: &mut Counts, carried: &Carried<'_>) {
    counts.add_packet(carried.icrc);
    if let Some(traffic_class) = carried.traffic_class {
        counts.add_ecn(traffic_class);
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
