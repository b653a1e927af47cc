//! Taking completions from a ring, without those of queue pairs that have been destroyed.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;

use crate::queue::Consumer;
use crate::types::Completion;

/// The ring is rewritten once it holds no more than this many entries for each queue pair to be discarded, so that
/// destroying many takes time in proportion to their number.
const ENTRIES_PER_DISCARD: usize = 256;

pub struct Reader {
    pub ring: Consumer<Completion>,
    /// For each destroyed queue pair, the index in the ring at which its entries end. Its number may come again.
    discards: BTreeMap<u32, u32>,
    /// Entries from the head on that may be such.
    suspects: u32,
}

impl Reader {
    pub fn new(ring: Consumer<Completion>) -> Self {
        Self { ring, discards: BTreeMap::new(), suspects: 0 }
    }

    /// Moves completions into the start of `out`, and returns how many.
    #[inline(always)]
    pub fn pop_into(&mut self, out: &mut [MaybeUninit<Completion>]) -> usize {
        if self.suspects == 0 { self.ring.pop_into(out) } else { self.sift_into(out) }
    }

    #[cold]
    fn sift_into(&mut self, out: &mut [MaybeUninit<Completion>]) -> usize {
        out.iter_mut().map_while(|slot| self.pop().map(|completion| slot.write(completion))).count()
    }

    fn pop(&mut self) -> Option<Completion> {
        while self.suspects > 0 {
            let (index, completion) = (self.ring.head(), self.ring.pop()?);
            self.suspects -= 1;
            if self.discards.get(&completion.qpn).is_none_or(|end| index.wrapping_sub(*end) as i32 >= 0) {
                return Some(completion);
            }
        }
        self.ring.pop()
    }

    /// Hides what the ring holds for `qpn`. Returns whether it is time to free the room that hidden entries take.
    pub fn discard(&mut self, qpn: u32) -> bool {
        if self.suspects == 0 {
            self.discards.clear();
        }
        self.suspects = self.ring.available();
        self.discards.insert(qpn, self.ring.head().wrapping_add(self.suspects));
        self.suspects as usize <= self.discards.len() * ENTRIES_PER_DISCARD
    }

    pub fn take_all(&mut self) -> Vec<Completion> {
        std::iter::from_fn(|| self.pop()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_came_before_the_discard_is_hidden() {
        let (mut producer, consumer) = crate::queue::ring(2048, 0).unwrap();
        let (mut reader, of) =
            (Reader::new(consumer), |id: u64| Completion { id, qpn: id as u32 % 2, ..Completion::default() });
        (0..1000).for_each(|id| assert!(producer.push(of(id))));
        assert!(!reader.discard(1));
        assert!(producer.push(of(1001)));
        assert!(!reader.discard(7));
        assert_eq!(reader.take_all(), (0..1000).step_by(2).chain([1001]).map(of).collect::<Vec<_>>());
    }
}
