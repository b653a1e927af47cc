//! Which polls do without the clock.
//!
//! Reading it takes longer than looking at a ring. While polls come fast, most use the last reading, and so leave the
//! timers alone. A time that is too early only sends ACKs sooner, and calls the progress thread if polls have stopped.

use crate::time::{Instant, Interval};

/// With this many between readings, the clock costs a poll under a nanosecond.
const MOST: u8 = 31;
/// A reading may grow this share of the reply time old.
const SHARE_OF_REPLY_TIME: u64 = 8;

pub struct Glances {
    oldest: Interval,
    read_at: Instant,
    between_readings: u8,
    left: u8,
}

impl Glances {
    pub fn new(reply_time: Interval) -> Self {
        Self {
            oldest: reply_time / SHARE_OF_REPLY_TIME,
            read_at: Instant::ZERO,
            between_readings: 0,
            left: 0,
        }
    }

    /// Whether this poll is one of them.
    #[inline(always)]
    pub fn take(&mut self) -> bool {
        self.left.checked_sub(1).map(|left| self.left = left).is_some()
    }

    #[inline]
    pub fn on_reading(&mut self, now: Instant) {
        let is_fast = now - core::mem::replace(&mut self.read_at, now) < self.oldest;
        self.between_readings =
            if is_fast { (self.between_readings + 1).min(MOST) } else { self.between_readings / 2 };
        self.left = self.between_readings;
    }
}

#[test]
fn the_clock_is_read_about_as_often_as_a_reading_grows_old() {
    let (mut glances, mut now) = (Glances::new(Interval::micros(8)), Instant::ZERO);
    let mut readings = |gap| {
        let is_read = |_: &u32| {
            now += Interval::nanos(gap);
            (!glances.take()).then(|| glances.on_reading(now)).is_some()
        };
        (0..10_000).filter(is_read).count()
    };
    assert!((313..350).contains(&readings(10)));
    assert!((1000..1500).contains(&readings(100)));
    assert!(readings(1000) > 9970);
}
