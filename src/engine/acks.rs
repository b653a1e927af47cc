//! Whether an ACK waits for the program's reply, which it would otherwise delay by a system call.
//!
//! It waits only while the program is seen to reply. One that computes, or exits, must not keep its peer waiting.

use crate::time::{Instant, Interval};

/// Replies in a row before ACKs wait. Each wait in vain doubles it, so that those cost under a tenth of a
/// microsecond a message in the end.
const FEWEST_REPLIES: u32 = 8;
const MOST_REPLIES: u32 = 256;
/// A late reply undoes this many. An interrupt makes one in some hundreds late, and that must not end the habit: a
/// peer that watches memory gets its WRITE without a thread's help only if the ACK comes with it.
const LATE_REPLY: u32 = 64;
/// A program that must first get its core back has this many times as long to reply: two context switches and a
/// timer take some 25 µs in a virtual machine.
const SLOW_REPLY: u64 = 5;

/// What a round does with the ACKs that it comes to owe.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Acks {
    /// They may wait for the program's reply, since another round will send them if none comes.
    MayWait,
    /// The same, while packets wake a thread that may take the core from the program.
    MayWaitForCore,
    AtOnce,
}

pub struct AckPolicy {
    reply_time: Interval,
    /// When a post stops being a reply to the oldest arrival that has none.
    reply_by: Option<Instant>,
    is_holding: bool,
    replies: u32,
    needed: u32,
}

impl AckPolicy {
    pub fn new(reply_time: Interval) -> Self {
        Self { reply_time, reply_by: None, is_holding: false, replies: 0, needed: FEWEST_REPLIES }
    }

    /// ACKs are owed. With `is_alone` nothing else is sent.
    #[inline]
    pub fn may_hold(&mut self, acks: Acks, is_alone: bool, now: Instant) -> bool {
        let may_wait = acks != Acks::AtOnce;
        if self.reply_by.take_if(|reply_by| !may_wait || now >= *reply_by).is_some() {
            self.on_no_reply();
        }
        self.reply_by
            .get_or_insert(now + self.reply_time * if acks == Acks::MayWait { 1 } else { SLOW_REPLY });
        self.is_holding = may_wait && is_alone && self.replies >= self.needed;
        self.is_holding
    }

    /// When ACKs that are being held have waited long enough.
    pub fn deadline(&self) -> Instant {
        self.reply_by.filter(|_| self.is_holding).unwrap_or(Instant::ZERO)
    }

    #[inline]
    pub fn awaits_reply(&self) -> bool {
        self.reply_by.is_some()
    }

    #[inline]
    pub fn on_post(&mut self, now: Instant) {
        match self.reply_by.take() {
            Some(reply_by) if now > reply_by && self.replies >= self.needed + LATE_REPLY => {
                self.replies -= LATE_REPLY
            }
            Some(reply_by) if now > reply_by => self.on_no_reply(),
            Some(_) if self.replies >= MOST_REPLIES + LATE_REPLY => self.needed = FEWEST_REPLIES,
            Some(_) => self.replies += 1,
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
            let is_held = policy.may_hold(Acks::MayWait, true, *now);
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
        assert_eq!(held(&mut policy, &mut now, 1, 50) + held(&mut policy, &mut now, 10, 2), 11);
        assert_eq!(held(&mut policy, &mut now, 100, 50), 1);
        assert_eq!(held(&mut policy, &mut now, 1000, 2), 984);
        assert_eq!(held(&mut policy, &mut now, 100, 50), 5);
    }
}
