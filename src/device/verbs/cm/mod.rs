//! Connecting by IP address and port, through librdmacm.

#![deny(unsafe_code)]

mod link;
mod service;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use link::Link;
use service::{Port, Service};

use super::device::Device;
use super::identifier::Identifier;
use super::queue_pair::QueuePair;
use crate::error::{Error, Result};
use crate::net::LocalAddress;
use crate::signal::Signal;
use crate::types::{ConnectConfig, ConnectionEvent, ListenConfig, Offer, QpType};

/// An identifier on `port` of the device's address, or of the one that the route to `peer` leaves from.
fn bind(
    service: &Service,
    device: &Device,
    qp_type: QpType,
    port: u16,
    peer: Option<SocketAddr>,
) -> Result<(Identifier, LocalAddress)> {
    let name = &device.info().name;
    let Some(ip) = device.address_toward(peer.map(|peer| peer.ip())) else {
        return Err(Error::unsupported(format!(
            "{name} has no IP address; set up IP over InfiniBand, or swap endpoints"
        )));
    };
    let address = LocalAddress::find(&ip.to_string())?;
    let id =
        Identifier::new(service.channel(), qp_type, address.scoped(ip, port)).map_err(|error| match error
            .errno()
        {
            libc::EADDRINUSE => {
                error.cure("choose another port, or see who has it with `rdma resource show cm_id`")
            }
            _ => error,
        })?;
    match id.port() {
        Some((other, number)) if (&other, number) != (&device.port.device, device.port.number) => {
            Err(Error::new(
                libc::EXDEV,
                format!("the kernel gives connections on {ip} to {other}, not to {name}; open verbs:{ip}"),
            ))
        }
        _ => Ok((id, address)),
    }
}

/// Takes requests for one port.
pub struct Listener {
    service: Arc<Service>,
    key: usize,
    signal: Arc<Signal>,
    address: SocketAddr,
}

impl Listener {
    pub fn new(device: &Device, port: u16, config: &ListenConfig) -> Result<Self> {
        if config.address.is_some() {
            return Err(Error::unsupported(
                "a verbs device listens on its own address; open it by the one to serve",
            ));
        }
        let (service, signal) = (Service::shared()?, Arc::new(Signal::new()?));
        let (mut id, _) = bind(&service, device, config.qp_type, port, None)?;
        let mut table = service.table();
        let (key, address) = (table.enrol(&mut id), id.addresses()[0]);
        id.listen(config.backlog)?;
        let port = Port {
            _id: id,
            fabric: device.port.fabric,
            signal: signal.clone(),
            backlog: config.backlog as usize,
            waiting: Default::default(),
        };
        table.ports.insert(key, port);
        drop(table);
        Ok(Self { service, key, signal, address })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }

    pub fn next_request(&self) -> Result<Option<Request>> {
        let mut table = self.service.table();
        let Some(key) = table.ports.get_mut(&self.key).and_then(|port| port.waiting.pop_front()) else {
            return Ok(None);
        };
        self.signal.take();
        let link = table.link(key);
        let (peer, private_data, offer) =
            (link.peer, link.private_data.clone(), link.theirs.unwrap_or_default());
        Ok(Some(Request { claim: Claim { service: self.service.clone(), key }, peer, private_data, offer }))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut table = self.service.table();
        for key in table.ports.remove(&self.key).into_iter().flat_map(|port| port.waiting) {
            table.remove(key);
        }
    }
}

/// The ownership of one link in the service's table.
struct Claim {
    service: Arc<Service>,
    key: usize,
}

impl Claim {
    fn with<T>(&self, work: impl FnOnce(&mut Link) -> T) -> T {
        work(self.service.table().link(self.key))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.service.table().remove(self.key);
    }
}

/// A peer's wish to connect.
pub struct Request {
    claim: Claim,
    peer: SocketAddr,
    private_data: Vec<u8>,
    offer: Offer,
}

impl Request {
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    pub fn accept(self, qp: &QueuePair, private_data: &[u8]) -> Result<Connection> {
        let signal = Arc::new(Signal::new()?);
        self.claim.with(|link| link.accept(qp, signal.clone(), private_data))?;
        Ok(Connection { claim: self.claim, signal })
    }

    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.claim.with(|link| link.reject(private_data))
    }
}

/// A connection, or the attempt at one.
pub struct Connection {
    claim: Claim,
    signal: Arc<Signal>,
}

impl Connection {
    pub fn start(
        qp: &QueuePair,
        peer: SocketAddr,
        private_data: &[u8],
        config: &ConnectConfig,
    ) -> Result<Self> {
        let (service, signal) = (Service::shared()?, Arc::new(Signal::new()?));
        let (mut id, address) =
            bind(&service, qp.device(), qp.config().qp_type, config.source_port, Some(peer))?;
        let mut table = service.table();
        let key = table.enrol(&mut id);
        let peer = address.scoped(peer.ip(), peer.port());
        table.links.insert(key, Link::connect(id, qp, signal.clone(), peer, private_data, config.timeout)?);
        table.deadlines.extend(Instant::now().checked_add(config.timeout).map(|deadline| (key, deadline)));
        drop(table);
        service.wake();
        Ok(Self { claim: Claim { service, key }, signal })
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }

    pub fn next_event(&self) -> Result<Option<ConnectionEvent>> {
        Ok(self.claim.with(Link::take_event))
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.claim.with(|link| link.local)
    }

    pub fn peer_addr(&self) -> SocketAddr {
        self.claim.with(|link| link.peer)
    }

    pub fn private_data(&self) -> Vec<u8> {
        self.claim.with(|link| link.private_data.clone())
    }

    pub fn peer_offer(&self) -> Option<Offer> {
        self.claim.with(|link| link.theirs)
    }

    pub fn error(&self) -> Option<Error> {
        self.claim.with(|link| link.error.clone())
    }

    pub fn reject_reason(&self) -> Option<u16> {
        self.claim.with(|link| link.reject_reason)
    }

    pub fn disconnect(&self) -> Result<()> {
        self.claim.with(Link::disconnect);
        Ok(())
    }
}
