//! Serving channels: their queue pairs take turns to append frames, and the streams go to the link.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::mem::{replace, take};

use super::context::{Context, Stream};
use super::grant::Grant;
use super::numbering::TABLE_LEN;
use super::pair::Waiting;
use super::peers::{BULK_BYTES, Peer, by_port};
use super::{Flush, Host, Scheduler, Settings};
use crate::channel::{Channel, MAX_BATCH, Outlet, Pool, Rest, State, Stop};
use crate::error::Result;
use crate::link::{Batch, Lane, Link, Route};
use crate::time::Instant;
use crate::transport::{Blocked, InFlight};
use crate::wire::channel::{Frame, Hello, MAX_FRAME_PAYLOAD, Stamp};

/// Answers to hellos that can wait for the end of a burst.
const MAX_ANSWERS: usize = 256;
/// Queue pairs that one batch can be bounced from. It has at most half as many frames.
const MAX_BOUNCES: usize = 2 * MAX_BATCH / 12;

/// What a device's channels share.
pub struct Channels {
    pub pool: Pool,
    pub grant: Grant,
    /// Tells this device from others that have had its address and port.
    pub device: u64,
    /// Peers whose channel may have something to send. It has room for all of them.
    listed: VecDeque<u32>,
    answers: Vec<(Route, u8, Hello)>,
    /// Queue pairs that the batch being received has requests for, and that take none.
    bounces: Vec<u32>,
}

impl Channels {
    pub fn new(settings: &Settings, device: u64) -> Self {
        let grant = Grant::new(settings.capacity.bytes);
        let answers = Vec::with_capacity(if settings.channels { MAX_ANSWERS } else { 0 });
        Self { pool: Pool::default(), grant, device, listed: VecDeque::new(), answers, bounces: Vec::new() }
    }

    /// Makes room for this many peers, so that the data path need not.
    pub fn reserve(&mut self, peers: usize) -> Result<()> {
        self.listed.reserve(peers.saturating_sub(self.listed.len()));
        self.bounces.reserve(MAX_BOUNCES);
        self.pool.reserve()
    }

    #[inline]
    pub fn list(&mut self, key: u32, peer: &mut Peer) {
        if !replace(&mut peer.is_listed, true) {
            self.listed.push_back(key);
        }
    }

    pub fn unlist(&mut self, key: u32) {
        self.listed.retain(|&other| other != key);
    }

    pub fn answer(&mut self, route: Route, traffic_class: u8, hello: Hello) {
        if self.answers.len() < MAX_ANSWERS {
            self.answers.push((route, traffic_class, hello));
        }
    }

    #[cold]
    pub fn bounce(&mut self, qpn: u32) {
        if self.bounces.last() != Some(&qpn) && self.bounces.len() < MAX_BOUNCES {
            self.bounces.push(qpn);
        }
    }

    /// Returns false if the peer could not be told of all.
    #[inline]
    pub fn send_bounces(&mut self, channel: &mut Channel) -> bool {
        let mut is_complete = self.bounces.len() < MAX_BOUNCES;
        while let Some(qpn) = self.bounces.pop() {
            is_complete &= tell_closed(channel, &mut self.pool, qpn);
        }
        is_complete
    }
}

fn tell_closed(channel: &mut Channel, pool: &mut Pool, qpn: u32) -> bool {
    channel.sender.append(pool, &Frame::Closed(qpn), None, |_, _| ()).is_some()
}

pub fn send_hello(link: &mut impl Link, route: Route, traffic_class: u8, hello: &Hello) {
    let route = by_port(route, hello.flags.contains(crate::wire::channel::HelloFlags::ALTERNATE));
    // Each goes alone, and before any data: a batch would lose the short ones with one that is too long.
    if link.flush() && link.send(&route, traffic_class, hello.length.into(), |packet| hello.write(packet)) {
        link.flush();
    }
}

/// One peer's datagrams on their way into the link.
struct Way<'a, L> {
    link: &'a mut L,
    route: Route,
    lane: Lane,
    traffic_class: u8,
}

impl<L: Link> Outlet for Way<'_, L> {
    #[inline(always)]
    fn send(&mut self, segment: usize, length: usize, fill: impl FnMut(usize, &mut [u8])) -> usize {
        let Self { lane, traffic_class, .. } = *self;
        self.link.send_batch(&Batch { route: &self.route, lane, traffic_class, segment, length }, fill)
    }
}

