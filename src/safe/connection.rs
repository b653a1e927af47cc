//! Connecting by IP address and port.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::{Device, QueuePair};
use crate::error::Result;
use crate::raw::{self, Connection};
use crate::types::{ConnectConfig, ListenConfig, Offer};

impl Device {
    /// Takes connection requests for `port` of the device's IP address, or for any free port if that is 0.
    ///
    /// These ports are librdmacm's, and have nothing to do with those of TCP and UDP.
    pub fn listen(&self, port: u16, config: &ListenConfig) -> Result<Listener> {
        self.as_raw().listen(port, config).map(Listener)
    }
}

impl QueuePair {
    /// Connects to the listener at `peer`, and waits until both queue pairs are ready. After a refusal or a timeout
    /// it may try again.
    ///
    /// Post receives first. `private_data` holds at most 56 bytes, or 180 for UD, whose "connection" only looks up
    /// the listener's queue pair: see [`Connection::peer_offer`].
    pub fn connect_to(
        &self,
        peer: SocketAddr,
        private_data: &[u8],
        config: &ConnectConfig,
    ) -> Result<Connection> {
        self.as_raw().connect_to(peer, private_data, config)
    }

    /// Like [`Self::connect_to`], without waiting. The connection's first event tells the outcome, and after a
    /// refusal its [`Connection::private_data`] can be read.
    pub fn start_connect(
        &self,
        peer: SocketAddr,
        private_data: &[u8],
        config: &ConnectConfig,
    ) -> Result<Connection> {
        self.as_raw().start_connect(peer, private_data, config)
    }
}

/// Takes requests for one port. Dropping it refuses those that wait, and leaves its connections alone.
#[derive(Debug)]
pub struct Listener(raw::Listener);

impl Listener {
    /// The address and port that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// A descriptor that is readable while [`Self::next_request`] has something.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.0.event_fd()
    }

    /// Takes the oldest request, without blocking.
    pub fn next_request(&self) -> Result<Option<ConnectionRequest>> {
        Ok(self.0.next_request()?.map(ConnectionRequest))
    }

    /// Sleeps until there is a request, and takes it. `None` means that `timeout` has passed.
    pub fn wait_request(&self, timeout: Option<Duration>) -> Result<Option<ConnectionRequest>> {
        Ok(self.0.wait_request(timeout)?.map(ConnectionRequest))
    }
}

/// A peer's wish to connect. Dropping it refuses.
#[derive(Debug)]
pub struct ConnectionRequest(raw::ConnectionRequest);

impl ConnectionRequest {
    /// Where it comes from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer_addr()
    }

    /// The requester's private data. Its length does not travel, so it is padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.0.private_data()
    }

    /// The requester's queue pair.
    pub fn offer(&self) -> &Offer {
        self.0.offer()
    }

    /// Accepts with `qp`, and waits until both queue pairs are ready. A failure refuses the request.
    ///
    /// Post receives first. `private_data` holds at most 196 bytes, or 136 for UD.
    pub fn accept(self, qp: &QueuePair, private_data: &[u8]) -> Result<Connection> {
        self.0.accept(qp.as_raw(), private_data)
    }

    /// Like [`Self::accept`], without waiting. The connection's first event tells the outcome.
    pub fn start_accept(self, qp: &QueuePair, private_data: &[u8]) -> Result<Connection> {
        self.0.start_accept(qp.as_raw(), private_data)
    }

    /// Refuses, with at most 148 bytes of private data, or 136 for UD. More is an error, and refuses with none.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.0.reject(private_data)
    }
}
