//! The transport's host: it turns the places that the transport names into rings, regions and the link.

use core::net::SocketAddr;

use super::lists::{Bytes, List, Payload};
use super::pair::{Path, QueueEnds};
use super::resources::{Receives, Resources};
use super::slots::{PostedSend, SGE_LEN, read_list};
use crate::channel::{Pool, Sender};
use crate::link::{Link, Origin};
use crate::memory::{AccessCheck, Fault, Regions, Span, prefetch};
use crate::queue::Consumer;
use crate::transport::host::{Denied, Inbound, Outbound, Queues, Receive, Sink, Source, Unsent, Work};
use crate::types::{Access, Binding, Completion, Event, EventKind, SendFlags};
use crate::wire::channel::{Frame, MAX_FRAME_PAYLOAD, Stamp};
use crate::wire::{GRH_LEN, Headers, Opcode, Reth, ip};

/// Of the next receive. Past a page, the processor has seen that the copy goes on.
const WARM_BYTES: usize = 4096;
const BTH_DEST_QP: core::ops::Range<usize> = 5..8;
/// DSCP 48, as NICs use, so that a notification does not queue behind the congestion that it reports.
const CNP_TRAFFIC_CLASS: u8 = 48 << 2 | ip::ECN_CAPABLE;

/// One queue pair's surroundings. `io` is the packet being received, the link, a stream, a ring, or nothing.
pub struct Context<'a, Io> {
    pub ends: &'a mut QueueEnds,
    pub resources: &'a mut Resources,
    pub io: Io,
}

/// A channel's stream, during one turn.
pub struct Stream<'a> {
    pub sender: &'a mut Sender,
    pub pool: &'a mut Pool,
    pub stamp: Stamp,
    /// Bytes that the turn may still add. Its last frame may pass them by less than a path MTU.
    pub room: usize,
    /// The pool ran dry.
    pub is_broken: bool,
}

/// A ring in shared memory, during one turn.
pub struct Ring<'a, L> {
    pub link: &'a mut L,
    pub stamp: Stamp,
    /// Bytes that the turn may still add.
    pub room: usize,
    pub is_full: bool,
}

pub struct Incoming<'a, B> {
    pub payload: B,
    pub origin: &'a Origin,
    pub local: &'a SocketAddr,
    pub packet_len: usize,
}

impl<Io> Queues for Context<'_, Io> {
    #[inline(always)]
    fn work(&mut self, index: u32) -> Option<Work> {
        self.ends.sends.get(index).map(|(posted, _)| posted.work)
    }

    #[inline(always)]
    fn last_work(&mut self, index: u32) -> Option<Work> {
        let sends = &mut self.ends.sends;
        (index.wrapping_sub(sends.head()).wrapping_add(1) == sends.available()).then(|| self.work(index))?
    }

    #[inline(always)]
    fn retire_unsignaled(&mut self, end: u32) -> u32 {
        let sends = &mut self.ends.sends;
        let (head, mut index) = (sends.head(), sends.head());
        while index != end
            && sends.get(index).is_some_and(|(posted, _)| !posted.work.flags.contains(SendFlags::SIGNALED))
        {
            index = index.wrapping_add(1);
        }
        self.ends.free_sends(index.wrapping_sub(head));
        index
    }

    #[inline(always)]
    fn retire_work(&mut self, completion: &Completion) -> bool {
        // The slot is freed first, since a program that sees the completion may post at once.
        if !self.resources.completion_queues[self.ends.send_cq].has_room() {
            return false;
        }
        self.ends.free_sends(1);
        self.resources.complete(self.ends.send_cq, completion, false)
    }

    #[inline(always)]
    fn take_receive(&mut self) -> Option<Receive> {
        let queue = self.ends.receives.queue(&mut self.resources.receive_queues);
        let (&posted, tail) = queue.ring.get(queue.ring.head())?;
        let taken = &mut self.ends.taken;
        match (taken.tail.as_chunks_mut::<SGE_LEN>().0, tail.as_chunks().0) {
            ([to], [from]) => *to = *from,
            (to, from) => to.copy_from_slice(from),
        }
        (taken.sge_count, taken.domain) = (posted.sge_count, queue.domain);
        queue.ring.pop();
        queue.check_limit(&mut self.resources.events);
        Some(posted.receive)
    }

    #[inline(always)]
    fn complete_receive(&mut self, completion: &Completion, solicited: bool) -> bool {
        self.resources.complete(self.ends.recv_cq, completion, solicited)
    }

    fn bind_window(&mut self, key: u32, binding: &Binding) -> Result<(), Denied> {
        self.resources.regions.bind(key, binding, self.ends.domain, self.ends.qpn).ok_or(Denied)
    }

    fn invalidate(&mut self, key: u32, for_peer: bool) -> Result<(), Denied> {
        self.resources
            .regions
            .invalidate(key, self.ends.domain, for_peer.then_some(self.ends.qpn))
            .ok_or(Denied)
    }

    fn raise(&mut self, kind: EventKind) {
        self.resources.events.push(Event { kind, qpn: self.ends.qpn, context: self.ends.context });
    }
}

