//! A queue pair's states and attributes.
//!
//! Each change must carry just the attributes that the specification names, as the kernel demands for a NIC. A program
//! that passes here then passes there.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use adverb::QpState::{self, Error as Failed, Init, ReadyToReceive, ReadyToSend, Reset};
use adverb::transition::Transition;
use adverb::{Access, DeviceInfo, QpAttributes, QpType, Result};

use super::qp::Qp;
use super::{address, query};
use crate::abi::*;
use crate::call;
use crate::latch::lock;

/// PSNs and queue pair numbers have 24 bits. Programs pass random numbers, and the kernel masks them.
const LOW_24_BITS: u32 = 0xff_ffff;

fn names(mask: u32) -> String {
    const NAMES: &str = "STATE CUR_STATE EN_SQD_ASYNC_NOTIFY ACCESS_FLAGS PKEY_INDEX PORT QKEY AV PATH_MTU TIMEOUT \
        RETRY_CNT RNR_RETRY RQ_PSN MAX_QP_RD_ATOMIC ALT_PATH MIN_RNR_TIMER SQ_PSN MAX_DEST_RD_ATOMIC PATH_MIG_STATE CAP \
        DEST_QPN";
    let name =
        |bit: usize| NAMES.split(' ').nth(bit).map_or(format!("bit {bit}"), |name| format!("IBV_QP_{name}"));
    (0..32).filter(|bit| mask >> bit & 1 != 0).map(name).collect::<Vec<_>>().join(", ")
}

/// The state that the change leads to, if its mask is right.
fn check_change(qp_type: QpType, from: QpState, given: &ibv_qp_attr, mask: u32) -> Result<QpState> {
    let has = |bits: u32| mask & bits != 0;
    if has(IBV_QP_ALT_PATH) || has(IBV_QP_PATH_MIG_STATE) && given.path_mig_state != IBV_MIG_MIGRATED {
        return Err(call::unsupported("alternate paths"));
    }
    if has(IBV_QP_CAP | IBV_QP_RATE_LIMIT) {
        return Err(call::unsupported("resizing a queue pair or limiting its rate"));
    }
    let to = match [Reset, Init, ReadyToReceive, ReadyToSend, Failed]
        .into_iter()
        .find(|&s| s as u32 == given.qp_state)
    {
        _ if !has(IBV_QP_STATE) => from,
        Some(state) => state,
        None if given.qp_state == IBV_QPS_SQD => return Err(call::unsupported("the state SQD")),
        None => {
            return Err(call::invalid(format!(
                "{} is not a state that a queue pair can be put in",
                given.qp_state
            )));
        }
    };
    let refuse = |why: String| Err(call::invalid(format!("going from {from:?} to {to:?} {why}")));
    // The library decides which changes are possible, and says why not.
    let (needed, allowed) = Transition::between(qp_type, from, to)
        .map_or((0, u32::MAX), |step| (step.needs.bits(), step.allows.bits()));
    match (needed & !mask, mask & !(needed | allowed | IBV_QP_STATE)) {
        (0, 0) if has(IBV_QP_CUR_STATE) && given.cur_qp_state != from as u32 => {
            refuse(format!("does not start from cur_qp_state {}", given.cur_qp_state))
        }
        (0, 0) => Ok(to),
        (0, extra) => refuse(format!("does not take {}", names(extra))),
        (missing, _) => refuse(format!("needs {}", names(missing))),
    }
}

fn translate(info: &DeviceInfo, to: QpState, given: &ibv_qp_attr, mask: u32) -> Result<QpAttributes> {
    let has = |bit: u32| mask & bit != 0;
    if has(IBV_QP_PORT) {
        query::check_port(given.port_num)?;
    }
    if has(IBV_QP_PKEY_INDEX) {
        query::check_pkey_index(given.pkey_index.into())?;
    }
    if has(IBV_QP_PATH_MTU) && !(IBV_MTU_256..=IBV_MTU_4096).contains(&given.path_mtu) {
        return Err(call::invalid(format!(
            "path_mtu is {}, which is not an IBV_MTU_ constant",
            given.path_mtu
        )));
    }
    let mut changes = QpAttributes::from(to);
    changes.access = has(IBV_QP_ACCESS_FLAGS).then(|| Access::from_bits_truncate(given.qp_access_flags));
    changes.qkey = has(IBV_QP_QKEY).then_some(given.qkey);
    changes.destination = has(IBV_QP_AV).then(|| address::resolve(&given.ah_attr)).transpose()?;
    changes.remote_qpn = has(IBV_QP_DEST_QPN).then_some(given.dest_qp_num & LOW_24_BITS);
    changes.recv_psn = has(IBV_QP_RQ_PSN).then_some(given.rq_psn & LOW_24_BITS);
    changes.send_psn = has(IBV_QP_SQ_PSN).then_some(given.sq_psn & LOW_24_BITS);
    changes.mtu = has(IBV_QP_PATH_MTU).then(|| 128 << given.path_mtu);
    changes.timeout = has(IBV_QP_TIMEOUT).then_some(given.timeout);
    changes.retry_count = has(IBV_QP_RETRY_CNT).then_some(given.retry_cnt);
    changes.rnr_retry = has(IBV_QP_RNR_RETRY).then_some(given.rnr_retry);
    changes.min_rnr_timer = has(IBV_QP_MIN_RNR_TIMER).then_some(given.min_rnr_timer);
    // It is only a cap, and perftest passes the peer's limit without a look at ours.
    let most = info.limits.max_read_depth as u8;
    changes.initiator_depth = has(IBV_QP_MAX_QP_RD_ATOMIC).then_some(given.max_rd_atomic.min(most));
    changes.responder_depth = has(IBV_QP_MAX_DEST_RD_ATOMIC).then_some(given.max_dest_rd_atomic);
    Ok(changes)
}

