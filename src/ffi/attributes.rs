//! A queue pair's state and attributes, for programs that step through the states themselves.

use std::ffi::c_int;

use super::call::{guard, guard_int};
use super::growable::{self, byte, growable, known_bits};
use super::pointers::{null, required};
use super::queue_pair::{access, adv_qp};
use crate::error::{Error, Result};
use crate::types::{Address, Gid, QpAttributes, QpState};

/// In adv_qp_attributes.mask, each ADV_ATTR_ bit marks the field of the same name as valid.
pub const ADV_ATTR_STATE: u32 = 0x1;
pub const ADV_ATTR_ACCESS: u32 = 0x2;
pub const ADV_ATTR_QKEY: u32 = 0x4;
/// Marks `gid`, `udp_port` and `lid`.
pub const ADV_ATTR_DESTINATION: u32 = 0x8;
/// Goes only with ADV_ATTR_DESTINATION.
pub const ADV_ATTR_TRAFFIC_CLASS: u32 = 0x10;
pub const ADV_ATTR_REMOTE_QPN: u32 = 0x20;
pub const ADV_ATTR_RECV_PSN: u32 = 0x40;
pub const ADV_ATTR_SEND_PSN: u32 = 0x80;
pub const ADV_ATTR_MTU: u32 = 0x100;
pub const ADV_ATTR_TIMEOUT: u32 = 0x200;
pub const ADV_ATTR_RETRY_COUNT: u32 = 0x400;
pub const ADV_ATTR_RNR_RETRY: u32 = 0x800;
pub const ADV_ATTR_MIN_RNR_TIMER: u32 = 0x1000;
pub const ADV_ATTR_INITIATOR_DEPTH: u32 = 0x2000;
pub const ADV_ATTR_RESPONDER_DEPTH: u32 = 0x4000;
const KNOWN_ATTRIBUTES: u32 = ADV_ATTR_RESPONDER_DEPTH * 2 - 1;

/// A queue pair's attributes, or changes to them. Only the fields in `mask` count, and in them 0 means 0.
/// Those without a comment are as in adv_qp_config.
#[repr(C)]
pub struct adv_qp_attributes {
    /// sizeof(adv_qp_attributes).
    pub size: u32,
    /// ADV_ATTR_ bits.
    pub mask: u32,
    /// One of ADV_STATE_.
    pub state: u32,
    pub access: u32,
    pub qkey: u32,
    /// The peer's address.
    pub gid: Gid,
    /// Its UDP port. With 0, the port follows from `remote_qpn`.
    pub udp_port: u16,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// The IP traffic class (DSCP * 4), if not the device's.
    pub traffic_class: u32,
    /// The peer's queue pair.
    pub remote_qpn: u32,
    /// The first PSN that the peer sends.
    pub recv_psn: u32,
    /// The first PSN to send, if not the one in this queue pair's endpoint.
    pub send_psn: u32,
    /// The path MTU in bytes, the same on both sides.
    pub mtu: u32,
    pub timeout: u32,
    pub retry_count: u32,
    pub rnr_retry: u32,
    pub min_rnr_timer: u32,
    /// READs and atomics that this side may have in flight.
    pub initiator_depth: u32,
    /// READs and atomics that this side serves at once.
    pub responder_depth: u32,
}
growable!(adv_qp_attributes, responder_depth);

impl adv_qp_attributes {
    fn changes(&self) -> Result<QpAttributes> {
        let mask = known_bits(self.mask, KNOWN_ATTRIBUTES, "adv_qp_attributes.mask")?;
        if mask & (ADV_ATTR_DESTINATION | ADV_ATTR_TRAFFIC_CLASS) == ADV_ATTR_TRAFFIC_CLASS {
            return Err(Error::invalid("ADV_ATTR_TRAFFIC_CLASS needs ADV_ATTR_DESTINATION"));
        }
        let given = |bit: u32, field: u32| (mask & bit != 0).then_some(field);
        let small = |bit, field, name| given(bit, field).map(|field| byte(field, name)).transpose();
        let traffic_class = small(ADV_ATTR_TRAFFIC_CLASS, self.traffic_class, "traffic_class")?;
        let destination =
            Address { gid: self.gid, udp_port: self.udp_port, lid: self.lid, traffic_class, source: None };
        Ok(QpAttributes {
            state: given(ADV_ATTR_STATE, self.state).map(state).transpose()?,
            access: given(ADV_ATTR_ACCESS, self.access).map(access).transpose()?,
            qkey: given(ADV_ATTR_QKEY, self.qkey),
            destination: (mask & ADV_ATTR_DESTINATION != 0).then_some(destination),
            remote_qpn: given(ADV_ATTR_REMOTE_QPN, self.remote_qpn),
            recv_psn: given(ADV_ATTR_RECV_PSN, self.recv_psn),
            send_psn: given(ADV_ATTR_SEND_PSN, self.send_psn),
            mtu: given(ADV_ATTR_MTU, self.mtu),
            timeout: small(ADV_ATTR_TIMEOUT, self.timeout, "timeout")?,
            retry_count: small(ADV_ATTR_RETRY_COUNT, self.retry_count, "retry_count")?,
            rnr_retry: small(ADV_ATTR_RNR_RETRY, self.rnr_retry, "rnr_retry")?,
            min_rnr_timer: small(ADV_ATTR_MIN_RNR_TIMER, self.min_rnr_timer, "min_rnr_timer")?,
            initiator_depth: small(ADV_ATTR_INITIATOR_DEPTH, self.initiator_depth, "initiator_depth")?,
            responder_depth: small(ADV_ATTR_RESPONDER_DEPTH, self.responder_depth, "responder_depth")?,
        })
    }

