//! Connecting by IP address and port, with the standard connection management messages.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::backend::{self, Holds, dispatch};
use super::{Device, QueuePair};
#[cfg(feature = "verbs")]
use crate::device::verbs;
use crate::device::{soft, soft_cm};
use crate::error::{Error, Result};
use crate::fork::Local;
use crate::memory::headroom;
use crate::transport::cm::PrivateDataLimits;
use crate::types::{ConnectConfig, ConnectionEvent, ListenConfig, Offer, QpConfig, QpType};

const MAX_BACKLOG: u32 = 4096;
/// What a forked child is told of its parent's connection, whose lock may be held for ever there.
const NOWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

impl Device {
    /// Takes connection requests for `port` of the device's IP address, or for any free port if that is 0.
    ///
    /// These ports are librdmacm's, and have nothing to do with those of TCP and UDP.
    pub fn listen(&self, port: u16, config: &ListenConfig) -> Result<Listener> {
        if !(1..=MAX_BACKLOG).contains(&config.backlog) {
            let backlog = config.backlog;
            return Err(Error::invalid(format!(
                "the backlog is {backlog}, and must be from 1 to {MAX_BACKLOG}"
            )));
        }
        Ok(Listener(dispatch!(
            Device,
            self.0.get()?,
            |_| Local::new(self.connection_manager()?.listen(port, config)?),
            |device| Local::new(verbs::Listener::new(device, port, config)?)
        )))
    }

    /// Like [`QueuePair::start_connect`], for callers that move their queue pair themselves. Software devices only.
    ///
    /// At [`ConnectionEvent::Accepted`], ready it from [`Connection::peer_offer`] and call [`Connection::establish`].
    pub fn connect_with(
        &self,
        offer: &Offer,
        peer: SocketAddr,
        private_data: &[u8],
        config: &ConnectConfig,
    ) -> Result<Connection> {
        let peer = check_request(offer.qp_type, peer, private_data)?;
        Ok(Connection(Local::new(self.connection_manager()?.connect(
            offer,
            None,
            peer,
            private_data,
            config,
        )?)))
    }

    /// The address that packets to `peer` leave from, unless `source` says, and their largest path MTU. An [`Offer`]
    /// needs both. Software devices only.
    pub fn route(&self, source: Option<IpAddr>, peer: IpAddr) -> Result<(IpAddr, u32)> {
        self.software("look up a route")?.route(source, peer)
    }

    /// Has a device with `addresses=all` receive on the addresses that the host has gained since it was opened.
    pub fn rescan_addresses(&self) -> Result<()> {
        self.software("take up new addresses").map(soft::Device::rescan_addresses)
    }

    fn software(&self, action: &str) -> Result<&soft::Device> {
        self.0.get()?.in_software(action)
    }

    fn connection_manager(&self) -> Result<&soft_cm::ConnectionManager> {
        headroom::check(0)?;
        let on_hardware = || Error::unsupported("a verbs device moves the queue pair itself; use connect_to");
        self.1.get()?.as_ref().ok_or_else(on_hardware)
    }
}

impl QueuePair {
    /// Connects to the listener at `peer`, and waits until both queue pairs are ready.
    ///
    /// Post receives first. `private_data` holds at most 56 bytes, or 180 for UD, whose "connection" only looks up
    /// the listener's queue pair: see [`Connection::peer_offer`].
    pub fn connect_to(
        &self,
        peer: SocketAddr,
        private_data: &[u8],
        config: &ConnectConfig,
    ) -> Result<Connection> {
        self.start_connect(peer, private_data, config)?.established()
    }

    /// Like [`Self::connect_to`], without waiting. The connection's first event tells the outcome, and after a
    /// refusal its [`Connection::private_data`] can be read.
    pub fn start_connect(
        &self,
        peer: SocketAddr,
        private_data: &[u8],
        config: &ConnectConfig,
    ) -> Result<Connection> {
        let peer = check_request(self.config().qp_type, peer, private_data)?;
        self.prepare_to_connect()?;
        Ok(Connection(dispatch!(
            QueuePair,
            self.inner.get()?,
            |qp| {
                let manager = self.device.connection_manager()?;
                Local::new(manager.connect(&self.offer_to(peer)?, Some(qp), peer, private_data, config)?)
            },
            |qp| Local::new(verbs::Connection::start(qp, peer, private_data, config)?)
        )))
    }

    fn offer_to(&self, peer: SocketAddr) -> Result<Offer> {
        let QpConfig { qp_type, timeout, retry_count, rnr_retry, read_depth, .. } = *self.config();
        let endpoint = self.endpoint_toward(peer.ip())?;
        Ok(Offer {
            endpoint,
            qp_type,
            initiator_depth: read_depth,
            timeout,
            retry_count,
            rnr_retry,
            ..Offer::default()
        })
    }
}

