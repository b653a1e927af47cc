//! The mask that `ibv_modify_qp` gets for a change of state.
//!
//! Callers name only what differs from a queue pair's configuration. The kernel wants exactly the set in its table.

use rdma_sys::ibv_qp_attr_mask as Mask;

use crate::error::{Error, Result};
use crate::types::QpState::{self, Init, ReadyToReceive, ReadyToSend, Reset};
use crate::types::transition::Transition;
use crate::types::{QpAttributes, QpType};

const NONE: Mask = Mask(0);

fn named_by(changes: &QpAttributes) -> Mask {
    let fields = [
        (changes.access.is_some(), Mask::IBV_QP_ACCESS_FLAGS),
        (changes.qkey.is_some(), Mask::IBV_QP_QKEY),
        (changes.destination.is_some(), Mask::IBV_QP_AV),
        (changes.remote_qpn.is_some(), Mask::IBV_QP_DEST_QPN),
        (changes.recv_psn.is_some(), Mask::IBV_QP_RQ_PSN),
        (changes.mtu.is_some(), Mask::IBV_QP_PATH_MTU),
        (changes.send_psn.is_some(), Mask::IBV_QP_SQ_PSN),
        (changes.timeout.is_some(), Mask::IBV_QP_TIMEOUT),
        (changes.retry_count.is_some(), Mask::IBV_QP_RETRY_CNT),
        (changes.rnr_retry.is_some(), Mask::IBV_QP_RNR_RETRY),
        (changes.min_rnr_timer.is_some(), Mask::IBV_QP_MIN_RNR_TIMER),
        (changes.initiator_depth.is_some(), Mask::IBV_QP_MAX_QP_RD_ATOMIC),
        (changes.responder_depth.is_some(), Mask::IBV_QP_MAX_DEST_RD_ATOMIC),
    ];
    fields.into_iter().filter(|field| field.0).fold(NONE, |all, field| all | field.1)
}

/// The mask for going `from` a state `to` another. What `changes` names for a later state is left for then.
pub fn mask(qp_type: QpType, from: QpState, to: QpState, changes: &QpAttributes) -> Result<Mask> {
    let needs = |from, to| Transition::between(qp_type, from, to).map(|step| Mask(step.needs.bits()));
    let required = needs(from, to)?;
    if matches!(to, Reset | QpState::Error) {
        return Ok(Mask::IBV_QP_STATE);
    }
    let steps = [(Reset, Init), (Init, ReadyToReceive), (ReadyToReceive, ReadyToSend)];
    let passed = steps.into_iter().filter(|&(_, state)| state as u32 <= from as u32);
    let already_set =
        passed.flat_map(|(before, state)| needs(before, state)).fold(NONE, |all, set| all | set);
    let again = named_by(changes) & already_set;
    let changeable = Mask::IBV_QP_ACCESS_FLAGS | Mask::IBV_QP_QKEY | Mask::IBV_QP_MIN_RNR_TIMER;
    if again & changeable != again {
        return Err(Error::unsupported(
            "this device can change only access, qkey and min_rnr_timer once they are set; reset the queue pair to change the rest",
        ));
    }
    Ok(Mask::IBV_QP_STATE | required | again)
}

/// `changes`, with `old` for what they do not name.
pub fn merge(old: &QpAttributes, changes: &QpAttributes) -> QpAttributes {
    macro_rules! merged {
        ($($field:ident),*) => { QpAttributes { $($field: changes.$field.or(old.$field),)* } };
    }
    merged!(
        state,
        access,
        qkey,
        destination,
        remote_qpn,
        recv_psn,
        mtu,
        send_psn,
        timeout,
        retry_count,
        rnr_retry,
        min_rnr_timer,
        initiator_depth,
        responder_depth
    )
}