    fn current(now: &QpAttributes) -> Self {
        let mut mask = now.destination.map_or(0, |_| ADV_ATTR_DESTINATION);
        let mut mark = |bit, value: Option<u32>| value.inspect(|_| mask |= bit).unwrap_or(0);
        let Address { gid, udp_port, lid, traffic_class, .. } = now.destination.unwrap_or_default();
        Self {
            size: 0,
            state: mark(ADV_ATTR_STATE, now.state.map(|state| state as u32)),
            access: mark(ADV_ATTR_ACCESS, now.access.map(|access| access.bits())),
            qkey: mark(ADV_ATTR_QKEY, now.qkey),
            gid,
            udp_port,
            lid,
            traffic_class: mark(ADV_ATTR_TRAFFIC_CLASS, traffic_class.map(u32::from)),
            remote_qpn: mark(ADV_ATTR_REMOTE_QPN, now.remote_qpn),
            recv_psn: mark(ADV_ATTR_RECV_PSN, now.recv_psn),
            send_psn: mark(ADV_ATTR_SEND_PSN, now.send_psn),
            mtu: mark(ADV_ATTR_MTU, now.mtu),
            timeout: mark(ADV_ATTR_TIMEOUT, now.timeout.map(u32::from)),
            retry_count: mark(ADV_ATTR_RETRY_COUNT, now.retry_count.map(u32::from)),
            rnr_retry: mark(ADV_ATTR_RNR_RETRY, now.rnr_retry.map(u32::from)),
            min_rnr_timer: mark(ADV_ATTR_MIN_RNR_TIMER, now.min_rnr_timer.map(u32::from)),
            initiator_depth: mark(ADV_ATTR_INITIATOR_DEPTH, now.initiator_depth.map(u32::from)),
            responder_depth: mark(ADV_ATTR_RESPONDER_DEPTH, now.responder_depth.map(u32::from)),
            mask,
        }
    }
}

fn state(number: u32) -> Result<QpState> {
    let states = [
        QpState::Reset,
        QpState::Init,
        QpState::ReadyToReceive,
        QpState::ReadyToSend,
        QpState::SendQueueError,
        QpState::Error,
    ];
    let found = states.into_iter().find(|&state| state as u32 == number);
    found.ok_or_else(|| Error::invalid(format!("state is {number}, which is not one of ADV_STATE_")))
}

/// Changes a queue pair's state or attributes: all of them, or on failure none.
///
/// The states go RESET, INIT, READY_TO_RECEIVE, READY_TO_SEND, and from anywhere to ERROR or RESET. RC and UC need
/// the destination, `remote_qpn`, `recv_psn` and `mtu` for READY_TO_RECEIVE. adv_connect_qp() does all of that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_modify_qp(qp: Option<&adv_qp>, changes: *const adv_qp_attributes) -> c_int {
    guard(|| {
        if changes.is_null() {
            return Err(null("changes"));
        }
        // SAFETY: the caller's struct has the size that it states.
        required(qp, "qp")?.0.modify(&unsafe { growable::read(changes) }?.changes()?)
    })
}

/// Fills `attributes`, whose `size` must be set. Its `mask` tells which have a value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_qp(qp: Option<&adv_qp>, attributes: *mut adv_qp_attributes) -> c_int {
    guard(|| {
        let current = adv_qp_attributes::current(&required(qp, "qp")?.0.query()?);
        // SAFETY: the caller's struct has the size that it states.
        unsafe { growable::write(attributes, "attributes", current) }
    })
}

/// Returns the queue pair's state: one of ADV_STATE_.
#[unsafe(no_mangle)]
pub extern "C" fn adv_qp_state(qp: Option<&adv_qp>) -> c_int {
    guard_int(|| Ok(required(qp, "qp")?.0.state()? as c_int))
}

/// Returns how the queue pair's messages travel now: one of ADV_WIRE_.
#[unsafe(no_mangle)]
pub extern "C" fn adv_qp_wire(qp: Option<&adv_qp>) -> c_int {
    let none = super::constants::ADV_WIRE_NONE as c_int;
    guard_int(|| Ok(required(qp, "qp")?.0.wire()?.map_or(none, |wire| wire as c_int)))
}
