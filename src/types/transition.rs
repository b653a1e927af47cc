//! The changes of a queue pair's state, and the attributes that each sets (IBA volume 1, section 11.2.4.2).

use super::QpState::{self, Init, ReadyToReceive, ReadyToSend, Reset, SendQueueError};
use super::QpType;
use crate::error::{Error, Result};

bitflags::bitflags! {
    /// The bits are those of `enum ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Mask: u32 {
        const CUR_STATE = 1 << 1;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const DEST_QPN = 1 << 20;
    }
}

/// One step that a queue pair can take.
pub struct Transition {
    pub needs: Mask,
    pub allows: Mask,
}

impl Transition {
    pub fn between(qp_type: QpType, from: QpState, to: QpState) -> Result<Self> {
        let none = Mask::empty();
        let reliable = |mask| if qp_type == QpType::Rc { mask } else { none };
        let connected = |mask| if qp_type == QpType::Ud { none } else { mask };
        let key = if qp_type == QpType::Ud { Mask::QKEY } else { Mask::ACCESS_FLAGS };
        let sending = Mask::CUR_STATE | key | connected(Mask::PATH_MIG_STATE) | reliable(Mask::MIN_RNR_TIMER);
        let (needs, allows) = match (from, to) {
            (_, Reset | QpState::Error) => (none, none),
            (Reset, Init) => (Mask::PKEY_INDEX | Mask::PORT | key, none),
            (Init, Init) => (none, Mask::PKEY_INDEX | Mask::PORT | key),
            (Init, ReadyToReceive) => (
                connected(Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN)
                    | reliable(Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER),
                Mask::PKEY_INDEX | key,
            ),
            (ReadyToReceive, ReadyToSend) => (
                Mask::SQ_PSN
                    | reliable(Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC),
                sending,
            ),
            (ReadyToSend, ReadyToSend) => (none, sending),
            (SendQueueError, ReadyToSend) => (none, Mask::CUR_STATE | key),
            _ => {
                return Err(Error::invalid(alloc::format!(
                    "a queue pair cannot go from {from:?} to {to:?}; the order is Reset, Init, ReadyToReceive, ReadyToSend"
                )));
            }
        };
        Ok(Self { needs, allows })
    }
}
