//! The transport's host: it turns the places that the transport names into rings, regions and the link.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;

use super::pair::{Ends, Path, ReceiveSource};
use super::resources::Resources;
use super::slots::{SGE_LEN, read_list};
use crate::link::{Link, Origin};
use crate::memory::{Reach, Regions, Span};
use crate::transport::host::{Denied, Inbound, Outbound, Queues, Receive, Sink, Source, Unsent, Work};
use crate::types::{Access, Completion, Event, EventKind, SendFlags};
use crate::wire::{GRH_LEN, Headers, Opcode, Reth, ip};

/// DSCP 48, as NICs use, so that a notification does not queue behind the congestion that it reports.
const CNP_TRAFFIC_CLASS: u8 = 48 << 2 | ip::ECN_CAPABLE;

/// One queue pair's surroundings. `io` is the packet being received, the link, or nothing.
pub struct Context<'a, Io> {
    pub ends: &'a mut Ends,
    pub resources: &'a mut Resources,
    pub io: Io,
}

pub struct Incoming<'a> {
    pub payload: Span<'a>,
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
    fn retire_work(&mut self, completion: Option<&Completion>) -> bool {
        let Some(completion) = completion else { return self.ends.pop_send() };
        // The slot is freed first, since a program that sees the completion may post at once.
        let queue = &mut self.resources.completion_queues[self.ends.send_cq];
        queue.has_room() && self.ends.pop_send() && queue.push(completion, false)
    }

    #[inline(always)]
    fn take_receive(&mut self) -> Option<Receive> {
        let queue = match &mut self.ends.receives {
            ReceiveSource::Own(queue) => queue,
            ReceiveSource::Shared(key) => &mut self.resources.receive_queues[*key],
        };
        let (&posted, tail) = queue.ring.get(queue.ring.head())?;
        let taken = &mut self.ends.taken;
        match (taken.tail.as_chunks_mut::<SGE_LEN>().0, tail.as_chunks().0) {
            ([to], [from]) => *to = *from,
            (to, from) => to.copy_from_slice(from),
        }
        (taken.sge_count, taken.domain) = (posted.sge_count, queue.domain);
        queue.ring.pop();
        if queue.limit != 0 && queue.ring.available() < queue.limit {
            queue.limit = 0;
            self.resources.events.push(Event { kind: EventKind::SRQ_LIMIT, qpn: 0, context: queue.context });
        }
        Some(posted.receive)
    }

    #[inline(always)]
    fn complete_receive(&mut self, completion: &Completion, solicited: bool) -> bool {
        self.resources.completion_queues[self.ends.recv_cq].push(completion, solicited)
    }

    fn raise(&mut self, kind: EventKind) {
        self.resources.events.push(Event { kind, qpn: self.ends.qpn, context: self.ends.context });
    }
}

impl<Io> Context<'_, Io> {
    #[inline]
    fn reach(&self, range: &Reth) -> Reach {
        Reach { domain: self.ends.domain, key: range.rkey, address: range.address, length: range.length }
    }

    #[inline(always)]
    fn store(&mut self, sink: Sink, bytes: Span<'_>) -> Result<(), Denied> {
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
                let reach = self.reach(&Reth { address, rkey, length: bytes.len() as u32 });
                let target = regions.writable(reach, Access::REMOTE_WRITE).ok_or(Denied)?;
                if ends {
                    target.fill_in_order(bytes)
                } else {
                    target.fill_from(bytes)
                };
                return Ok(());
            }
        };
        match list
            .only_entry()
            .filter(|entry| bytes.len() > 0 && offset as usize + bytes.len() <= entry.length as usize)
        {
            Some(entry) => {
                let target = regions.writable(entry, Access::LOCAL_WRITE).ok_or(Denied)?;
                target.part(offset as usize, bytes.len()).fill_from(bytes);
                Ok(())
            }
            None => list.scatter(regions, offset as usize, bytes),
        }
    }
}

impl Inbound for Context<'_, Incoming<'_>> {
    #[inline]
    fn allows(&mut self, range: &Reth, access: Access) -> bool {
        self.resources.regions.readable(self.reach(range), access).is_some()
    }

    #[inline(always)]
    fn store_payload(&mut self, sink: Sink) -> Result<(), Denied> {
        self.store(sink, self.io.payload)
    }

    fn store_word(&mut self, sink: Sink, word: u64) -> Result<(), Denied> {
        self.store(sink, word.to_ne_bytes()[..].into())
    }

    fn store_grh(&mut self) -> Result<(), Denied> {
        let Origin { source, traffic_class, hop_limit } = *self.io.origin;
        let (headers, length) =
            ip::headers(source, *self.io.local, traffic_class, hop_limit, self.io.packet_len);
        // An IPv4 header goes in the last 20 bytes, as the RoCEv2 annex says.
        let (mut grh, ip_len) = ([0; GRH_LEN], length - ip::UDP_LEN);
        grh[GRH_LEN - ip_len..].copy_from_slice(&headers[..ip_len]);
        self.store(Sink::Receive { offset: 0 }, grh[..].into())
    }

    fn update_word(&mut self, range: &Reth, update: impl Fn(u64) -> Option<u64>) -> Result<u64, Denied> {
        let target = self.resources.regions.writable(self.reach(range), Access::REMOTE_ATOMIC);
        let word = target.and_then(|target| target.as_atomic()).ok_or(Denied)?;
        Ok(word
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, update)
            .unwrap_or_else(|unchanged| unchanged))
    }
}

