//! Peers that come, change their wire, fall silent and go.
//!
//! A stopped process gives silence, and is waited for. A dead one's kernel says that its port is closed.

use alloc::boxed::Box;
use core::net::SocketAddr;

use super::context::Context;
use super::framing::send_hello;
use super::numbering::{self, TABLE_LEN};
use super::pair::{Membership, Path};
use super::peers::{MAX_LANES, Peer};
use super::{Engine, Flush, Host, Scheduler};
use crate::channel::{Change, Channel, State};
use crate::error::Result;
use crate::link::{Carrier, Lane, Link, Origin, Route};
use crate::time::{Instant, Interval};
use crate::transport::InFlight;
use crate::wire::ROCE_PORT;
use crate::wire::channel::{HELLO_LEN, Hello, HelloFlags};
use crate::wire::ip::ECN_CAPABLE;

/// A quiet peer is asked this often whether it is there: as often as Linux would say that it is not.
const KEEPALIVE: Interval = Interval::millis(1000);
/// Peers that are asked at a time, so that their answers fit the smallest socket buffer.
const SLICE: usize = 64;
/// A peer gets one more source port for this many queue pairs.
const MEMBERS_PER_LANE: usize = 4;
/// A closing device waits this long, and a few round trips, for its last frames to be acknowledged.
const LINGER: Interval = Interval::millis(20);

/// A walk through all peers, once a period.
pub struct Liveness {
    period: Interval,
    /// Periods of silence that end a peer. They are counted, so that time for which this process was stopped is not.
    most_silent: u32,
    next_key: usize,
    next_at: Instant,
}

impl Liveness {
    pub fn new(patience: Interval) -> Self {
        let period = KEEPALIVE.min(patience / 8).max(Interval::millis(1));
        let most_silent = (patience.as_nanos() / period.as_nanos()).clamp(2, u32::MAX.into()) as u32 - 1;
        Self { period, most_silent, next_key: 0, next_at: Instant::NEVER }
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        self.next_at
    }
}

impl Scheduler {
    fn channel(&mut self, key: u32) -> Option<&mut Channel> {
        self.peers.table.get_mut(key as usize)?.channel.as_deref_mut()
    }

    /// Has a channel served if that is due, and notes its deadline.
    fn attend(&mut self, key: u32, now: Instant) {
        let peer = &mut self.peers.table[key as usize];
        let Some(channel) = &peer.channel else { return };
        self.timers.fire_by(TABLE_LEN + key, channel.deadline().max(now), now);
        if channel.is_due(now) || peer.has_waiting() && !channel.is_bypassed() {
            self.channels.list(key, peer);
        }
    }

    /// A request that went as RoCEv2 has had no answer, so the peer may be waiting for a hello.
    pub(super) fn insist(&mut self, key: u32, now: Instant) {
        if let Some(channel) = self.channel(key) {
            channel.insist();
            self.attend(key, now);
        }
    }

    pub(super) fn expire_channel(&mut self, key: u32, now: Instant) {
        let Some(channel) = self.peers.table.get_mut(key as usize).and_then(|peer| peer.channel.as_mut())
        else {
            return;
        };
        let was_bypassed = channel.is_bypassed();
        channel.expire(&mut self.channels.pool, now);
        if channel.is_bypassed() != was_bypassed {
            self.rewire(key, now);
        }
        self.attend(key, now);
    }

    /// Moves a peer's queue pairs to the wire that it has now, where they resend what is unacknowledged.
    #[cold]
    pub(super) fn rewire(&mut self, key: u32, now: Instant) {
        self.end_burst(now);
        let framed = self.channel(key).is_some_and(|channel| !channel.is_bypassed());
        let mut cursor = (0, 0);
        while let Some((_, index)) = self.peers.next_member(key, &mut cursor) {
            let Some(pair) = self.pairs[index as usize].as_deref_mut() else { continue };
            let (peer, Some(membership)) = (&mut self.peers.table[key as usize], &mut pair.membership) else {
                continue;
            };
            peer.stop_waiting(&mut self.peers.neighbours, index, membership);
            peer.credit.update(&mut membership.share, InFlight::default());
            pair.transport.rewire(framed, now);
        }
        cursor = (0, 0);
        while let Some((_, index)) = self.peers.next_member(key, &mut cursor) {
            self.review(index, now);
        }
    }