impl Scheduler {
    #[inline]
    pub(super) fn has_channel_work(&self) -> bool {
        !self.channels.listed.is_empty() || !self.channels.answers.is_empty()
    }

    pub(super) fn serve_channels(
        &mut self,
        link: &mut impl Link,
        host: &impl Host,
        flush: Flush,
        mut now: Instant,
    ) {
        for (route, traffic_class, hello) in self.channels.answers.drain(..) {
            send_hello(link, route, traffic_class, &hello);
        }
        for left in (0..self.channels.listed.len()).rev() {
            let Some(key) = self.channels.listed.pop_front() else { break };
            self.serve_channel(key, link, host, flush, now);
            if left > 0 {
                now = host.now();
            }
        }
    }

    #[inline(always)]
    fn serve_channel(
        &mut self,
        key: u32,
        link: &mut impl Link,
        host: &impl Host,
        flush: Flush,
        now: Instant,
    ) {
        let peer = &mut self.peers.table[key as usize];
        // It is taken out, so that each turn can reach the whole scheduler.
        let Some(mut channel) = peer.channel.take() else { return };
        if channel.has_hellos(now) {
            channel
                .send_hellos(now, |hello| send_hello(link, peer.path.route, peer.path.traffic_class, hello));
        }
        let outcome = match channel.state() {
            State::Open => self.send_stream(key, &mut channel, link, host, flush, now),
            State::Absent => {
                self.turn_away(key, &mut channel, now);
                Ok(())
            }
            _ => Ok(()),
        };

        let peer = &mut self.peers.table[key as usize];
        peer.is_listed = false;
        let is_starved = channel.is_open() && peer.has_waiting() && channel.sender.is_drained();
        if outcome.is_err() || is_starved {
            channel.retry_later(now);
        } else if channel.sender.uncut() > 0 && !peer.has_waiting() {
            self.channels.list(key, peer);
        } else if peer.members == 0
            && channel.sender.is_drained()
            && let Some(farewell) = channel.close(&mut self.channels.pool)
        {
            send_hello(link, peer.path.route, peer.path.traffic_class, &farewell);
        }
        self.timers.fire_by(TABLE_LEN + key, channel.deadline(), now);
        peer.channel = Some(channel);
        if outcome == Err(Stop::PoolEmpty) {
            self.reopen(key, now);
        }
    }

    #[inline(always)]
    fn send_stream(
        &mut self,
        key: u32,
        channel: &mut Channel,
        link: &mut impl Link,
        host: &impl Host,
        flush: Flush,
        mut now: Instant,
    ) -> core::result::Result<(), Stop> {
        let (peer, grant) = (&self.peers.table[key as usize], self.channels.grant.each);
        let route = by_port(peer.path.route, channel.uses_alternate());
        let (lane, traffic_class) = (peer.lanes[usize::from(peer.next_lane)], peer.path.traffic_class);
        let mut way = Way { link, route, lane, traffic_class };
        channel.send_lost(&mut self.channels.pool, &mut way, grant, now)?;
        let mut has_fresh = false;
        loop {
            let peer = &self.peers.table[key as usize];
            let last_sender = peer.last_sender;
            has_fresh |= peer.has_fresh();
            self.append_frames(key, channel, now)?;
            let peer = &mut self.peers.table[key as usize];
            let (is_full, more) = (channel.sender.has_full_batch(), peer.has_waiting());
            let rest = match more && !is_full {
                false => Rest::None,
                // The ACK for what is in flight will bring the rest of a stream, but a new message must not wait.
                true if has_fresh || channel.sender.flight.bytes() == 0 => Rest::Follows,
                true => Rest::Waits,
            };
            let is_enough = match rest {
                Rest::None => is_full || flush == Flush::All && channel.sender.uncut() > 0,
                Rest::Follows => channel.sender.uncut() > 0,
                Rest::Waits => channel.sender.has_full_datagram(),
            };
            if !is_enough {
                break;
            }
            if peer.lane_count > 1 && peer.last_sender != last_sender {
                peer.next_lane = (peer.next_lane + 1) % peer.lane_count;
            }
            (way.lane, way.traffic_class) =
                (peer.lanes[usize::from(peer.next_lane)], peer.path.traffic_class);
            channel.send_new(&mut self.channels.pool, &mut way, grant, rest, now)?;
            if !more && channel.sender.uncut() == 0 {
                break;
            }
            // A batch takes tens of microseconds, which would otherwise pass for a queue.
            now = host.now();
        }
        channel.send_ack(&mut way, grant, now)
    }

