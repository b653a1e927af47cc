//! What peers send. Any message may be lost, repeated, late or forged.

use core::net::{IpAddr, SocketAddr};

use super::compose::{self, Request};
use super::connection::{Connection, Failure, Holder, State};
use super::{CONFIRM_TIME, Id, Manager, Source};
use crate::time::Instant;
use crate::types::{ConnectionEvent, QpType};
use crate::wire::ROCE_PORT;
use crate::wire::cm::{Drep, Dreq, Mad, Message, Mra, Rej, RejectReason, Rep, SidrRep, Subject};

/// 17 s. A later repeat is answered with another MRA.
const SERVICE_TIME: u8 = 22;
const NEEDS_STANDARD_PORT: &[u8] = b"adverb: this listener's device does not have UDP port 4791";

impl Manager {
    /// Takes a datagram whose IP source is `from`.
    pub fn handle_datagram(&mut self, now: Instant, from: IpAddr, mad: &Mad) {
        let (device, transaction) = (SocketAddr::new(from, mad.udp_port), mad.transaction);
        match &mad.message {
            Message::Req(req) => self.on_request(device, transaction, &Request::for_connection(device, req)),
            Message::SidrReq(req) => {
                self.on_request(device, transaction, &Request::for_datagrams(device, req))
            }
            Message::Mra(mra) => self.on_mra(now, device, mra),
            Message::Rej(rej) => self.on_rej(now, device, rej),
            Message::Rep(rep) => self.on_rep(now, device, transaction, rep),
            Message::SidrRep(rep) => self.on_sidr_rep(now, device, rep),
            Message::Rtu(rtu) => {
                if let Some((id, State::Accepting)) = self.find(from, rtu.remote_id, rtu.local_id) {
                    self.settle(id, State::Established, ConnectionEvent::Established);
                }
            }
            Message::Dreq(dreq) => self.on_dreq(now, device, transaction, dreq),
            Message::Drep(drep) => {
                if let Some((id, State::Disconnecting)) = self.find(from, drep.remote_id, drep.local_id) {
                    self.close(now, id, ConnectionEvent::Disconnected);
                }
            }
        }
    }

    /// The connection with these two names, if its peer is at `from`. A requester has yet to learn the second.
    fn find(&self, from: IpAddr, ours: u32, theirs: u32) -> Option<(Id, State)> {
        let connection = self.connections.get(&Id(ours))?;
        let is_peer = match connection.state {
            State::Requesting => connection.device.ip() == from || self.ignores_addresses,
            _ => connection.device.ip() == from && connection.remote_id == theirs,
        };
        is_peer.then_some((Id(ours), connection.state))
    }

    /// Whether `device` would send its data to a port that is not this device's.
    fn is_out_of_reach_for(&self, device: SocketAddr) -> bool {
        device.port() == 0 && self.local.port() != ROCE_PORT
    }

    fn is_in_grace(&self, now: Instant, id: Id) -> bool {
        now < self.connection(id).grace_ends_at
    }

    fn on_request(&mut self, device: SocketAddr, transaction: u64, request: &Request<'_>) {
        if let Some(&id) = self.requests.get(&(device, request.id)) {
            return self.on_repeated_request(id);
        }
        if let Err(reason) = self.admit(device, transaction, request) {
            let why = if reason == RejectReason::UNSUPPORTED { NEEDS_STANDARD_PORT } else { &[] };
            // Only the owner of port 4791 speaks for the whole address.
            if reason != RejectReason::INVALID_SERVICE || self.local.port() == ROCE_PORT {
                let from = request.addressing().map(|(ip, ..)| ip).filter(|&ip| self.has_address(ip));
                self.send(from, device, transaction, request.refusal(reason, why));
            }
        }
    }