    #[cold]
    pub(super) fn reopen(&mut self, key: u32, now: Instant) {
        if let Some(channel) = &mut self.peers.table[key as usize].channel {
            channel.reopen(&mut self.channels.pool);
        }
        self.rewire(key, now);
        self.attend(key, now);
    }

    pub(super) fn on_hello(&mut self, origin: &Origin, hello: &Hello, host: &mut impl Host, now: Instant) {
        let address = SocketAddr::new(origin.source.ip(), hello.port);
        let known = self
            .peers
            .find(origin.destination, address)
            .map(|key| (key, &mut self.peers.table[key as usize]));
        let Some((key, Peer { channel: Some(channel), path, .. })) = known
            .filter(|(_, peer)| peer.members > 0 || peer.channel.as_ref().is_some_and(|it| it.is_open()))
        else {
            if !hello.flags.contains(HelloFlags::ABSENT) {
                let flags = HelloFlags::ABSENT | HelloFlags::ANSWER | hello.flags & HelloFlags::ALTERNATE;
                let answer = Hello { flags, token: hello.echo, echo: hello.token, ..self.introduction(0, 0) };
                let route = Route {
                    peer: address,
                    mtu: 0,
                    datagram: 0,
                    carrier: Carrier::Network,
                    next_hop: origin.next_hop,
                    source: origin.destination,
                };
                self.channels.answer(route, ECN_CAPABLE, answer);
            }
            return;
        };
        let heard_at = channel.heard_at;
        let (reaction, answer) = channel.on_hello(&mut self.channels.pool, hello, || host.random(), now);
        if let Some(answer) = answer {
            self.channels.answer(path.route, path.traffic_class, answer);
        }
        if reaction.is_successor {
            self.fail_members(key, heard_at, now);
        }
        if reaction.change != Change::None {
            self.rewire(key, now);
        }
        self.attend(key, now);
    }

    /// What every hello of ours says.
    fn introduction(&self, channel: u32, largest: u16) -> Hello {
        // Until it is seen who sends, all peers might.
        let grant = self.channels.grant.among(self.peers.table.len() as u32);
        let (device, port) = (self.channels.device, self.settings.local.port());
        Hello { length: HELLO_LEN as u16, device, port, channel, grant, largest, ..Hello::default() }
    }

    #[cold]
    pub(super) fn on_refused(&mut self, origin: &Origin, start: &[u8], now: Instant) {
        let Some(returned) = Hello::parse(start) else { return };
        let mut address = origin.source;
        if address.port() == crate::wire::ports::ALTERNATE {
            address.set_port(ROCE_PORT);
        }
        let Some(key) = self.peers.find(origin.destination, address) else { return };
        match self.channel(key).filter(|channel| channel.is_refused_by(&returned)) {
            Some(channel) if channel.is_open() => self.lose(key, false, now),
            // A firewall may refuse one port, so it is left to RoCEv2's retries to say that the peer has gone.
            Some(channel) => {
                channel.stop_opening(now);
                self.expire_channel(key, now);
            }
            None => {}
        }
    }

    /// Gives up on a peer. Queue pairs that were connected after it was last heard may be meant for a successor,
    /// and are spared unless it is `silent`.
    fn lose(&mut self, key: u32, silent: bool, now: Instant) {
        let Some(channel) = &mut self.peers.table[key as usize].channel else { return };
        let heard_at = if silent { Instant::NEVER } else { channel.heard_at };
        channel.forget(&mut self.channels.pool);
        self.fail_members(key, heard_at, now);
        self.rewire(key, now);
    }

    pub(super) fn fail_members(&mut self, key: u32, connected_by: Instant, now: Instant) {
        self.end_burst(now);
        let mut cursor = (0, 0);
        while let Some((_, index)) = self.peers.next_member(key, &mut cursor) {
            let Some(pair) = self.pairs[index as usize].as_deref_mut() else { continue };
            if pair.membership.as_ref().is_some_and(|membership| membership.since <= connected_by) {
                pair.transport.on_peer_lost(&mut Context {
                    ends: &mut pair.ends,
                    resources: &mut self.resources,
                    io: (),
                });
                self.management.iter_mut().for_each(|management| management.on_peer_lost(pair.ends.qpn));
                self.settle(index, now);
            }
        }
    }

