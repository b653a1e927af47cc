//! The connection manager: the handshakes of chapter 12, with their repeats and timeouts.
//!
//! ```text
//! requester                         listener
//! Requesting -------- REQ --------> Waiting
//!            <------- MRA ---------            (a repeated REQ, while the program decides)
//! Replied    <------- REP --------- Accepting
//! Established ------- RTU --------> Established
//! Disconnecting ----- DREQ -------> Closed     (from either side)
//! Closed     <------- DREP --------
//! ```
//!
//! It touches no queue pair and reads no clock: time is passed in. After each call, drain
//! [`Manager::poll_transmit`] and [`Manager::poll_wakeup`].
//!
//! Peers cannot make it grow. It keeps the connections that the program holds, each listener's backlog, and
//! at most [`MAX_RELEASED`] connections that are ending.

#![forbid(unsafe_code)]

mod compose;
mod connection;
mod incoming;
mod program;
#[cfg(test)]
mod tests;

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

pub use compose::{PrivateDataLimits, requester_port};
pub use connection::{Connection, Failure};
use connection::{Holder, State};

use crate::time::{Instant, Interval};
use crate::types::{ConnectionEvent, ListenConfig};
use crate::wire::cm::{Mad, Message, RejectReason, ServiceId};
use crate::wire::{ROCE_PORT, ports};

/// The most connections kept after the program has let them go. Beyond it, the oldest is forgotten.
pub const MAX_RELEASED: usize = 4096;

/// The first wait for an answer. It doubles, up to [`LONGEST_WAIT`].
const FIRST_WAIT: Interval = Interval::millis(50);
const LONGEST_WAIT: Interval = Interval::millis(1000);
/// The later ports that each repeat of an unanswered request tries. All of them are tried just once.
const DETOURS: [u8; 5] = [0, 4, 16, ports::SLOTS, 4];
/// How long a REP is repeated after the peer's last sign of life: the 15 retries of a second that a REQ announces.
const CONFIRM_TIME: Interval = Interval::millis(16_000);
/// How long a DREQ is repeated. The peer has often just exited, and the program may be waiting.
const DISCONNECT_TIME: Interval = Interval::millis(3000);
/// How long an answered request is remembered: longer than the kernel's 15 repeats of 4.3 s.
const REMEMBER_TIME: Interval = Interval::millis(70_000);

/// This side's name for a connection. It is random, and never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(u32);

/// What a listener takes requests for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListenerId {
    /// The port, in its space.
    pub service: ServiceId,
    /// As in [`ListenConfig`].
    pub address: Option<IpAddr>,
}

/// Something that the program may be waiting on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// A listener's requests.
    Listener(ListenerId),
    /// A connection's events.
    Connection(Id),
}

/// Where a datagram leaves from, unless the route may choose; where it goes; and the datagram.
pub type Transmit = (Option<IpAddr>, SocketAddr, Mad);

struct Listener {
    config: ListenConfig,
    waiting: VecDeque<Id>,
}

/// One device's listeners and connections.
pub struct Manager {
    /// Where the device receives.
    local: SocketAddr,
    /// The addresses that it has besides.
    pub other_addresses: Vec<IpAddr>,
    /// A port alone finds a listener, whatever address the request names, as among the `shm` devices of one name.
    pub ignores_addresses: bool,
    guid: u64,
    random: Box<dyn FnMut() -> u32 + Send>,
    listeners: BTreeMap<ListenerId, Listener>,
    connections: BTreeMap<Id, Connection>,
    /// Incoming connections by the requester's device and its name for them, to tell a repeat from a new request.
    requests: BTreeMap<(SocketAddr, u32), Id>,
    timers: BTreeSet<(Instant, Id)>,
    /// Connections that the program has let go, by when.
    released: BTreeSet<(Instant, Id)>,
    transmits: VecDeque<Transmit>,
    wakeups: BTreeSet<Source>,
}

impl Manager {
    /// For the device that receives at `local`. Connection names come from `random`, so peers must not predict it.
    pub fn new(local: SocketAddr, mut random: Box<dyn FnMut() -> u32 + Send>) -> Self {
        let guid = 0x02 << 56 | u64::from(random()) << 24 | u64::from(random() >> 8);
        Self {
            local,
            other_addresses: Vec::new(),
            ignores_addresses: false,
            guid,
            random,
            listeners: BTreeMap::new(),
            connections: BTreeMap::new(),
            requests: BTreeMap::new(),
            timers: BTreeSet::new(),
            released: BTreeSet::new(),
            transmits: VecDeque::new(),
            wakeups: BTreeSet::new(),
        }
    }

    fn has_address(&self, ip: IpAddr) -> bool {
        ip == self.local.ip() || self.other_addresses.contains(&ip)
    }