/// Takes requests for one port. Dropping it refuses those that wait, and leaves its connections alone.
pub struct Listener(Local<backend::Listener>);

impl Listener {
    /// The address and port that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        dispatch!(Listener, self.0.peek(), |listener| listener.local_addr())
    }

    /// A descriptor that is readable while [`Self::next_request`] has something.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        dispatch!(Listener, self.0.peek(), |listener| listener.event_fd())
    }

    /// Takes the oldest request, without blocking.
    pub fn next_request(&self) -> Result<Option<ConnectionRequest>> {
        Ok(dispatch!(Listener, self.0.get()?, |listener| listener.next_request()?.map(Local::new))
            .map(ConnectionRequest))
    }

    /// Sleeps until there is a request, and takes it. `None` means that `timeout` has passed.
    pub fn wait_request(&self, timeout: Option<Duration>) -> Result<Option<ConnectionRequest>> {
        wait(self.event_fd(), timeout, || self.next_request())
    }
}

/// A peer's wish to connect. Dropping it refuses.
pub struct ConnectionRequest(Local<backend::Request>);

impl ConnectionRequest {
    /// Where it comes from.
    pub fn peer_addr(&self) -> SocketAddr {
        dispatch!(Request, self.0.peek(), |request| request.peer_addr())
    }

    /// The address and port that it asks for. Software devices only.
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.0.get()?.in_software("tell a request's destination").map(soft_cm::Request::local_addr)
    }

    /// The requester's private data. Its length does not travel, so it is padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        dispatch!(Request, self.0.peek(), |request| request.private_data())
    }

    /// The requester's queue pair.
    pub fn offer(&self) -> &Offer {
        dispatch!(Request, self.0.peek(), |request| request.offer())
    }

    /// Accepts with `qp`, and waits until both queue pairs are ready. A failure refuses the request.
    ///
    /// Post receives first. `private_data` holds at most 196 bytes, or 136 for UD.
    pub fn accept(self, qp: &QueuePair, private_data: &[u8]) -> Result<Connection> {
        self.start_accept(qp, private_data)?.established()
    }

    /// Like [`Self::accept`], without waiting. The connection's first event tells the outcome.
    pub fn start_accept(self, qp: &QueuePair, private_data: &[u8]) -> Result<Connection> {
        self.check_acceptance(qp.config().qp_type, private_data)?;
        qp.prepare_to_connect()?;
        let peer = self.peer_addr();
        Ok(Connection(dispatch!(
            Request,
            self.0.into_inner()?,
            |request| Local::new(request.accept(
                &qp.offer_to(peer)?,
                Some(qp.inner.get()?.alike()?),
                private_data
            )?),
            |request| Local::new(request.accept(qp.inner.get()?.alike()?, private_data)?)
        )))
    }

    /// Like [`Self::start_accept`], for callers that have readied their queue pair themselves. Software devices only.
    pub fn accept_with(self, offer: &Offer, private_data: &[u8]) -> Result<Connection> {
        self.check_acceptance(offer.qp_type, private_data)?;
        dispatch!(
            Request,
            self.0.into_inner()?,
            |request| Ok(Connection(Local::new(request.accept(offer, None, private_data)?))),
            |_| Err(software_only())
        )
    }

    /// Refuses, with at most 148 bytes of private data, or 136 for UD. More is an error, and refuses with none.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        check_length(private_data, PrivateDataLimits::of(self.offer().qp_type).reject, "a refusal")?;
        dispatch!(Request, self.0.into_inner()?, |request| request.reject(private_data))
    }

    /// Fails as accepting would for the wrong type or too much private data, but leaves the request open.
    pub fn check_acceptance(&self, qp_type: QpType, private_data: &[u8]) -> Result<()> {
        headroom::check(0)?;
        let asked = self.offer().qp_type;
        if qp_type != asked {
            return Err(Error::invalid(format!(
                "the request is for a queue pair of type {asked:?}, not {qp_type:?}"
            )));
        }
        check_length(private_data, PrivateDataLimits::of(qp_type).accept, "an acceptance")
    }
}

/// A connection, or the attempt at one. Dropping it disconnects.
///
/// When either side ends it, its queue pair moves to Error, which flushes what is outstanding.
pub struct Connection(Local<backend::Connection>);