impl<Io> Context<'_, Io> {
    #[inline]
    fn reach(&self, range: &Reth) -> AccessCheck {
        AccessCheck {
            domain: self.ends.domain,
            qpn: self.ends.qpn,
            key: range.rkey,
            address: range.address,
            length: range.length,
        }
    }

    #[inline(always)]
    fn store(&mut self, sink: Sink, bytes: impl Bytes) -> Result<(), Denied> {
        let regions = &self.resources.regions;
        let (list, offset) = match sink {
            Sink::Receive { offset } => {
                let taken = &self.ends.taken;
                (List { tail: &taken.tail, count: taken.sge_count, domain: taken.domain }, offset)
            }
            Sink::Work { index, offset } => {
                let (posted, tail) = self.ends.sends.get(index).ok_or(Denied)?;
                (List { tail, count: posted.sge_count, domain: self.ends.domain }, offset)
            }
            Sink::Region { address, rkey, ends } => {
                let reach = self.reach(&Reth { address, rkey, length: bytes.length() as u32 });
                let target = regions.writable(reach, Access::REMOTE_WRITE).ok_or(Denied)?;
                let copied = if ends { bytes.copy_in_order(target) } else { bytes.copy_into(target) };
                return copied.map_err(|Fault| Denied);
            }
        };
        match list
            .only_entry()
            .filter(|entry| bytes.length() > 0 && offset as usize + bytes.length() <= entry.length as usize)
        {
            Some(entry) => {
                let target = regions.writable(entry, Access::LOCAL_WRITE).ok_or(Denied)?;
                bytes.copy_into(target.part(offset as usize, bytes.length())).map_err(|Fault| Denied)
            }
            None => list.scatter(regions, offset as usize, bytes),
        }
    }
}

impl<B: Bytes> Inbound for Context<'_, Incoming<'_, B>> {
    #[inline]
    fn allows(&mut self, range: &Reth, access: Access) -> bool {
        self.resources.regions.readable(self.reach(range), access).is_some()
    }

    #[inline(always)]
    fn fill_next_receive(&mut self) -> Option<Receive> {
        let Resources { regions, receive_queues, events, .. } = &mut *self.resources;
        let (queue, payload) = (self.ends.receives.queue(receive_queues), self.io.payload);
        let domain = queue.domain;
        let receive = queue.ring.pop_with(
            #[inline(always)]
            |posted, tail| {
                let entry = List { tail, count: posted.sge_count, domain }.only_entry();
                let entry = entry.filter(|entry| payload.length() <= entry.length as usize)?;
                payload.copy_into(regions.writable(entry, Access::LOCAL_WRITE)?).ok()?;
                Some(posted.receive)
            },
        )?;
        queue.check_limit(events);
        warm_next(queue, payload.length());
        Some(receive)
    }