    /// The next datagram to send.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.transmits.pop_front()
    }

    /// The service that a datagram of ours asks for, or withdraws an unanswered request from.
    pub fn service_of(&self, mad: &Mad) -> Option<ServiceId> {
        match &mad.message {
            Message::Req(req) => Some(req.service),
            Message::SidrReq(req) => Some(req.service),
            Message::Rej(rej) if rej.remote_id == 0 => {
                self.connections.get(&Id(rej.local_id)).map(|it| it.service)
            }
            _ => None,
        }
    }

    /// The next source for which [`Self::is_ready`] may have changed.
    pub fn poll_wakeup(&mut self) -> Option<Source> {
        self.wakeups.pop_first()
    }

    /// Whether a request or an event waits to be taken.
    pub fn is_ready(&self, source: Source) -> bool {
        match source {
            Source::Listener(service) => self.listeners.get(&service).is_some_and(|l| !l.waiting.is_empty()),
            Source::Connection(id) => self.connections.get(&id).is_some_and(|c| !c.events.is_empty()),
        }
    }

    /// What is known of a connection.
    ///
    /// # Panics
    /// Like every call that takes an [`Id`], if the program has released it.
    pub fn connection(&self, id: Id) -> &Connection {
        &self.connections[&id]
    }

    /// Connections that it remembers, in any state.
    pub fn remembered(&self) -> usize {
        self.connections.len()
    }

    /// When [`Self::handle_timeout`] is next due.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(due, _)| due)
    }

    /// Repeats what is unanswered, and gives up on what has waited too long.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.timers.first().filter(|&&(due, _)| due <= now) {
            let connection = self.entry(id);
            if now < connection.give_up_at {
                connection.wait = (connection.wait * 2).min(LONGEST_WAIT);
                self.repeat(id);
                self.wait(now, id);
                continue;
            }
            match connection.state {
                State::Requesting | State::Accepting => {
                    let failure = match connection.state {
                        State::Accepting => Failure::NotConfirmed,
                        _ if connection.peer_is_deciding => Failure::NotAccepted,
                        _ => Failure::NoAnswer,
                    };
                    self.refuse(id, RejectReason::TIMEOUT, &[]);
                    self.fail(now, id, failure);
                }
                State::Disconnecting => self.close(now, id, ConnectionEvent::Disconnected),
                _ => self.forget(id),
            }
        }
    }

    fn entry(&mut self, id: Id) -> &mut Connection {
        self.connections.get_mut(&id).expect("the connection has not been released")
    }

    /// The kernel refuses a GUID and queue pair number that it has seen lately as stale, so each attempt has its own.
    fn guid_for(&self, id: Id) -> u64 {
        self.guid ^ u64::from(id.0)
    }

    fn new_id(&mut self) -> Id {
        loop {
            let id = Id((self.random)());
            if id.0 != 0 && !self.connections.contains_key(&id) {
                return id;
            }
        }
    }

    /// `device` has port 0 if it is another stack's, or not yet known.
    fn send(&mut self, from: Option<IpAddr>, mut device: SocketAddr, transaction: u64, message: Message) {
        if device.port() == 0 {
            device.set_port(ROCE_PORT);
        }
        self.transmits.push_back((from, device, Mad { transaction, udp_port: self.local.port(), message }));
    }

    fn tell_peer(&mut self, id: Id, message: Message) {
        let connection = self.connection(id);
        self.send(Some(connection.local_addr.ip()), connection.device, connection.transaction, message);
    }

    /// Sends the message that is to be repeated from now on.
    fn tell_peer_and_keep(&mut self, id: Id, message: Message) {
        self.entry(id).last_sent = Some(message);
        self.tell_peer(id, message);
    }

    fn repeat(&mut self, id: Id) {
        if let Some(message) = self.connection(id).last_sent {
            self.tell_peer(id, message);
            self.copy_to_later_ports(self.detours(id));
        }
    }

    /// Port 4791 may be dropped, or its owner stopped, so a repeat tries others. Any adverb device at the address
    /// can hand a request on to its listener; anything else goes only to the owner's second port.
    fn detours(&self, id: Id) -> u8 {
        let connection = self.connection(id);
        if connection.state != State::Requesting || connection.peer_is_deciding {
            return (connection.device.port() == ROCE_PORT || connection.state == State::Requesting).into();
        }
        let repeats = (connection.wait.as_nanos() / FIRST_WAIT.as_nanos()).ilog2() as usize;
        DETOURS[repeats.min(DETOURS.len() - 1)]
    }

    /// If the last datagram goes to port 4791, sends it to the first `count` later ports too.
    fn copy_to_later_ports(&mut self, count: u8) {
        let Some(&(from, to, mad)) = self.transmits.back().filter(|(_, to, _)| to.port() == ROCE_PORT) else {
            return;
        };
        let later = (0..count).map(|slot| SocketAddr::new(to.ip(), ports::ALTERNATE + u16::from(slot)));
        self.transmits.extend(later.map(|to| (from, to, mad)));
    }

    /// Ends the connections of the queue pairs with these numbers, whose peers have gone.
    pub fn handle_lost_peers(&mut self, now: Instant, qpns: &[u32]) {
        if qpns.is_empty() {
            return;
        }
        let is_lost = |connection: &Connection| {
            matches!(connection.state, State::Accepting | State::Established | State::Disconnecting)
                && qpns.contains(&connection.offer.endpoint.qpn)
        };
        let lost: Vec<Id> =
            self.connections.iter().filter(|(_, it)| is_lost(it)).map(|(&id, _)| id).collect();
        for id in lost {
            match self.connections.get(&id).map(|connection| connection.state) {
                Some(State::Accepting) => self.fail(now, id, Failure::NotConfirmed),
                Some(_) => self.close(now, id, ConnectionEvent::Disconnected),
                None => {}
            }
        }
    }

    /// Enters a state in which `message` is repeated until it is answered, for at most `patience`.
    fn ask(&mut self, now: Instant, id: Id, state: State, message: Message, patience: Interval) {
        let connection = self.entry(id);
        connection.state = state;
        connection.last_sent = Some(message);
        connection.wait = FIRST_WAIT;
        connection.give_up_at = now + patience;
        self.tell_peer(id, message);
        self.wait(now, id);
    }

    fn wait(&mut self, now: Instant, id: Id) {
        let connection = self.connection(id);
        self.set_timer(id, Some((now + connection.wait).min(connection.give_up_at)));
    }

    fn set_timer(&mut self, id: Id, due: Option<Instant>) {
        if let Some(old) = core::mem::replace(&mut self.entry(id).timer, due) {
            self.timers.remove(&(old, id));
        }
        self.timers.extend(due.map(|due| (due, id)));
    }

    /// Enters a state that waits for nothing, and tells the program.
    fn settle(&mut self, id: Id, state: State, event: ConnectionEvent) {
        self.set_timer(id, None);
        let connection = self.entry(id);
        connection.state = state;
        connection.events.push_back(event);
        self.wakeups.insert(Source::Connection(id));
    }

    /// Sends a REJ, or its like for a datagram service.
    fn refuse(&mut self, id: Id, reason: RejectReason, private_data: &[u8]) {
        if let Some(message) =
            compose::refusal(self.guid_for(id), id, self.connection(id), reason, private_data)
        {
            self.tell_peer_and_keep(id, message);
        }
    }

    fn fail(&mut self, now: Instant, id: Id, failure: Failure) {
        self.entry(id).failure = Some(failure);
        self.close(now, id, ConnectionEvent::Failed);
    }

    fn close(&mut self, now: Instant, id: Id, last_event: ConnectionEvent) {
        self.settle(id, State::Closed, last_event);
        match self.connection(id).holder {
            Holder::Program => {}
            Holder::Backlog(service) => {
                if let Some(listener) = self.listeners.get_mut(&service) {
                    listener.waiting.retain(|&other| other != id);
                    self.wakeups.insert(Source::Listener(service));
                }
                self.let_go(now, id);
            }
            Holder::Nobody { .. } => self.retire(now, id),
        }
    }

    /// Takes over a connection that is closed or disconnecting.
    fn let_go(&mut self, now: Instant, id: Id) {
        if self.released.len() >= MAX_RELEASED
            && let Some(&(_, oldest)) = self.released.first()
        {
            self.forget(oldest);
        }
        self.released.insert((now, id));
        self.entry(id).holder = Holder::Nobody { since: now };
        if self.connection(id).state == State::Closed {
            self.retire(now, id);
        }
    }

    /// A listener remembers a closed connection, so that a late repeat of its request does not open another.
    fn retire(&mut self, now: Instant, id: Id) {
        let connection = self.entry(id);
        if connection.incoming {
            connection.give_up_at = now;
            self.set_timer(id, Some(now + REMEMBER_TIME));
        } else {
            self.forget(id);
        }
    }

    fn forget(&mut self, id: Id) {
        self.set_timer(id, None);
        self.wakeups.remove(&Source::Connection(id));
        let Some(connection) = self.connections.remove(&id) else { return };
        if connection.incoming {
            self.requests.remove(&(connection.device, connection.remote_id));
        }
        if let Holder::Nobody { since } = connection.holder {
            self.released.remove(&(since, id));
        }
    }
}
