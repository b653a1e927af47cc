//! Between messages and what they mean.

use core::net::{IpAddr, SocketAddr};

use super::Id;
use super::connection::{Connection, State};
use crate::types::{Endpoint, Gid, Offer, QpType};
use crate::wire::DEFAULT_PKEY;
use crate::wire::cm::{
    IpHeader, Mad, Message, PortSpace, Rej, RejectReason, Rep, Req, ServiceId, SidrRep, SidrReq, Subject,
};

/// About a second, the longest wait between repeats.
const RESPONSE_TIME: u8 = 18;
/// 8 ms. The progress thread takes over well within it.
const ACK_DELAY: u8 = 11;
const NO_LID: u16 = 0xffff;

/// Bytes that the program may put in each message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateDataLimits {
    /// In a request.
    pub connect: usize,
    /// In an acceptance.
    pub accept: usize,
    /// In a refusal.
    pub reject: usize,
}

impl PrivateDataLimits {
    /// For this type of queue pair.
    pub const fn of(qp_type: QpType) -> Self {
        match qp_type {
            QpType::Ud => Self { connect: 180, accept: 136, reject: 136 },
            _ => Self { connect: 56, accept: 196, reject: 148 },
        }
    }
}

pub(super) fn service(qp_type: QpType, port: u16) -> ServiceId {
    ServiceId::new(if qp_type == QpType::Ud { PortSpace::Datagram } else { PortSpace::Connected }, port)
}

/// The transaction holds the requester's UDP port, because other stacks send every answer to port 4791.
pub(super) fn transaction(local: SocketAddr, id: Id) -> u64 {
    u64::from(local.port()) << 32 | u64::from(id.0)
}

/// If this is another stack's answer to a request, the UDP port of the adverb device that asked.
pub fn requester_port(mad: &Mad) -> Option<u16> {
    let answers =
        matches!(mad.message, Message::Rep(_) | Message::Rej(_) | Message::Mra(_) | Message::SidrRep(_));
    u16::try_from(mad.transaction >> 32).ok().filter(|_| answers && mad.udp_port == 0)
}

/// The parts joined, and cut or padded with zeros.
fn padded<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut bytes = parts.iter().copied().flatten().copied();
    core::array::from_fn(|_| bytes.next().unwrap_or(0))
}

fn mtu_code(bytes: u32) -> u8 {
    bytes.clamp(256, 4096).ilog2() as u8 - 7
}

fn mtu_bytes(code: u8) -> Option<u32> {
    (1..=5).contains(&code).then(|| 128 << code)
}

fn endpoint(device: SocketAddr) -> Endpoint {
    Endpoint { gid: device.ip().into(), udp_port: device.port(), ..Endpoint::default() }
}

pub(super) fn request(guid: u64, id: Id, connection: &Connection, private_data: &[u8]) -> Message {
    let Connection { local_addr, peer_addr, service, offer, .. } = *connection;
    let header = IpHeader { source: local_addr, destination: peer_addr.ip() }.to_bytes();
    let private_data = &[&header, private_data];
    if connection.is_datagram() {
        return SidrReq { request_id: id.0, pkey: DEFAULT_PKEY, service, private_data: padded(private_data) }
            .into();
    }
    Message::Req(Req {
        local_id: id.0,
        service,
        guid,
        qpn: offer.endpoint.qpn,
        responder_depth: offer.endpoint.read_depth,
        initiator_depth: offer.initiator_depth,
        remote_response_time: RESPONSE_TIME,
        transport: u8::from(offer.qp_type == QpType::Uc),
        flow_control: false,
        psn: offer.endpoint.psn,
        local_response_time: RESPONSE_TIME,
        retry_count: offer.retry_count,
        pkey: DEFAULT_PKEY,
        mtu: mtu_code(offer.endpoint.mtu),
        rnr_retry: offer.rnr_retry,
        max_retries: 15,
        srq: offer.srq,
        extended_transport: 0,
        local_lid: NO_LID,
        remote_lid: NO_LID,
        local_gid: Gid::from(local_addr.ip()).0,
        remote_gid: Gid::from(peer_addr.ip()).0,
        flow_label: 0,
        traffic_class: offer.traffic_class,
        hop_limit: 64,
        ack_timeout: offer.timeout,
        private_data: padded(private_data),
    })
}

/// A REQ or a SIDR_REQ.
pub(super) struct Request<'a> {
    pub id: u32,
    pub service: ServiceId,
    pub private_data: &'a [u8],
    /// The requester's queue pair, or why there can be none such.
    pub offer: Result<Offer, RejectReason>,
    pub datagram: bool,
}

impl<'a> Request<'a> {
    /// The peer is where the packet came from, whatever it claims, so nobody can point a queue pair at a third host.
    pub fn for_connection(device: SocketAddr, req: &'a Req) -> Self {
        let offer = || {
            let qp_type = match (req.transport, req.extended_transport) {
                (0, 0) => QpType::Rc,
                (1, 0) => QpType::Uc,
                _ => return Err(RejectReason::INVALID_TRANSPORT),
            };
            let mtu = mtu_bytes(req.mtu).ok_or(RejectReason::INVALID_MTU)?;
            let Req { qpn, psn, responder_depth: read_depth, .. } = *req;
            Ok(Offer {
                endpoint: Endpoint { qpn, psn, mtu, read_depth, ..endpoint(device) },
                qp_type,
                initiator_depth: req.initiator_depth,
                timeout: req.ack_timeout,
                retry_count: req.retry_count,
                rnr_retry: req.rnr_retry,
                traffic_class: req.traffic_class,
                srq: req.srq,
            })
        };
        Self {
            id: req.local_id,
            service: req.service,
            private_data: &req.private_data,
            offer: offer(),
            datagram: false,
        }
    }

