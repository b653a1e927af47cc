//! Creating and destroying queue pairs.

use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::Mutex;

use adverb::raw::{self, QpQueues};
use adverb::{Access, Error, Gid, QpConfig, QpState, QpType, Result};

use super::batch::Batch;
use super::cq::{self, Cq};
use super::domain::{Parent, Pd};
use super::srq::Srq;
use crate::abi::*;
use crate::call;
use crate::latch::Latch;
use crate::object::{Dependent, Kind, Object, Serial};

/// For a program that asks for any. It fills a slot of 256 bytes as on a ConnectX, and UCX sends what fits with no copy.
const LEAST_INLINE: u32 = 192;

pub type Qp = Object<Pair>;

pub struct Pair {
    pub raw: raw::QueuePair,
    /// Held by whoever posts sends. It guards the requests that the `ibv_wr_*` calls are building.
    pub sender: Latch<Batch>,
    pub receiver: Latch,
    /// Held by whoever modifies. It guards the address vector as the program gave it.
    pub vector: Mutex<ibv_ah_attr>,
    /// The operations that `ibv_wr_*` may build, a bit for each, if it was created for that interface.
    pub operations: Option<u64>,
    domain: Parent,
    _queues: Vec<Dependent>,
}

impl Kind for Pair {
    type Public = ibv_qp_ex;
    const HANDLE: Option<usize> = Some(offset_of!(ibv_qp, handle));

    /// An RC queue pair that has only sent may never have reached anybody.
    fn carried_data(&self) -> bool {
        let is_reliable = self.raw.config().qp_type == QpType::Rc;
        self.raw
            .counters()
            .is_ok_and(|moved| moved.packets_received > 0 || moved.packets_sent > 0 && !is_reliable)
    }
}

impl Pair {
    /// What the device granted.
    pub fn capacity(&self) -> ibv_qp_cap {
        let config = self.raw.config();
        ibv_qp_cap {
            max_send_wr: config.send_depth,
            max_recv_wr: config.recv_depth,
            max_send_sge: config.max_send_sges,
            max_recv_sge: config.max_recv_sges,
            max_inline_data: config.max_inline,
        }
    }
}

fn configure(wanted: &ibv_qp_init_attr, serial: Serial) -> Result<QpConfig> {
    let mut config = QpConfig::default();
    config.qp_type = [QpType::Rc, QpType::Uc, QpType::Ud]
        .into_iter()
        .find(|&known| known as u32 == wanted.qp_type)
        .ok_or_else(|| {
            call::unsupported(format_args!("queue pairs of type {}, only RC, UC and UD", wanted.qp_type))
        })?;
    config.send_depth = wanted.cap.max_send_wr;
    config.recv_depth = wanted.cap.max_recv_wr;
    config.max_send_sges = wanted.cap.max_send_sge.max(1);
    config.max_recv_sges = wanted.cap.max_recv_sge.max(1);
    // NICs grant some room unasked, and programs have come to rely on it.
    if wanted.cap.max_inline_data > 0 {
        config.max_inline = wanted.cap.max_inline_data.max(LEAST_INLINE);
    }
    config.signal_all = wanted.sq_sig_all != 0;
    config.access = Access::empty();
    config.qkey = 0;
    config.read_depth = u8::MAX;
    config.context = serial.0;
    Ok(config)
}

/// Creates a queue pair in Reset whose C struct has the functions of `template`, and reports what was granted.
///
/// # Safety
/// The verbs contract.
pub unsafe fn create(
    pd: &Pd,
    wanted: &mut ibv_qp_init_attr,
    template: ibv_qp_ex,
    operations: Option<u64>,
) -> Result<*mut ibv_qp> {
    let (context, serial) = (pd.context(), Serial::next());
    let config = configure(wanted, serial)?;
    // SAFETY: the verbs contract.
    let (send_cq, recv_cq, srq) =
        unsafe { (Cq::from_c(wanted.send_cq)?, Cq::from_c(wanted.recv_cq)?, Srq::optional(wanted.srq)?) };
    let dependents = [send_cq.dependent(context), recv_cq.dependent(context)];
    let dependents =
        dependents.into_iter().chain(srq.map(|srq| srq.dependent(context))).collect::<Result<_>>()?;
    let queues = QpQueues { send_cq: &send_cq.raw, recv_cq: &recv_cq.raw, srq: srq.map(|srq| &srq.raw) };
    let domain = Parent::of(pd)?;
    let raw = domain.raw().create_qp(&config, queues)?;
    raw.modify(&QpState::Reset.into())?;
    let qp_base = ibv_qp {
        context: context.as_c().cast(),
        qp_context: wanted.qp_context,
        pd: pd.as_c(),
        send_cq: wanted.send_cq,
        recv_cq: wanted.recv_cq,
        srq: wanted.srq,
        handle: serial.handle(),
        qp_num: raw.qpn(),
        state: QpState::Reset as u32,
        qp_type: wanted.qp_type,
        ..Default::default()
    };
    let (sender, receiver, vector) = Default::default();
    let body = Pair { raw, sender, receiver, vector, operations, domain, _queues: dependents };
    wanted.cap = body.capacity();
    Ok(Qp::create(context, None, serial, ibv_qp_ex { qp_base, ..template }, body).as_c())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_qp(
    pd: Option<&Pd>,
    wanted: Option<&mut ibv_qp_init_attr>,
) -> *mut ibv_qp {
    // SAFETY: the verbs contract.
    call::pointer("ibv_create_qp", || unsafe {
        create(Pd::checked(pd)?, call::required(wanted)?, ibv_qp_ex::default(), None)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the verbs contract.
    call::errno("ibv_destroy_qp", || unsafe {
        let public = *call::required(qp.as_ref())?;
        if Qp::from_c(qp).is_ok_and(|qp| qp.raw.attached().is_ok_and(|groups| !groups.is_empty())) {
            return Err(Error::new(libc::EBUSY, "the queue pair is still attached to a multicast group"));
        }
        let report = |qp: &Qp| qp.domain.session().reporter.testify_if(|| qp.carried_data());
        if Qp::destroy(qp, report)? { cq::discard_completions(&public) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: Option<&Qp>, group: Option<&Gid>, _lid: u16) -> c_int {
    call::errno("ibv_attach_mcast", || Qp::checked(qp)?.raw.attach(*call::required(group)?))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: Option<&Qp>, group: Option<&Gid>, _lid: u16) -> c_int {
    call::errno("ibv_detach_mcast", || Qp::checked(qp)?.raw.detach(*call::required(group)?))
}

/// 0: only a message's last byte is sure to come last, not each byte after the one before it.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: *mut ibv_qp, _operation: u32, _flags: u32) -> c_int {
    0
}
