//! Everything behind the claim: the link, the transports, and the far ends of the rings.
//!
//! A round's work follows what is happening, never how many queue pairs exist: posts arrive through the ready set,
//! packets name their queue pair, and deadlines live in a wheel.

mod context;
mod lifecycle;
mod pair;
mod peers;
mod resources;
mod schedule;
mod slots;

use std::net::SocketAddr;
use std::sync::Arc;

pub use pair::{Ends, Path, ReceiveSource};
pub use resources::{Arming, Completions, Receives};
pub use schedule::Core;
pub use slots::{PostedReceive, PostedSend, SGE_LEN, write_list};

use super::links::{AnyLink, with_link};
use crate::clock;
use crate::device::signal::Signal;
use crate::link::Link;
use crate::queue::{ReadySet, Served};
use crate::transport::{Load, NEVER};
use crate::types::Counters;

/// While packets keep coming, timers wait up to this many rounds: what they wait for may be among those packets.
const ROUNDS_BEFORE_TIMERS: u32 = 32;
/// After a held ACK was left for the progress thread, this many go out at once.
const HASTY_ACKS: u32 = 64;
/// A burst this long is no ping-pong: its sender waits for the ACK, not for a reply.
const STREAM_PACKETS: u32 = 8;
/// How soon to try again when the link has no room.
const LINK_RETRY: u64 = 20_000;

/// Whether a partly filled batch may stay in the link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flush {
    All,
    FullBatches,
}

/// What a round does with the ACKs that it comes to owe.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Acks {
    /// Holds them for the next call. If that posts a reply, they follow it and do not delay it.
    MayWait,
    AtOnce,
    /// Sends them at once. Any that were held have waited for the progress thread, so holding did not pay.
    Overdue,
}

pub struct Engine {
    link: AnyLink,
    pub core: Core,
    /// The link holds packets that it has not transmitted.
    unflushed: bool,
    busy_rounds: u32,
    holds_acks: bool,
    hasty_acks: u32,
    /// When the last round ran.
    pub ran_at: u64,
}

impl Engine {
    pub fn new(link: AnyLink, local: SocketAddr, capacity: Load, event_signal: Arc<Signal>) -> Self {
        let core = Core::new(local, capacity, event_signal);
        Self { link, core, unflushed: false, busy_rounds: 0, holds_acks: false, hasty_acks: 0, ran_at: 0 }
    }

    /// Whether polling must make no system call.
    pub fn shuns_system_calls(&self) -> bool {
        matches!(self.link, AnyLink::Shm(_))
    }

    /// Gives a turn to each queue pair that has something to send.
    #[inline]
    pub fn send(&mut self, ready: &ReadySet, flush: Flush) {
        ready.drain(|index| self.core.activate(index));
        if self.core.has_active() || self.unflushed {
            self.transmit(flush);
        }
    }

    fn transmit(&mut self, flush: Flush) {
        let now = clock::now();
        self.holds_acks = false;
        self.unflushed = with_link!(&mut self.link, |link| {
            self.core.take_turns(link, now);
            flush == Flush::FullBatches || !link.flush()
        });
    }

    /// Sends, takes in one burst and fires timers. Returns whether anything had arrived.
    #[inline]
    pub fn run(&mut self, ready: &ReadySet, acks: Acks) -> bool {
        if acks == Acks::Overdue && self.holds_acks {
            self.hasty_acks = HASTY_ACKS;
        }
        self.core.wake_stalled();
        self.send(ready, Flush::All);

        let (core, now) = (&mut self.core, clock::now());
        let mut packets = 0;
        let received = with_link!(&mut self.link, |link| link.receive(|origin, packet| {
            packets += 1;
            core.receive(origin, packet, now);
        }));
        core.end_burst(now);
        self.ran_at = now;
        self.busy_rounds = if received { (self.busy_rounds + 1) % ROUNDS_BEFORE_TIMERS } else { 0 };
        if self.busy_rounds == 0 {
            core.fire_timers(now);
        }

        if core.has_active() {
            if core.is_urgent() || packets >= STREAM_PACKETS || acks != Acks::MayWait || self.hasty_acks > 0 {
                self.hasty_acks = self.hasty_acks.saturating_sub((acks == Acks::MayWait).into());
                self.transmit(Flush::All);
            } else {
                self.holds_acks = true;
            }
        }
        received
    }

    /// When a round is next due, even if nothing is posted and no packet comes.
    #[inline]
    pub fn next_deadline(&self) -> u64 {
        if self.unflushed || self.core.is_link_full() {
            clock::now() + LINK_RETRY
        } else if self.core.has_active() {
            0
        } else {
            self.core.next_timer()
        }
    }

    /// Returns false if packets are waiting.
    pub fn prepare_to_sleep(&mut self) -> bool {
        with_link!(&mut self.link, |link| link.prepare_to_sleep())
    }

    pub fn report_hop_limits(&mut self) {
        with_link!(&mut self.link, |link| link.report_hop_limits());
    }

    pub fn counters(&mut self) -> Counters {
        let mut total = with_link!(&self.link, |link| link.counters());
        total += &self.core.counters();
        total
    }
}

impl Served for Engine {
    fn serve(&mut self, ready: &ReadySet) {
        self.send(ready, Flush::All);
    }

    fn has_deadline(&self) -> bool {
        self.next_deadline() != NEVER
    }
}
