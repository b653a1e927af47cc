//! Listening, connecting, accepting, refusing and disconnecting.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use adverb::raw::ConnectionRequest;
use adverb::{ConnectConfig, Error, ListenConfig, QpState, Result};

use super::abi::*;
use super::id::{ENDLESS_RETRIES, Id, Role};
use super::table::{self, Table};
use super::{binding, events};
use crate::abi::ibv_qp_attr;
use crate::adapter::port;
use crate::call;

/// About as long as the kernel repeats a request.
const PATIENCE: Duration = Duration::from_secs(60);
/// perftest connects while its server is still on the way to `rdma_listen`, and only a NIC's slow set-up saves it.
const LISTENER_GRACE: Duration = Duration::from_millis(700);
const DEFAULT_BACKLOG: u32 = 1024;

/// # Safety
/// `start` must be null, or have `length` readable bytes.
unsafe fn bytes<'a>(start: *const c_void, length: u8) -> &'a [u8] {
    // SAFETY: the caller's promise is the same.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start.cast(), length.into()) } }
}

/// Takes the program's wishes into the id's offer, and returns its private data.
///
/// # Safety
/// The verbs contract.
unsafe fn adopt<'a>(
    table: &mut Table,
    id: *mut rdma_cm_id,
    given: Option<&rdma_conn_param>,
) -> Result<&'a [u8]> {
    let (most, id) = (port::known()?.info.limits.max_read_depth as u8, table.id(id)?);
    let given = given.copied().unwrap_or(rdma_conn_param {
        responder_resources: RDMA_MAX_RESP_RES,
        initiator_depth: RDMA_MAX_RESP_RES,
        retry_count: 7,
        rnr_retry_count: ENDLESS_RETRIES,
        ..Default::default()
    });
    let depth = |wanted: u8, asked_for: u8| match wanted {
        _ if id.is_datagram() => Ok(0),
        RDMA_MAX_RESP_RES => Ok(if id.theirs.is_some() { asked_for } else { most }),
        _ if wanted <= most => Ok(wanted),
        _ => Err(call::invalid(format!("responder_resources and initiator_depth can be at most {most}"))),
    };
    let depths = (
        depth(given.responder_resources, id.ours.endpoint.read_depth)?,
        depth(given.initiator_depth, id.ours.initiator_depth)?,
    );
    // SAFETY: the verbs contract: it is null or alive.
    let own = unsafe { id.public().qp.as_ref() }.map(|qp| (qp.qp_num, !qp.srq.is_null()));
    let ours = &mut id.ours;
    (ours.endpoint.read_depth, ours.initiator_depth) = depths;
    (ours.endpoint.qpn, ours.srq) = own.unwrap_or((given.qp_num & 0xff_ffff, given.srq != 0));
    (ours.retry_count, ours.rnr_retry) = (given.retry_count.min(7), given.rnr_retry_count.min(7));
    // SAFETY: the verbs contract.
    Ok(unsafe { bytes(given.private_data, given.private_data_len) })
}

fn request_of(id: &Id) -> Result<&ConnectionRequest> {
    if let Role::Requested(request) = &id.role { Ok(request) } else { Err(no_request()) }
}

fn no_request() -> Error {
    call::invalid("the id has no request that waits for an answer")
}

