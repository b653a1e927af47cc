//! Dividing the link's receive buffer among the peers that are sending.

use core::mem::replace;

use crate::time::{Instant, Interval};
use crate::wire::channel::GRANT_UNIT;

/// A peer shares our buffer if it has sent a batch of this many bytes in this period or the last. The period
/// spans a scheduler's time slices.
const SHARING_BYTES: usize = 1024;
const SHARING_PERIOD: Interval = Interval::millis(50);
/// However many share the buffer, each may send a few datagrams.
const LEAST_GRANT: u32 = 4 * GRANT_UNIT;

pub struct Grant {
    capacity: u32,
    pub each: u16,
    period: u32,
    period_end: Instant,
    /// In the last period and in this one.
    senders: [u32; 2],
}

impl Grant {
    pub fn new(capacity: u32) -> Self {
        let nobody = Self { capacity, each: 0, period: 0, period_end: Instant::ZERO, senders: [0; 2] };
        Self { each: nobody.among(1), ..nobody }
    }

    #[inline]
    pub fn on_arrival(&mut self, counted_in: &mut u32, bytes: usize, now: Instant) {
        if now >= self.period_end {
            let last = if now < self.period_end + SHARING_PERIOD { self.senders[1] } else { 0 };
            (self.period, self.period_end, self.senders) =
                (self.period.wrapping_add(1), now + SHARING_PERIOD, [last, 0]);
            self.each = self.among(last);
        }
        if bytes >= SHARING_BYTES && replace(counted_in, self.period) != self.period {
            self.senders[1] += 1;
            self.each = self.among(self.senders[0].max(self.senders[1]));
        }
    }

    pub fn among(&self, senders: u32) -> u16 {
        ((self.capacity / senders.max(1)).max(LEAST_GRANT) / GRANT_UNIT).min(u16::MAX.into()) as u16
    }
}

#[test]
fn peers_share_the_buffer_only_while_they_send_much() {
    let (mut grant, mut peers, mut now) = (Grant::new(64 * GRANT_UNIT), [u32::MAX; 32], Instant::ZERO);
    let mut each = |senders: usize, bytes, periods| {
        now += SHARING_PERIOD * periods;
        (0..2 * senders).for_each(|turn| grant.on_arrival(&mut peers[turn % senders], bytes, now));
        grant.each
    };
    assert_eq!([each(4, SHARING_BYTES - 1, 0), each(4, SHARING_BYTES, 0)], [64, 16]);
    assert_eq!([each(2, SHARING_BYTES, 1), each(2, SHARING_BYTES, 1)], [16, 32]);
    assert_eq!([each(32, SHARING_BYTES, 1), each(1, SHARING_BYTES, 2)], [4, 64]);
}
