//! Bringing RoCEv2 packets and a channel's frames to their queue pairs.

use core::mem::{replace, take};
use core::net::SocketAddr;

use super::context::{Context, Incoming};
use super::lists::Bytes;
use super::numbering::{self, TABLE_LEN};
use super::pair::Pair;
use super::{Host, Scheduler};
use crate::channel::State;
use crate::link::Origin;
use crate::memory::Span;
use crate::time::Instant;
use crate::transport::Arrival;
use crate::types::QpState;
use crate::wire::channel::{Frame, HELLO_LEN, Header, Hello, SEND_ONLY, Stamp};
use crate::wire::ip::ECN_MASK;
use crate::wire::{BTH_LEN, Headers, MAX_HEADERS_LEN, Opcode, ROCE_PORT};

impl Scheduler {
    /// Takes in a packet whose ICRC is right, unless it does not parse. `end_burst` must follow the last one.
    #[inline(never)]
    pub(super) fn on_packet(&mut self, origin: &Origin, packet: Span<'_>, now: Instant) -> bool {
        let Some((headers, payload_len)) = parse(packet) else { return false };
        let index = numbering::index_of(headers.bth.dest_qp);
        if self.receiving != Some(index) {
            self.begin_burst(index, origin, now);
        }
        let payload = packet.part(headers.bth.opcode.headers_len(), payload_len);
        let Some(pair) =
            self.pairs[index as usize].as_deref_mut().filter(|pair| pair.ends.qpn == headers.bth.dest_qp)
        else {
            match self.management.as_mut().filter(|_| headers.bth.dest_qp == numbering::MANAGEMENT) {
                Some(management) => {
                    management.on_packet(origin.source.ip(), &headers, payload, &mut self.counters)
                }
                None if headers.bth.dest_qp == numbering::MULTICAST => {
                    self.on_multicast(origin, &headers, payload, packet.len(), now)
                }
                None => self.counters.dropped_unknown_qp += 1,
            }
            return true;
        };
        let is_stranger =
            pair.ends.path.as_ref().is_some_and(|path| !comes_from(&path.route.peer, &origin.source));
        if is_stranger || pair.transport.is_framed() {
            pair.transport.counters().dropped_wrong_source += 1;
            return true;
        }
        let io = Incoming { payload, origin, local: &self.settings.local, packet_len: packet.len() };
        let congested = origin.traffic_class & ECN_MASK == ECN_MASK;
        let arrival = Arrival { headers: &headers, payload_len: payload_len as u32, packets: 1, congested };
        pair.transport.receive(
            &mut Context { ends: &mut pair.ends, resources: &mut self.resources, io },
            arrival,
            now,
        );
        self.receiving = Some(index);
        true
    }

    /// RoCEv2 from the port of a peer that has not answered our hellos shows that it speaks nothing else.
    #[inline]
    fn begin_burst(&mut self, index: u32, origin: &Origin, now: Instant) {
        self.end_burst(now);
        let membership = self.pairs[index as usize].as_ref().and_then(|pair| pair.membership.as_ref());
        if let Some(key) = membership.map(|membership| membership.peer)
            && let peer = &mut self.peers.table[key as usize]
            && let Some(channel) = peer.channel.as_mut().filter(|channel| channel.state() != State::Roce)
            && (peer.path.route.peer.ip(), peer.path.route.peer.port())
                == (origin.source.ip(), origin.source.port())
            && let was_bypassed = channel.is_bypassed()
            && channel.admits_roce()
            && !was_bypassed
        {
            self.rewire(key, now);
        }
    }

    #[cold]
    pub(super) fn on_other_packet(
        &mut self,
        origin: &Origin,
        packet: Span<'_>,
        host: &mut impl Host,
        now: Instant,
    ) {
        let hello = Hello::parse(packet.copy_start(&mut [0; HELLO_LEN]));
        match hello.filter(|hello| self.settings.channels && usize::from(hello.length) == packet.len()) {
            Some(hello) => self.on_hello(origin, &hello, host, now),
            None => self.counters.dropped_malformed += 1,
        }
    }

    /// Takes in datagrams of one channel, and returns how many frames they completed.
    #[inline(never)]
    pub(super) fn on_datagrams(&mut self, origin: &Origin, batch: &[u8], now: Instant) -> u32 {
        let Some(key) = Header::parse(batch).map(|header| header.channel).filter(|_| self.settings.channels)
        else {
            self.counters.dropped_malformed += 1;
            return 0;
        };
        let peer = self
            .peers
            .table
            .get_mut(key as usize)
            .filter(|peer| peer.path.route.peer.ip() == origin.source.ip());
        // The channel and the pool are taken out, so that each frame can reach the whole scheduler.
        let Some(mut channel) = peer.and_then(|peer| peer.channel.take_if(|channel| channel.is_open()))
        else {
            self.counters.dropped_unknown_qp += 1;
            return 0;
        };
        let (mut pool, mut frames) = (take(&mut self.channels.pool), 0);
        let congested = origin.traffic_class & ECN_MASK == ECN_MASK;
        let outcome = channel.receive(
            &mut pool,
            batch,
            congested,
            now,
            #[inline(always)]
            |frame, stamp, payload| {
                frames += 1;
                match frame {
                    Frame::Packets(headers, _) => {
                        let is_ours = |pair: &Pair| {
                            pair.membership.as_ref().is_some_and(|membership| membership.peer == key)
                        };
                        let is_taken = headers.bth.opcode.code() == SEND_ONLY
                            && self.on_plain_frame(origin, &headers, stamp, payload, is_ours, now);
                        if !is_taken && !self.on_frame(origin, &headers, stamp, payload, is_ours, now) {
                            self.channels.bounce(headers.bth.dest_qp);
                        }
                    }
                    Frame::Closed(qpn) => self.on_closed(key, qpn, now),
                }
            },
        );
        self.channels.pool = pool;
        let is_whole = self.channels.send_bounces(&mut channel) && outcome.is_ok();

        let peer = &mut self.peers.table[key as usize];
        self.channels.grant.on_arrival(&mut peer.counted_in, batch.len(), now);
        // An ACK may have opened the window, or ended a farewell's wait.
        if channel.is_due(now) || peer.has_waiting() || peer.members == 0 {
            self.channels.list(key, peer);
        }
        self.timers.fire_by(TABLE_LEN + key, channel.deadline(), now);
        peer.channel = Some(channel);
        if !is_whole {
            self.counters.dropped_malformed += 1;
            self.reopen(key, now);
        }
        frames
    }

