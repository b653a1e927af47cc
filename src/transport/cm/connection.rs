//! What is kept for one connection.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::net::SocketAddr;

use crate::time::{Instant, Interval};
use crate::types::{ConnectionEvent, Offer};
use crate::wire::cm::{Message, PortSpace, RejectReason, ServiceId};

/// Why a connection was not made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// The peer refused, or withdrew its request.
    Rejected(RejectReason),
    /// Nothing answered the request.
    NoAnswer,
    /// The request arrived, and the listening program did not accept it in time.
    NotAccepted,
    /// The requester never confirmed.
    NotConfirmed,
    /// The peer is another stack, which sends only to port 4791, and this device has another port.
    PeerNeedsStandardPort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Repeating a request.
    Requesting,
    /// The request was accepted, and the program is preparing its queue pair.
    Replied,
    /// A request waits for the program's decision.
    Waiting,
    /// Repeating a REP.
    Accepting,
    Established,
    /// Repeating a DREQ.
    Disconnecting,
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Backlog(super::ListenerId),
    Program,
    Nobody { since: Instant },
}

/// A connection, or an exchange with a datagram service.
#[derive(Debug)]
pub struct Connection {
    /// This side's IP address and port.
    pub local_addr: SocketAddr,
    /// The peer's.
    pub peer_addr: SocketAddr,
    /// The peer's queue pair, once it has told.
    pub peer_offer: Option<Offer>,
    /// The program's bytes in the peer's request, acceptance or refusal.
    pub private_data: Vec<u8>,
    /// Why it failed, if it has.
    pub failure: Option<Failure>,

    pub(super) state: State,
    pub(super) holder: Holder,
    pub(super) incoming: bool,
    pub(super) service: ServiceId,
    /// The peer's device. The port is 0 for another stack's, and until it has answered.
    pub(super) device: SocketAddr,
    pub(super) remote_id: u32,
    pub(super) transaction: u64,
    pub(super) offer: Offer,
    pub(super) events: VecDeque<ConnectionEvent>,
    pub(super) peer_is_deciding: bool,
    pub(super) last_sent: Option<Message>,
    pub(super) timer: Option<Instant>,
    pub(super) wait: Interval,
    pub(super) give_up_at: Instant,
    /// Until then, a request that finds no listener is repeated.
    pub(super) grace_ends_at: Instant,
}

impl Connection {
    /// An outgoing connection that has not yet asked.
    pub(super) fn new(
        service: ServiceId,
        local_addr: SocketAddr,
        peer_addr: SocketAddr,
        transaction: u64,
    ) -> Self {
        Self {
            local_addr,
            peer_addr,
            peer_offer: None,
            private_data: Vec::new(),
            failure: None,
            state: State::Requesting,
            holder: Holder::Program,
            incoming: false,
            service,
            device: SocketAddr::new(peer_addr.ip(), 0),
            remote_id: 0,
            transaction,
            offer: Offer::default(),
            events: VecDeque::new(),
            peer_is_deciding: false,
            last_sent: None,
            timer: None,
            wait: Interval::ZERO,
            give_up_at: Instant::ZERO,
            grace_ends_at: Instant::ZERO,
        }
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.service.space() == Some(PortSpace::Datagram)
    }

    /// Whether either side has ended it, or it has failed.
    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Disconnecting | State::Closed)
    }

    /// The listener's queue pair, while it waits for this side to confirm.
    pub fn unconfirmed_offer(&self) -> Option<&Offer> {
        self.peer_offer.as_ref().filter(|_| self.state == State::Replied)
    }

    /// What this side told the peer.
    pub fn offer(&self) -> &Offer {
        &self.offer
    }
}