/// What `ibv_modify_qp` does.
pub fn modify(qp: &Qp, given: &ibv_qp_attr, mask: u32) -> Result<()> {
    let info = qp.raw.device().info();
    let mut vector = lock(&qp.vector);
    let to = check_change(qp.raw.config().qp_type, qp.raw.state()?, given, mask)?;
    qp.raw.modify(&translate(info, to, given, mask)?)?;
    if mask & IBV_QP_AV != 0 {
        *vector = given.ah_attr;
    }
    // SAFETY: the field is written only under the lock, and a queue pair keeps its completion queues alive.
    unsafe {
        (*qp.public()).qp_base.state = to as u32;
        if to == Reset {
            super::cq::discard_completions(&(*qp.public()).qp_base)?;
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_modify_qp(qp: Option<&Qp>, given: Option<&ibv_qp_attr>, mask: u32) -> c_int {
    call::errno("ibv_modify_qp", || modify(Qp::checked(qp)?, call::required(given)?, mask))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Option<&Qp>,
    out: Option<&mut MaybeUninit<ibv_qp_attr>>,
    _mask: u32,
    created_with: Option<&mut MaybeUninit<ibv_qp_init_attr>>,
) -> c_int {
    call::errno("ibv_query_qp", || {
        let qp = Qp::checked(qp)?;
        let vector = lock(&qp.vector);
        let now = qp.raw.query()?;
        let state = now.state.unwrap_or_default() as u32;
        call::required(out)?.write(ibv_qp_attr {
            qp_state: state,
            cur_qp_state: state,
            path_mtu: now.mtu.map_or(0, query::mtu_code),
            qkey: now.qkey.unwrap_or(0),
            rq_psn: now.recv_psn.unwrap_or(0),
            sq_psn: now.send_psn.unwrap_or(0),
            dest_qp_num: now.remote_qpn.unwrap_or(0),
            qp_access_flags: now.access.unwrap_or_default().bits(),
            cap: qp.capacity(),
            ah_attr: *vector,
            max_rd_atomic: now.initiator_depth.unwrap_or(0),
            max_dest_rd_atomic: now.responder_depth.unwrap_or(0),
            min_rnr_timer: now.min_rnr_timer.unwrap_or(0),
            port_num: query::PORT,
            timeout: now.timeout.unwrap_or(0),
            retry_cnt: now.retry_count.unwrap_or(0),
            rnr_retry: now.rnr_retry.unwrap_or(0),
            ..Default::default()
        });
        // SAFETY: `state` is written only under the lock, and the other fields are only read.
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = unsafe {
            (*qp.public()).qp_base.state = state;
            (*qp.public()).qp_base
        };
        let (cap, sq_sig_all) = (qp.capacity(), qp.raw.config().signal_all.into());
        call::required(created_with)?.write(ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        });
        Ok(())
    })
}

#[test]
fn a_refused_change_names_the_attributes_at_fault() {
    let to_init = ibv_qp_attr { qp_state: Init as u32, ..Default::default() };
    let complaint =
        |mask| check_change(QpType::Rc, Reset, &to_init, IBV_QP_STATE | IBV_QP_PORT | mask).unwrap_err();
    assert_eq!(
        complaint(0).message(),
        "going from Reset to Init needs IBV_QP_ACCESS_FLAGS, IBV_QP_PKEY_INDEX"
    );
    assert_eq!(
        complaint(IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_DEST_QPN | 1 << 30).message(),
        "going from Reset to Init does not take IBV_QP_DEST_QPN, bit 30"
    );
}
