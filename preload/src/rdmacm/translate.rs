//! Turns the connection manager's requests and events into librdmacm's.

use std::ffi::c_int;
use std::sync::Arc;

use adverb::raw::ConnectionRequest;
use adverb::{ConnectionEvent, Offer, QpState, Result};

use super::abi::*;
use super::id::{Id, Role};
use super::table::Table;
use super::{binding, multicast};
use crate::call;
use crate::registry::Unacknowledged;
use crate::verbs::address;

/// The reason that a refusal has when nothing listens.
const NO_LISTENER: u16 = 8;

/// What an `rdma_cm_event` pointer leads to.
#[repr(C)]
pub struct Event {
    pub public: rdma_cm_event,
    private_data: Vec<u8>,
    /// Destroying its id waits until it is dropped.
    counted_in: Option<Arc<Unacknowledged>>,
}

impl Event {
    fn new(id: &Id, event: u32, status: c_int) -> Self {
        // Programs destroy the id of a request that they refuse first, and acknowledge it afterwards.
        let counted_in = (event != RDMA_CM_EVENT_CONNECT_REQUEST).then(|| id.unacknowledged.clone());
        let public = rdma_cm_event { id: id.as_c(), event, status, ..Default::default() };
        Self { public, private_data: Vec::new(), counted_in: counted_in.inspect(|count| count.add()) }
    }

    /// Adds what the peer said, as seen from this side.
    fn telling(mut self, id: &Id, private_data: Vec<u8>) -> Self {
        let (theirs, private_data_len) = (id.theirs.unwrap_or_default(), private_data.len() as u8);
        self.private_data = private_data;
        let private_data =
            if private_data_len == 0 { std::ptr::null() } else { self.private_data.as_ptr().cast() };
        let Offer { endpoint, retry_count, .. } = theirs;
        if id.is_datagram() {
            let ah_attr = address::vector(id.ours.endpoint.gid, endpoint.gid, id.ours.traffic_class);
            let (qp_num, qkey) = (endpoint.qpn, endpoint.qkey);
            self.public.param.ud = rdma_ud_param { private_data, private_data_len, ah_attr, qp_num, qkey };
        } else {
            self.public.param.conn = rdma_conn_param {
                private_data,
                private_data_len,
                responder_resources: theirs.initiator_depth,
                initiator_depth: endpoint.read_depth,
                flow_control: 0,
                retry_count,
                rnr_retry_count: theirs.rnr_retry,
                srq: theirs.srq.into(),
                qp_num: endpoint.qpn,
            };
        }
        self
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.counted_in.take().inspect(|count| count.acknowledge(1));
    }
}

/// The channel's next event, without waiting.
pub fn next_event(table: &mut Table, channel: *mut rdma_event_channel) -> Result<Option<Event>> {
    if let Some(notice) = table.channel(channel)?.take_notice() {
        let id = table.id(notice.id)?;
        let mut event = Event::new(id, notice.kind, notice.status);
        notice.group.into_iter().for_each(|group| multicast::finish_join(id, group, &mut event.public));
        return Ok(Some(event));
    }
    while let Some(ready) = table.channel(channel)?.ready_id()? {
        let id = table.id(ready)?;
        let event = match &id.role {
            Role::Listening(listener) => match listener.next_request()? {
                // Its requester is refused, and that is no reason for the listener to fail.
                Some(request) if !binding::admits(id, request.peer_addr().ip()) => None,
                Some(request) => {
                    on_request(table, ready, request).inspect_err(|error| call::explain(error)).ok()
                }
                None => None,
            },
            _ if id.time_wait.is_some() => {
                let expired =
                    id.time_wait.as_ref().is_some_and(|timer| rustix::io::read(timer, &mut [0; 8]).is_ok());
                expired.then(|| Event::new(id, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0))
            }
            _ => on_step(id)?,
        };
        if event.as_ref().is_some_and(|event| event.public.event == RDMA_CM_EVENT_DISCONNECTED) {
            let _ = table.start_time_wait(ready).inspect_err(|error| call::explain(error));
        }
        if event.is_some() {
            return Ok(event);
        }
    }
    Ok(None)
}

