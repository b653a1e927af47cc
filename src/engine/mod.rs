//! One software device without its threads, clock and descriptors: queue pairs, peers, scheduling, timers and QP 1.
//!
//! The link and the time are passed in, so the simulator runs all of it. A round's work follows what is happening,
//! never how many queue pairs exist: posts arrive through the ready set, packets name their queue pair, and
//! deadlines live in a wheel.

#![forbid(unsafe_code)]

mod acks;
mod arrivals;
mod batching;
mod context;
mod credit;
mod framing;
mod glances;
mod grant;
mod groups;
mod lifecycle;
mod line;
mod lists;
mod liveness;
mod management;
pub mod numbering;
mod pair;
mod peers;
mod resources;
mod rings;
mod schedule;
mod slots;
mod status;
mod wheel;

use core::net::SocketAddr;

use acks::AckPolicy;
pub use acks::Acks;
pub use batching::{Post, PostHistory, Posting};
use glances::Glances;
pub use management::Notice;
pub use pair::{Path, QueueEnds, ReceiveSource};
pub use resources::{Arming, Completions, Notify, Receives, Resources};
pub use schedule::Scheduler;
pub use slots::{PostedReceive, PostedSend, SGE_LEN, write_list};
pub use status::{PairStatus, Wait};

use crate::link::{Arrived, Link};
use crate::queue::{ReadySet, Served};
use crate::time::{Instant, Interval};
use crate::transport::InFlight;
use crate::types::Counters;

/// While packets keep coming, timers wait up to this many rounds: what they wait for may be among those packets.
const ROUNDS_BEFORE_TIMERS: u32 = 32;
/// A burst of this many packets is no ping-pong: its sender waits for the ACK, not for a reply.
const STREAM_PACKETS: u32 = 8;
/// How soon to try again when the link has no room: a 10 Gbit/s NIC has sent 25 kB by then.
const LINK_RETRY: Interval = Interval::micros(20);

/// What the engine needs of its surroundings besides a link.
pub trait Host: Send {
    fn now(&self) -> Instant;
    /// Bits that nobody outside can predict. Only handshakes ask.
    fn random(&mut self) -> u64;
}

/// What a device is opened with.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Where it receives.
    pub local: SocketAddr,
    /// What its link holds, and a RoCEv2 peer's is taken to.
    pub capacity: InFlight,
    /// Whether it opens channels to other adverb devices.
    pub channels: bool,
    /// How long a silent adverb peer is waited for.
    pub patience: Interval,
    /// A post this soon after an arrival is a reply, and an ACK may wait this long for one.
    pub reply_time: Interval,
}

/// Whether a partly filled batch may be kept back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flush {
    All,
    FullBatches,
}

pub struct Engine<L, H> {
    pub link: L,
    pub scheduler: Scheduler,
    host: H,
    acks: AckPolicy,
    glances: Glances,
    /// The link holds packets that it has not transmitted.
    unflushed: bool,
    /// The last transmission left anything at all for the next.
    has_leftovers: bool,
    busy_rounds: u32,
    /// The clock's last reading.
    pub ran_at: Instant,
}

impl<L: Link, H: Host> Engine<L, H> {
    pub fn new(link: L, mut host: H, settings: Settings, resources: Resources) -> Self {
        let scheduler = Scheduler::new(settings, resources, [host.random(), host.random()]);
        let (acks, ran_at) = (AckPolicy::new(settings.reply_time), Instant::ZERO);
        Self {
            link,
            scheduler,
            host,
            acks,
            glances: Glances::new(settings.reply_time),
            unflushed: false,
            has_leftovers: false,
            busy_rounds: 0,
            ran_at,
        }
    }

    /// Sends what has just been posted to the queue pair at `index`, and to those in `ready`.
    #[inline(always)]
    pub fn post(&mut self, ready: &ReadySet, index: u32, flush: Flush) {
        if self.has_leftovers
            || !ready.is_empty()
            || !self.scheduler.send_lone(index, &mut self.link, self.ran_at)
        {
            return self.send(ready, Some(index), flush);
        }
        self.scheduler.release_acks(false);
        // An ACK must show together with the message: a peer that watches memory stops polling when it has the ACK.
        if self.scheduler.has_work() {
            self.ran_at = self.host.now();
            self.acks.on_post(self.ran_at);
            return self.transmit(flush, self.ran_at);
        }
        self.link.flush();
        // The clock is read last, where it delays nothing.
        if self.acks.awaits_reply() {
            self.ran_at = self.host.now();
            self.acks.on_post(self.ran_at);
        }
    }

    /// Gives a turn to each queue pair that was posted to: those in `ready`, and the one at `index`.
    #[inline(never)]
    pub fn send(&mut self, ready: &ReadySet, index: Option<u32>, flush: Flush) {
        let mut posted = index.inspect(|&index| self.scheduler.activate(index)).is_some();
        ready.drain(|index| {
            self.scheduler.activate(index);
            posted = true;
        });
        if posted || self.has_leftovers {
            self.ran_at = self.host.now();
            if posted {
                self.acks.on_post(self.ran_at);
                self.scheduler.release_acks(false);
            }
            self.transmit(flush, self.ran_at);
        }
    }

