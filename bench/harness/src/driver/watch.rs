//! What a polling loop does when it finds nothing: give way, sleep, and notice that the run is over.

use std::os::fd::AsFd;
use std::time::Duration;

use adverb::clock;
use anyhow::{Result, ensure};

use super::rig::Rig;
use crate::control::{Channel, NAP, await_readable};
use crate::interrupt;

/// Empty polls between looks at the clock.
const SPINS: u32 = 128;
/// A shorter wait than this makes no system call, so as not to lengthen a round trip.
const UNDISTURBED_NS: u64 = 30_000;
const CHECK_INTERVAL_NS: u64 = 2_000_000;
/// A yield that takes longer than this let another thread run.
const CONTENDED_NS: u64 = 10_000;
const MAX_YIELD_INTERVAL_NS: u64 = 1_000_000;

pub struct Watch<'a> {
    channel: &'a mut Channel,
    /// How many messages the other side sent, once it has finished.
    pub peer_sent: Option<u64>,
    spins: u32,
    /// When the loop was first seen idle.
    quiet_since: Option<u64>,
    /// For how long it had been idle at the last look.
    pub quiet_ns: u64,
    next_check: u64,
    next_yield: u64,
    yield_interval: u64,
    armed: bool,
}

impl<'a> Watch<'a> {
    /// It gives its core away only if the other side may need it: any other taker would keep it for milliseconds.
    pub fn new(channel: &'a mut Channel, may_share_a_core: bool) -> Self {
        Self {
            channel,
            peer_sent: None,
            spins: 0,
            quiet_since: None,
            quiet_ns: 0,
            next_check: 0,
            next_yield: if may_share_a_core { 0 } else { u64::MAX },
            yield_interval: 0,
            armed: false,
        }
    }

    /// Tells the other side that this one has finished sending.
    pub fn finish(&mut self, sent: u64) -> Result<()> {
        self.channel.send(&sent)
    }

    /// Whether Ctrl-C on either side has asked for the measurement to end.
    #[inline]
    pub fn is_stopping(&mut self) -> Result<bool> {
        if interrupt::is_raised() {
            self.channel.check()?;
        }
        Ok(self.channel.is_stopping())
    }

    /// The loop found work.
    #[inline]
    pub fn busy(&mut self) {
        (self.spins, self.quiet_since, self.quiet_ns) = (0, None, 0);
    }

    /// The loop found nothing, and will poll again.
    #[inline]
    pub fn idle(&mut self, rig: &Rig) -> Result<()> {
        self.spins += 1;
        if self.spins < SPINS && !rig.plan.events { Ok(()) } else { self.rest(rig) }
    }

    #[cold]
    fn rest(&mut self, rig: &Rig) -> Result<()> {
        self.spins = 0;
        let now = clock::now();
        self.quiet_ns = now - *self.quiet_since.get_or_insert(now);
        if let Some(events) = rig.cq.event_fd().filter(|_| rig.plan.events) {
            // What completed before the queue was armed raises no event, so the caller polls once more first.
            if !std::mem::replace(&mut self.armed, true) {
                return Ok(rig.cq.arm(false)?);
            }
            let timeout = if rig.uses_credits { Duration::from_millis(1) } else { NAP };
            await_readable([events, self.channel.as_fd()], timeout)?;
            self.armed = !rig.cq.take_event()?;
            return if self.armed { self.check() } else { Ok(()) };
        }
        if self.quiet_ns < UNDISTURBED_NS {
            return Ok(());
        }
        if now >= self.next_yield {
            // The other side may be waiting for this very core. While nobody wants it, offer it ever more rarely.
            std::thread::yield_now();
            let after = clock::now();
            self.yield_interval = match after - now > CONTENDED_NS {
                true => 0,
                false => (2 * self.yield_interval).clamp(CONTENDED_NS, MAX_YIELD_INTERVAL_NS),
            };
            self.next_yield = after + self.yield_interval;
        }
        self.tick(now)
    }

    /// Looks at the control connection, if that is due.
    #[inline]
    pub fn tick(&mut self, now: u64) -> Result<()> {
        if now < self.next_check {
            return Ok(());
        }
        self.next_check = now + CHECK_INTERVAL_NS;
        self.check()
    }

    fn check(&mut self) -> Result<()> {
        if self.peer_sent.is_some() {
            return self.channel.check();
        }
        self.peer_sent = self.channel.try_receive()?;
        Ok(())
    }

    /// Fails if an answer is long overdue, which no retry limit catches once a request has been acknowledged.
    #[inline]
    pub fn expect_answer(&self, rig: &Rig) -> Result<()> {
        // Half a minute, and a second more for each megabyte of a message.
        ensure!(
            self.quiet_ns < 30_000_000_000 + u64::from(rig.plan.size) * 1000,
            "nothing has arrived for {} s although {} is still there: it is stopped, or its packets are dropped",
            self.quiet_ns / 1_000_000_000,
            self.channel.role().peer()
        );
        Ok(())
    }
}
