//! Memory for what is on its way. A device's channels share one pool, so that an idle channel holds none of it.

use alloc::vec::Vec;

use crate::error::{Error, Result};

/// Bytes in a page: about one frame.
pub const PAGE: usize = 16 * 1024;
/// 64 MiB of addresses. Only as many pages are ever touched as were in use at once.
const PAGES: usize = 4096;
/// A ring may always take this many pages while there are any: enough for a frame, wherever it starts.
const GUARANTEED: u16 = 3;
/// What rings beyond their guarantee must leave free.
const RESERVE: usize = PAGES / 4;

/// A page's place in the pool, from 1.
type PageId = u16;
const NO_PAGE: PageId = 0;

#[derive(Default)]
pub struct Pool {
    /// It grows within its capacity, and so never moves.
    bytes: Vec<u8>,
    /// The page that was freed last is still in the cache, and is taken first.
    free: Vec<PageId>,
}

impl Pool {
    /// Reserves the addresses, unless that has been done.
    pub fn reserve(&mut self) -> Result<()> {
        (self.free.try_reserve_exact(PAGES - self.free.len()))
            .and_then(|()| self.bytes.try_reserve_exact(PAGES * PAGE - self.bytes.len()))
            .map_err(|_| Error::out_of_memory("the 64 MiB of addresses that a device's channels share"))
    }

    #[inline]
    fn available(&self) -> usize {
        self.free.len() + PAGES - self.bytes.len() / PAGE
    }

    #[inline]
    fn take(&mut self) -> Option<PageId> {
        self.free.pop().or_else(|| self.touch())
    }

    #[cold]
    fn touch(&mut self) -> Option<PageId> {
        let length = self.bytes.len() + PAGE;
        (length <= self.bytes.capacity().min(PAGES * PAGE)).then(|| {
            self.bytes.resize(length, 0);
            (length / PAGE) as PageId
        })
    }
}

/// A window of up to `N` pages that slides along a stream. Bytes are named by their offset in the stream.
pub struct PagedRing<const N: usize> {
    pages: [PageId; N],
    held: u16,
}

impl<const N: usize> Default for PagedRing<N> {
    fn default() -> Self {
        Self { pages: [NO_PAGE; N], held: 0 }
    }
}

impl<const N: usize> PagedRing<N> {
    /// The most bytes between the oldest and the newest, wherever in a page the oldest is.
    pub const SPAN: u64 = ((N - 1) * PAGE) as u64;

    #[inline(always)]
    fn slot(offset: u64) -> usize {
        (offset / PAGE as u64) as usize % N
    }

    /// Whether it would stay within its share by growing. The more a ring holds the sooner it must stop, as in a
    /// switch's shared buffer, so that stopped peers cannot starve the others.
    #[inline]
    pub fn may_grow(&self, pool: &Pool) -> bool {
        pool.available() > if self.held < GUARANTEED { RESERVE / 8 } else { RESERVE + usize::from(self.held) }
    }

    /// The bytes from `offset` to the end of their page, which must have been written to.
    #[inline(always)]
    pub fn read<'p>(&self, pool: &'p Pool, offset: u64) -> &'p [u8] {
        let end = usize::from(self.pages[Self::slot(offset)]) * PAGE;
        &pool.bytes[end - PAGE + offset as usize % PAGE..end]
    }

    /// The same for writing. `None` if that takes a page, and there is none.
    #[inline(always)]
    pub fn place<'p>(&mut self, pool: &'p mut Pool, offset: u64) -> Option<&'p mut [u8]> {
        let page = &mut self.pages[Self::slot(offset)];
        if *page == NO_PAGE {
            (*page, self.held) = (pool.take()?, self.held + 1);
        }
        let end = usize::from(*page) * PAGE;
        Some(&mut pool.bytes[end - PAGE + offset as usize % PAGE..end])
    }

    /// Lets `fill(done, part)` write `length` bytes from `offset`. `None` if pages ran out.
    #[inline]
    pub fn write_with(
        &mut self,
        pool: &mut Pool,
        offset: u64,
        length: usize,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Option<()> {
        let mut done = 0;
        while done < length {
            let place = self.place(pool, offset + done as u64)?;
            let part = place.len().min(length - done);
            fill(done, &mut place[..part]);
            done += part;
        }
        Some(())
    }

    #[inline]
    pub fn write(&mut self, pool: &mut Pool, offset: u64, bytes: &[u8]) -> Option<()> {
        self.write_with(pool, offset, bytes.len(), |done, part| {
            part.copy_from_slice(&bytes[done..][..part.len()])
        })
    }

    #[inline(always)]
    pub fn copy_out(&self, pool: &Pool, mut offset: u64, mut to: &mut [u8]) {
        while !to.is_empty() {
            let from = self.read(pool, offset);
            let part;
            (part, to) = to.split_at_mut(from.len().min(to.len()));
            part.copy_from_slice(&from[..part.len()]);
            offset += part.len() as u64;
        }
    }

    /// The oldest byte has moved from `from` to `to`. With `is_empty` nothing lies beyond.
    #[inline]
    pub fn release(&mut self, pool: &mut Pool, from: u64, to: u64, is_empty: bool) {
        let mut page = from / PAGE as u64;
        while self.held > 0 && page < to / PAGE as u64 + u64::from(is_empty) {
            self.free(pool, page as usize % N);
            page += 1;
        }
    }

    pub fn clear(&mut self, pool: &mut Pool) {
        self.release(pool, 0, Self::SPAN, true);
    }

    #[inline]
    fn free(&mut self, pool: &mut Pool, slot: usize) {
        let page = core::mem::replace(&mut self.pages[slot], NO_PAGE);
        if page != NO_PAGE {
            pool.free.push(page);
            self.held -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_that_never_drain_leave_pages_for_a_newcomer() {
        let mut pool = Pool::default();
        pool.reserve().unwrap();
        let mut rings: Vec<PagedRing<512>> = (0..64).map(|_| PagedRing::default()).collect();
        for ring in &mut rings {
            for page in 0..511 {
                if ring.may_grow(&pool) {
                    ring.write(&mut pool, page * PAGE as u64, &[1]).unwrap();
                }
            }
        }
        assert_eq!((rings[0].held, rings[63].held), (511, GUARANTEED));
        rings.iter_mut().for_each(|ring| ring.clear(&mut pool));
        assert_eq!(pool.available(), PAGES);
    }
}
