//! Whether an ACK waits for the program's reply, which it would otherwise delay by a system call.
//!
//! It waits only while the program is seen to reply. One that computes, or exits, must not keep its peer waiting.

use crate::time::{Instant, Interval};

/// Replies in a row before ACKs wait. Each wait in vain doubles it, so that those cost under a tenth of a
/// microsecond a message in the end.
const FEWEST_REPLIES: u32 = 8;
const MOST_REPLIES: u32 = 256;

pub struct AckPolicy {
    reply_time: Interval,
    /// When the oldest arrival without a reply came.
    arrived_at: Option<Instant>,
    is_holding: bool,
    replies: u32,
    needed: u32,
}

impl AckPolicy {
    pub fn new(reply_time: Interval) -> Self {
        Self { reply_time, arrived_at: None, is_holding: false, replies: 0, needed: FEWEST_REPLIES }
    }

    /// ACKs are owed, in a round after which they `may_wait`. With `is_alone` nothing else is sent.
    #[inline]
    pub fn may_hold(&mut self, may_wait: bool, is_alone: bool, now: Instant) -> bool {
        if self.arrived_at.take_if(|arrived_at| !may_wait || now - *arrived_at >= self.reply_time).is_some() {
            self.on_no_reply();
        }
        self.arrived_at.get_or_insert(now);
        self.is_holding = may_wait && is_alone && self.replies >= self.needed;
        self.is_holding
    }

    /// When ACKs that are being held have waited long enough.
    pub fn deadline(&self) -> Instant {
        self.arrived_at
            .filter(|_| self.is_holding)
            .map_or(Instant::ZERO, |arrived_at| arrived_at + self.reply_time)
    }

    #[inline]
    pub fn on_post(&mut self, now: Instant) {
        match self.arrived_at.take() {
            Some(arrived_at) if now - arrived_at > self.reply_time => self.on_no_reply(),
            Some(_) => {
                self.replies = self.replies.saturating_add(1);
                if self.replies == MOST_REPLIES + self.needed {
                    self.needed = FEWEST_REPLIES;
                }
            }
            None => {}
        }
        self.is_holding = false;
    }

    fn on_no_reply(&mut self) {
        self.replies = 0;
        if self.is_holding {
            self.needed = (2 * self.needed).min(MOST_REPLIES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each of `count` ACKs is held, where the program posts `delay` after each arrival.
    fn held(policy: &mut AckPolicy, now: &mut Instant, count: usize, delay: u64) -> usize {
        let round = |_: &usize| {
            let is_held = policy.may_hold(true, true, *now);
            *now += Interval::micros(delay);
            policy.on_post(*now);
            is_held
        };
        (0..count).filter(round).count()
    }

    #[test]
    fn acks_wait_only_while_the_program_replies() {
        let (mut policy, mut now) = (AckPolicy::new(Interval::micros(20)), Instant::ZERO);
        assert_eq!(held(&mut policy, &mut now, 100, 50), 0);
        assert_eq!(held(&mut policy, &mut now, 100, 2), 92);
        assert_eq!(held(&mut policy, &mut now, 100, 50), 1);
        assert_eq!(held(&mut policy, &mut now, 100, 2), 84);
    }
}