fn on_request(table: &mut Table, listen_id: *mut rdma_cm_id, request: ConnectionRequest) -> Result<Event> {
    let (theirs, peer, private_data) =
        (*request.offer(), request.peer_addr(), request.private_data().to_vec());
    let (session, asked_for) = (table.session()?, request.local_addr()?);
    let (source, mtu) = session.device.route(Some(asked_for.ip()), peer.ip())?;
    let most = session.device.info().limits.max_read_depth as u8;
    let listener = table.id(listen_id)?;
    let mut id = Id::new(listener.public().ps, listener.public().context)?;
    // A requester that named a loopback address has that address itself.
    let loopback =
        listener.local.map(|local| local.ip()).filter(|ip| ip.is_loopback() && !source.is_loopback());
    id.set_local((loopback.unwrap_or(source), asked_for.port()).into());
    id.set_peer(peer, (loopback.unwrap_or(peer.ip()), peer.port()).into(), mtu);
    id.ours.endpoint.gid = source.into();
    id.session = Some(session.clone());
    (id.role, id.theirs, id.ack_timeout) = (Role::Requested(request), Some(theirs), listener.ack_timeout);
    id.ours.traffic_class = theirs.traffic_class;
    id.ours.endpoint.read_depth = theirs.initiator_depth.min(most);
    id.ours.initiator_depth = theirs.endpoint.read_depth.min(most);

    let mut event = Event::new(&id, RDMA_CM_EVENT_CONNECT_REQUEST, 0).telling(&id, private_data);
    event.public.listen_id = listen_id;
    let channel = if listener.is_synchronous() { std::ptr::null_mut() } else { listener.public().channel };
    let id = table.add_id(id, channel)?;
    table.attach(id, source)?;
    table.id(id)?.publish_route();
    Ok(event)
}

fn on_step(id: &mut Id) -> Result<Option<Event>> {
    let connection = id.connection()?;
    let Some(step) = connection.next_event()?.filter(|_| !id.has_ended) else { return Ok(None) };
    let (private_data, theirs) = (connection.private_data(), connection.peer_offer());
    let is_requester = matches!(id.role, Role::Requesting(_));
    id.theirs = theirs;
    let (kind, status) = match step {
        ConnectionEvent::Accepted => on_acceptance(id),
        // A connection's requester has heard at the acceptance, and a datagram service hears nothing.
        ConnectionEvent::Established if is_requester != id.is_datagram() => return Ok(None),
        ConnectionEvent::Established => (RDMA_CM_EVENT_ESTABLISHED, 0),
        ConnectionEvent::Disconnected => (RDMA_CM_EVENT_DISCONNECTED, 0),
        _ => on_failure(id)?,
    };
    id.has_ended = !matches!(kind, RDMA_CM_EVENT_ESTABLISHED | RDMA_CM_EVENT_CONNECT_RESPONSE);
    let event = Event::new(id, kind, status);
    Ok(Some(if is_requester && kind != RDMA_CM_EVENT_DISCONNECTED {
        event.telling(id, private_data)
    } else {
        event
    }))
}

fn on_acceptance(id: &mut Id) -> (u32, c_int) {
    if id.public().qp.is_null() {
        return (RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
    }
    let readied = id.move_qp(&[QpState::ReadyToReceive, QpState::ReadyToSend]);
    match readied.and_then(|()| id.connection()?.establish()) {
        Ok(()) => (RDMA_CM_EVENT_ESTABLISHED, 0),
        Err(error) => {
            call::explain(&error);
            let _ =
                (id.move_qp(&[QpState::Error]), id.connection().map(|connection| connection.disconnect()));
            (RDMA_CM_EVENT_CONNECT_ERROR, -error.errno())
        }
    }
}

fn on_failure(id: &mut Id) -> Result<(u32, c_int)> {
    let (error, reason) =
        id.connection().map(|connection| (connection.error(), connection.reject_reason()))?;
    let errno = error.inspect(|error| call::explain(error)).map_or(libc::ECONNABORTED, |error| error.errno());
    Ok(match reason {
        // A datagram service's refusals have numbers of their own.
        Some(reason) if id.is_datagram() => {
            (RDMA_CM_EVENT_UNREACHABLE, if reason == NO_LISTENER { 1 } else { 2 })
        }
        Some(reason) => id.move_qp(&[QpState::Error]).map(|()| (RDMA_CM_EVENT_REJECTED, reason.into()))?,
        None => (RDMA_CM_EVENT_UNREACHABLE, -errno),
    })
}
