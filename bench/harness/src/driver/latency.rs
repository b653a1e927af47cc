//! The latency loops: the client's probes and the server's echoes.

use std::time::Duration;

use adverb::clock;
use anyhow::{Result, ensure};

use super::flow::Flow;
use super::plan::{Extent, Operation};
use super::tally::Tally;
use super::ticker::Ticker;
use super::watch::Watch;
use crate::control::NAP;
use crate::stats::RoundTrips;

/// The most samples that are kept one by one, for each size.
pub const MAX_SAMPLES: usize = 1 << 24;
/// After this long a UC or UD probe counts as lost.
const LOSS_NS: u64 = 500_000_000;
const MAX_LOSSES_IN_A_ROW: u32 = 10;
/// A sleeper wakes this long before a scheduled probe, and spins for the rest.
const WAKE_EARLY_NS: u64 = 200_000;
/// How often a client whose probes never wait looks for the server's Ctrl-C: rarely enough to spare the percentiles.
const LOOK_INTERVAL_NS: u64 = 250_000_000;

/// One round trip.
#[derive(Clone, Copy)]
pub struct Sample {
    pub size: u32,
    pub start_ns: u64,
    pub rtt_ns: u64,
}

/// The client's round trips.
#[derive(Default)]
pub struct Samples {
    pub round_trips: RoundTrips,
    /// Each one, if wanted. The run ends when this reaches its capacity.
    pub each: Option<Vec<Sample>>,
}

pub struct PingPong<'a, 'b> {
    flow: &'a mut Flow,
    /// A stream that is kept going while waiting.
    load: Option<&'a mut Flow>,
    watch: &'a mut Watch<'b>,
    sequence: u64,
    /// The size of the last message sent.
    size: u32,
    next_look: u64,
    /// WRITE: the last byte of the message that is sent, and of the one that arrives.
    last_bytes: (usize, usize),
    verified_bytes: u64,
}

impl<'a, 'b> PingPong<'a, 'b> {
    pub fn new(flow: &'a mut Flow, load: Option<&'a mut Flow>, watch: &'a mut Watch<'b>) -> Self {
        let (layout, last) = (&flow.rig.layout, (flow.rig.plan.size as usize).saturating_sub(1));
        let last_bytes = (layout.draft + last, layout.sink_of(0, 0) + last);
        Self { flow, load, watch, sequence: 0, size: 0, next_look: 0, last_bytes, verified_bytes: 0 }
    }

    /// The client's side: warms up, then measures. `tally` counts the probes even if this fails.
    pub fn probe(mut self, samples: &mut Samples, progress: bool, tally: &mut Tally) -> Result<()> {
        let plan = self.flow.rig.plan.clone();
        if let Some(load) = &mut self.load {
            load.outbox.allow(Extent::Seconds(0.0).bounds(0).0);
        }
        let warm = Extent::Seconds(plan.warmup_seconds).bounds(clock::now()).1;
        while clock::now() < warm && !self.is_stopping(clock::now())? {
            self.round_trip()?;
        }

        let load_before = self.load.as_ref().map_or(0, |load| load.outbox.completed);
        let first = clock::now();
        let mut ticker = progress.then(|| Ticker::new(first, [0; 2]));
        let (iterations, deadline) = plan.extent.bounds(first);
        let mut losses_in_a_row = 0;
        let (mut now, mut is_stopped) = (first, false);
        for index in 0..iterations {
            // A probe that is late is timed from when it was due, so that a stall counts against all it delays.
            let due = plan.rate.map(|rate| deadline.min(first + (index as f64 * 1e9 / rate) as u64));
            due.map(|due| self.wait_until(due)).transpose()?;
            is_stopped = self.is_stopping(now)?;
            let start = due.unwrap_or_else(clock::now);
            if is_stopped || start >= deadline && index > 0 {
                break;
            }
            let is_answered = self.round_trip()?;
            now = clock::now();
            tally.send_seconds = (now - first) as f64 / 1e9;
            if is_answered {
                tally.sent += 1;
                let nanoseconds = now - start;
                losses_in_a_row = 0;
                samples.round_trips.record(nanoseconds);
                if let Some(ticker) = &mut ticker {
                    ticker.record(now, nanoseconds);
                }
                if let Some(each) = &mut samples.each {
                    each.push(Sample { size: self.size, start_ns: start, rtt_ns: nanoseconds });
                    if each.len() == each.capacity() {
                        break;
                    }
                }
            } else {
                (tally.unanswered, losses_in_a_row) = (tally.unanswered + 1, losses_in_a_row + 1);
            }
            if losses_in_a_row == MAX_LOSSES_IN_A_ROW {
                break;
            }
        }
        let seconds = (clock::now() - first) as f64 / 1e9;
        ensure!(
            (tally.sent > 0 || is_stopped) && losses_in_a_row < MAX_LOSSES_IN_A_ROW,
            "{losses_in_a_row} probes in a row got no answer: a firewall drops them, or the path MTU is above the network's"
        );
        let load_bits =
            |load: &Flow| ((load.outbox.completed - load_before) * 8) as f64 * f64::from(load.rig.plan.size);
        tally.load_gbit_per_s = self.load.as_deref().map(|load| load_bits(load) / seconds / 1e9);
        tally.send_seconds = seconds;
        self.finish(tally)
    }

