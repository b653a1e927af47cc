//! Follows the packets that one sender sends to one queue pair.

use adverb::wire::{Headers, Nak, Opcode, Operation, Position, Psn, Service, Syndrome};

use super::layers::Sighting;
use super::layout::Layout;
use super::sequence::{Arrival, Sequence};
use super::tally::{Check, Tally};
use crate::clues::FlowClues;
use crate::summary::{Counts, Flow};

/// A PSN further off than any sender's window starts a new connection on a reused queue pair number.
const MAX_JUMP: i64 = 1 << 18;
/// How far off a PSN is believed when the ICRC says that something in the packet is wrong.
const MAX_DOUBTFUL_JUMP: i64 = 1 << 7;
/// InfiniBand's, and that of adverb's `shm` device.
const PATH_MTUS: [u32; 6] = [256, 512, 1024, 2048, 4096, 16_384];
const MAX_RECORDS: usize = 32;

/// A packet whose headers were understood.
pub struct Packet {
    pub layout: Layout,
    pub headers: Headers,
    pub payload_len: u32,
    pub sighting: Sighting,
    pub icrc: Check,
    /// The payload's length includes packets that the capture hides.
    pub hides_more: bool,
    pub has_all_headers: bool,
}

impl Packet {
    /// Whether its PSN can be compared with those of the flow's other packets.
    pub fn is_sequenced(&self) -> bool {
        self.layout.is_sequenced() && !self.sighting.sampled
    }
}

impl Counts {
    /// Counts what a packet says by itself, without those before it.
    pub(super) fn add_signals(&mut self, headers: &Headers) {
        let opcode = headers.bth.opcode;
        self.cnps += u64::from(opcode == Opcode::CNP);
        let kinds = &mut self.naks_by_kind;
        *match headers.aeth.syndrome {
            Syndrome::Ack(_) => return,
            Syndrome::ReceiverNotReady(_) => &mut kinds.receiver_not_ready,
            Syndrome::Nak(Nak::Sequence) => &mut kinds.sequence,
            Syndrome::Nak(Nak::InvalidRequest) => &mut kinds.invalid_request,
            Syndrome::Nak(Nak::RemoteAccess) => &mut kinds.remote_access,
            Syndrome::Nak(Nak::RemoteOperation) => &mut kinds.remote_operation,
            Syndrome::Nak(Nak::Other(_)) | Syndrome::Reserved(_) => &mut kinds.other,
        } += 1;
        self.naks += 1;
    }
}

/// Requests, responses or CNPs: each kind has PSNs of its own.
#[derive(Default)]
struct Lane {
    sequence: Sequence,
    /// Where its packets are counted.
    tap: Option<u64>,
    newest: Psn,
    /// The last packet hid others, so that the next may seem to follow a gap.
    blind: bool,
}

impl Lane {
    /// A packet at another tap is a copy, unless it is new: then the flow has moved, as over a bond.
    fn is_copy(&mut self, psn: Psn, tap: u64) -> bool {
        let is_new = self.tap.is_none() || self.newest.is_before(psn);
        if is_new {
            (self.tap, self.newest) = (Some(tap), psn);
        }
        self.tap != Some(tap)
    }

    /// `None` if the PSN cannot be believed.
    fn arrive(&mut self, packet: &Packet) -> Option<(i64, Arrival)> {
        let psn = packet.headers.bth.psn;
        let jump = self.sequence.lead(psn).map_or(0, i64::abs);
        if packet.icrc == Check::Wrong && jump > MAX_DOUBTFUL_JUMP {
            return None;
        }
        if jump > MAX_JUMP {
            (self.sequence, self.newest) = (Sequence::default(), psn);
        }
        if std::mem::replace(&mut self.blind, packet.hides_more) {
            self.sequence.extend(self.sequence.lead(psn).unwrap_or(0).max(0));
        }
        let at = self.sequence.position(psn);
        Some((at, self.sequence.insert(at)))
    }
}

#[derive(Default)]
pub struct FlowState {
    pub tally: Tally,
    /// The flow in the other direction.
    pub peer: Option<usize>,
    pub path_mtu: Option<u32>,
    service: &'static str,
    requests: Lane,
    responses: Lane,
    cnps: Lane,
    /// Where the SEND under way began.
    send_start: Option<i64>,
    /// The length of the newest request, if it is a READ whose share of PSNs is not yet known.
    open_read: Option<u32>,
    previous: Option<i64>,
    acknowledged: Option<i64>,
    /// Position and payload of each request that was larger than all before it.
    records: Vec<(i64, u32)>,
    /// Position and payload of the request that the sender last went back to, and how often in a row.
    rewound_to: Option<(i64, u32, u32)>,
    /// Last packets of messages, and their largest payload.
    tails: (u64, u32),
    saw_full_packet: bool,
    saw_repeat: bool,
    /// On a channel, the times that its stream's frames had gone unseen.
    lapses: u32,
    clues: FlowClues,
}