    #[inline(always)]
    fn store_payload(&mut self, sink: Sink) -> Result<(), Denied> {
        let outcome = self.store(sink, self.io.payload);
        if matches!(sink, Sink::Receive { offset: 0 }) {
            warm_next(self.ends.receives.queue(&mut self.resources.receive_queues), self.io.payload.length());
        }
        outcome
    }

    fn store_word(&mut self, sink: Sink, word: u64) -> Result<(), Denied> {
        self.store(sink, Span::from(&word.to_ne_bytes()[..]))
    }

    fn store_grh(&mut self) -> Result<u8, Denied> {
        let Origin { source, destination, traffic_class, hop_limit, .. } = *self.io.origin;
        let local = SocketAddr::new(destination.unwrap_or(self.io.local.ip()), self.io.local.port());
        let (headers, length) = ip::headers(source, local, traffic_class, hop_limit, self.io.packet_len);
        // An IPv4 header goes in the last 20 bytes, as the RoCEv2 annex says.
        let (mut grh, ip_len) = ([0; GRH_LEN], length - ip::UDP_LEN);
        grh[GRH_LEN - ip_len..].copy_from_slice(&headers[..ip_len]);
        self.store(Sink::Receive { offset: 0 }, Span::from(&grh[..]))?;
        Ok(if source.is_ipv4() { 2 } else { 1 })
    }

    fn update_word(
        &mut self,
        range: &Reth,
        access: Access,
        update: impl Fn(u64) -> Option<u64>,
    ) -> Result<u64, Denied> {
        let target = self.resources.regions.writable(self.reach(range), access);
        target.ok_or(Denied)?.update_word(update).map_err(|Fault| Denied)
    }
}

/// Programs post thousands of receives and go round them, so the next one is seldom in any cache.
#[inline(always)]
fn warm_next(queue: &mut Receives, length: usize) {
    if let Some(next) = queue.ring.get(queue.ring.head()).and_then(|(_, tail)| read_list(tail, 1).next()) {
        for line in 0..=length.min(WARM_BYTES).div_ceil(64) {
            prefetch((next.address as usize).wrapping_add(64 * line), true);
        }
    }
}

/// The payload that `source` names, if all of it may be read.
#[inline(always)]
fn find_payload<'a>(
    sends: &'a mut Consumer<PostedSend>,
    regions: &'a Regions,
    (domain, qpn): (u64, u32),
    source: Source,
) -> Option<Payload<'a>> {
    match source {
        Source::Nothing | Source::Region(Reth { length: 0, .. }) => Some(Payload::Whole([][..].into())),
        Source::Region(Reth { address, rkey: key, length }) => regions
            .readable(AccessCheck { domain, qpn, key, address, length }, Access::REMOTE_READ)
            .map(Payload::Whole),
        Source::Work { index, offset, length } => {
            let ((posted, tail), offset, length) = (sends.get(index)?, offset as usize, length as usize);
            if posted.work.flags.contains(SendFlags::INLINE) {
                return Some(Payload::Whole(tail[offset..][..length].into()));
            }
            List { tail, count: posted.sge_count, domain }.payload(regions, offset, length)
        }
    }
}

impl<L: Link> Outbound for Context<'_, &mut L> {
    #[inline(always)]
    fn send(&mut self, headers: &Headers, source: Source) -> Result<(), Unsent> {
        let (regions, ends) = (&self.resources.regions, &mut *self.ends);
        let path = match (&mut ends.paths, source) {
            (Some(paths), Source::Work { index, .. }) => paths.get(index).map(|(path, _)| path),
            _ => ends.path.as_ref(),
        };
        let Path { route, traffic_class } = path.ok_or(Unsent::Denied)?;
        let payload =
            find_payload(&mut ends.sends, regions, (ends.domain, ends.qpn), source).ok_or(Unsent::Denied)?;
        let traffic_class =
            if headers.bth.opcode.code() == Opcode::CNP.code() { CNP_TRAFFIC_CLASS } else { *traffic_class };
        let (length, mut outcome) = (payload.len(), Ok(()));
        let is_sent = self.io.send(
            route,
            traffic_class,
            headers.packet_len(length),
            #[inline(always)]
            |packet| {
                if payload.copy_to(regions, 0, headers.write(packet, length)).is_err() {
                    // A link cannot take a packet back, so it is spoilt, as a NIC would. No queue pair has number 0.
                    packet.fill(0);
                    outcome = Err(Unsent::Denied);
                }
            },
        );
        if is_sent { outcome } else { Err(Unsent::Busy) }
    }
}

