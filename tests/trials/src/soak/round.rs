//! One round of the soak, as either process plays it: connect, run, meet a fault, account for everything, close.

use std::thread;
use std::time::Instant;

use adverb::raw::{Connection, ProtectionDomain};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::line::{Line, PATIENCE};
use super::managed;
use crate::traffic::{Terms, Totals, Traffic};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fault {
    None,
    /// The link goes down and comes back within the retry time.
    Flap,
    /// The link stays down until both sides have given up.
    Outage,
    /// The peer process is killed.
    Kill,
    Deregister,
    Destroy,
}

impl Fault {
    pub fn is_fatal(self) -> bool {
        !matches!(self, Self::None | Self::Flap)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub terms: Terms,
    pub connections: u64,
    /// Requests on each connection before the fault, and again after one that it survives.
    pub requests: u64,
    pub fault: Fault,
    /// The side that causes the fault.
    pub culprit: u64,
    /// The side that listens, if they connect by address and port and not by swapping endpoints.
    pub listener: Option<u64>,
}

pub struct Round<'a> {
    plan: Plan,
    line: &'a mut Line,
    connections: Vec<Connection>,
    ends: Vec<Traffic>,
    /// The other side's totals, once it has drained.
    report: Option<Vec<Totals>>,
}

impl<'a> Round<'a> {
    /// Plays side 0 or 1. `cause` brings about the faults that lie outside the device.
    pub fn play(
        pd: &ProtectionDomain,
        line: &'a mut Line,
        plan: Plan,
        side: u64,
        cause: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<Totals>> {
        let mut round = Self::connect(pd, line, plan, side)?;
        if side == plan.culprit {
            round.run("the first requests", u64::MAX, |end| {
                end.totals.requests >= plan.requests || end.failure.is_some()
            })?;
            cause()?;
            round.take_away()?;
        }
        if side != plan.culprit || plan.fault != Fault::Destroy {
            round.drain(side)?;
        }
        let totals: Vec<_> = round.ends.iter().map(|end| end.totals).collect();
        if plan.fault != Fault::Kill {
            round.line.send(&totals)?;
            round.await_report()?;
        }
        round.close(side)?;
        Ok(totals)
    }

    fn connect(pd: &ProtectionDomain, line: &'a mut Line, plan: Plan, side: u64) -> Result<Self> {
        let terms = |index| Terms { seed: plan.terms.seed.wrapping_add(index), ..plan.terms };
        let mut ends = (0..plan.connections)
            .map(|index| Traffic::new(pd, terms(index), side))
            .collect::<Result<Vec<_>>>()?;
        let cards = line.swap(&ends.iter().map(Traffic::card).collect::<Result<Vec<_>>>()?)?;
        let connections = match plan.listener {
            Some(listener) if listener == side => managed::accept(pd, line, &mut ends, &cards)?,
            Some(_) => managed::connect(line, &mut ends, &cards)?,
            None => {
                ends.iter_mut().zip(&cards).try_for_each(|(end, card)| end.connect(card))?;
                Vec::new()
            }
        };
        line.swap(&())?;
        Ok(Self { plan, line, connections, ends, report: None })
    }

    /// Takes the region or the queue pair from under the peer's traffic, which must then change no byte.
    fn take_away(&mut self) -> Result<()> {
        let take = match self.plan.fault {
            Fault::Deregister => Traffic::deregister,
            Fault::Destroy => Traffic::destroy_queues,
            _ => return Ok(()),
        };
        self.ends.iter_mut().for_each(take);
        let before: Vec<_> = self.ends.iter().map(Traffic::snapshot).collect();
        self.await_report()?;
        ensure!(self.ends.iter().map(Traffic::snapshot).eq(before), "memory changed after it was given back");
        Ok(())
    }

    /// Posts on until the fault has had its effect, and waits for every request to complete.
    fn drain(&mut self, side: u64) -> Result<()> {
        let Plan { fault, requests, culprit, .. } = self.plan;
        if fault.is_fatal() {
            self.run("the failure", u64::MAX, |end| end.failure.is_some())?;
        } else if side == culprit {
            let goal = requests + self.ends.iter().map(|end| end.totals.requests).min().unwrap_or(0);
            self.run("the later requests", u64::MAX, |end| end.totals.requests >= goal)?;
        } else {
            self.until("the culprit's report", |round| {
                round.step(u64::MAX)?;
                round.has_report()
            })?;
        }
        self.run("the last requests", 0, Traffic::drained)
    }

    fn close(&mut self, side: u64) -> Result<()> {
        let Plan { fault, culprit, .. } = self.plan;
        if let (false, Some(report)) = (fault.is_fatal(), self.report.take()) {
            self.until("the last messages", |round| {
                round.step(0)?;
                Ok(round.ends.iter().zip(&report).all(|(end, peer)| end.has_received(peer)))
            })?;
            self.ends.iter().zip(&report).try_for_each(|(end, peer)| end.audit(peer))?;
        }
        if (fault, side) != (Fault::Destroy, culprit) {
            if self.plan.listener.is_none() {
                self.ends.iter_mut().try_for_each(Traffic::flush)?;
            } else {
                self.line.swap(&())?;
                managed::disconnect(&self.connections, side == culprit)?;
            }
            self.until("the flush", |round| {
                round.ends.iter_mut().try_for_each(Traffic::collect)?;
                Ok(round.ends.iter().all(Traffic::flushed))
            })?;
            // Any further completion is one too many, and fails here.
            self.ends.iter_mut().try_for_each(Traffic::collect)?;
        }
        Ok(())
    }

    fn await_report(&mut self) -> Result<()> {
        self.until("the other side's report", |round| {
            round.ends.iter_mut().filter(|end| end.has_queues()).try_for_each(Traffic::collect)?;
            round.has_report()
        })
    }

    fn has_report(&mut self) -> Result<bool> {
        if self.report.is_none() {
            self.report = self.line.try_receive()?;
        }
        Ok(self.report.is_some())
    }

    fn step(&mut self, limit: u64) -> Result<()> {
        for end in &mut self.ends {
            end.step(limit)?;
            ensure!(
                self.plan.fault.is_fatal() || end.failure.is_none(),
                "a request failed: {:?}",
                end.failure
            );
        }
        Ok(())
    }

    fn run(&mut self, what: &str, limit: u64, done: impl Fn(&Traffic) -> bool) -> Result<()> {
        self.until(what, |round| round.step(limit).map(|()| round.ends.iter().all(&done)))
    }

    fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !done(self)? {
            ensure!(Instant::now() < deadline, "a hang, waiting for {what}");
            thread::yield_now();
        }
        Ok(())
    }
}
