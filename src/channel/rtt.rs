//! The round trip of a path, estimated as in RFC 9002, section 5.

use crate::time::Interval;

/// A handshake that took longer has waited for a process, and says nothing of when to probe.
const LONGEST_GUESS: Interval = Interval::millis(100);

#[derive(Clone, Copy, Debug, Default)]
pub struct Rtt {
    /// The path with empty queues.
    pub least: Interval,
    pub smoothed: Interval,
    variation: Interval,
    is_measured: bool,
}

impl Rtt {
    /// A handshake may be the only round trip that is ever seen without a queue.
    pub fn after(handshake: Interval) -> Self {
        Self { least: handshake, smoothed: handshake.min(LONGEST_GUESS), ..Self::default() }
    }

    /// Takes a round trip, of which the peer says that it waited for `delay`. Returns it without that.
    #[inline]
    pub fn update(&mut self, whole: Interval, delay: Interval) -> Interval {
        if !core::mem::replace(&mut self.is_measured, true) {
            (self.smoothed, self.variation) = (whole, whole / 2);
        }
        // The delay is the peer's word, so it must not make the path look shorter than it was ever seen to be.
        self.least = self.least.min(whole);
        let sample = (whole - delay).max(self.least);
        let error = (self.smoothed - sample).max(sample - self.smoothed);
        self.variation = (self.variation * 3 + error) / 4;
        self.smoothed = (self.smoothed * 7 + sample) / 8;
        sample
    }

    /// A time that few round trips exceed.
    #[inline]
    pub fn upper(&self) -> Interval {
        self.smoothed + (self.variation * 4).max(self.smoothed / 8)
    }
}
