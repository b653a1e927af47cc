//! Whether the progress thread looks for another request before it sleeps.
//!
//! Waking costs as much as two round trips, so a peer that READs one word after another is best served awake. But the
//! next request may depend on our own program, which may need this core. So each look in vain doubles the number of
//! occasions that are let pass.

use crate::time::{Instant, Interval};

/// A round trip on a LAN, and the peer's time to turn it round.
const WINDOW: Interval = Interval::micros(30);
/// With this, looking in vain costs 0.1 µs a request.
const MOST_SKIPS: u32 = 256;

#[derive(Default)]
pub struct Linger {
    /// When the current look ends.
    until: Option<Instant>,
    /// A request has come since the thread last slept.
    has_served: bool,
    skips: u32,
    skips_left: u32,
}

impl Linger {
    pub fn on_arrival(&mut self) {
        if self.until.take().is_some() {
            self.skips = 0;
        }
        self.has_served = true;
    }

    /// After a round that found nothing.
    pub fn stays_awake(&mut self, now: Instant) -> bool {
        if self.until.take_if(|until| *until <= now).is_some() {
            self.skips = (2 * self.skips + 1).min(MOST_SKIPS);
            self.skips_left = self.skips;
        }
        if std::mem::take(&mut self.has_served) {
            self.until = (self.skips_left == 0).then_some(now + WINDOW);
            self.skips_left = self.skips_left.saturating_sub(1);
        }
        self.until.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The microseconds spent awake between `count` requests that are `gap` apart.
    fn awake(linger: &mut Linger, now: &mut Instant, count: u32, gap: u32) -> u32 {
        let mut total = 0;
        for _ in 0..count {
            linger.on_arrival();
            total +=
                (0..gap).take_while(|&at| linger.stays_awake(*now + Interval::micros(at.into()))).count();
            *now += Interval::micros(gap.into());
        }
        total as u32
    }

    #[test]
    fn the_thread_stays_awake_only_while_that_finds_requests() {
        let (mut linger, mut now) = (Linger::default(), Instant::ZERO);
        assert_eq!(awake(&mut linger, &mut now, 1000, 10), 10_000);
        assert_eq!(awake(&mut linger, &mut now, 1000, 100), 10 * 30);
        awake(&mut linger, &mut now, MOST_SKIPS, 10);
        assert_eq!(awake(&mut linger, &mut now, 1000, 10), 10_000);
    }
}
