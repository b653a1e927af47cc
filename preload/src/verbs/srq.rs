//! Shared receive queues.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::{AtomicU32, Ordering};

use adverb::{SrqConfig, raw};

use super::domain::{Parent, Pd};
use crate::abi::*;
use crate::call;
use crate::latch::Latch;
use crate::object::{Allotment, Kind, Object, Quota, Serial};

pub static QUEUES: Quota = Quota::new("max_srq", 1 << 16);

pub type Srq = Object<SharedQueue>;

pub struct SharedQueue {
    pub raw: raw::SharedReceiveQueue,
    pub poster: Latch,
    /// The limit that it is armed with, until the program takes that event.
    pub limit: AtomicU32,
    _pd: Parent,
    _allotment: Allotment,
}

impl Kind for SharedQueue {
    type Public = ibv_srq;
    const HANDLE: Option<usize> = Some(offset_of!(ibv_srq, handle));
    const BUSY: &'static str = "a queue pair still uses the shared receive queue";
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_srq(pd: Option<&Pd>, wanted: Option<&mut ibv_srq_init_attr>) -> *mut ibv_srq {
    call::pointer("ibv_create_srq", || {
        let (pd, wanted, serial) = (Pd::checked(pd)?, call::required(wanted)?, Serial::next());
        let (domain, allotment) = (Parent::of(pd)?, QUEUES.take()?);
        let mut config = SrqConfig::default();
        (config.depth, config.max_sges, config.context) =
            (wanted.attr.max_wr, wanted.attr.max_sge.max(1), serial.0);
        let raw = domain.raw().create_srq(&config)?;
        (wanted.attr.max_wr, wanted.attr.max_sge) = (raw.config().depth, raw.config().max_sges);
        let public = ibv_srq {
            context: pd.context().as_c().cast(),
            srq_context: wanted.srq_context,
            pd: pd.as_c(),
            handle: serial.handle(),
            ..Default::default()
        };
        let body = SharedQueue {
            raw,
            poster: Latch::default(),
            limit: 0.into(),
            _pd: domain,
            _allotment: allotment,
        };
        Ok(Srq::create(pd.context(), None, serial, public, body).as_c())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: Option<&Srq>, changes: Option<&ibv_srq_attr>, mask: u32) -> c_int {
    call::errno("ibv_modify_srq", || {
        let (srq, limit) = (Srq::checked(srq)?, call::required(changes)?.srq_limit);
        match mask {
            0 => Ok(()),
            IBV_SRQ_LIMIT => {
                // First, because the event may come at once and reset it.
                let before = srq.limit.swap(limit, Ordering::Relaxed);
                srq.raw.arm_limit(limit).inspect_err(|_| srq.limit.store(before, Ordering::Relaxed))
            }
            _ => Err(call::unsupported("resizing a shared receive queue")),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: Option<&Srq>, out: Option<&mut MaybeUninit<ibv_srq_attr>>) -> c_int {
    call::errno("ibv_query_srq", || {
        let srq = Srq::checked(srq)?;
        let (config, srq_limit) = (srq.raw.config(), srq.limit.load(Ordering::Relaxed));
        call::required(out)?.write(ibv_srq_attr {
            max_wr: config.depth,
            max_sge: config.max_sges,
            srq_limit,
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { Srq::destroy_call("ibv_destroy_srq", srq) }
}
