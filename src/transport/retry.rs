//! When a requester gives up on silence: quick probes first, then InfiniBand's timeouts and retry counts.

use super::{Holdup, Parameters};
use crate::time::{Instant, Interval};
use crate::wire::Psn;

/// A peer that is computing answers only when its progress thread takes over, which takes up to this long.
const PATIENT_PROBE: Interval = Interval::millis(2);
/// Once the path has lost packets, silence more likely means loss. Twice the responder's lazy ACK delay.
const EAGER_PROBE: Interval = Interval::micros(200);
/// A software peer can be off its CPU for longer than the smallest timeouts, so they are raised to 16.8 ms.
const SHORTEST_TIMEOUT_CODE: u8 = 12;
/// The waits before asking again a queue pair that took no requests. It is usually about to be connected.
const FIRST_INSISTENCE: Interval = Interval::micros(200);
const LONGEST_INSISTENCE: Interval = Interval::millis(100);
const MOST_BACKOFF: u8 = 9;
const UNLIMITED_RNR_RETRIES: u8 = 7;

/// What a silence calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    /// Ask the responder where it stands. The count starts at 1.
    Probe(u8),
    Retry,
    GiveUp,
}

#[derive(Debug, Default)]
pub struct Retry {
    /// The last progress, timeout, or send after an idle time.
    silent_since: Instant,
    /// The last send or answer.
    active_at: Instant,
    probes: u8,
    /// Doublings of the wait before a probe. They last until a round trip is measured or a loss is proved: a probe
    /// spoils the measurement, so a path slower than the first wait would otherwise be probed for ever.
    backoff: u8,
    timeouts: u8,
    /// A timeout spends no retry.
    pub is_patient: bool,
    refusals: u8,
    pub smoothed_rtt: Interval,
    /// Since when the peer has said that its queue pair takes no requests.
    ignored_since: Option<Instant>,
    /// The packet whose round trip is being measured, and when it left.
    timed: Option<(Psn, Instant)>,
}

impl Retry {
    #[inline]
    pub fn on_send(&mut self, was_idle: bool, now: Instant) {
        self.active_at = now;
        if was_idle {
            self.silent_since = now;
        }
    }

    /// Times `psn`, a new packet that the peer must answer at once, unless another is being timed.
    #[inline]
    pub fn time(&mut self, psn: Psn, now: Instant) {
        self.timed.get_or_insert((psn, now));
    }

    /// An answer could now be to either copy of a packet (Karn's rule).
    pub fn on_retransmit(&mut self) {
        self.timed = None;
    }

    /// The peer is still working through earlier copies, and a probe would only add to them. The timeout runs on.
    pub fn on_stale_answer(&mut self, now: Instant) {
        self.active_at = now;
    }

    /// The peer has reported a gap, so silence was no sign that the path has become slower than it was.
    pub fn on_proof_of_loss(&mut self) {
        if self.smoothed_rtt != Interval::ZERO {
            self.backoff = 0;
        }
    }

    /// Everything before `oldest` has been acknowledged, and some of it just now.
    #[inline]
    pub fn on_progress(&mut self, oldest: Psn, now: Instant) {
        if let Some((_, sent)) = self.timed.take_if(|(psn, _)| psn.is_before(oldest)) {
            let sample = now - sent;
            self.smoothed_rtt = if self.smoothed_rtt == Interval::ZERO {
                sample
            } else {
                (self.smoothed_rtt * 7 + sample) / 8
            };
            self.backoff = 0;
        }
        (self.silent_since, self.active_at) = (now, now);
        (self.probes, self.timeouts, self.refusals, self.ignored_since) = (0, 0, 0, None);
    }

    /// The peer's queue pair takes no requests. Returns when to try again, or `None` once that has lasted as long
    /// as all the timeouts would.
    pub fn on_ignored(&mut self, parameters: &Parameters, now: Instant) -> Option<Instant> {
        self.silent_since = *self.ignored_since.get_or_insert(now);
        let timeout = self.timeout_at(parameters) - self.silent_since;
        let give_up_at = self.silent_since + timeout * (u64::from(parameters.retry_count) + 1);
        let wait = ((now - self.silent_since) / 2).clamp(FIRST_INSISTENCE, LONGEST_INSISTENCE);
        (now < give_up_at).then(|| (now + wait).min(give_up_at))
    }