impl Outbound for Context<'_, Stream<'_>> {
    const FRAMED: bool = true;
    const SHARES_DATAGRAMS: bool = true;

    #[inline(always)]
    fn payload_limit(&self, mtu: u32) -> u32 {
        (self.io.room.min(MAX_FRAME_PAYLOAD) as u32 + mtu - 1).max(mtu) & !(mtu - 1)
    }

    #[inline(always)]
    fn send(&mut self, headers: &Headers, source: Source) -> Result<(), Unsent> {
        let (regions, stream) = (&self.resources.regions, &mut self.io);
        // An ACK ends every turn, and must not wait for the next.
        if stream.room == 0 && headers.bth.opcode.code() != Opcode::ACKNOWLEDGE.code() {
            return Err(Unsent::Busy);
        }
        let payload = find_payload(&mut self.ends.sends, regions, (self.ends.domain, self.ends.qpn), source)
            .ok_or(Unsent::Denied)?;
        let mut copied = Ok(());
        let appended = stream.sender.append(
            stream.pool,
            &Frame::Packets(*headers, payload.len()),
            Some(stream.stamp),
            #[inline(always)]
            |skip, to| copied = copied.and(payload.copy_to(regions, skip, to)),
        );
        if let (Some(length), Err(Denied)) = (appended, copied) {
            stream.sender.take_back(length);
            return Err(Unsent::Denied);
        }
        stream.is_broken |= appended.is_none();
        stream.room = stream.room.saturating_sub(appended.ok_or(Unsent::Busy)?);
        Ok(())
    }
}

impl<L: Link> Outbound for Context<'_, Ring<'_, L>> {
    const FRAMED: bool = true;

    #[inline(always)]
    fn payload_limit(&self, _: u32) -> u32 {
        MAX_FRAME_PAYLOAD as u32
    }

    #[inline(always)]
    fn send(&mut self, headers: &Headers, source: Source) -> Result<(), Unsent> {
        let (regions, ends, ring) = (&self.resources.regions, &mut *self.ends, &mut self.io);
        if ring.room == 0 && headers.bth.opcode.code() != Opcode::ACKNOWLEDGE.code() {
            return Err(Unsent::Busy);
        }
        let route = &ends.path.as_ref().ok_or(Unsent::Denied)?.route;
        let payload =
            find_payload(&mut ends.sends, regions, (ends.domain, ends.qpn), source).ok_or(Unsent::Denied)?;
        let (length, stamp) = (headers.bth.opcode.headers_len() + payload.len(), ring.stamp);
        let mut outcome = Ok(());
        let is_sent = ring.link.send_frame(
            route,
            length,
            #[inline(always)]
            |frame| {
                let headers_len = Frame::Packets(*headers, payload.len()).write(frame);
                stamp.write(headers, frame);
                if payload.len() > 0 && payload.copy_to(regions, 0, &mut frame[headers_len..]).is_err() {
                    spoil_frame(frame, headers_len);
                    outcome = Err(Unsent::Denied);
                }
            },
        );
        ring.is_full |= !is_sent;
        ring.room = ring.room.saturating_sub(if is_sent { length } else { 0 });
        if is_sent { outcome } else { Err(Unsent::Busy) }
    }
}

/// A ring cannot take a frame back, so it goes to queue pair 0, which does not exist.
#[cold]
fn spoil_frame(frame: &mut [u8], headers_len: usize) {
    frame[BTH_DEST_QP].fill(0);
    frame[headers_len..].fill(0);
}