impl Connection {
    /// A descriptor that is readable while [`Self::next_event`] has something.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        dispatch!(Connection, self.0.peek(), |connection| connection.event_fd())
    }

    /// Takes the oldest event, without blocking.
    pub fn next_event(&self) -> Result<Option<ConnectionEvent>> {
        dispatch!(Connection, self.0.get()?, |connection| connection.next_event())
    }

    /// Sleeps until there is an event, and takes it. `None` means that `timeout` has passed.
    pub fn wait_event(&self, timeout: Option<Duration>) -> Result<Option<ConnectionEvent>> {
        wait(self.event_fd(), timeout, || self.next_event())
    }

    /// Sleeps until the first event, takes it, and fails unless it is `Established`.
    fn established(self) -> Result<Self> {
        if self.wait_event(None)? == Some(ConnectionEvent::Established) {
            return Ok(self);
        }
        let ended =
            || Error::new(libc::ECONNRESET, format!("{} ended the connection at once", self.peer_addr()));
        Err(self.error().unwrap_or_else(ended))
    }

    /// This side's IP address and port.
    pub fn local_addr(&self) -> SocketAddr {
        let Ok(inner) = self.0.get() else { return NOWHERE };
        dispatch!(Connection, inner, |connection| connection.local_addr())
    }

    /// The peer's.
    pub fn peer_addr(&self) -> SocketAddr {
        let Ok(inner) = self.0.get() else { return NOWHERE };
        dispatch!(Connection, inner, |connection| connection.peer_addr())
    }

    /// What the peer sent with its request, acceptance or refusal, padded with zeros. Empty until then.
    pub fn private_data(&self) -> Vec<u8> {
        let Ok(inner) = self.0.get() else { return Vec::new() };
        dispatch!(Connection, inner, |connection| connection.private_data())
    }

    /// The peer's queue pair, once it has told. For UD its endpoint is where to send datagrams.
    pub fn peer_offer(&self) -> Option<Offer> {
        dispatch!(Connection, self.0.get().ok()?, |connection| connection.peer_offer())
    }

    /// Why it has [`Failed`](ConnectionEvent::Failed): `ECONNREFUSED` or `ETIMEDOUT`, as a rule.
    pub fn error(&self) -> Option<Error> {
        self.0.get().map_or_else(Some, |inner| dispatch!(Connection, inner, |connection| connection.error()))
    }

    /// After a refusal, the InfiniBand specification's reason: 8 if nothing listens, 28 if the program said no.
    pub fn reject_reason(&self) -> Option<u16> {
        dispatch!(Connection, self.0.get().ok()?, |connection| connection.reject_reason())
    }

    /// Confirms, after [`ConnectionEvent::Accepted`], that the queue pair is ready.
    pub fn establish(&self) -> Result<()> {
        dispatch!(Connection, self.0.get()?, |connection| connection.establish(), |_| Err(software_only()))
    }

    /// Ends the connection or the attempt, without waiting. `Disconnected` follows, within 3 s on a software device.
    pub fn disconnect(&self) -> Result<()> {
        dispatch!(Connection, self.0.get()?, |connection| connection.disconnect())
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener on {}", self.local_addr())
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionRequest from {}", self.peer_addr())
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection from {} to {}", self.local_addr(), self.peer_addr())
    }
}

#[cfg(feature = "verbs")]
fn software_only() -> Error {
    Error::unsupported("a verbs device moves the queue pair itself; use connect_to and accept")
}

/// Returns `peer` with a mapped IPv4 address unmapped.
fn check_request(qp_type: QpType, peer: SocketAddr, private_data: &[u8]) -> Result<SocketAddr> {
    check_length(private_data, PrivateDataLimits::of(qp_type).connect, "a request")?;
    let ip = peer.ip().to_canonical();
    if ip.is_unspecified() || ip.is_multicast() || peer.port() == 0 {
        return Err(Error::invalid(format!(
            "cannot connect to {peer}; give the listener's own IP address and port"
        )));
    }
    Ok(if ip == peer.ip() { peer } else { SocketAddr::new(ip, peer.port()) })
}

fn check_length(private_data: &[u8], most: usize, carrier: &str) -> Result<()> {
    match private_data.len() {
        length if length <= most => Ok(()),
        length => Err(Error::invalid(format!(
            "the private data has {length} bytes, and {carrier} carries at most {most}; send the rest once connected"
        ))),
    }
}

/// Calls `take` until it gives something or `timeout` has passed, and sleeps on `fd` in between.
fn wait<T>(
    fd: BorrowedFd<'_>,
    timeout: Option<Duration>,
    take: impl Fn() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let taken = take()?;
        if taken.is_some() || left == Some(Duration::ZERO) {
            return Ok(taken);
        }
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        match poll(&mut [PollFd::from_borrowed_fd(fd, PollFlags::IN)], left.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(cause) => return Err(Error::os("wait for the connection manager", cause)),
        }
    }
}
