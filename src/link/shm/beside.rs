//! The option `local=shm`: a network device that reaches its user's other devices on this host through rings.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::routes::Routes;
use crate::clock;
use crate::error::Result;
use crate::link::erased::Erased;
use crate::link::{Arrived, Control, GroupMembership, Link, Origin, Route};
use crate::net::LocalAddress;
use crate::time::{Instant, Interval};

/// While every peer is in shared memory, the network is looked at this often, for connection requests and new peers.
const IDLE_LOOK: Interval = Interval::micros(1000);
/// After it has carried anything, it is looked at in every round for this long: the rest of a handshake.
const BUSY_TIME: Interval = Interval::millis(10);
/// The clock is read once in this many rounds.
const ROUNDS_PER_READING: u8 = 8;

/// The network link, and when to look at it.
pub struct Network {
    pub link: Erased,
    /// Some peer is reached only by it.
    is_needed: Arc<AtomicBool>,
    /// It has carried something since the clock was last read.
    pub was_used: bool,
    /// It may hold packets that it has not transmitted.
    pub unflushed: bool,
    busy_until: Instant,
    look_at: Instant,
    is_due: bool,
    rounds: u8,
}

impl Network {
    pub fn new(link: Erased, is_needed: Arc<AtomicBool>) -> Self {
        let (busy_until, look_at) = (Instant::ZERO, Instant::ZERO);
        Self {
            link,
            is_needed,
            was_used: false,
            unflushed: false,
            busy_until,
            look_at,
            is_due: true,
            rounds: 0,
        }
    }

    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.rounds = (self.rounds + 1) % ROUNDS_PER_READING;
        if self.rounds == 0 {
            self.read_clock();
        }
        self.is_due || self.was_used
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.is_due && !self.was_used
    }

    fn read_clock(&mut self) {
        if self.is_needed.load(Relaxed) {
            self.is_due = true;
            return;
        }
        let now = clock::instant();
        if std::mem::take(&mut self.was_used) {
            self.busy_until = now + BUSY_TIME;
        }
        self.is_due = now < self.busy_until || now >= self.look_at;
        if self.is_due {
            self.look_at = now + IDLE_LOOK;
        }
    }

    #[inline(never)]
    pub fn receive(&mut self, deliver: &mut dyn FnMut(&Origin, Arrived<'_>)) -> bool {
        let received = self.link.receive(deliver);
        self.was_used |= received;
        // An idle look is one round.
        self.is_due &= self.look_at - IDLE_LOOK < self.busy_until || self.is_needed.load(Relaxed);
        received
    }

    pub fn prepare_to_sleep(&mut self) -> bool {
        // It may be what ends the sleep.
        (self.is_due, self.rounds) = (true, 0);
        self.link.prepare_to_sleep()
    }
}

pub struct Both {
    // First, so that its names are free by the time that the port is.
    pub rings: Routes,
    pub network: Box<dyn Control>,
    pub is_network_needed: Arc<AtomicBool>,
}

impl Both {
    fn note(&self, route: Route) -> Route {
        if !self.is_network_needed.load(Relaxed) && !self.may_have_shortcut(&route) {
            self.is_network_needed.store(true, Relaxed);
        }
        route
    }
}

impl Control for Both {
    fn route(&self, peer: SocketAddr) -> Result<Route> {
        // AF_XDP has no way to the host's other devices.
        let by_ring = |error| self.rings.beside(None, peer)?.ok_or(error);
        self.network.route(peer).map(|route| self.note(route)).or_else(by_ring)
    }

    fn route_from(&self, source: IpAddr, peer: SocketAddr) -> Result<Route> {
        self.network.route_from(source, peer).map(|route| self.note(route))
    }

    fn shortcut(&self, route: Route) -> Result<Route> {
        let ring = self.rings.beside(route.source, route.peer)?;
        self.is_network_needed.fetch_or(ring.is_none(), Relaxed);
        Ok(ring.unwrap_or(route))
    }

    fn may_have_shortcut(&self, route: &Route) -> bool {
        LocalAddress::find(&route.peer.ip().to_string()).is_ok()
    }

    fn departures(&self) -> u64 {
        self.rings.departures()
    }

    fn await_next_hop(&self, route: &Route) -> Result<()> {
        if route.carrier == crate::link::Carrier::Network {
            self.network.await_next_hop(route)
        } else {
            Ok(())
        }
    }

    fn other_addresses(&self) -> Vec<IpAddr> {
        self.network.other_addresses()
    }

    fn rescan(&self) {
        self.network.rescan();
    }

    fn join(&self, group: IpAddr) -> Result<GroupMembership> {
        self.is_network_needed.store(true, Relaxed);
        self.network.join(group)
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        [self.network.wakeups(), vec![self.rings.doorbell()]].concat()
    }
}