    fn admit(
        &mut self,
        device: SocketAddr,
        transaction: u64,
        request: &Request<'_>,
    ) -> Result<(), RejectReason> {
        let service = request.service;
        let (ip, port, private_data) = request.addressing().ok_or(RejectReason::INVALID_SERVICE)?;
        let ip = if self.ignores_addresses { self.local.ip() } else { ip };
        let listener_id = self.listener_for(service, ip).ok_or(RejectReason::INVALID_SERVICE)?;
        let listener = &self.listeners[&listener_id];
        let offer = request.offer?;
        if offer.qp_type != listener.config.qp_type {
            return Err(RejectReason::INVALID_TRANSPORT);
        }
        if self.is_out_of_reach_for(device) {
            return Err(RejectReason::UNSUPPORTED);
        }
        // As with TCP, a full backlog is silent, and the requester's repeats get in when there is room.
        if listener.waiting.len() >= listener.config.backlog as usize {
            return Ok(());
        }
        let (local, peer) = (SocketAddr::new(ip, service.port()), SocketAddr::new(device.ip(), port));
        let connection = Connection {
            peer_offer: Some(offer),
            private_data: private_data.to_vec(),
            state: State::Waiting,
            holder: Holder::Backlog(listener_id),
            incoming: true,
            device,
            remote_id: request.id,
            ..Connection::new(service, local, peer, transaction)
        };
        let id = self.new_id();
        self.connections.insert(id, connection);
        self.requests.insert((device, request.id), id);
        self.listeners.entry(listener_id).and_modify(|listener| listener.waiting.push_back(id));
        self.wakeups.insert(Source::Listener(listener_id));
        Ok(())
    }

    fn on_repeated_request(&mut self, id: Id) {
        let connection = self.connection(id);
        match (connection.state, connection.last_sent) {
            (State::Waiting, _) if !connection.is_datagram() => self.ask_for_patience(id, Subject::REQ),
            (State::Accepting, _) | (State::Closed, Some(Message::Rej(_) | Message::SidrRep(_))) => {
                self.repeat(id)
            }
            (State::Disconnecting | State::Closed, _) => {
                let Connection { remote_id, .. } = *connection;
                let stale = Rej { local_id: id.0, remote_id, reason: RejectReason::STALE, ..Rej::default() };
                self.tell_peer(id, stale.into());
            }
            _ => {}
        }
    }

    fn ask_for_patience(&mut self, id: Id, subject: Subject) {
        let remote_id = self.connection(id).remote_id;
        self.tell_peer(id, Mra { local_id: id.0, remote_id, subject, service_time: SERVICE_TIME }.into());
    }

    fn on_mra(&mut self, now: Instant, device: SocketAddr, mra: &Mra) {
        match self.find(device.ip(), mra.remote_id, mra.local_id) {
            // The program's timeout stands, and repeats go on, so that a lost REJ is sent again.
            Some((id, State::Requesting)) => self.entry(id).peer_is_deciding = true,
            Some((id, State::Accepting)) => self.entry(id).give_up_at = now + CONFIRM_TIME,
            _ => {}
        }
    }

    fn on_rej(&mut self, now: Instant, device: SocketAddr, rej: &Rej) {
        let ours = match rej.remote_id {
            0 => self.requests.get(&(device, rej.local_id)).map_or(0, |id| id.0),
            named => named,
        };
        let Some((id, state)) = self.find(device.ip(), ours, rej.local_id) else { return };
        match state {
            State::Closed => {}
            // A device of commit 2b0652a on a later port refuses requests that are not for it.
            State::Requesting
                if rej.local_id == 0
                    && !matches!(device.port(), 0 | ROCE_PORT)
                    && rej.reason == RejectReason::INVALID_SERVICE => {}
            State::Requesting if rej.reason == RejectReason::INVALID_SERVICE && self.is_in_grace(now, id) => {
            }
            // A refusal of the request, once it has been accepted, answers a late copy.
            State::Replied | State::Established if rej.subject == Subject::REQ => {}
            State::Established | State::Disconnecting => self.close(now, id, ConnectionEvent::Disconnected),
            _ => {
                if !self.connection(id).incoming {
                    self.entry(id).private_data = rej.private_data.to_vec();
                }
                self.fail(now, id, Failure::Rejected(rej.reason));
            }
        }
    }