impl<L: Link> Outbound for Context<'_, &mut L> {
    #[inline(always)]
    fn send(&mut self, headers: &Headers, source: Source) -> Result<(), Unsent> {
        let (regions, mut path) = (&self.resources.regions, self.ends.path.as_ref());
        let payload = match source {
            Source::Nothing | Source::Region(Reth { length: 0, .. }) => Payload::Whole(Span::from(&[][..])),
            Source::Region(range) => Payload::Whole(
                regions.readable(self.reach(&range), Access::REMOTE_READ).ok_or(Unsent::Denied)?,
            ),
            Source::Work { index, offset, length } => {
                if let Some(paths) = &mut self.ends.paths {
                    path = paths.get(index).map(|(path, _)| path);
                }
                let (posted, tail) = self.ends.sends.get(index).ok_or(Unsent::Denied)?;
                let (offset, length) = (offset as usize, length as usize);
                if posted.work.flags.contains(SendFlags::INLINE) {
                    Payload::Whole(tail[offset..][..length].into())
                } else {
                    let list = List { tail, count: posted.sge_count, domain: self.ends.domain };
                    list.payload(regions, offset, length).ok_or(Unsent::Denied)?
                }
            }
        };
        let Path { route, traffic_class } = path.ok_or(Unsent::Denied)?;
        let traffic_class =
            if headers.bth.opcode.code() == Opcode::CNP.code() { CNP_TRAFFIC_CLASS } else { *traffic_class };
        let length = payload.len();
        let packet_len = headers.packet_len(length);
        if self.io.send(
            route,
            traffic_class,
            packet_len,
            #[inline(always)]
            |packet| payload.copy_to(regions, headers.write(packet, length)),
        ) {
            Ok(())
        } else {
            Err(Unsent::Busy)
        }
    }
}

/// A scatter/gather list in a slot's tail.
#[derive(Clone, Copy)]
struct List<'a> {
    tail: &'a [u8],
    count: u32,
    domain: u64,
}

impl<'a> List<'a> {
    #[inline]
    fn entries(self) -> impl Iterator<Item = Reach> {
        read_list(self.tail, self.count).map(move |sge| Reach {
            domain: self.domain,
            key: sge.lkey,
            address: sge.address,
            length: sge.length,
        })
    }

    /// Nearly every list has one entry, and takes a short way.
    #[inline(always)]
    fn only_entry(self) -> Option<Reach> {
        Self { count: 1, ..self }.entries().next().filter(|_| self.count == 1)
    }

    #[inline(never)]
    fn scatter(self, regions: &Regions, offset: usize, bytes: Span<'_>) -> Result<(), Denied> {
        self.visit(offset, bytes.len(), |reach, within, at, length| {
            let target = regions.writable(reach, Access::LOCAL_WRITE)?;
            target.part(within, length).fill_from(bytes.part(at, length));
            Some(())
        })
    }

    /// The list must be readable.
    #[inline(never)]
    fn gather(self, regions: &Regions, offset: usize, to: &mut [u8]) {
        let copied = self.visit(offset, to.len(), |entry, within, at, part| {
            regions.readable(entry, Access::empty())?.part(within, part).copy_to(&mut to[at..][..part]);
            Some(())
        });
        debug_assert!(copied.is_ok());
    }

    #[inline(never)]
    fn is_readable(self, regions: &Regions) -> bool {
        self.entries().all(|entry| entry.length == 0 || regions.readable(entry, Access::empty()).is_some())
    }

    /// Calls `each(entry, offset in the entry, offset in the range, length)` for the entries that cover a range.
    #[inline]
    fn visit(
        self,
        mut skip: usize,
        length: usize,
        mut each: impl FnMut(Reach, usize, usize, usize) -> Option<()>,
    ) -> Result<(), Denied> {
        let mut done = 0;
        for entry in self.entries() {
            let within = skip.min(entry.length as usize);
            let part = (entry.length as usize - within).min(length - done);
            if part > 0 {
                each(entry, within, done, part).ok_or(Denied)?;
            }
            (skip, done) = (skip - within, done + part);
        }
        if done == length { Ok(()) } else { Err(Denied) }
    }

    /// A range of the list, if all of the list is readable: a request with a bad entry sends nothing.
    #[inline(always)]
    fn payload(self, regions: &'a Regions, offset: usize, length: usize) -> Option<Payload<'a>> {
        match self.only_entry().filter(|_| length > 0) {
            Some(entry) => {
                Some(Payload::Whole(regions.readable(entry, Access::empty())?.part(offset, length)))
            }
            None => self.is_readable(regions).then_some(Payload::Scattered { list: self, offset, length }),
        }
    }
}

/// A packet's payload, already checked.
enum Payload<'a> {
    Whole(Span<'a>),
    Scattered { list: List<'a>, offset: usize, length: usize },
}

impl Payload<'_> {
    #[inline]
    fn len(&self) -> usize {
        match *self {
            Self::Whole(span) => span.len(),
            Self::Scattered { length, .. } => length,
        }
    }

    #[inline(always)]
    fn copy_to(&self, regions: &Regions, to: &mut [u8]) {
        match *self {
            Self::Whole(span) => span.copy_to(to),
            Self::Scattered { list, offset, .. } => list.gather(regions, offset, to),
        }
    }
}