    /// The short way for a frame that is a whole SEND. Returns false if it is for [`Self::on_frame`] after all.
    #[inline(always)]
    pub(super) fn on_plain_frame(
        &mut self,
        origin: &Origin,
        headers: &Headers,
        stamp: Stamp,
        payload: impl Bytes,
        is_connected_there: impl FnOnce(&Pair) -> bool,
        now: Instant,
    ) -> bool {
        let index = numbering::index_of(headers.bth.dest_qp);
        let slot = self.pairs[index as usize].as_deref_mut();
        let Some((pair, arrival)) = admit(slot, headers, stamp, payload.length(), is_connected_there) else {
            return false;
        };
        let io = Incoming { payload, origin, local: &self.settings.local, packet_len: 0 };
        let mut host = Context { ends: &mut pair.ends, resources: &mut self.resources, io };
        if !pair.transport.receive_plain(&mut host, arrival, now) {
            return false;
        }
        self.timers.fire_by(index, pair.transport.ack_deadline(), now);
        if !replace(&mut pair.listed.owing, true) {
            self.owing.push(index);
        }
        if !pair.transport.has_reported_receives() && !replace(&mut pair.listed.stalled, true) {
            self.stalled.push_back(index);
        }
        true
    }

    /// Returns false if it is a request that its queue pair does not take, which the peer must be told.
    #[inline(always)]
    pub(super) fn on_frame(
        &mut self,
        origin: &Origin,
        headers: &Headers,
        stamp: Stamp,
        payload: impl Bytes,
        is_connected_there: impl FnOnce(&Pair) -> bool,
        now: Instant,
    ) -> bool {
        let index = numbering::index_of(headers.bth.dest_qp);
        if self.receiving != Some(index) {
            self.end_burst(now);
        }
        let slot = self.pairs[index as usize].as_deref_mut();
        let Some((pair, arrival)) = admit(slot, headers, stamp, payload.length(), is_connected_there) else {
            self.counters.dropped_unknown_qp += 1;
            return headers.bth.opcode.is_response();
        };
        let was_working = pair.transport.state() != QpState::Error;
        let io = Incoming { payload, origin, local: &self.settings.local, packet_len: 0 };
        pair.transport.receive(
            &mut Context { ends: &mut pair.ends, resources: &mut self.resources, io },
            arrival,
            now,
        );
        self.receiving = Some(index);
        was_working || headers.bth.opcode.is_response()
    }

    /// The peer's queue pair `qpn` takes no requests.
    #[cold]
    pub(super) fn on_closed(&mut self, key: u32, qpn: u32, now: Instant) {
        self.end_burst(now);
        let mut cursor = (qpn, 0);
        while let Some((_, index)) = self.peers.next_member(key, &mut cursor).filter(|member| member.0 == qpn)
        {
            self.on_ignored(index, now);
        }
    }

    pub(super) fn on_ignored(&mut self, index: u32, now: Instant) {
        if let Some(pair) = self.pairs[index as usize].as_deref_mut() {
            let mut host = Context { ends: &mut pair.ends, resources: &mut self.resources, io: () };
            pair.transport.on_ignored(&mut host, now);
            self.settle(index, now);
        }
    }
}

/// The queue pair in `slot` and what a frame brings it, if the frame is for it and comes from its peer.
#[inline(always)]
fn admit<'p, 'h>(
    slot: Option<&'p mut Pair>,
    headers: &'h Headers,
    stamp: Stamp,
    payload_len: usize,
    is_connected_there: impl FnOnce(&Pair) -> bool,
) -> Option<(&'p mut Pair, Arrival<'h>)> {
    let pair =
        slot.filter(|pair| pair.takes_frames(headers.bth.dest_qp, stamp) && is_connected_there(pair))?;
    let payload_len = payload_len as u32;
    Some((pair, Arrival { headers, payload_len, packets: stamp.packets_in(payload_len), congested: false }))
}

/// The headers are copied before they are read, because a peer can change a shared ring at any time.
#[inline(always)]
fn parse(packet: Span<'_>) -> Option<(Headers, usize)> {
    let bth = packet.first_words::<{ BTH_LEN / 4 }>()?;
    if Opcode::new(bth[0][0])?.headers_len() == BTH_LEN {
        return Headers::parse(bth.as_flattened(), packet.len()).ok();
    }
    Headers::parse(packet.copy_start(&mut [0; MAX_HEADERS_LEN]), packet.len()).ok()
}

/// NICs send from any port, to spread flows over paths. Only an adverb device on a later port sends from its own.
#[inline]
fn comes_from(peer: &SocketAddr, source: &SocketAddr) -> bool {
    let same_host = match (peer, source) {
        (SocketAddr::V4(peer), SocketAddr::V4(source)) => peer.ip() == source.ip(),
        (SocketAddr::V6(peer), SocketAddr::V6(source)) => peer.ip() == source.ip(),
        _ => false,
    };
    same_host && (peer.port() == ROCE_PORT || peer.port() == source.port())
}