impl FlowState {
    /// Whether this very packet was already seen on another interface.
    pub fn is_copy(&mut self, packet: &Packet) -> bool {
        let bth = packet.headers.bth;
        let lane = match bth.opcode {
            Opcode::CNP => &mut self.cnps,
            opcode if opcode.is_response() => &mut self.responses,
            _ => &mut self.requests,
        };
        !packet.sighting.sampled && lane.is_copy(bth.psn, packet.sighting.tap)
    }

    pub fn has_requests(&self) -> bool {
        self.clues.requests > 0
    }

    /// Whether a response with this PSN could answer one of this flow's requests.
    pub fn expects(&self, psn: Psn) -> bool {
        let (sequence, unknown) = (&self.requests.sequence, self.open_read.unwrap_or(0) / PATH_MTUS[0]);
        let at = sequence.position(psn);
        sequence.span().is_some_and(|span| (span.start..=span.end + i64::from(unknown)).contains(&at))
    }

    /// Comes before the packets of a channel's frame. Frames that the capture does not show make no gap.
    pub fn begin_frame(&mut self, path_mtu: u32, lapses: u32) {
        self.path_mtu = Some(path_mtu);
        if std::mem::replace(&mut self.lapses, lapses) != lapses {
            (self.requests.blind, self.responses.blind, self.send_start) = (true, true, None);
        }
    }

    /// Whether its latest request has no answer.
    pub fn is_waiting(&self) -> bool {
        self.previous > self.acknowledged
    }

    /// Returns how the packet's PSN arrived, if it has one that counts.
    pub fn add(&mut self, packet: &Packet) -> Option<Arrival> {
        let opcode = packet.headers.bth.opcode;
        self.tally.seen(packet.sighting);
        if opcode == Opcode::CNP {
            return None;
        }
        self.service = packet.layout.service;
        match opcode.position() {
            Position::First | Position::Middle => {
                self.saw_full_packet = true;
                if PATH_MTUS.contains(&packet.payload_len) && !packet.hides_more {
                    self.path_mtu = Some(packet.payload_len);
                }
            }
            Position::Last if packet.is_sequenced() => {
                self.tails = (self.tails.0 + 1, self.tails.1.max(packet.payload_len))
            }
            Position::Last | Position::Only => {}
        }
        if opcode.is_response() {
            self.add_response(packet)
        } else if packet.is_sequenced() {
            self.add_request(packet)
        } else {
            self.add_message(packet, 0);
            None
        }
    }

    fn add_request(&mut self, packet: &Packet) -> Option<Arrival> {
        let Headers { bth, reth, .. } = packet.headers;
        self.close_read(bth.psn);
        let (at, arrival) = self.requests.arrive(packet)?;
        let rewound = self.previous.replace(at).is_some_and(|previous| at <= previous);
        if rewound {
            let times = self.rewound_to.filter(|&(to, ..)| to == at).map_or(0, |(.., times)| times);
            self.rewound_to = Some((at, packet.payload_len, times.saturating_add(1)));
            self.tally.stop_timing();
        }
        if bth.opcode.position() == Position::First {
            self.send_start = Some(at);
        }
        if arrival == Arrival::Repeat {
            self.saw_repeat = true;
            return Some(arrival);
        }
        self.add_message(packet, at);
        if arrival == Arrival::Late {
            self.clues.late += 1;
        } else {
            self.open_read = (bth.opcode == Opcode::READ_REQUEST).then_some(reth.length);
            self.requests.blind |= self.open_read.is_some() && !packet.has_all_headers;
        }
        if bth.opcode.service() == Service::Reliable {
            self.clues.requests += 1;
            if arrival != Arrival::Late && (bth.ack_request || bth.opcode.position().ends()) {
                self.tally.await_ack(at, packet.sighting.time_ns);
            }
            if self.records.last().is_none_or(|&(_, largest)| packet.payload_len > largest)
                && !packet.hides_more
            {
                self.records.truncate(MAX_RECORDS - 1);
                self.records.push((at, packet.payload_len));
            }
        }
        Some(arrival)
    }

    /// A READ uses a PSN for each packet of its answer. Without the path MTU, any that explains `next` will do.
    fn close_read(&mut self, next: Psn) {
        let (Some(length), Some(lead @ 0..)) = (self.open_read, self.requests.sequence.lead(next)) else {
            return;
        };
        let further = |mtu: u32| i64::from(length.saturating_sub(1) / mtu);
        let mtu = self.path_mtu.or_else(|| PATH_MTUS.into_iter().find(|&mtu| further(mtu) == lead));
        self.requests.sequence.extend(further(mtu.unwrap_or(4096)));
        self.open_read = None;
    }