    /// Completions become visible last, so that a program which exits on seeing one has already acknowledged it.
    fn transmit(&mut self, flush: Flush, now: Instant) {
        self.scheduler.take_turns(&mut self.link, now);
        if self.scheduler.has_channel_work() {
            self.scheduler.serve_channels(&mut self.link, &self.host, flush, now);
        }
        if !self.scheduler.ring_backlog.is_empty() {
            self.scheduler.serve_rings(&mut self.link, now);
        }
        self.unflushed = flush == Flush::FullBatches || !self.link.flush();
        self.scheduler.resources.publish();
        self.has_leftovers =
            self.unflushed || self.scheduler.has_work() || !self.scheduler.ring_backlog.is_empty();
    }

    /// Sends, takes in one burst and fires timers. Returns whether anything had arrived.
    #[inline(always)]
    pub fn run(&mut self, ready: &ReadySet, acks: Acks) -> bool {
        if self.has_leftovers || !ready.is_empty() {
            self.send(ready, None, Flush::All);
        } else if acks == Acks::MayWait
            && self.glances.take()
            && let Some(has_arrived) = self.link.peek()
        {
            return (has_arrived || self.scheduler.has_stalled()) && self.receive(acks, self.ran_at);
        }
        self.ran_at = self.host.now();
        self.glances.on_reading(self.ran_at);
        self.receive(acks, self.ran_at)
    }

    #[inline(never)]
    fn receive(&mut self, acks: Acks, now: Instant) -> bool {
        let scheduler = &mut self.scheduler;
        let mut packets = 0;
        let received = self.link.receive(
            #[inline(always)]
            |origin, arrived| match arrived {
                Arrived::Packet(packet) => {
                    packets += 1;
                    if !scheduler.on_packet(origin, packet, now) {
                        scheduler.on_other_packet(origin, packet, &mut self.host, now);
                    }
                }
                Arrived::Datagrams(batch) => packets += scheduler.on_datagrams(origin, batch, now),
                Arrived::Frame(frame) => {
                    packets += 1;
                    scheduler.on_ring_frame(origin, frame, now);
                }
                Arrived::Gone { is_orderly } => scheduler.on_ring_gone(origin, is_orderly, now),
                Arrived::Refused(start) => scheduler.on_refused(origin, start, now),
            },
        );
        if received || scheduler.is_due(now) {
            self.follow_up(received, packets, acks, now);
        } else {
            self.busy_rounds = 0;
        }
        received
    }

    /// Fires timers, and sends what they and a burst of `packets` call for.
    #[inline(always)]
    fn follow_up(&mut self, received: bool, packets: u32, acks: Acks, now: Instant) {
        let scheduler = &mut self.scheduler;
        scheduler.end_burst(now);
        scheduler.wake_stalled(now);
        self.busy_rounds = if received { (self.busy_rounds + 1) % ROUNDS_BEFORE_TIMERS } else { 0 };
        if self.busy_rounds == 0 {
            scheduler.fire_timers(&mut self.link, now);
        }

        if scheduler.owes_acks() {
            let is_alone = !scheduler.has_work() && packets < STREAM_PACKETS;
            if !self.acks.may_hold(acks, is_alone, now) {
                scheduler.release_acks(true);
            }
        }
        if scheduler.has_work() || !scheduler.ring_backlog.is_empty() {
            self.ran_at = self.host.now();
            self.transmit(Flush::All, self.ran_at);
        } else {
            scheduler.resources.publish();
        }
    }

    /// Sends what a call outside the data path has caused.
    pub fn settle(&mut self) {
        let now = self.host.now();
        self.scheduler.wake_stalled(now);
        self.transmit(Flush::All, now);
    }

    /// When a round is next due, even if nothing is posted and no packet comes.
    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.next_work().min(self.scheduler.liveness.deadline())
    }

    #[inline]
    fn next_work(&self) -> Instant {
        if self.unflushed || self.scheduler.is_link_full() {
            self.host.now() + LINK_RETRY
        } else if self.scheduler.has_work() {
            Instant::ZERO
        } else {
            let backlog = Some(&self.scheduler.ring_backlog).filter(|backlog| !backlog.is_empty());
            let look_at = backlog.map_or(Instant::NEVER, |backlog| backlog.next_look(self.host.now()));
            let ack_at = if self.scheduler.owes_acks() { self.acks.deadline() } else { Instant::NEVER };
            self.scheduler.timers.next_deadline().min(look_at).min(ack_at)
        }
    }

    pub fn counters(&mut self) -> Counters {
        let mut total = self.link.counters();
        total += &self.scheduler.counters();
        total
    }
}

impl<L: Link, H: Host> Served for Engine<L, H> {
    fn serve(&mut self, ready: &ReadySet) {
        self.send(ready, None, Flush::All);
    }

    /// Keepalives do not count: a parked progress thread has their deadline already.
    fn has_deadline(&self) -> bool {
        self.next_work() != Instant::NEVER
    }
}