    /// The peer has no receive. Returns when to try again, or `None` if the retries are used up.
    pub fn on_refusal(&mut self, parameters: &Parameters, timer_code: u8, now: Instant) -> Option<Instant> {
        if parameters.rnr_retry != UNLIMITED_RNR_RETRIES && self.refusals >= parameters.rnr_retry {
            return None;
        }
        // The peer names only the least wait. Backing off keeps a long wait from busying both sides.
        let backoff = Interval::micros(10) << self.refusals.min(8);
        (self.refusals, self.ignored_since) = (self.refusals.saturating_add(1), None);
        let resume = now + rnr_delay(timer_code).max(backoff);
        (self.silent_since, self.active_at, self.probes, self.timeouts) = (resume, resume, 0, 0);
        Some(resume)
    }

    /// How the peer has turned the oldest request away, if it has.
    pub fn rebuff(&self) -> Option<Holdup> {
        let has_no_receive = self.refusals > 0 && self.timeouts == 0;
        self.ignored_since.map(|_| Holdup::Ignored).or(has_no_receive.then_some(Holdup::NoReceive))
    }

    /// When the present silence next calls for something.
    #[inline]
    pub fn deadline(&self, parameters: &Parameters, lossy: bool) -> Instant {
        self.probe_at(lossy).min(self.timeout_at(parameters))
    }

    pub fn judge(&mut self, parameters: &Parameters, lossy: bool, now: Instant) -> Verdict {
        if now >= self.timeout_at(parameters) {
            (self.silent_since, self.active_at) = (now, now);
            self.timeouts = self.timeouts.saturating_add((!self.is_patient).into());
            if self.timeouts > parameters.retry_count { Verdict::GiveUp } else { Verdict::Retry }
        } else if now >= self.probe_at(lossy) {
            Verdict::Probe(self.probe(now))
        } else {
            Verdict::Wait
        }
    }

    fn probe(&mut self, now: Instant) -> u8 {
        (self.active_at, self.backoff) = (now, (self.backoff + 1).min(MOST_BACKOFF));
        self.probes = self.probes.saturating_add(1);
        self.probes
    }

    #[inline]
    fn probe_at(&self, lossy: bool) -> Instant {
        let first = (self.smoothed_rtt * 2).max(if lossy { EAGER_PROBE } else { PATIENT_PROBE });
        self.active_at + (first << self.backoff)
    }

    #[inline]
    fn timeout_at(&self, parameters: &Parameters) -> Instant {
        match parameters.timeout {
            0 => Instant::NEVER,
            code => self.silent_since + (Interval::nanos(4096) << code.clamp(SHORTEST_TIMEOUT_CODE, 31)),
        }
    }
}

/// The wait that an RNR NAK's timer code stands for: 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 ms and so on, with 0
/// as the longest.
fn rnr_delay(code: u8) -> Interval {
    let code = if code == 0 { 32 } else { code };
    Interval::micros(10) * if code == 1 { 1 } else { (2 + u64::from(code % 2)) << (code / 2 - 1) }
}

#[cfg(test)]
mod tests {
    use super::{Instant, Interval, Psn, Retry};

    #[test]
    fn a_slow_path_is_learnt_and_then_not_probed() {
        let (mut retry, mut now, round_trip) = (Retry::default(), Instant::ZERO, Interval::millis(20));
        let probes = [0, 1, 2, 3].map(|psn| {
            let (answered, mut probes) = (now + round_trip, 0);
            retry.on_send(true, now);
            retry.time(Psn::new(psn), now);
            while retry.probe_at(false) < answered {
                probes = retry.probe(retry.probe_at(false));
                retry.on_retransmit();
            }
            now = answered;
            retry.on_progress(Psn::new(psn + 1), now);
            probes
        });
        assert_eq!((probes, retry.smoothed_rtt), ([3, 1, 0, 0], round_trip));
    }

    #[test]
    fn rnr_timer_codes_match_the_specification() {
        let microseconds = [1, 2, 3, 7, 12, 31, 0].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(microseconds, [10, 20, 30, 120, 640, 491_520, 655_360]);
    }
}