    fn add_message(&mut self, packet: &Packet, at: i64) {
        let (opcode, payload_len) = (packet.headers.bth.opcode, u64::from(packet.payload_len));
        self.tally.payload_bytes += payload_len;
        let size = match (opcode.operation(), opcode.position()) {
            (Operation::Send, _) if packet.hides_more => None,
            (Operation::Send, Position::Only) => Some(payload_len),
            (Operation::Send, Position::Last) => {
                (self.send_start.take().zip(self.path_mtu)).and_then(|(start, mtu)| {
                    Some(u64::try_from(at - start).ok()? * u64::from(mtu) + payload_len)
                })
            }
            (Operation::Send, _) | (_, Position::Middle | Position::Last) => None,
            _ => packet.has_all_headers.then_some(packet.headers.reth.length.into()),
        };
        if let Some(size) = size {
            self.tally.sizes.add(size);
        }
        if opcode.position().ends() {
            self.tally.add_operation(operation_name(opcode));
        }
    }

    fn add_response(&mut self, packet: &Packet) -> Option<Arrival> {
        let opcode = packet.headers.bth.opcode;
        if opcode.operation() != Operation::ReadResponse {
            if matches!(packet.headers.aeth.syndrome, Syndrome::Ack(_)) {
                self.tally.add_operation(operation_name(opcode));
            }
            return None;
        }
        let arrival = if packet.is_sequenced() { self.responses.arrive(packet)?.1 } else { Arrival::InOrder };
        if arrival != Arrival::Repeat {
            self.tally.payload_bytes += u64::from(packet.payload_len);
            if opcode.position().ends() {
                self.tally.add_operation(operation_name(opcode));
            }
        }
        self.saw_repeat |= arrival == Arrival::Repeat;
        // Between two READs, the PSNs belong to other requests.
        (arrival == Arrival::AfterGap && !opcode.position().starts()).then_some(arrival)
    }

    /// Takes note of a response from the other direction.
    pub fn answer(&mut self, response: &Packet) {
        let at = self.requests.sequence.position(response.headers.bth.psn);
        let accepted = matches!(response.headers.aeth.syndrome, Syndrome::Ack(_));
        if accepted {
            self.tally.acknowledge(at, response.sighting.time_ns);
        }
        // A NAK acknowledges what came before its PSN; all but a sequence NAK show that its own packet arrived.
        let missing = response.headers.aeth.syndrome == Syndrome::Nak(Nak::Sequence);
        self.acknowledged = self.acknowledged.max(Some(at - i64::from(missing)));
        self.clues.answered = true;
    }

    /// The flow, without the names of its ends.
    pub fn finish(&self) -> (Flow, FlowClues) {
        let delivered = |at| Some(at) <= self.acknowledged;
        let largest = self.records.iter().rfind(|&&(at, _)| delivered(at));
        let stuck = self.rewound_to.filter(|&(at, _, times)| times >= 2 && !delivered(at));
        // Had a reliable sender's packets been lost, and not just missed by the capture, it would have tried again.
        let lost_heads = !self.saw_full_packet && (self.saw_repeat || self.service == "UC");
        let clues = FlowClues {
            largest_delivered: largest.map_or(0, |&(_, payload)| payload),
            stuck_payload: stuck.map(|(_, payload, _)| payload),
            only_tails: (self.tails.0 >= 2 && lost_heads)
                .then(|| self.records.last().map_or(0, |&(_, payload)| payload).max(self.tails.1)),
            ..self.clues.clone()
        };
        (Flow { service: self.service.into(), path_mtu: self.path_mtu, ..self.tally.flow() }, clues)
    }
}

fn operation_name(opcode: Opcode) -> &'static str {
    match opcode.operation() {
        Operation::Send if opcode.has_immediate() => "send_with_immediate",
        Operation::Send if opcode.has_invalidate() => "send_with_invalidate",
        Operation::Send => "send",
        Operation::Write if opcode.has_immediate() => "write_with_immediate",
        Operation::Write => "write",
        Operation::ReadRequest => "read",
        Operation::ReadResponse => "read_response",
        Operation::CompareSwap => "compare_swap",
        Operation::FetchAdd => "fetch_add",
        Operation::AtomicWrite => "atomic_write",
        Operation::AtomicAcknowledge => "atomic_response",
        Operation::Acknowledge => "ack",
        _ => "other",
    }
}