    pub fn for_datagrams(device: SocketAddr, req: &'a SidrReq) -> Self {
        let offer = Ok(Offer { endpoint: endpoint(device), qp_type: QpType::Ud, ..Offer::default() });
        Self {
            id: req.request_id,
            service: req.service,
            private_data: &req.private_data,
            offer,
            datagram: true,
        }
    }

    /// The address that it is meant for, the requester's port and the program's bytes.
    pub fn addressing(&self) -> Option<(IpAddr, u16, &'a [u8])> {
        let (header, rest) = IpHeader::parse(self.private_data)?;
        Some((header.destination.to_canonical(), header.source.port(), rest))
    }

    /// A refusal that needs no state.
    pub fn refusal(&self, reason: RejectReason, private_data: &[u8]) -> Message {
        if self.datagram {
            return datagram_refusal(self.id, self.service, reason, private_data);
        }
        Rej { remote_id: self.id, reason, private_data: padded(&[private_data]), ..Rej::default() }.into()
    }
}

fn datagram_refusal(
    request_id: u32,
    service: ServiceId,
    reason: RejectReason,
    private_data: &[u8],
) -> Message {
    let status =
        if reason == RejectReason::INVALID_SERVICE { SidrRep::NO_SERVICE } else { SidrRep::REJECTED };
    SidrRep { request_id, status, service, private_data: padded(&[private_data]), ..SidrRep::default() }
        .into()
}

/// `None` for the requester of a datagram service, which has no way to withdraw.
pub(super) fn refusal(
    guid: u64,
    id: Id,
    connection: &Connection,
    reason: RejectReason,
    private_data: &[u8],
) -> Option<Message> {
    let Connection { remote_id, service, .. } = *connection;
    if connection.is_datagram() {
        return connection.incoming.then(|| datagram_refusal(remote_id, service, reason, private_data));
    }
    let subject = match connection.state {
        State::Waiting => Subject::REQ,
        State::Replied => Subject::REP,
        _ => Subject::OTHER,
    };
    let info: &[u8] = match reason {
        RejectReason::TIMEOUT => &guid.to_be_bytes(),
        RejectReason::INVALID_MTU => &[mtu_code(connection.offer.endpoint.mtu) << 4],
        _ => &[],
    };
    let (info_len, info, private_data) = (info.len() as u8, padded(&[info]), padded(&[private_data]));
    Some(Rej { local_id: id.0, remote_id, subject, info_len, reason, info, private_data }.into())
}

pub(super) fn acceptance(guid: u64, id: Id, connection: &Connection, private_data: &[u8]) -> Message {
    let Connection { remote_id, service, offer, .. } = *connection;
    let Endpoint { qpn, psn, qkey, mtu, read_depth, .. } = offer.endpoint;
    let private_data = &[private_data];
    if connection.is_datagram() {
        let (request_id, status) = (remote_id, SidrRep::ACCEPTED);
        return SidrRep { request_id, status, qpn, service, qkey, private_data: padded(private_data) }.into();
    }
    let asked = connection.peer_offer.unwrap_or_default();
    Message::Rep(Rep {
        local_id: id.0,
        remote_id,
        qpn,
        mtu: if mtu < asked.endpoint.mtu { mtu_code(mtu) } else { 0 },
        psn,
        responder_depth: read_depth.min(asked.initiator_depth),
        initiator_depth: offer.initiator_depth.min(asked.endpoint.read_depth),
        ack_delay: ACK_DELAY,
        flow_control: false,
        rnr_retry: offer.rnr_retry,
        srq: offer.srq,
        guid,
        private_data: padded(private_data),
    })
}

/// The listener's queue pair. What a REP does not say is as the requester proposed.
pub(super) fn accepted_offer(device: SocketAddr, proposed: &Offer, rep: &Rep) -> Offer {
    let lowered = mtu_bytes(rep.mtu).filter(|_| device.port() != 0);
    let mtu = proposed.endpoint.mtu.min(lowered.unwrap_or(4096));
    let Rep { qpn, psn, responder_depth: read_depth, initiator_depth, rnr_retry, srq, .. } = *rep;
    let endpoint = Endpoint { qpn, psn, mtu, read_depth, ..endpoint(device) };
    Offer { endpoint, initiator_depth, rnr_retry, srq, ..*proposed }
}

pub(super) fn datagram_offer(device: SocketAddr, proposed: &Offer, rep: &SidrRep) -> Offer {
    let endpoint = Endpoint { qpn: rep.qpn, qkey: rep.qkey, mtu: proposed.endpoint.mtu, ..endpoint(device) };
    Offer { endpoint, ..*proposed }
}