    #[cold]
    pub(super) fn check_peers(&mut self, link: &mut impl Link, now: Instant) {
        let Liveness { period, most_silent, next_key, .. } = self.liveness;
        let (keys, slices) =
            (self.peers.table.capacity(), self.peers.table.capacity().div_ceil(SLICE).max(1));
        if next_key == 0 {
            link.audit(most_silent + 1, &mut |origin| self.on_ring_gone(origin, false, now));
        }
        for key in next_key..keys.min(next_key + SLICE) {
            let Some(Peer { channel: Some(channel), silent_periods, .. }) = self.peers.table.get_mut(key)
            else {
                continue;
            };
            let silence = now - channel.heard_at;
            let is_awaited = matches!(channel.state(), State::Open | State::Opening) && silence >= period;
            *silent_periods = if is_awaited { *silent_periods + 1 } else { 0 };
            channel.on_period(silence >= period / 2);
            if *silent_periods >= most_silent {
                channel.counters.timeouts += 1;
                self.lose(key as u32, true, now);
            }
            self.attend(key as u32, now);
        }
        self.liveness.next_key = if next_key + SLICE < keys { next_key + SLICE } else { 0 };
        self.liveness.next_at =
            if self.peers.table.is_empty() { Instant::NEVER } else { now + period / slices as u64 };
    }
}

impl<L: Link, H: Host> Engine<L, H> {
    /// Finds or makes the peer at the end of `path`. It may fail, so it comes before any change to a queue pair.
    pub(super) fn peer_for(&mut self, path: Path, remote_qpn: u32) -> Result<u32> {
        self.drop_idle_peers();
        let (scheduler, route) = (&mut self.scheduler, path.route);
        let may_be_adverb = route.peer.port() != ROCE_PORT || numbering::port_of(remote_qpn).is_some();
        let wants_channel = scheduler.settings.channels && route.datagram != 0 && may_be_adverb;
        if wants_channel {
            scheduler.channels.reserve(scheduler.peers.table.len() + 1)?;
        }
        if route.carrier == Carrier::FramedRing {
            scheduler.ring_backlog.reserve(scheduler.peers.table.len() + 1);
        }
        let capacity = scheduler.settings.capacity;
        let key = scheduler
            .peers
            .find_by(&route)
            .unwrap_or_else(|| scheduler.peers.insert(Peer::new(path, capacity)));
        scheduler.timers.grow(TABLE_LEN + key + 1);
        let (now, ours) = (self.host.now(), scheduler.introduction(key, route.datagram));
        let peer = &mut scheduler.peers.table[key as usize];
        peer.path.route = route;
        match &mut peer.channel {
            Some(channel) => channel.on_connect(now),
            None if wants_channel && peer.members == 0 => {
                let channel = Channel::new(ours, route.peer.ip(), route.datagram, self.host.random(), now);
                peer.channel = Some(Box::new(channel));
            }
            None => {}
        }
        if peer.channel.is_some() || route.carrier == Carrier::FramedRing {
            scheduler.liveness.next_at = scheduler.liveness.next_at.min(now + scheduler.liveness.period);
        }
        Ok(key)
    }

    /// Makes the queue pair at `index` one of a peer's.
    pub(super) fn join(&mut self, key: u32, index: u32) {
        let (scheduler, now) = (&mut self.scheduler, self.host.now());
        let Some(pair) = scheduler.pairs[index as usize].as_deref_mut() else { return };
        scheduler.peers.join(key, pair.transport.parameters().remote_qpn, index);
        let peer = &mut scheduler.peers.table[key as usize];
        let is_on_ring = peer.path.route.carrier == Carrier::FramedRing;
        pair.membership = Some(Membership::new(key, now, is_on_ring));
        let Some(channel) = &peer.channel else { return pair.transport.rewire(is_on_ring, now) };
        pair.transport.rewire(!channel.is_bypassed(), now);
        let held = usize::from(peer.lane_count);
        if held < MAX_LANES.min(1 + peer.members as usize / MEMBERS_PER_LANE)
            && !channel.is_bypassed()
            && let Some(lane) = self.link.open_lane(&peer.path.route, held)
        {
            (peer.lanes[held], peer.lane_count) = (lane, peer.lane_count + 1);
        }
        scheduler.attend(key, now);
    }