    fn on_rep(&mut self, now: Instant, device: SocketAddr, transaction: u64, rep: &Rep) {
        let found = self.find(device.ip(), rep.remote_id, rep.local_id);
        match found.filter(|&(id, _)| !self.connection(id).incoming && !self.connection(id).is_datagram()) {
            Some((id, State::Requesting)) => {
                let connection = self.entry(id);
                (connection.device, connection.remote_id) = (device, rep.local_id);
                connection.peer_offer = Some(compose::accepted_offer(device, &connection.offer, rep));
                connection.private_data = rep.private_data.to_vec();
                if self.is_out_of_reach_for(device) {
                    self.entry(id).state = State::Replied;
                    self.refuse(id, RejectReason::UNSUPPORTED, &[]);
                    self.fail(now, id, Failure::PeerNeedsStandardPort);
                } else {
                    self.settle(id, State::Replied, ConnectionEvent::Accepted);
                }
            }
            Some((id, State::Replied)) => self.ask_for_patience(id, Subject::REP),
            Some((id, State::Established | State::Disconnecting)) => self.repeat(id),
            _ => {
                let (local_id, remote_id) = (rep.remote_id, rep.local_id);
                let (subject, reason) = (Subject::REP, RejectReason::INVALID_ID);
                self.send(
                    None,
                    device,
                    transaction,
                    Rej { local_id, remote_id, subject, reason, ..Rej::default() }.into(),
                );
            }
        }
    }

    fn on_sidr_rep(&mut self, now: Instant, device: SocketAddr, rep: &SidrRep) {
        let Some((id, State::Requesting)) = self.find(device.ip(), rep.request_id, 0) else { return };
        if rep.status == SidrRep::NO_SERVICE && self.is_in_grace(now, id) {
            return;
        }
        let out_of_reach = self.is_out_of_reach_for(device);
        let connection = self.entry(id);
        if connection.offer.qp_type != QpType::Ud {
            return;
        }
        connection.private_data = rep.private_data.to_vec();
        match rep.status {
            SidrRep::ACCEPTED if out_of_reach => self.fail(now, id, Failure::PeerNeedsStandardPort),
            SidrRep::ACCEPTED => {
                connection.peer_offer = Some(compose::datagram_offer(device, &connection.offer, rep));
                self.close(now, id, ConnectionEvent::Established);
            }
            SidrRep::NO_SERVICE => self.fail(now, id, Failure::Rejected(RejectReason::INVALID_SERVICE)),
            _ => self.fail(now, id, Failure::Rejected(RejectReason::CONSUMER)),
        }
    }

    fn on_dreq(&mut self, now: Instant, device: SocketAddr, transaction: u64, dreq: &Dreq) {
        let found = self.find(device.ip(), dreq.remote_id, dreq.local_id);
        let from = found.map(|(id, _)| self.connection(id).local_addr.ip());
        match found.filter(|&(id, _)| self.connection(id).offer.endpoint.qpn == dreq.remote_qpn) {
            Some((id, State::Accepting)) => {
                // The RTU was lost, and data may have come already.
                self.settle(id, State::Established, ConnectionEvent::Established);
                self.close(now, id, ConnectionEvent::Disconnected);
            }
            Some((id, State::Requesting | State::Replied)) => {
                self.fail(now, id, Failure::Rejected(RejectReason::STALE))
            }
            Some((id, State::Established | State::Disconnecting)) => {
                self.close(now, id, ConnectionEvent::Disconnected)
            }
            _ => {}
        }
        // An unknown connection is confirmed too, since the first DREP may have been lost.
        self.send(
            from,
            device,
            transaction,
            Drep { local_id: dreq.remote_id, remote_id: dreq.local_id }.into(),
        );
        let is_repeat = found.is_none_or(|(_, state)| state == State::Closed);
        self.copy_to_later_ports((is_repeat && device.port() == ROCE_PORT).into());
    }
}