    /// Gives turns until the window or a batch is full.
    #[inline(always)]
    fn append_frames(
        &mut self,
        key: u32,
        channel: &mut Channel,
        now: Instant,
    ) -> core::result::Result<(), Stop> {
        loop {
            let peer = &mut self.peers.table[key as usize];
            if !peer.has_waiting() {
                return Ok(());
            }
            let (mut room, mut only_fresh) = (channel.sender.room(&self.channels.pool, false), false);
            if room == 0 && peer.has_fresh() {
                (room, only_fresh) = (channel.sender.room(&self.channels.pool, true), true);
            }
            let next = (room > 0).then(|| peer.call_next(&mut self.peers.neighbours, only_fresh));
            let Some(index) = next.flatten() else { return Ok(()) };
            let room = if peer.has_waiting() { room.min(MAX_FRAME_PAYLOAD) } else { room };
            self.take_framed_turn(index, channel, room, now)?;
        }
    }

    /// The queue pair must be in no line.
    #[inline(always)]
    pub(super) fn take_framed_turn(
        &mut self,
        index: u32,
        channel: &mut Channel,
        room: usize,
        now: Instant,
    ) -> core::result::Result<(), Stop> {
        let Some(pair) = self.pairs[index as usize].as_deref_mut() else { return Ok(()) };
        let Some(membership) = &mut pair.membership else { return Ok(()) };
        let (peer, pool) = (&mut self.peers.table[membership.peer as usize], &mut self.channels.pool);
        (membership.waiting, peer.last_sender) = (None, index);
        if let Some(path) = &pair.ends.path {
            peer.path.traffic_class = path.traffic_class;
        }
        let stamp = Stamp::new(pair.ends.qpn, pair.transport.parameters().mtu);
        let io = Stream { sender: &mut channel.sender, pool, stamp, room, is_broken: false };
        let mut host = Context { ends: &mut pair.ends, resources: &mut self.resources, io };
        let blocked = pair.transport.transmit(&mut host, InFlight::UNLIMITED, now);
        let mut is_broken = host.io.is_broken;
        membership.was_bulk = room - host.io.room >= BULK_BYTES;
        if blocked != Blocked::Idle {
            peer.wait(&mut self.peers.neighbours, index, membership, Waiting::Backlogged);
        } else if take(&mut membership.must_tell_closed) {
            is_broken |= !tell_closed(channel, &mut self.channels.pool, pair.ends.qpn);
        }
        self.settle(index, now);
        if is_broken { Err(Stop::PoolEmpty) } else { Ok(()) }
    }

    /// Sends the last frames of a queue pair that is going, whatever the window says.
    pub(super) fn take_last_turn(&mut self, key: u32, index: u32, now: Instant) {
        let peer = &mut self.peers.table[key as usize];
        let Some(mut channel) = peer.channel.take_if(|channel| channel.is_open()) else { return };
        self.channels.list(key, peer);
        let outcome = self.take_framed_turn(index, &mut channel, MAX_FRAME_PAYLOAD, now);
        let qpn = self.pairs[index as usize].as_ref().map_or(0, |pair| pair.ends.qpn);
        let is_whole = outcome.is_ok() && tell_closed(&mut channel, &mut self.channels.pool, qpn);
        self.peers.table[key as usize].channel = Some(channel);
        if !is_whole {
            self.reopen(key, now);
        }
    }

    /// The peer has no queue pair for ours, which spend their retries until it has.
    #[cold]
    fn turn_away(&mut self, key: u32, channel: &mut Channel, now: Instant) {
        while let Some(index) = self.peers.table[key as usize].call_next(&mut self.peers.neighbours, false) {
            let Some(pair) = self.pairs[index as usize].as_deref_mut() else { continue };
            pair.membership.iter_mut().for_each(|membership| membership.waiting = None);
            if pair.transport.wants_to_send(&mut Context {
                ends: &mut pair.ends,
                resources: &mut self.resources,
                io: (),
            }) {
                channel.insist();
            }
            self.on_ignored(index, now);
        }
    }
}
