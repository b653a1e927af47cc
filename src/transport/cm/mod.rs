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
//! It touches no queue pair and reads no clock: times are nanoseconds, passed in. After each call, drain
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
use core::net::SocketAddr;

pub use compose::{PrivateDataLimits, requester_port};
pub use connection::{Connection, Failure};
use connection::{Holder, State};

use crate::types::{ConnectionEvent, ListenConfig};
use crate::wire::ROCE_PORT;
use crate::wire::cm::{Mad, Message, RejectReason, ServiceId};

/// The most connections kept after the program has let them go. Beyond it, the oldest is forgotten.
pub const MAX_RELEASED: usize = 4096;

const MILLISECOND: u64 = 1_000_000;
/// The first wait for an answer. It doubles, up to [`LONGEST_WAIT`].
const FIRST_WAIT: u64 = 50 * MILLISECOND;
const LONGEST_WAIT: u64 = 1000 * MILLISECOND;
/// How long a REP is repeated after the peer's last sign of life: the 15 retries of a second that a REQ announces.
const CONFIRM_TIME: u64 = 16_000 * MILLISECOND;
/// How long a DREQ is repeated. The peer has often just exited, and the program may be waiting.
const DISCONNECT_TIME: u64 = 3000 * MILLISECOND;
/// How long an answered request is remembered: longer than the kernel's 15 repeats of 4.3 s.
const REMEMBER_TIME: u64 = 70_000 * MILLISECOND;

/// This side's name for a connection. It is random, and never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(u32);

/// Something that the program may be waiting on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// A listener's requests.
    Listener(ServiceId),
    /// A connection's events.
    Connection(Id),
}

struct Listener {
    config: ListenConfig,
    waiting: VecDeque<Id>,
}

/// One device's listeners and connections.
pub struct Manager {
    /// Where the device receives.
    local: SocketAddr,
    guid: u64,
    random: Box<dyn FnMut() -> u32 + Send>,
    listeners: BTreeMap<ServiceId, Listener>,
    connections: BTreeMap<Id, Connection>,
    /// Incoming connections by the requester's device and its name for them, to tell a repeat from a new request.
    requests: BTreeMap<(SocketAddr, u32), Id>,
    timers: BTreeSet<(u64, Id)>,
    /// Connections that the program has let go, by when.
    released: BTreeSet<(u64, Id)>,
    transmits: VecDeque<(SocketAddr, Mad)>,
    wakeups: BTreeSet<Source>,
}

impl Manager {
    /// For the device that receives at `local`. Connection names come from `random`, so peers must not predict it.
    pub fn new(local: SocketAddr, mut random: Box<dyn FnMut() -> u32 + Send>) -> Self {
        let guid = 0x02 << 56 | u64::from(random()) << 24 | u64::from(random() >> 8);
        Self {
            local,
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

    /// The next datagram to send, with where to.
    pub fn poll_transmit(&mut self) -> Option<(SocketAddr, Mad)> {
        self.transmits.pop_front()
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
    pub fn next_deadline(&self) -> Option<u64> {
        self.timers.first().map(|&(due, _)| due)
    }

    /// Repeats what is unanswered, and gives up on what has waited too long.
    pub fn handle_timeout(&mut self, now: u64) {
        while let Some(&(_, id)) = self.timers.first().filter(|&&(due, _)| due <= now) {
            let connection = self.entry(id);
            if now < connection.give_up_at {
                connection.wait = (2 * connection.wait).min(LONGEST_WAIT);
                self.send_and_wait(now, id);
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
    fn send(&mut self, mut device: SocketAddr, transaction: u64, message: Message) {
        if device.port() == 0 {
            device.set_port(ROCE_PORT);
        }
        self.transmits.push_back((device, Mad { transaction, udp_port: self.local.port(), message }));
    }

    fn tell_peer(&mut self, id: Id, message: Message) {
        let connection = self.connection(id);
        self.send(connection.device, connection.transaction, message);
    }

    /// Sends the message that is to be repeated from now on.
    fn tell_peer_and_keep(&mut self, id: Id, message: Message) {
        self.entry(id).last_sent = Some(message);
        self.tell_peer(id, message);
    }

    fn repeat(&mut self, id: Id) {
        if let Some(message) = self.connection(id).last_sent {
            self.tell_peer(id, message);
        }
    }

    /// Enters a state in which `message` is repeated until it is answered, for at most `patience`.
    fn ask(&mut self, now: u64, id: Id, state: State, message: Message, patience: u64) {
        let connection = self.entry(id);
        connection.state = state;
        connection.last_sent = Some(message);
        connection.wait = FIRST_WAIT;
        connection.give_up_at = now.saturating_add(patience);
        self.send_and_wait(now, id);
    }

    fn send_and_wait(&mut self, now: u64, id: Id) {
        self.repeat(id);
        let connection = self.connection(id);
        self.set_timer(id, Some((now + connection.wait).min(connection.give_up_at)));
    }

    fn set_timer(&mut self, id: Id, due: Option<u64>) {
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

    fn fail(&mut self, now: u64, id: Id, failure: Failure) {
        self.entry(id).failure = Some(failure);
        self.close(now, id, ConnectionEvent::Failed);
    }

    fn close(&mut self, now: u64, id: Id, last_event: ConnectionEvent) {
        self.settle(id, State::Closed, last_event);
        match self.connection(id).holder {
            Holder::Program => {}
            Holder::Backlog => {
                let service = self.connection(id).service;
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
    fn let_go(&mut self, now: u64, id: Id) {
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
    fn retire(&mut self, now: u64, id: Id) {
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
