//! The bandwidth loop, which is the same on both sides.

use adverb::clock;
use anyhow::{Result, ensure};

use super::flow::Flow;
use super::plan::Extent;
use super::tally::Tally;
use super::ticker::Ticker;
use super::watch::Watch;

/// How long UC and UD messages may trail the sender's word that it has finished.
const LINGER_NS: u64 = 200_000_000;

/// Sends for `extent`, if there is one, and serves the other side until that has finished too.
///
/// `tally` is kept up to date, so that it holds what was sent even if this fails.
pub fn stream(
    flow: &mut Flow,
    watch: &mut Watch<'_>,
    extent: Option<Extent>,
    progress: bool,
    tally: &mut Tally,
) -> Result<()> {
    let mut arrivals = Arrivals { before: flow.inbox.received, count: 0, first: 0, last: 0 };
    let (verified_before, bytes_before) = (flow.verified_bytes(), flow.inbox.received_bytes);
    if let Some(extent) = extent
        && !watch.is_stopping()?
    {
        let (start, before) = (clock::now(), flow.sent());
        let mut ticker = progress.then(|| Ticker::new(start, before));
        let (iterations, deadline) = extent.bounds(start);
        flow.outbox.allow(iterations);
        let mut is_ending = false;
        while !flow.outbox.is_done() {
            let now = step(flow, watch, &mut arrivals)?;
            if flow.sent()[0] - before[0] != tally.sent {
                [tally.sent, tally.sent_bytes] = [0, 1].map(|at| flow.sent()[at] - before[at]);
                tally.send_seconds = (now - start) as f64 / 1e9;
            }
            watch.expect_answer(&flow.rig)?;
            if let Some(ticker) = &mut ticker {
                ticker.count(now, flow.sent());
            }
            if !is_ending && (now >= deadline || watch.is_stopping()?) {
                // One more on each lane, whose completion vouches for the unsignalled ones before it.
                flow.outbox.allow(1);
                is_ending = true;
            }
        }
    }
    watch.finish(tally.sent)?;

    let expected = loop {
        match watch.peer_sent {
            Some(sent) => break if flow.rig.plan.uses_receives() { sent } else { 0 },
            None => step(flow, watch, &mut arrivals)?,
        };
    };
    let reliable = flow.rig.plan.is_reliable();
    watch.busy();
    while arrivals.count < expected && (reliable || watch.quiet_ns < LINGER_NS) {
        step(flow, watch, &mut arrivals)?;
        watch.expect_answer(&flow.rig)?;
    }
    let Arrivals { count, first, last, .. } = arrivals;
    ensure!(!reliable || count == expected, "{expected} messages were sent, and {count} arrived");
    ensure!(
        count > 0 || expected == 0,
        "none of {expected} messages arrived: a firewall drops them, or the path MTU is above the network's"
    );
    (tally.received, tally.received_bytes) = (count, flow.inbox.received_bytes - bytes_before);
    tally.receive_seconds = (last - first) as f64 / 1e9;
    tally.verified_bytes = flow.verified_bytes() - verified_before;
    Ok(())
}

struct Arrivals {
    before: u64,
    count: u64,
    first: u64,
    last: u64,
}

/// Posts and polls once, and returns the time.
#[inline]
fn step(flow: &mut Flow, watch: &mut Watch<'_>, arrivals: &mut Arrivals) -> Result<u64> {
    let worked = flow.step()?;
    let now = clock::now();
    if !worked {
        watch.idle(&flow.rig)?;
        return Ok(now);
    }
    let count = flow.inbox.received - arrivals.before;
    if count != arrivals.count {
        arrivals.first = if arrivals.count == 0 { now } else { arrivals.first };
        (arrivals.count, arrivals.last) = (count, now);
    }
    watch.busy();
    watch.tick(now)?;
    Ok(now)
}
