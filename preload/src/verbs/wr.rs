//! The extended queue pair, whose send requests are built between `ibv_wr_start` and `ibv_wr_complete`.

use std::ffi::c_int;

use adverb::{Op, QpType, Result, SendFlags, SendRequest, Sge, WindowType};

use super::batch::Batch;
use super::domain::Pd;
use super::qp::{self, Qp};
use super::{post, window};
use crate::abi::*;
use crate::call;

/// The `IBV_QP_EX_WITH_` bits that suit a type of queue pair. Most are 1 << their operation's number.
fn operations_of(qp_type: u32) -> u64 {
    let bits = |operations: &[Op]| operations.iter().map(|op| 1 << op.0).sum::<u64>();
    let sends = bits(&[Op::SEND, Op::SEND_WITH_IMMEDIATE]);
    let connected =
        sends | bits(&[Op::WRITE, Op::WRITE_WITH_IMMEDIATE, Op::BIND_WINDOW, Op::LOCAL_INVALIDATE]);
    let reliable = bits(&[Op::READ, Op::COMPARE_SWAP, Op::FETCH_ADD, Op::SEND_WITH_INVALIDATE]);
    match qp_type {
        _ if qp_type == QpType::Ud as u32 => sends,
        _ if qp_type == QpType::Uc as u32 => connected,
        _ => connected | reliable | IBV_QP_EX_WITH_ATOMIC_WRITE,
    }
}

pub unsafe extern "C" fn create_qp(_: *mut ibv_context, wanted: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
    const KNOWN: u32 = IBV_QP_INIT_ATTR_PD
        | IBV_QP_INIT_ATTR_CREATE_FLAGS
        | IBV_QP_INIT_ATTR_MAX_TSO_HEADER
        | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    // SAFETY: the verbs contract. The struct begins with the plain one, and ends after the last field that its mask names.
    call::pointer("ibv_create_qp_ex", || unsafe {
        let mask = (*wanted).comp_mask;
        let has = |bit: u32| mask & bit != 0;
        if mask & !KNOWN != 0
            || has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && (*wanted).create_flags != 0
            || has(IBV_QP_INIT_ATTR_MAX_TSO_HEADER) && (*wanted).max_tso_header != 0
        {
            return Err(call::unsupported("XRC, receive hashing, segmentation offload or creation flags"));
        }
        if !has(IBV_QP_INIT_ATTR_PD) {
            return Err(call::invalid("comp_mask needs IBV_QP_INIT_ATTR_PD"));
        }
        let operations = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*wanted).send_ops_flags);
        match operations.unwrap_or(0) & !operations_of((*wanted).qp_type) {
            0 => qp::create(Pd::from_c((*wanted).pd)?, &mut *wanted.cast(), functions(), operations),
            others => Err(call::unsupported(format_args!(
                "the send_ops_flags {others:#x} on this type of queue pair"
            ))),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: Option<&Qp>) -> *mut ibv_qp_ex {
    qp.filter(|qp| qp.operations.is_some()).map_or(std::ptr::null_mut(), Qp::as_c)
}

fn functions() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_start: Some(start),
        wr_complete: Some(complete),
        wr_abort: Some(abort),
        wr_send: Some(send),
        wr_send_imm: Some(send_with_immediate),
        wr_rdma_write: Some(write),
        wr_rdma_write_imm: Some(write_with_immediate),
        wr_rdma_read: Some(read),
        wr_atomic_cmp_swp: Some(compare_swap),
        wr_atomic_fetch_add: Some(fetch_add),
        wr_set_ud_addr: Some(set_address),
        wr_set_sge: Some(set_sge),
        wr_set_sge_list: Some(set_sges),
        wr_set_inline_data: Some(set_inline),
        wr_set_inline_data_list: Some(set_inline_pieces),
        wr_atomic_write: Some(atomic_write),
        wr_flush: Some(refuse),
        wr_bind_mw: Some(bind),
        wr_local_inv: Some(invalidate),
        wr_send_inv: Some(send_with_invalidate),
        wr_send_tso: Some(refuse),
        wr_set_xrc_srqn: Some(refuse),
        ..Default::default()
    }
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: the verbs contract.
    let mut batch = unsafe { Qp::called(qp) }.sender.lock();
    batch.clear();
    batch.keep();
}

unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the verbs contract: this thread has started a batch, so it is the only poster.
    let outcome = unsafe {
        let qp = Qp::called(qp);
        qp.sender.take_back().map(|mut batch| batch.post(&qp.raw))
    };
    let outcome = outcome.unwrap_or_else(|| Err(call::invalid("ibv_wr_start was not called")));
    outcome.map_or_else(|error| call::fail("ibv_wr_complete", &error), |()| 0)
}

unsafe extern "C" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the verbs contract: this thread has started a batch.
    drop(unsafe { Qp::called(qp).sender.take_back() });
}