fn take_request(id: &mut Id) -> Result<ConnectionRequest> {
    match std::mem::take(&mut id.role) {
        Role::Requested(request) => Ok(request),
        other => {
            id.role = other;
            Err(no_request())
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    let listen = |table: &mut Table| {
        if table.id(id)?.local.is_none() {
            binding::bind(table, id, None)?;
        }
        let (session, listening) = (table.session()?, table.id(id)?);
        let device = &session.device;
        device.rescan_addresses()?;
        let Id { role: Role::Idle, peer: None, local: Some(mut local), .. } = *listening else {
            return Err(call::invalid("the id is listening already, or has a peer"));
        };
        let mut config = ListenConfig::default();
        config.qp_type = listening.ours.qp_type;
        config.address = binding::served_by(listening, local.ip(), port::known()?.info.gid.ip());
        config.backlog = if backlog > 0 { DEFAULT_BACKLOG.min(backlog as u32) } else { DEFAULT_BACKLOG };
        let listener = match device.listen(local.port(), &config) {
            Err(error) if listening.has_any_port && error.errno() == libc::EADDRINUSE => {
                device.listen(0, &config)
            }
            outcome => outcome,
        }?;
        local.set_port(listener.local_addr().port());
        listening.set_local(local);
        (listening.role, listening.session) = (Role::Listening(listener), Some(session));
        table.watch(id)
    };
    call::minus_one("rdma_listen", || table::with(listen))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_connect(id: *mut rdma_cm_id, given: Option<&rdma_conn_param>) -> c_int {
    events::complete("rdma_connect", id, |table| {
        let Id { role: Role::Idle, peer: Some(peer), local: Some(local), theirs: None, .. } =
            *table.id(id)?
        else {
            return Err(call::invalid("an id connects once, after its address and route are resolved"));
        };
        // SAFETY: the verbs contract.
        let private_data = unsafe { adopt(table, id, given) }?;
        let mut config = ConnectConfig::default();
        (config.timeout, config.listener_grace, config.source_port) =
            (PATIENCE, LISTENER_GRACE, local.port());
        let (session, asking) = (table.session()?, table.id(id)?);
        let connection = session.device.connect_with(&asking.ours, peer, private_data, &config)?;
        (asking.role, asking.session) = (Role::Requesting(connection), Some(session));
        table.watch(id).map(|()| true)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_accept(id: *mut rdma_cm_id, given: Option<&rdma_conn_param>) -> c_int {
    events::complete("rdma_accept", id, |table| {
        request_of(table.id(id)?)?;
        // SAFETY: the verbs contract.
        let private_data = unsafe { adopt(table, id, given) }?;
        let accepting = table.id(id)?;
        // Up to the last step, a failure leaves the request to `rdma_reject` or to another attempt.
        request_of(accepting)?.check_acceptance(accepting.ours.qp_type, private_data)?;
        let is_connection = !accepting.is_datagram();
        if is_connection {
            accepting.move_qp(&[QpState::ReadyToReceive, QpState::ReadyToSend])?;
        }
        let request = take_request(accepting)?;
        accepting.role = Role::Accepting(request.accept_with(&accepting.ours, private_data)?);
        table.watch(id).map(|()| is_connection)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: *mut rdma_cm_id, private_data: *const c_void, length: u8) -> c_int {
    let reject = |id: &mut Id| match &id.role {
        // A requester may turn down the acceptance that it got.
        Role::Requesting(connection) => connection.disconnect().map(|()| id.has_ended = true),
        // SAFETY: the verbs contract.
        _ => take_request(id)?.reject(unsafe { bytes(private_data, length) }),
    };
    call::minus_one("rdma_reject", || table::with(|table| reject(table.id(id)?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject_ece(id: *mut rdma_cm_id, private_data: *const c_void, length: u8) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { rdma_reject(id, private_data, length) }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    call::minus_one("rdma_establish", || table::with(|table| table.id(id)?.connection()?.establish()))
}

/// A lost confirmation is asked for again within 50 ms, so the hint has nothing to add.
#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: *mut rdma_cm_id, _event: u32) -> c_int {
    call::minus_one("rdma_notify", || table::with(|table| table.id(id)?.connection().map(drop)))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    events::complete("rdma_disconnect", id, |table| {
        let id = table.id(id)?;
        id.move_qp(&[QpState::Error])?;
        if id.is_datagram() {
            return Err(call::invalid("a datagram id has no connection to end"));
        }
        id.connection()?.disconnect().map(|()| !id.has_ended)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    attributes: Option<&mut ibv_qp_attr>,
    mask: Option<&mut MaybeUninit<u32>>,
) -> c_int {
    call::minus_one("rdma_init_qp_attr", || {
        let (attributes, mask) = (call::required(attributes)?, call::required(mask)?);
        let (values, bits) = table::with(|table| table.id(id)?.attributes(attributes.qp_state))?;
        *attributes = values;
        mask.write(bits);
        Ok(())
    })
}