    /// Cuts the queue pair at `index` from its peer, if it has one.
    pub(super) fn leave(&mut self, index: u32) {
        let scheduler = &mut self.scheduler;
        let Some(pair) = scheduler.pairs[index as usize].as_deref_mut() else { return };
        let Some(mut membership) = pair.membership.take() else { return };
        let key = membership.peer;
        scheduler.peers.leave(key, pair.transport.parameters().remote_qpn, index);
        let peer = &mut scheduler.peers.table[key as usize];
        peer.stop_waiting(&mut scheduler.peers.neighbours, index, &mut membership);
        peer.credit.update(&mut membership.share, InFlight::default());
        if peer.members == 0 {
            // Its last frames take the shared socket, since it may be long until the peer is freed.
            peer.lanes[..peer.lane_count.into()].iter().for_each(|&lane| self.link.close_lane(lane));
            (peer.lanes, peer.lane_count, peer.next_lane) = ([Lane::SHARED; _], 0, 0);
            scheduler.idle_peers.insert(key);
        } else if !pair.transport.is_framed() {
            scheduler.call_next(key);
        }
        self.drop_idle_peers();
    }

    /// Frees the peers without queue pairs. An open channel stays until its last frames have arrived.
    fn drop_idle_peers(&mut self) {
        let Scheduler { idle_peers, peers, channels, ring_backlog, timers, counters, .. } =
            &mut self.scheduler;
        idle_peers.retain(|&key| {
            let peer = &peers.table[key as usize];
            if peer.members > 0 || peer.channel.as_ref().is_some_and(|channel| channel.is_open()) {
                return peer.members == 0;
            }
            let peer = peers.remove(key);
            peer.channel.iter().for_each(|channel| *counters += &channel.counters);
            if peer.is_listed {
                channels.unlist(key);
                ring_backlog.unlist(key);
            }
            timers.cancel(TABLE_LEN + key);
            false
        });
    }

    /// Sends every ACK that is owed, because the process is ending. Returns until when to go on with rounds.
    pub fn begin_closing(&mut self) -> Instant {
        let (scheduler, now) = (&mut self.scheduler, self.host.now());
        for index in 0..TABLE_LEN {
            if let Some(pair) = scheduler.pairs[index as usize].as_deref_mut() {
                pair.transport.hurry();
                scheduler.review(index, now);
            }
        }
        scheduler.release_acks(true);
        let mut longest = Interval::ZERO;
        for (key, peer) in &mut scheduler.peers.table {
            let Some(channel) = peer.channel.as_mut().filter(|channel| channel.is_open()) else { continue };
            channel.hurry();
            longest = longest.max(channel.round_trip());
            scheduler.channels.list(key as u32, peer);
        }
        self.transmit(Flush::All, now);
        now + LINGER + longest * 4
    }

    /// Whether every peer has all that was sent to it.
    pub fn is_drained(&self) -> bool {
        self.scheduler
            .peers
            .table
            .iter()
            .flat_map(|(_, peer)| &peer.channel)
            .all(|channel| channel.sender.is_drained())
    }

    /// Tells every peer that this end is closing, so that none takes the silence for a failure.
    pub fn finish_closing(&mut self) {
        self.link.announce_closing();
        let now = self.host.now();
        for key in 0..self.scheduler.peers.table.capacity() {
            let Some(Peer { channel: Some(channel), path, .. }) = self.scheduler.peers.table.get_mut(key)
            else {
                continue;
            };
            if let Some(farewell) =
                channel.is_open().then(|| channel.close(&mut self.scheduler.channels.pool)).flatten()
            {
                send_hello(&mut self.link, path.route, path.traffic_class, &farewell);
                self.scheduler.rewire(key as u32, now);
            }
        }
    }
}
