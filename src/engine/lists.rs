//! Payloads on their way between packets and scatter/gather lists.

use super::slots::read_list;
use crate::channel::Pieces;
use crate::memory::{AccessCheck, Fault, RegionSpan, Regions, Span, SpanMut};
use crate::transport::host::Denied;
use crate::types::Access;

/// A payload that has arrived: in one span, or in the pieces that a channel cut it into.
pub trait Bytes: Copy {
    fn length(self) -> usize;
    /// Panics if the part is not inside.
    fn slice(self, offset: usize, length: usize) -> Self;
    fn copy_into(self, target: SpanMut<'_>) -> Result<(), Fault>;
    /// As [`SpanMut::fill_in_order`].
    fn copy_in_order(self, target: SpanMut<'_>) -> Result<(), Fault>;
}

impl Bytes for Span<'_> {
    #[inline(always)]
    fn length(self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn slice(self, offset: usize, length: usize) -> Self {
        self.part(offset, length)
    }

    #[inline(always)]
    fn copy_into(self, target: SpanMut<'_>) -> Result<(), Fault> {
        target.fill_from(self)
    }

    #[inline(always)]
    fn copy_in_order(self, target: SpanMut<'_>) -> Result<(), Fault> {
        target.fill_in_order(self)
    }
}

impl Bytes for Pieces<'_> {
    #[inline(always)]
    fn length(self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn slice(self, offset: usize, length: usize) -> Self {
        self.part(offset, length)
    }

    #[inline(always)]
    fn copy_into(self, target: SpanMut<'_>) -> Result<(), Fault> {
        let mut outcome = Ok(());
        self.for_each(|at, piece| {
            outcome = outcome.and(target.part(at, piece.len()).fill_from(piece.into()))
        });
        outcome
    }

    /// The last word lands whole even if a datagram ends inside it.
    #[inline(always)]
    fn copy_in_order(self, target: SpanMut<'_>) -> Result<(), Fault> {
        let (mut word, body) = ([0; 8], self.len().saturating_sub(8));
        let last = self.part(body, self.len() - body).start(&mut word);
        self.part(0, body).copy_into(target)?;
        target.part(body, last.len()).fill_in_order(last.into())
    }
}

/// A scatter/gather list in a slot's tail.
#[derive(Clone, Copy)]
pub struct List<'a> {
    pub tail: &'a [u8],
    pub count: u32,
    pub domain: u64,
}

impl<'a> List<'a> {
    #[inline]
    fn entries(self) -> impl Iterator<Item = AccessCheck> {
        read_list(self.tail, self.count).map(move |sge| AccessCheck {
            qpn: 0,
            domain: self.domain,
            key: sge.lkey,
            address: sge.address,
            length: sge.length,
        })
    }

    /// Nearly every list has one entry, and takes a short way.
    #[inline(always)]
    pub fn only_entry(self) -> Option<AccessCheck> {
        Self { count: 1, ..self }.entries().next().filter(|_| self.count == 1)
    }

    #[inline(never)]
    pub fn scatter(self, regions: &Regions, offset: usize, bytes: impl Bytes) -> Result<(), Denied> {
        self.visit(offset, bytes.length(), |reach, within, at, length| {
            let target = regions.writable(reach, Access::LOCAL_WRITE)?;
            bytes.slice(at, length).copy_into(target.part(within, length)).ok()
        })
    }

    #[inline(never)]
    fn gather(self, regions: &Regions, offset: usize, to: &mut [u8]) -> Result<(), Denied> {
        self.visit(offset, to.len(), |entry, within, at, part| {
            regions.readable(entry, Access::empty())?.part(within, part).copy_to(&mut to[at..][..part]).ok()
        })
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
        mut each: impl FnMut(AccessCheck, usize, usize, usize) -> Option<()>,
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
    pub fn payload(self, regions: &'a Regions, offset: usize, length: usize) -> Option<Payload<'a>> {
        match self.only_entry().filter(|_| length > 0) {
            Some(entry) => {
                Some(Payload::Whole(regions.readable(entry, Access::empty())?.part(offset, length)))
            }
            None => self.is_readable(regions).then_some(Payload::Scattered { list: self, offset, length }),
        }
    }
}

/// A packet's payload, already checked.
pub enum Payload<'a> {
    Whole(RegionSpan<'a>),
    Scattered { list: List<'a>, offset: usize, length: usize },
}

impl Payload<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        match *self {
            Self::Whole(span) => span.len(),
            Self::Scattered { length, .. } => length,
        }
    }

    /// Fills `to` with the bytes from `skip` on. It fails if the program has unmapped them.
    #[inline(always)]
    pub fn copy_to(&self, regions: &Regions, skip: usize, to: &mut [u8]) -> Result<(), Denied> {
        match *self {
            Self::Whole(span) => span.part(skip, to.len()).copy_to(to).map_err(|Fault| Denied),
            Self::Scattered { list, offset, .. } => list.gather(regions, offset + skip, to),
        }
    }
}
