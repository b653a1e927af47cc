//! What the program holds: listeners, requests and connections. None of them blocks.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::bindings::Flag;
use super::explain;
use super::service::Service;
use crate::device::soft::{self, Steering};
use crate::error::{Error, Result};
use crate::transport::cm::{self, Failure, Id, ListenerId, Manager, Source};
use crate::types::{ConnectConfig, ConnectionEvent, ListenConfig, Offer, QpType};
use crate::wire::cm::RejectReason;

pub struct Listener {
    service: Arc<Service>,
    id: ListenerId,
    flag: Arc<Flag>,
}

impl Listener {
    pub(super) fn new(service: Arc<Service>, port: u16, config: &ListenConfig) -> Result<Self> {
        let listener = Self { flag: Flag::new()?, id: service.listen(port, config)?, service };
        listener.service.with(|state, _| {
            state.bindings.add(&state.manager, Source::Listener(listener.id), listener.flag.clone())
        });
        Ok(listener)
    }

    pub fn local_addr(&self) -> SocketAddr {
        SocketAddr::new(self.id.address.unwrap_or(self.service.local().ip()), self.id.service.port())
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.flag.as_fd()
    }

    pub fn next_request(&self) -> Result<Option<Request>> {
        let flag = Flag::new()?;
        let taken = self.service.with(|state, _| {
            let id = state.manager.take_request(self.id)?;
            state.bindings.add(&state.manager, Source::Connection(id), flag.clone());
            Some(id)
        });
        let Some(id) = taken else { return Ok(None) };
        let connection = Connection { service: self.service.clone(), id, flag };
        let offer = connection.peer_offer().unwrap_or_default();
        Ok(Some(Request { offer, private_data: connection.private_data(), connection }))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.service.with(|state, _| state.bindings.remove(Source::Listener(self.id)));
        self.service.stop_listening(self.id);
    }
}

/// Dropping it refuses.
pub struct Request {
    connection: Connection,
    offer: Offer,
    private_data: Vec<u8>,
}

impl Request {
    pub fn peer_addr(&self) -> SocketAddr {
        self.connection.peer_addr()
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.connection.local_addr()
    }

    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    /// Readies `qp`, if there is one, and accepts.
    pub fn accept(
        self,
        offer: &Offer,
        qp: Option<&soft::QueuePair>,
        private_data: &[u8],
    ) -> Result<Connection> {
        let Connection { service, id, .. } = &self.connection;
        let mut offer = *offer;
        offer.endpoint.gid = self.local_addr().ip().into();
        let offer = &offer;
        let steering = steering(service, offer, qp)?;
        let agreed = service.with(|state, now| {
            let is_wanted =
                !state.manager.connection(*id).is_over() && Manager::can_accept(offer, &self.offer);
            if let Some(steering) = steering.filter(|_| is_wanted) {
                steering.connect(offer, &self.offer)?;
                state.bindings.steer(*id, Some(steering));
            }
            Result::Ok(state.manager.accept(now, *id, offer, private_data))
        })?;
        if agreed {
            return Ok(self.connection);
        }
        let (peer, theirs, ours) = (self.peer_addr(), self.offer.endpoint.mtu, offer.endpoint.mtu);
        let cause = format!("{peer} asks for a path MTU of {theirs}, and this side can use at most {ours}");
        Err(Error::new(libc::EMSGSIZE, cause).cure("give both network interfaces the same MTU"))
    }

    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.connection.reject(private_data);
        Ok(())
    }
}

/// Dropping it disconnects.
pub struct Connection {
    service: Arc<Service>,
    id: Id,
    flag: Arc<Flag>,
}

impl Connection {
    pub(super) fn connect(
        service: Arc<Service>,
        offer: &Offer,
        qp: Option<&soft::QueuePair>,
        peer: SocketAddr,
        private_data: &[u8],
        config: &ConnectConfig,
    ) -> Result<Self> {
        let steering = steering(&service, offer, qp)?;
        let flag = Flag::new()?;
        let id = service.with(|state, now| {
            let source = Some(offer.endpoint.gid.ip()).filter(|ip| !ip.is_unspecified());
            service.device().route(source, peer.ip())?;
            state.manager.other_addresses = service.device().other_addresses();
            let id = state.manager.connect(now, peer, offer, private_data, config);
            state.bindings.add(&state.manager, Source::Connection(id), flag.clone());
            state.bindings.steer(id, steering);
            Result::Ok(id)
        })?;
        Ok(Self { service, id, flag })
    }

    fn read<T>(&self, part: impl FnOnce(&cm::Connection) -> T) -> T {
        self.service.with(|state, _| part(state.manager.connection(self.id)))
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.flag.as_fd()
    }

    pub fn next_event(&self) -> Result<Option<ConnectionEvent>> {
        Ok(self.service.with(|state, _| state.manager.take_event(self.id)))
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.read(|connection| connection.local_addr)
    }

    pub fn peer_addr(&self) -> SocketAddr {
        self.read(|connection| connection.peer_addr)
    }

    pub fn private_data(&self) -> Vec<u8> {
        self.read(|connection| connection.private_data.clone())
    }

    pub fn peer_offer(&self) -> Option<Offer> {
        self.read(|connection| connection.peer_offer)
    }

    pub fn error(&self) -> Option<Error> {
        let own = self.service.with(|state, _| state.bindings.error(self.id));
        own.or_else(|| {
            self.read(|connection| explain::failure(connection, self.service.device().info().udp_port))
        })
    }

    pub fn reject_reason(&self) -> Option<u16> {
        match self.read(|connection| connection.failure)? {
            Failure::Rejected(reason) => Some(reason.0),
            _ => None,
        }
    }

    pub fn establish(&self) -> Result<()> {
        self.service.with(|state, _| state.manager.establish(self.id));
        Ok(())
    }

    fn reject(&self, private_data: &[u8]) {
        self.service
            .with(|state, now| state.manager.reject(now, self.id, RejectReason::CONSUMER, private_data));
    }

    pub fn disconnect(&self) -> Result<()> {
        self.service.with(|state, now| state.manager.disconnect(now, self.id));
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.service.with(|state, now| {
            state.manager.disconnect(now, self.id);
            state.flush(now);
            state.bindings.remove(Source::Connection(self.id));
            state.manager.release(now, self.id);
        });
    }
}

/// A UD queue pair is ready already, and outlasts its look-ups.
fn steering(service: &Service, offer: &Offer, qp: Option<&soft::QueuePair>) -> Result<Option<Steering>> {
    let steering = qp.map(|qp| qp.steering(service.device())).transpose()?;
    Ok(steering.filter(|_| offer.qp_type != QpType::Ud))
}
