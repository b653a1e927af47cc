//! Puts the pieces of a byte stream back in order: TCP's segments, or a channel's datagrams.

use std::collections::BTreeMap;

use super::layers::Bytes;

/// Bytes that wait behind holes, in all streams that share a budget. Beyond that, a hole is taken to be for good.
const MAX_HELD: usize = 32 << 20;
/// What a waiting piece costs beside its bytes.
const HELD_OVERHEAD: usize = 128;

/// What several streams hold together.
#[derive(Default)]
pub struct Budget(usize);

/// A stream whose pieces each come with a `Note`. Positions are unwrapped 32-bit offsets.
///
/// `deliver` gets each byte once and in order. A hole that is given up comes as a piece with nothing captured.
pub struct Reassembly<Note> {
    next: Option<i64>,
    /// Pieces beyond a hole: their captured bytes and their length.
    held: BTreeMap<i64, (Vec<u8>, usize, Note)>,
}

impl<Note> Default for Reassembly<Note> {
    fn default() -> Self {
        Self { next: None, held: BTreeMap::new() }
    }
}

impl<Note: Copy> Reassembly<Note> {
    /// The position of the next byte to deliver, once the stream has begun.
    pub fn next(&self) -> Option<i64> {
        self.next
    }

    /// Begins at `position`, unless it has begun.
    pub fn begin(&mut self, position: i64) {
        self.next.get_or_insert(position);
    }

    /// The position with this offset that is nearest to the next byte.
    pub fn position(&self, offset: u32) -> Option<i64> {
        self.next.map(|next| next + i64::from(offset.wrapping_sub(next as u32) as i32))
    }

    pub fn holds(&self, start: i64) -> bool {
        self.held.contains_key(&start)
    }

    pub fn add(
        &mut self,
        start: i64,
        (bytes, note): (Bytes<'_>, Note),
        budget: &mut Budget,
        deliver: &mut impl FnMut(Bytes<'_>, Note),
    ) {
        if start <= *self.next.get_or_insert(start) {
            self.deliver(start, bytes, note, deliver);
        } else if self.held.get(&start).is_none_or(|&(_, length, _)| length < bytes.length) {
            budget.0 += bytes.captured.len() + HELD_OVERHEAD;
            let shorter = self.held.insert(start, (bytes.captured.to_vec(), bytes.length, note));
            budget.0 -= shorter.map_or(0, |(captured, ..)| captured.len() + HELD_OVERHEAD);
        }
        self.release(if budget.0 > MAX_HELD { i64::MAX } else { i64::MIN }, budget, deliver);
    }

    /// Delivers the pieces whose turn has come, and gives up on holes that end before `limit`.
    pub fn release(&mut self, limit: i64, budget: &mut Budget, deliver: &mut impl FnMut(Bytes<'_>, Note)) {
        while let Some(first) =
            self.held.first_entry().filter(|first| Some(*first.key()) <= self.next.max(Some(limit)))
        {
            let (start, (captured, length, note)) = first.remove_entry();
            budget.0 -= captured.len() + HELD_OVERHEAD;
            self.deliver(start, Bytes { captured: &captured, length }, note, deliver);
        }
    }

    fn deliver(
        &mut self,
        start: i64,
        bytes: Bytes<'_>,
        note: Note,
        deliver: &mut impl FnMut(Bytes<'_>, Note),
    ) {
        let next = self.next.unwrap_or(start);
        let hole = Bytes { captured: &[], length: (start - next).max(0) as usize };
        let pieces = [Some(hole), bytes.skip((next - start).max(0) as usize)].into_iter().flatten();
        pieces.filter(|piece| piece.length > 0).for_each(|piece| deliver(piece, note));
        self.next = Some(next.max(start + bytes.length as i64));
    }
}