/// # Safety
/// The verbs contract: this thread has started a batch on `qp`.
#[inline]
unsafe fn build(qp: *mut ibv_qp_ex, step: impl FnOnce(&Qp, &mut Batch) -> Result<()>) {
    // SAFETY: the caller's promise is the same.
    unsafe {
        let qp = Qp::called(qp);
        qp.sender.with_kept(|batch| batch.build(|batch| step(qp, batch)));
    }
}

/// Declares the functions that begin a request. Their arguments have the names of the fields that they fill.
macro_rules! operations {
    ($($name:ident($($field:ident: $type:ty),*) => $op:ident;)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($field: $type),*) {
            // SAFETY: the verbs contract.
            unsafe { begin(qp, SendRequest { $($field,)* ..SendRequest::new(0, Op::$op, &[]) }) }
        }
    )*};
}

operations! {
    send() => SEND;
    send_with_immediate(immediate: u32) => SEND_WITH_IMMEDIATE;
    write(remote_key: u32, remote_address: u64) => WRITE;
    write_with_immediate(remote_key: u32, remote_address: u64, immediate: u32) => WRITE_WITH_IMMEDIATE;
    read(remote_key: u32, remote_address: u64) => READ;
    compare_swap(remote_key: u32, remote_address: u64, compare: u64, operand: u64) => COMPARE_SWAP;
    fetch_add(remote_key: u32, remote_address: u64, operand: u64) => FETCH_ADD;
    invalidate(remote_key: u32) => LOCAL_INVALIDATE;
    send_with_invalidate(remote_key: u32) => SEND_WITH_INVALIDATE;
}

unsafe extern "C" fn atomic_write(
    qp: *mut ibv_qp_ex,
    remote_key: u32,
    remote_address: u64,
    value: *const u64,
) {
    let request = SendRequest { remote_key, remote_address, ..SendRequest::new(0, Op::ATOMIC_WRITE, &[]) };
    // SAFETY: the verbs contract.
    unsafe { begin(qp, SendRequest { operand: value.read_unaligned(), ..request }) }
}

unsafe extern "C" fn bind(qp: *mut ibv_qp_ex, mw: *mut ibv_mw, key: u32, info: *const ibv_mw_bind_info) {
    // SAFETY: the verbs contract.
    unsafe {
        match window::bind_request(WindowType::Two, mw, key, &*info) {
            Ok(request) => begin(qp, request),
            Err(error) => build(qp, |_, _| Err(error)),
        }
    }
}

/// # Safety
/// As for [`build`].
#[inline]
unsafe fn begin(qp: *mut ibv_qp_ex, mut request: SendRequest) {
    // SAFETY: the caller's promise is the same, and the program sets these two fields before each operation.
    unsafe {
        request.id = (*qp).wr_id;
        // Here the call that gives the data says whether it is inline.
        request.flags = SendFlags::from_bits_truncate((*qp).wr_flags) - SendFlags::INLINE;
        if request.op.has_immediate() {
            request.immediate = u32::from_be(request.immediate);
        }
        build(qp, |qp, batch| batch.push(qp.raw.config(), request));
    }
}

unsafe extern "C" fn refuse(qp: *mut ibv_qp_ex) {
    // SAFETY: the verbs contract.
    unsafe { build(qp, |_, _| Err(post::unknown_operation())) }
}

unsafe extern "C" fn set_address(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, qpn: u32, qkey: u32) {
    // SAFETY: the verbs contract.
    unsafe {
        build(qp, |_, batch| {
            let request = batch.last()?;
            (request.address_handle, request.remote_qpn, request.remote_key) =
                (post::address_handle(ah)?, qpn, qkey);
            Ok(())
        });
    }
}

/// A C array, whose pointer may be null if it is empty.
///
/// # Safety
/// `count` items at `start` must be readable for `'a`.
#[inline]
unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise is the same.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

unsafe extern "C" fn set_sge(qp: *mut ibv_qp_ex, lkey: u32, address: u64, length: u32) {
    // SAFETY: the verbs contract.
    unsafe { set_sges(qp, 1, &Sge { address, length, lkey }) }
}

unsafe extern "C" fn set_sges(qp: *mut ibv_qp_ex, count: usize, sges: *const Sge) {
    // SAFETY: the verbs contract.
    unsafe { build(qp, |qp, batch| batch.set_sges(qp.raw.config(), array(sges, count))) }
}

unsafe extern "C" fn set_inline(qp: *mut ibv_qp_ex, addr: *const u8, length: usize) {
    // SAFETY: the verbs contract.
    unsafe { set_inline_pieces(qp, 1, &ibv_data_buf { addr, length }) }
}

unsafe extern "C" fn set_inline_pieces(qp: *mut ibv_qp_ex, count: usize, pieces: *const ibv_data_buf) {
    // SAFETY: the verbs contract.
    unsafe {
        let pieces = array(pieces, count).iter().map(|piece| array(piece.addr, piece.length));
        build(qp, |qp, batch| batch.set_inline(qp.raw.config(), pieces));
    }
}