    /// The server's side: answers until the client has finished.
    pub fn echo(mut self, tally: &mut Tally) -> Result<()> {
        let (mut answered, mut seen) = (0, 0);
        let writes = self.flow.rig.plan.op == Operation::Write;
        while self.watch.peer_sent.is_none() {
            self.flow.poll()?;
            if self.flow.inbox.received != answered {
                answered = self.flow.inbox.received;
                self.send(self.flow.inbox.last_sequence)?;
            } else if writes && self.arrived_marker() != seen {
                seen = self.arrived_marker();
                self.check_write(seen)?;
                self.write(seen)?;
            } else {
                self.watch.idle(&self.flow.rig)?;
                continue;
            }
            self.watch.busy();
            // The client decides when to end, so this only passes our own Ctrl-C on.
            self.watch.is_stopping()?;
        }
        self.finish(tally)
    }

    #[inline]
    fn is_stopping(&mut self, now: u64) -> Result<bool> {
        if now >= self.next_look {
            self.next_look = now + LOOK_INTERVAL_NS;
            self.watch.tick(now)?;
        }
        self.watch.is_stopping()
    }

    fn finish(self, tally: &mut Tally) -> Result<()> {
        self.watch.finish(0)?;
        // The server says that it has finished only after the client has.
        while self.watch.peer_sent.is_none() {
            self.flow.rig.device.progress();
            self.watch.idle(&self.flow.rig)?;
        }
        tally.verified_bytes = self.verified_bytes + self.flow.verified_bytes();
        Ok(())
    }

    /// Says whether the answer came.
    #[inline]
    fn round_trip(&mut self) -> Result<bool> {
        let sequence = self.sequence;
        self.sequence += 1;
        match self.flow.rig.plan.op {
            Operation::Send => {
                let before = self.flow.inbox.received;
                self.send(sequence)?;
                self.await_answer(|this| {
                    this.flow.inbox.received != before
                        && this.flow.inbox.last_sequence as u32 == sequence as u32
                })
            }
            Operation::Write => {
                let marker = (sequence % 255) as u8 + 1;
                self.write(marker)?;
                let answered = self.await_answer(|this| this.arrived_marker() == marker)?;
                if answered {
                    self.check_write(marker)?;
                }
                Ok(answered)
            }
            _ => {
                self.send(sequence)?;
                self.await_answer(|this| this.flow.outbox.completed > sequence)
            }
        }
    }

    #[inline]
    fn send(&mut self, sequence: u64) -> Result<()> {
        while !self.flow.outbox.has_room() {
            if !self.flow.poll()? {
                self.watch.idle(&self.flow.rig)?;
                self.watch.expect_answer(&self.flow.rig)?;
            }
        }
        self.flow.outbox.post_one(&self.flow.rig, sequence)?;
        self.size = self.flow.rig.plan.size_of(sequence);
        // The receive is replaced while the message is on its way.
        self.flow.inbox.repost(&self.flow.rig, 0)
    }

    /// WRITEs a message whose last byte is `marker`.
    #[inline]
    fn write(&mut self, marker: u8) -> Result<()> {
        let rig = &self.flow.rig;
        if rig.plan.verify {
            rig.memory.copy(rig.layout.source_of(0, marker.into()), rig.layout.draft, rig.plan.size as usize);
        }
        rig.memory.store_byte(self.last_bytes.0, marker);
        self.send(marker.into())
    }

    #[inline]
    fn arrived_marker(&self) -> u8 {
        self.flow.rig.memory.load_byte(self.last_bytes.1)
    }

    #[inline]
    fn check_write(&mut self, marker: u8) -> Result<()> {
        let rig = &self.flow.rig;
        if !rig.plan.verify {
            return Ok(());
        }
        let size = rig.plan.size_of(marker.into());
        self.verified_bytes += u64::from(size);
        let [got, expected] = [rig.layout.sink_of(0, 0), rig.layout.source_of(0, marker.into())]
            .map(|buffer| buffer + (rig.plan.size - size) as usize);
        rig.memory.verify(got, expected, size as usize - 1, marker.into())
    }

    /// Polls even when waiting on memory: that drives a software device, and brings any error to light.
    #[inline]
    fn await_answer(&mut self, answered: impl Fn(&Self) -> bool) -> Result<bool> {
        self.watch.busy();
        loop {
            self.keep_load_going()?;
            self.flow.poll()?;
            if answered(self) {
                return Ok(true);
            }
            self.watch.idle(&self.flow.rig)?;
            if self.watch.quiet_ns > LOSS_NS {
                if !self.flow.rig.plan.is_reliable() {
                    return Ok(false);
                }
                self.watch.expect_answer(&self.flow.rig)?;
            }
        }
    }

    #[inline]
    fn keep_load_going(&mut self) -> Result<()> {
        self.load.as_mut().map_or(Ok(()), |load| load.step().map(drop))
    }

    fn wait_until(&mut self, due: u64) -> Result<()> {
        loop {
            let now = clock::now();
            let Some(left) = due.checked_sub(now).filter(|&left| left > 0) else { return Ok(()) };
            if left > WAKE_EARLY_NS {
                self.watch.tick(now)?;
                if self.watch.is_stopping()? {
                    return Ok(());
                }
                if self.flow.rig.plan.events {
                    std::thread::sleep(NAP.min(Duration::from_nanos(left - WAKE_EARLY_NS)));
                }
            }
            self.keep_load_going()?;
            self.flow.poll()?;
        }
    }
}
