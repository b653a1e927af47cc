//! The extended completion queue, which is read one field at a time between `ibv_start_poll` and `ibv_end_poll`.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use adverb::Completion;

use super::cq::{self, Cq};
use crate::abi::*;
use crate::call;

pub unsafe extern "C" fn create(
    context: *mut ibv_context,
    wanted: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    const FIELDS: u64 = IBV_WC_STANDARD_FLAGS
        | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
        | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
    // Both only give permission, and our queues never overrun.
    const FLAGS: u32 = IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
    call::pointer("ibv_create_cq_ex", || {
        // SAFETY: the verbs contract.
        let wanted = call::required(unsafe { wanted.as_ref() })?;
        if wanted.wc_flags & !FIELDS != 0 {
            return Err(call::unsupported("VLANs, flow tags or tag matching in completions"));
        }
        if wanted.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS != 0
            || wanted.comp_mask != 0 && wanted.flags & !FLAGS != 0
        {
            return Err(call::unsupported("parent domains or these completion queue flags"));
        }
        // SAFETY: the verbs contract.
        unsafe { cq::create(context, wanted, functions()) }.map(<*mut _>::cast)
    })
}

/// Makes the function that reads one field of the current completion.
macro_rules! reader {
    ($type:ty, $read:expr) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            let read: fn(&mut Completion) -> $type = $read;
            // SAFETY: the verbs contract: this thread has started a poll of `cq`.
            unsafe { Cq::called(cq).poller.with_kept(read) }.unwrap_or(0)
        }
        Some(read)
    }};
}

fn functions() -> ibv_cq_ex {
    ibv_cq_ex {
        start_poll: Some(start),
        next_poll: Some(next),
        end_poll: Some(end),
        read_opcode: reader!(u32, |current| current.kind.0),
        read_vendor_err: reader!(u32, |current| current.vendor_error),
        read_byte_len: reader!(u32, |current| current.length),
        read_imm_data: reader!(u32, |current| cq::immediate(current)),
        read_qp_num: reader!(u32, |current| current.qpn),
        read_src_qp: reader!(u32, |current| current.source_qpn),
        read_wc_flags: reader!(u32, |current| current.flags.bits()),
        read_slid: reader!(u32, |current| current.source_lid.into()),
        read_sl: reader!(u8, |current| current.service_level),
        read_dlid_path_bits: reader!(u8, |current| current.path_bits),
        read_completion_ts: reader!(u64, |current| current.timestamp),
        read_completion_wallclock_ns: reader!(u64, |current| wall_clock(current.timestamp)),
        ..Default::default()
    }
}

/// The distance between the two clocks only ever grows here, so later completions never show an earlier time.
fn wall_clock(timestamp: u64) -> u64 {
    static DISTANCE: AtomicU64 = AtomicU64::new(0);
    // In this order, a pause between the two readings makes the distance too small, which is then ignored.
    let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
    let distance = wall.saturating_sub(adverb::clock::now());
    timestamp + DISTANCE.fetch_max(distance, Ordering::Relaxed).max(distance)
}

/// Polls the next completion into `current`, which only the holder of the queue's lock has.
#[inline]
fn advance(cq: &Cq, current: &mut Completion) -> c_int {
    // SAFETY: the lock makes this the only poller.
    match unsafe { cq.raw.poll(std::slice::from_mut(current)) } {
        Ok(0) => libc::ENOENT,
        Ok(_) => {
            cq::explain(current);
            // SAFETY: these two fields are the poller's too.
            unsafe { ((*cq.public()).status, (*cq.public()).wr_id) = (current.status.0, current.id) };
            0
        }
        Err(error) => call::fail("ibv_start_poll", &error),
    }
}

unsafe extern "C" fn start(cq: *mut ibv_cq_ex, comp_mask: *const u32) -> c_int {
    // SAFETY: the verbs contract.
    let (cq, comp_mask) = unsafe { (Cq::called(cq), comp_mask.as_ref()) };
    if comp_mask.is_some_and(|&mask| mask != 0) {
        return call::fail("ibv_start_poll", &call::invalid("comp_mask must be 0"));
    }
    let mut current = cq.poller.lock();
    let outcome = advance(cq, &mut current);
    if outcome == 0 {
        current.keep();
    }
    outcome
}

unsafe extern "C" fn next(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the verbs contract: this thread has started a poll of `cq`.
    unsafe {
        let cq = Cq::called(cq);
        cq.poller.with_kept(|current| advance(cq, current)).unwrap_or(libc::EINVAL)
    }
}

unsafe extern "C" fn end(cq: *mut ibv_cq_ex) {
    // SAFETY: the verbs contract: this thread has started a poll of `cq`.
    drop(unsafe { Cq::called(cq).poller.take_back() });
}
