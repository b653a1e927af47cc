//! How much may be in flight to one peer.
//!
//! The queue that the round trips show decides what a loss means, as in TCP Veno and Compound TCP:
//!
//! - With no queue the path has room. The window grows by a share, and a few losses are taken for noise.
//! - With a queue it grows and shrinks as TCP's does, and so shares a bottleneck with TCP.
//! - A long queue is drained, to keep small messages quick. If it stays, someone else is filling it, and yielding
//!   would only starve this side (Copa's competitive mode).
//!
//! A round lasts until something that was sent after its start is acknowledged.

use crate::time::Interval;

/// In datagrams. Enough that a 64 KiB message need not wait for the window.
const INITIAL: u32 = 48;
const SMALLEST: u32 = 2;
/// Draining a queue stops here, so that a loss is still followed by datagrams that reveal it. Many senders
/// that all stop here share a port equally.
const SMALLEST_DRAINED: u32 = 4;
/// A shorter wait is no queue: one 64 KiB batch takes 52 µs at 10 Gbit/s.
const LEAST_QUEUE: Interval = Interval::micros(60);
/// A queue may always be this long, so that a host has the next batch at hand when it ends one.
const LEAST_TARGET: Interval = Interval::micros(100);
/// Rounds with the smallest window after which a queue that has not shrunk is someone else's.
const YIELDING_ROUNDS: u8 = 8;
/// It is someone else's too if it rises this often meanwhile. Other channels that join make it rise a few times.
const RISES: u8 = 16;
/// Rounds of competing before the queue is tested again, which takes about twenty. One with no queue counts for 32.
const COMPETING_ROUNDS: u16 = 256;
/// Rounds of slow growth after congestion that showed no queue: a marking switch, a shallow buffer or a policer.
const WARY_ROUNDS: u8 = 32;
/// Losing more than one datagram in this many is congestion, queue or no queue.
const HEAVY_LOSS: u32 = 10;
/// The datagrams over which that share is taken, and the fewest losses that count.
const LOSS_SAMPLE: u32 = 256;
const FEWEST_HEAVY_LOSSES: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    SlowStart,
    Steady,
    /// Draining a queue, from the window `before`. It has stayed near its `peak` for this many `rounds`.
    Yielding {
        rounds: u8,
        before: u32,
        peak: Interval,
    },
    /// Someone else keeps the queue. Until the first loss this side grows as a new TCP flow would, to find its share.
    Competing {
        is_new: bool,
        rounds_left: u16,
    },
}

#[derive(Debug)]
pub struct Congestion {
    /// In bytes.
    window: u32,
    datagram: u32,
    phase: Phase,
    /// The round ends when this datagram is acknowledged.
    round_end: u64,
    /// The shortest round trip in this round. Longer ones may be due to a host's pauses.
    round_least: Option<Interval>,
    /// What the last round showed.
    queue: Interval,
    /// The longest queue since it last fell, and how often it has risen while this side had the smallest window.
    level: Interval,
    rises: u8,
    /// The window held the sender back in this round.
    is_limiting: bool,
    /// Signs of congestion from before this datagram have been answered.
    recovery_end: u64,
    /// Losses before this datagram do not count at all.
    forgiven: u64,
    wary_rounds: u8,
    judged: u32,
    lost: u32,
}

impl Congestion {
    pub fn new(datagram: u32) -> Self {
        Self {
            window: INITIAL * datagram,
            datagram,
            phase: Phase::SlowStart,
            round_end: 0,
            round_least: None,
            queue: Interval::ZERO,
            level: Interval::ZERO,
            rises: 0,
            is_limiting: false,
            recovery_end: 0,
            forgiven: 0,
            wary_rounds: 0,
            judged: 0,
            lost: 0,
        }
    }

    /// Starts afresh from the datagram `next`.
    pub fn restart(&mut self, next: u64) {
        *self = Self { recovery_end: next, forgiven: next, ..Self::new(self.datagram) };
    }

    #[inline]
    pub fn window(&self) -> u32 {
        self.window
    }

    pub fn set_datagram(&mut self, datagram: u32) {
        (self.datagram, self.window) = (datagram, self.window.max(SMALLEST * datagram));
    }

    #[inline]
    pub fn on_limited(&mut self) {
        self.is_limiting = true;
    }

    #[inline]
    pub fn on_delivered(&mut self, datagrams: u32, bytes: u32) {
        self.judged += datagrams;
        if self.judged >= LOSS_SAMPLE {
            (self.judged, self.lost) = (self.judged / 2, self.lost / 2);
        }
        if self.phase == Phase::SlowStart && self.is_limiting {
            self.window = self.window.saturating_add(bytes);
        }
    }

