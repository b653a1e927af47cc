//! Queue pairs that wait for a turn, in order. Joining and leaving take constant time, and never allocate.

use alloc::boxed::Box;
use alloc::vec;

use super::numbering::TABLE_LEN;

/// No queue pair has this index.
const END: u16 = 0;

/// For each queue pair, its neighbours in the one line of some kind that it can be in.
pub struct Neighbours(Box<[[u16; 2]]>);

impl Default for Neighbours {
    fn default() -> Self {
        Self(vec![[END; 2]; TABLE_LEN as usize].into())
    }
}

#[derive(Default)]
pub struct Line {
    first: u16,
    last: u16,
}

impl Line {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first == END
    }

    #[inline]
    pub fn push(&mut self, Neighbours(neighbours): &mut Neighbours, index: u32) {
        neighbours[index as usize] = [self.last, END];
        match core::mem::replace(&mut self.last, index as u16) {
            END => self.first = index as u16,
            last => neighbours[usize::from(last)][1] = index as u16,
        }
    }

    pub fn push_front(&mut self, Neighbours(neighbours): &mut Neighbours, index: u32) {
        neighbours[index as usize] = [END, self.first];
        match core::mem::replace(&mut self.first, index as u16) {
            END => self.last = index as u16,
            first => neighbours[usize::from(first)][0] = index as u16,
        }
    }

    #[inline]
    pub fn pop(&mut self, neighbours: &mut Neighbours) -> Option<u32> {
        let first = (self.first != END).then_some(self.first.into())?;
        self.remove(neighbours, first);
        Some(first)
    }

    /// `index` must be in this line.
    #[inline]
    pub fn remove(&mut self, Neighbours(neighbours): &mut Neighbours, index: u32) {
        let [before, after] = neighbours[index as usize];
        *if before == END { &mut self.first } else { &mut neighbours[usize::from(before)][1] } = after;
        *if after == END { &mut self.last } else { &mut neighbours[usize::from(after)][0] } = before;
    }
}
