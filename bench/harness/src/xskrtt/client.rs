//! Sends probes one at a time, and books whatever comes back.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use adverb::xsk::Envelope;
use anyhow::{Result, bail, ensure};

use super::args::Args;
use super::figures::Probe;
use super::message::{Kind, Message};
use super::output;
use super::port::{Arrival, Port};
use super::summary::Counts;
use crate::interrupt;

const DEFAULT_COUNT: u32 = 1000;
/// A run ends early once the server has been silent for this long, and for this many probes.
const LONGEST_SILENCE: (Duration, usize) = (Duration::from_secs(3), 10);
/// The end of a pause is spun through, so that the next probe finds the core awake.
const WAKING_TIME: Duration = Duration::from_millis(5);
/// One bit for each kind of reply.
const ALL_REPLIES: u8 = 1 << Kind::Received as u8 | 1 << Kind::Sent as u8 | 1 << Kind::UserTime as u8;

#[derive(Default)]
pub struct Run {
    pub probes: Vec<Probe>,
    pub counts: Counts,
    /// The replies that each probe has had, in time or not.
    replies: Vec<u8>,
    /// The last probe's timeout has not passed.
    waiting: bool,
    gave_up: bool,
}

pub fn probe(port: &mut Port, args: &Args, route: &Envelope) -> Result<Run> {
    let (length, most) = (args.request_len(), port.max_payload(route));
    ensure!(length <= most, "-s {length} does not fit a frame on {}: the most is {most}", args.interface);
    let (mut run, first_id) = (Run::default(), fastrand::u32(..));
    let (mut heard_at, mut unheard) = (Instant::now(), 0);
    for index in 0..args.count.unwrap_or(DEFAULT_COUNT) {
        let (id, started) = (first_id.wrapping_add(index), Instant::now());
        run.begin(id);
        let submitted = port.send(route, &Message::request(id), length, Some(index.into()))?;
        run.probes[index as usize].tx_user = submitted;
        await_replies(port, &mut run, route.destination, started + args.timeout)?;
        if interrupt::check().is_err() {
            run.abandon();
            break;
        }
        (heard_at, unheard) = if run.end() { (Instant::now(), 0) } else { (heard_at, unheard + 1) };
        if args.each {
            output::print_probe(args, index, &run.probes[index as usize])?;
        }
        run.gave_up = heard_at.elapsed() > LONGEST_SILENCE.0 && unheard >= LONGEST_SILENCE.1;
        if run.gave_up || !pause(port, &mut run, route.destination, started + args.interval)? {
            break;
        }
    }
    Ok(run)
}

fn await_replies(port: &mut Port, run: &mut Run, peer: SocketAddr, deadline: Instant) -> Result<()> {
    let (last, mut stamped) = (run.probes.len() - 1, false);
    while !(stamped && run.replies[last] == ALL_REPLIES) && interrupt::check().is_ok() {
        let (now, arrival) = (Instant::now(), port.receive());
        if let Some((tag, timestamps)) = port.collect_timestamps().filter(|&(tag, _)| tag == last as u64) {
            let probe = &mut run.probes[tag as usize];
            (probe.tx_driver, probe.tx_hardware, stamped) = (timestamps.software, timestamps.hardware, true);
        }
        // A reply that waits in the ring is not late just because this process was kept from running.
        let was_reply = arrival.is_some_and(|arrival| run.book(&arrival, peer));
        if !was_reply {
            if now > deadline {
                break;
            }
            port.spin(now)?;
        }
    }
    Ok(())
}

/// Returns false if it was interrupted.
fn pause(port: &mut Port, run: &mut Run, peer: SocketAddr, end: Instant) -> Result<bool> {
    while interrupt::check().is_ok() {
        if let Some(arrival) = port.receive() {
            run.book(&arrival, peer);
        }
        let now = Instant::now();
        match end.checked_duration_since(now) {
            None => return Ok(true),
            Some(left) if left > WAKING_TIME => port.sleep(left - WAKING_TIME)?,
            Some(_) => port.spin(now)?,
        }
    }
    Ok(false)
}

impl Run {
    fn begin(&mut self, id: u32) {
        self.probes.push(Probe { id, ..Probe::default() });
        self.replies.push(0);
        self.waiting = true;
    }

    /// Returns whether it was a reply that the current probe was waiting for.
    fn book(&mut self, arrival: &Arrival, peer: SocketAddr) -> bool {
        let index_of = |message: &Message| message.id.wrapping_sub(self.probes[0].id) as usize;
        let Some((message, ..)) = arrival.message.filter(|(message, from, _)| {
            from.source == peer && message.kind != Kind::Request && index_of(message) < self.probes.len()
        }) else {
            self.counts.foreign += 1;
            return false;
        };
        let (index, bit) = (index_of(&message), 1 << message.kind as u8);
        if self.replies[index] & bit != 0 {
            self.counts.duplicate += 1;
            return false;
        }
        self.replies[index] |= bit;
        if !self.waiting || index + 1 != self.probes.len() {
            self.counts.late += 1;
            return false;
        }
        let probe = &mut self.probes[index];
        match message.kind {
            Kind::Received => {
                (probe.rx_xdp, probe.rx_hardware) =
                    (arrival.timestamps.software, arrival.timestamps.hardware);
                (probe.rx_user, probe.peer_rx) = (Some(arrival.time), message.value);
                probe.peer_rx_basis = message.basis;
            }
            Kind::Sent => (probe.peer_tx, probe.peer_tx_basis) = (message.value, message.basis),
            Kind::UserTime | Kind::Request => probe.peer_xsk = message.value,
        }
        true
    }

    /// Counts the current probe. Returns whether it had any reply.
    fn end(&mut self) -> bool {
        let replies = self.replies[self.replies.len() - 1];
        *match replies {
            0 => &mut self.counts.lost,
            ALL_REPLIES => &mut self.counts.complete,
            _ => &mut self.counts.partial,
        } += 1;
        (self.counts.sent, self.waiting) = (self.counts.sent + 1, false);
        replies != 0
    }

    /// A probe that a signal cut short is not a lost one.
    fn abandon(&mut self) {
        self.probes.pop();
        self.replies.pop();
    }

    /// Losses are a result. Only a server that never answered, or fell silent, is a failure.
    pub fn verdict(&self, args: &Args, peer: SocketAddr) -> Result<()> {
        let Counts { sent, lost, late, .. } = self.counts;
        ensure!(sent > 0, "interrupted");
        if lost == sent && late > 0 {
            bail!("every reply from {peer} took longer than {:?}; raise --timeout", args.timeout);
        } else if lost == sent {
            bail!(
                "{peer} answered none of {sent} probes; run `adverb xskrtt IFNAME --port {}` there, and check that \
                 the path lets datagrams of {} bytes through to that port",
                peer.port(),
                args.request_len()
            );
        }
        ensure!(!self.gave_up, "{peer} stopped answering, so the run ended after {sent} probes");
        Ok(())
    }
}
