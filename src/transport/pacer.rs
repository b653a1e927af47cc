//! Rate control: DCQCN's reaction to congestion notifications, and a fixed ceiling for services with no ACKs.
//!
//! DCQCN (Zhu et al., SIGCOMM 2015) cuts the rate by α/2 at each CNP, returns halfway to the old rate at each
//! step without one, and then probes beyond it. A NIC starts from its line rate and has constants tuned to it.
//! Software knows no line rate, so this starts from the rate that it measured, and scales its steps to the rate.

use alloc::boxed::Box;

use crate::time::{Instant, Interval};

/// The least time between two CNPs for one queue pair.
pub const CNP_INTERVAL: Interval = Interval::micros(50);
/// Rates are bytes per nanosecond. This is 10 Mbit/s.
const SLOWEST: f32 = 0.00125;
/// At 800 Gbit/s pacing has stopped mattering, and is switched off.
const FASTEST: f32 = 100.0;
/// How fast α, the estimate of how often congestion is reported, follows the evidence.
const GAIN: f32 = 1.0 / 16.0;
const FAST_RECOVERY_STEPS: u32 = 5;
/// The rate changes at most this often. A NIC takes a tenth of it, but a software sender's bursts fill queues that
/// take this long to drain, and cutting again before a cut can have shown makes the rate collapse.
const STEP_TIME: Interval = Interval::micros(500);
/// The additive increase, 2 Mbit/s.
const INCREASE: f32 = 0.00025;
/// The hyper increase: a share of the rate that grows by this with each quiet step, up to the steepest.
const ACCELERATION: f32 = 1.0 / 2048.0;
const STEEPEST: f32 = 1.0 / 8.0;
/// What a late timer may make up for in one burst.
const BURST_TIME: Interval = Interval::micros(20);
const METER_PERIOD: Interval = Interval::micros(500);
/// Roughly what Ethernet, IP, UDP and RoCE add to a payload.
const WIRE_OVERHEAD: u32 = 82;

#[derive(Clone, Copy, Debug)]
struct Dcqcn {
    rate: f32,
    target: f32,
    alpha: f32,
    steps: u32,
    stepped_at: Instant,
    cut_at: Instant,
}

impl Dcqcn {
    fn cut(&mut self, now: Instant) {
        // Cuts in a row keep the target, so that recovery aims at the last rate that lasted.
        if self.steps > 0 {
            self.target = self.rate;
        }
        self.rate = (self.rate * (1.0 - self.alpha / 2.0)).max(SLOWEST);
        self.alpha += GAIN * (1.0 - self.alpha);
        // CNPs count again from one step on, and only a whole step without one is a reason to speed up.
        (self.steps, self.stepped_at, self.cut_at) = (0, now + STEP_TIME, now);
    }

    /// Takes the steps that are due. Being lazy, it needs no timer.
    fn recover(&mut self, now: Instant) {
        while self.rate < FASTEST && now >= self.stepped_at + STEP_TIME {
            (self.steps, self.stepped_at) = (self.steps + 1, self.stepped_at + STEP_TIME);
            self.alpha *= 1.0 - GAIN;
            self.target = self.target.min(2.0 * self.rate);
            if let Some(quiet) = self.steps.checked_sub(FAST_RECOVERY_STEPS) {
                self.target += INCREASE + self.target * STEEPEST.min(quiet as f32 * ACCELERATION);
            }
            self.rate = (self.rate + self.target) / 2.0;
        }
    }
}

/// A rate that is never passed, with the burst allowed after a pause.
#[derive(Clone, Copy, Debug)]
pub struct Ceiling {
    pub rate: f32,
    pub burst_time: Interval,
    /// Small packets are charged as this many bytes.
    pub least_charge: u32,
}

/// Says when the next packet may leave. With no congestion and no ceiling that costs one comparison.
#[derive(Debug, Default)]
pub struct Pacer {
    congestion: Option<Dcqcn>,
    /// Boxed, since RC has none.
    ceiling: Option<Box<Ceiling>>,
    ready_at: Instant,
    sent: u64,
    /// Two recent (time, `sent`) readings, the older first.
    meter: [(Instant, u64); 2],
}

impl Pacer {
    pub fn new(ceiling: Option<Ceiling>) -> Self {
        Self { ceiling: ceiling.map(Box::new), ..Self::default() }
    }

    #[inline]
    pub fn ready_at(&self) -> Instant {
        self.ready_at
    }

    /// The rate in bytes per nanosecond, while congestion limits it.
    pub fn congested_rate(&self) -> Option<f32> {
        self.congestion.map(|state| state.rate)
    }

    #[inline]
    pub fn on_send(&mut self, payload_len: u32, now: Instant) {
        let age = now - self.meter[1].0;
        if age >= METER_PERIOD {
            let reading = (now, self.sent);
            self.meter = [if age < METER_PERIOD * 4 { self.meter[1] } else { reading }, reading];
        }
        self.sent += u64::from(payload_len + WIRE_OVERHEAD);
        if self.congestion.is_some() || self.ceiling.is_some() {
            self.charge(payload_len + WIRE_OVERHEAD, now);
        }
    }

    fn charge(&mut self, bytes: u32, now: Instant) {
        let (mut time, mut burst_time) = match &self.ceiling {
            Some(ceiling) => (bytes.max(ceiling.least_charge) as f32 / ceiling.rate, ceiling.burst_time),
            None => (0.0, BURST_TIME),
        };
        if let Some(state) = &mut self.congestion {
            state.recover(now);
            (time, burst_time) = (time.max(bytes as f32 / state.rate), BURST_TIME);
        }
        self.congestion.take_if(|state| state.rate >= FASTEST);
        self.ready_at = self.ready_at.max(now - burst_time) + Interval::nanos(time as u64);
    }

    pub fn on_cnp(&mut self, now: Instant) {
        let (since, sent_then) = self.meter[0];
        let measured =
            ((self.sent - sent_then) as f32 / (now - since).max(CNP_INTERVAL).as_nanos() as f32).max(SLOWEST);
        let fresh = Dcqcn {
            rate: measured,
            target: measured,
            alpha: 1.0,
            steps: 0,
            stepped_at: now,
            cut_at: Instant::ZERO,
        };
        let state = self.congestion.get_or_insert(fresh);
        if state.cut_at == Instant::ZERO || now >= state.cut_at + STEP_TIME {
            state.recover(now);
            // A rate far above what is really sent would take many cuts to bite.
            state.rate = state.rate.min(2.0 * measured);
            state.cut(now);
        }
    }
}
