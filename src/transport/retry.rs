//! When a requester gives up on silence: quick probes first, then InfiniBand's timeouts and retry counts.

use super::{MICROSECOND, MILLISECOND, NEVER, Parameters};
use crate::wire::Psn;

/// A peer that is computing answers only when its progress thread takes over, which takes up to this long.
const PATIENT_PROBE: u64 = 2 * MILLISECOND;
/// Once the path has lost packets, silence more likely means loss. Twice the responder's lazy ACK delay.
const EAGER_PROBE: u64 = 200 * MICROSECOND;
/// A software peer can be off its CPU for longer than the smallest timeouts, so they are raised to 16.8 ms.
const SHORTEST_TIMEOUT_CODE: u8 = 12;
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
    silent_since: u64,
    /// The last send or answer.
    active_at: u64,
    probes: u8,
    /// Doublings of the wait before a probe. They last until a round trip is measured or a loss is proved: a probe
    /// spoils the measurement, so a path slower than the first wait would otherwise be probed for ever.
    backoff: u8,
    timeouts: u8,
    refusals: u8,
    smoothed_rtt: u64,
    /// The packet whose round trip is being measured, and when it left.
    timed: Option<(Psn, u64)>,
}

impl Retry {
    #[inline]
    pub fn on_send(&mut self, was_idle: bool, now: u64) {
        self.active_at = now;
        if was_idle {
            self.silent_since = now;
        }
    }

    /// Times `psn`, a new packet that the peer must answer at once, unless another is being timed.
    #[inline]
    pub fn time(&mut self, psn: Psn, now: u64) {
        self.timed.get_or_insert((psn, now));
    }

    /// An answer could now be to either copy of a packet (Karn's rule).
    pub fn on_retransmit(&mut self) {
        self.timed = None;
    }

    /// The peer is still working through earlier copies, and a probe would only add to them. The timeout runs on.
    pub fn on_stale_answer(&mut self, now: u64) {
        self.active_at = now;
    }

    /// The peer has reported a gap, so silence was no sign that the path has become slower than it was.
    pub fn on_proof_of_loss(&mut self) {
        if self.smoothed_rtt != 0 {
            self.backoff = 0;
        }
    }

    /// Everything before `oldest` has been acknowledged, and some of it just now.
    #[inline]
    pub fn on_progress(&mut self, oldest: Psn, now: u64) {
        if let Some((_, sent)) = self.timed.take_if(|(psn, _)| psn.is_before(oldest)) {
            let sample = now.saturating_sub(sent);
            self.smoothed_rtt =
                if self.smoothed_rtt == 0 { sample } else { (7 * self.smoothed_rtt + sample) / 8 };
            self.backoff = 0;
        }
        (self.silent_since, self.active_at) = (now, now);
        (self.probes, self.timeouts, self.refusals) = (0, 0, 0);
    }

    /// The peer has no receive. Returns when to try again, or `None` if the retries are used up.
    pub fn on_refusal(&mut self, parameters: &Parameters, timer_code: u8, now: u64) -> Option<u64> {
        if parameters.rnr_retry != UNLIMITED_RNR_RETRIES && self.refusals >= parameters.rnr_retry {
            return None;
        }
        // The peer names only the least wait. Backing off keeps a long wait from busying both sides.
        let backoff = (10 * MICROSECOND) << self.refusals.min(8);
        self.refusals = self.refusals.saturating_add(1);
        let resume = now + rnr_delay(timer_code).max(backoff);
        (self.silent_since, self.active_at, self.probes, self.timeouts) = (resume, resume, 0, 0);
        Some(resume)
    }

    /// When the present silence next calls for something.
    #[inline]
    pub fn deadline(&self, parameters: &Parameters, lossy: bool) -> u64 {
        self.probe_at(lossy).min(self.timeout_at(parameters))
    }

    pub fn judge(&mut self, parameters: &Parameters, lossy: bool, now: u64) -> Verdict {
        if now >= self.timeout_at(parameters) {
            (self.silent_since, self.active_at) = (now, now);
            self.timeouts = self.timeouts.saturating_add(1);
            if self.timeouts > parameters.retry_count { Verdict::GiveUp } else { Verdict::Retry }
        } else if now >= self.probe_at(lossy) {
            Verdict::Probe(self.probe(now))
        } else {
            Verdict::Wait
        }
    }

    fn probe(&mut self, now: u64) -> u8 {
        (self.active_at, self.backoff) = (now, (self.backoff + 1).min(MOST_BACKOFF));
        self.probes = self.probes.saturating_add(1);
        self.probes
    }

    #[inline]
    fn probe_at(&self, lossy: bool) -> u64 {
        let first = (2 * self.smoothed_rtt).max(if lossy { EAGER_PROBE } else { PATIENT_PROBE });
        self.active_at + (first << self.backoff)
    }

    #[inline]
    fn timeout_at(&self, parameters: &Parameters) -> u64 {
        match parameters.timeout {
            0 => NEVER,
            code => self.silent_since + (4096 << code.clamp(SHORTEST_TIMEOUT_CODE, 31)),
        }
    }
}

/// The wait that an RNR NAK's timer code stands for: 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 ms and so on, with 0
/// as the longest.
fn rnr_delay(code: u8) -> u64 {
    let code = if code == 0 { 32 } else { code };
    10 * MICROSECOND * if code == 1 { 1 } else { (2 + u64::from(code % 2)) << (code / 2 - 1) }
}

#[cfg(test)]
mod tests {
    use super::{MILLISECOND, Psn, Retry};

    #[test]
    fn a_slow_path_is_learnt_and_then_not_probed() {
        let (mut retry, mut now, round_trip) = (Retry::default(), 0, 20 * MILLISECOND);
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
        let microseconds = [1, 2, 3, 7, 12, 31, 0].map(|code| super::rnr_delay(code) / 1000);
        assert_eq!(microseconds, [10, 20, 30, 120, 640, 491_520, 655_360]);
    }
}