    /// The datagram `number` took `sample`, on a path that takes `least`. `next` has not been sent yet.
    #[inline]
    pub fn on_round_trip(&mut self, number: u64, sample: Interval, least: Interval, next: u64) {
        let round_least = self.round_least.map_or(sample, |so_far| so_far.min(sample));
        self.round_least = Some(round_least);
        if number >= self.round_end {
            (self.queue, self.round_end, self.round_least) = (round_least - least, next, None);
            if self.is_limiting {
                self.end_round(least, number >= self.recovery_end);
            }
        }
    }

    fn end_round(&mut self, least: Interval, is_recovered: bool) {
        let (is_empty, target) = (self.queue <= noticeable(least), (least / 3).max(LEAST_TARGET));
        self.is_limiting = false;
        self.wary_rounds = self.wary_rounds.saturating_sub(1);
        let floor = SMALLEST_DRAINED * self.datagram;
        let is_spent = self.window <= floor;
        let has_risen = self.queue > self.level * 65 / 64;
        if has_risen || self.queue < self.level * 7 / 8 {
            self.level = self.queue;
        }
        self.rises = if self.queue <= target {
            0
        } else {
            (self.rises + u8::from(has_risen && self.window == floor)).min(RISES)
        };
        self.phase = match self.phase {
            Phase::SlowStart if is_empty => return,
            Phase::Competing { is_new, rounds_left: rounds_left @ 1.. } => Phase::Competing {
                is_new,
                rounds_left: rounds_left.saturating_sub(if is_empty { 32 } else { 1 }),
            },
            _ if self.queue <= target => Phase::Steady,
            Phase::Yielding { rounds, before, .. } if rounds == YIELDING_ROUNDS || self.rises == RISES => {
                (self.window, self.rises) = (self.window.max(before), 0);
                Phase::Competing { is_new: true, rounds_left: COMPETING_ROUNDS }
            }
            Phase::Yielding { rounds, before, peak } => {
                let rounds = if is_spent && self.queue > peak * 15 / 16 { rounds + 1 } else { 0 };
                Phase::Yielding { rounds, before, peak: peak.max(self.queue) }
            }
            _ => Phase::Yielding { rounds: 1, before: self.window, peak: self.queue },
        };
        if matches!(self.phase, Phase::Yielding { .. }) && self.window >= floor {
            let fitting =
                u64::from(self.window) * (least + target / 2).as_nanos() / (least + self.queue).as_nanos();
            self.window = (fitting as u32).max(self.window / 4 * 3).max(floor);
        } else if is_recovered {
            // With its gentler cut, half a datagram a round takes what Reno does (RFC 9438, section 4.3).
            let share = match self.phase {
                Phase::Competing { is_new: true, .. } => self.window / 2,
                // CUBIC grows with time and not with rounds, and so outgrows Reno behind a long queue.
                Phase::Competing { .. } => {
                    self.datagram * (1 + ((least + self.queue).as_micros() / 16_000).min(7) as u32)
                }
                _ if is_empty && self.wary_rounds == 0 => self.window / 8,
                _ => 0,
            };
            self.window = self.window.saturating_add(share.max(self.datagram / 2));
        }
    }

    pub fn on_lost(&mut self, number: u64, least: Interval, next: u64) {
        if number < self.forgiven {
            return;
        }
        (self.judged, self.lost) = (self.judged + 1, self.lost + 1);
        let queue = self.round_least.map_or(self.queue, |round_least| round_least - least);
        let has_queue = queue > noticeable(least);
        let is_heavy = self.lost >= FEWEST_HEAVY_LOSSES && self.lost * HEAVY_LOSS > self.judged;
        // CUBIC's factor (RFC 9438, section 4.6).
        let has_shrunk = (has_queue || is_heavy) && self.shrink(number, next, 7);
        if has_shrunk && !has_queue {
            (self.wary_rounds, self.lost) = (WARY_ROUNDS, 0);
        }
    }

    pub fn on_marked(&mut self, number: u64, next: u64) {
        // A mark comes before the queue is full, so it calls for less than a loss (RFC 8511, section 3.1).
        self.shrink(number, next, 8);
        self.wary_rounds = WARY_ROUNDS;
    }

    /// Keeps `tenths` of the window, unless it has shrunk since `number` was sent.
    fn shrink(&mut self, number: u64, next: u64, tenths: u32) -> bool {
        if number < self.recovery_end {
            return false;
        }
        let smallest = SMALLEST * self.datagram;
        let shrunk = |window: u32| (window / 10 * tenths).max(smallest);
        (self.window, self.recovery_end) = (shrunk(self.window), next);
        self.phase = match self.phase {
            Phase::SlowStart => Phase::Steady,
            Phase::Yielding { rounds, before, peak } => {
                Phase::Yielding { rounds, before: shrunk(before), peak }
            }
            Phase::Competing { rounds_left, .. } => Phase::Competing { is_new: false, rounds_left },
            phase => phase,
        };
        true
    }
}

/// The shortest wait that counts as a queue. The share is half of what ends slow start in RFC 9406.
fn noticeable(least: Interval) -> Interval {
    (least / 16).max(LEAST_QUEUE)
}
