//! What the program asks for. Private data beyond [`PrivateDataLimits`](super::PrivateDataLimits) is cut off.

use alloc::collections::VecDeque;
use alloc::collections::btree_map::Entry;
use core::net::{IpAddr, SocketAddr};

use super::connection::{Connection, Failure, Holder, State};
use super::{CONFIRM_TIME, DISCONNECT_TIME, Id, Listener, ListenerId, Manager, Source, compose};
use crate::time::Instant;
use crate::types::{ConnectConfig, ConnectionEvent, ListenConfig, Offer, QpType};
use crate::wire::cm::{Dreq, RejectReason, Rtu, ServiceId};

impl Manager {
    /// The listener for `port` among queue pairs of this type, on every address.
    pub fn service_id(qp_type: QpType, port: u16) -> ListenerId {
        ListenerId { service: compose::service(qp_type, port), address: None }
    }

    /// A port from the dynamic range.
    pub fn random_port(&mut self) -> u16 {
        0xc000 | (self.random)() as u16
    }

    /// Starts to take requests for a service. Returns false if it already does.
    pub fn listen(&mut self, service: ListenerId, config: &ListenConfig) -> bool {
        let Entry::Vacant(place) = self.listeners.entry(service) else { return false };
        place.insert(Listener { config: *config, waiting: VecDeque::new() });
        true
    }

    /// The listener that takes requests for a service at `ip`.
    pub fn listener_for(&self, service: ServiceId, ip: IpAddr) -> Option<ListenerId> {
        let wildcard = if ip.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0u8; 16]) };
        let candidates = [Some(ip), Some(wildcard), None].map(|address| ListenerId { service, address });
        candidates.into_iter().find(|id| self.has_address(ip) && self.listeners.contains_key(id))
    }

    /// Stops, and refuses the requests that were not taken.
    pub fn stop_listening(&mut self, now: Instant, service: ListenerId) {
        for id in self.listeners.remove(&service).into_iter().flat_map(|listener| listener.waiting) {
            self.reject(now, id, RejectReason::INVALID_SERVICE, &[]);
        }
    }

    /// Hands the oldest request to the program, which must release it in the end.
    pub fn take_request(&mut self, service: ListenerId) -> Option<Id> {
        let id = self.listeners.get_mut(&service)?.waiting.pop_front()?;
        self.entry(id).holder = Holder::Program;
        self.wakeups.insert(Source::Listener(service));
        Some(id)
    }

    /// Takes a connection's oldest event.
    pub fn take_event(&mut self, id: Id) -> Option<ConnectionEvent> {
        self.wakeups.insert(Source::Connection(id));
        self.entry(id).events.pop_front()
    }

    /// Asks for a connection, which the program must release in the end.
    pub fn connect(
        &mut self,
        now: Instant,
        peer: SocketAddr,
        offer: &Offer,
        private_data: &[u8],
        config: &ConnectConfig,
    ) -> Id {
        let id = self.new_id();
        let port = if config.source_port == 0 { self.random_port() } else { config.source_port };
        let source =
            Some(offer.endpoint.gid.ip()).filter(|&ip| self.has_address(ip)).unwrap_or(self.local.ip());
        let mut connection = Connection::new(
            compose::service(offer.qp_type, peer.port()),
            SocketAddr::new(source, port),
            peer,
            compose::transaction(self.local, id),
        );
        connection.offer = *offer;
        connection.grace_ends_at = now + config.listener_grace.into();
        let request = compose::request(self.guid_for(id), id, &connection, private_data);
        self.connections.insert(id, connection);
        self.ask(now, id, State::Requesting, request, config.timeout.into());
        id
    }

    /// Accepts a request, with a queue pair that is ready. If it was withdrawn meanwhile, its event says so.
    ///
    /// Only an adverb device can lower its path MTU to the offer's. Another stack's request is then refused, and
    /// this returns false.
    pub fn accept(&mut self, now: Instant, id: Id, offer: &Offer, private_data: &[u8]) -> bool {
        let connection = self.entry(id);
        if connection.state != State::Waiting {
            return true;
        }
        connection.offer = *offer;
        if connection.peer_offer.is_some_and(|asked| !Self::can_accept(offer, &asked)) {
            self.reject(now, id, RejectReason::INVALID_MTU, &[]);
            return false;
        }
        let acceptance = compose::acceptance(self.guid_for(id), id, self.connection(id), private_data);
        if self.connection(id).is_datagram() {
            self.tell_peer_and_keep(id, acceptance);
            self.close(now, id, ConnectionEvent::Established);
        } else {
            self.ask(now, id, State::Accepting, acceptance, CONFIRM_TIME);
        }
        true
    }

    /// Whether [`Self::accept`] would agree on a path MTU.
    pub fn can_accept(offer: &Offer, asked: &Offer) -> bool {
        asked.endpoint.mtu <= offer.endpoint.mtu || asked.endpoint.udp_port != 0
    }

    /// Refuses a request, or an acceptance that is not yet confirmed. Otherwise it does nothing.
    pub fn reject(&mut self, now: Instant, id: Id, reason: RejectReason, private_data: &[u8]) {
        if matches!(self.connection(id).state, State::Waiting | State::Replied) {
            self.refuse(id, reason, private_data);
            self.fail(now, id, Failure::Rejected(reason));
        }
    }

    /// Confirms, after [`ConnectionEvent::Accepted`], that the queue pair is ready. Otherwise it does nothing.
    pub fn establish(&mut self, id: Id) {
        let Connection { state: State::Replied, remote_id, .. } = *self.connection(id) else { return };
        self.tell_peer_and_keep(id, Rtu { local_id: id.0, remote_id }.into());
        self.settle(id, State::Established, ConnectionEvent::Established);
    }

    /// Ends a connection, or the attempt at one.
    pub fn disconnect(&mut self, now: Instant, id: Id) {
        let Connection { state, remote_id, peer_offer, .. } = *self.connection(id);
        match state {
            State::Requesting | State::Replied | State::Waiting => {
                // The kernel finds a request that it has not answered only for the reason TIMEOUT.
                let reason =
                    if state == State::Requesting { RejectReason::TIMEOUT } else { RejectReason::CONSUMER };
                self.refuse(id, reason, &[]);
                self.close(now, id, ConnectionEvent::Disconnected);
            }
            State::Accepting | State::Established => {
                let remote_qpn = peer_offer.unwrap_or_default().endpoint.qpn;
                let dreq = Dreq { local_id: id.0, remote_id, remote_qpn };
                self.entry(id).transaction = compose::transaction(self.local, id);
                self.ask(now, id, State::Disconnecting, dreq.into(), DISCONNECT_TIME);
                self.wakeups.insert(Source::Connection(id));
            }
            State::Disconnecting | State::Closed => {}
        }
    }

    /// Disconnects, and ends the program's hold on `id`.
    pub fn release(&mut self, now: Instant, id: Id) {
        self.disconnect(now, id);
        self.let_go(now, id);
    }
}
