//! Posting lists of work requests.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use adverb::{
    Error, Op, PostError, QpType, RecvRequest, Result, SendFlags, SendRequest, Status, WindowType, raw,
};

use super::address::Ah;
use super::qp::Qp;
use super::srq::Srq;
use super::window;
use crate::abi::*;
use crate::call;

/// Requests converted at a time.
const BATCH: usize = 32;

/// Converts and posts the list at `head`. On failure `bad` names the first request that was not posted.
///
/// # Safety
/// The list must be readable, and `bad` null or writable.
#[inline(always)]
unsafe fn post_list<Wr, Request: Copy>(
    name: &str,
    mut head: *mut Wr,
    bad: *mut *mut Wr,
    next: impl Fn(&Wr) -> *mut Wr,
    convert: impl Fn(&Wr) -> Result<Request>,
    post: impl Fn(&[Request]) -> std::result::Result<(), PostError>,
) -> c_int {
    let mut batch = [MaybeUninit::uninit(); BATCH];
    while !head.is_null() {
        let (first, mut count, mut refusal) = (head, 0, None);
        // SAFETY: the list is readable.
        while let Some(wr) = unsafe { head.as_ref() }.filter(|_| count < BATCH) {
            match convert(wr) {
                Ok(request) => batch[count].write(request),
                Err(error) => {
                    refusal = Some(PostError { posted: count, error });
                    break;
                }
            };
            (head, count) = (next(wr), count + 1);
        }
        // SAFETY: the first `count` entries were just written.
        let requests = unsafe { std::slice::from_raw_parts(batch.as_ptr().cast(), count) };
        if let Some(failure) = post(requests).err().or(refusal) {
            if !bad.is_null() {
                // SAFETY: the requests that were posted are in the list, and `bad` is writable.
                unsafe { bad.write((0..failure.posted).fold(first, |wr, _| next(&*wr))) };
            }
            return call::fail(name, &failure.error);
        }
    }
    0
}

/// The device's form of an address handle.
///
/// # Safety
/// The verbs contract.
#[inline]
pub unsafe fn address_handle(ah: *mut ibv_ah) -> Result<*const c_void> {
    // SAFETY: the caller's promise is the same.
    let ah =
        unsafe { Ah::optional(ah) }?.ok_or_else(|| call::invalid("a UD send needs an address handle"))?;
    Ok(ah.raw.as_ptr())
}

#[cold]
pub fn unknown_operation() -> Error {
    Error::new(libc::EOPNOTSUPP, "the drop-in does not support that operation")
}

/// # Safety
/// The verbs contract.
#[inline(always)]
unsafe fn send_request(wr: &ibv_send_wr, datagram: bool) -> Result<SendRequest> {
    let mut request = SendRequest::new(wr.wr_id, Op(wr.opcode), &[]);
    (request.sges, request.sge_count) = (wr.sg_list, wr.num_sge);
    request.flags = SendFlags::from_bits_truncate(wr.send_flags);
    request.immediate = u32::from_be(wr.imm_data);
    // SAFETY: the queue pair's type and the operation say which member the program has filled in.
    unsafe {
        match request.op {
            _ if datagram && request.op.is_send() => {
                request.address_handle = address_handle(wr.wr.ud.ah)?;
                (request.remote_qpn, request.remote_key) = (wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
            }
            Op::SEND | Op::SEND_WITH_IMMEDIATE => {}
            Op::WRITE | Op::WRITE_WITH_IMMEDIATE | Op::READ => {
                (request.remote_address, request.remote_key) = (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey);
            }
            Op::FETCH_ADD | Op::COMPARE_SWAP => {
                let atomic = &wr.wr.atomic;
                (request.remote_address, request.remote_key) = (atomic.remote_addr, atomic.rkey);
                (request.operand, request.compare) = match request.op {
                    Op::FETCH_ADD => (atomic.compare_add, 0),
                    _ => (atomic.swap, atomic.compare_add),
                };
            }
            Op::SEND_WITH_INVALIDATE => request.remote_key = wr.imm_data,
            // These two ignore the list.
            Op::LOCAL_INVALIDATE => (request.remote_key, request.sge_count) = (wr.imm_data, 0),
            Op::BIND_WINDOW => {
                let wr_bind_mw { mw, rkey, bind_info } = &wr.bind_mw;
                let bind = window::bind_request(WindowType::Two, *mw, *rkey, bind_info)?;
                request = SendRequest { id: request.id, flags: request.flags, ..bind };
            }
            _ => return Err(unknown_operation()),
        }
    }
    Ok(request)
}

/// Posts as a NIC does, which finds some faults only when it gets to the request.
///
/// # Safety
/// As for [`raw::QueuePair::post_send`].
#[inline]
pub unsafe fn post_sends(
    qp: &raw::QueuePair,
    requests: &[SendRequest],
) -> std::result::Result<(), PostError> {
    let mut done = 0;
    // SAFETY: the caller's promise is the same.
    while let Err(PostError { posted, error }) = unsafe { qp.post_send(&requests[done..]) } {
        done += posted;
        let outcome = match requests
            .get(done)
            .and_then(|request| Some((request.id, late_status(qp, request, &error)?)))
        {
            // SAFETY: as above.
            Some((id, status)) => unsafe { qp.post_failure(id, status) },
            None => Err(error),
        };
        outcome.map_err(|error| PostError { posted: done, error })?;
        done += 1;
    }
    Ok(())
}

/// The status of a request that the library refuses with `error`, if a NIC would have taken it.
#[cold]
pub fn late_status(qp: &raw::QueuePair, request: &SendRequest, error: &Error) -> Option<Status> {
    let status = match error.errno() {
        _ if qp.config().qp_type != QpType::Ud => None,
        libc::EMSGSIZE => Some(Status::LOCAL_LENGTH),
        _ => (request.op.0 <= Op::FETCH_ADD.0 && !request.op.is_send()).then_some(Status::LOCAL_OPERATION),
    };
    status.inspect(|_| call::explain(error))
}

#[inline(always)]
fn recv_request(wr: &ibv_recv_wr) -> Result<RecvRequest> {
    Ok(RecvRequest { id: wr.wr_id, sges: wr.sg_list, sge_count: wr.num_sge, reserved: 0 })
}

pub unsafe extern "C" fn send(qp: *mut ibv_qp, head: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int {
    // SAFETY: the verbs contract. The lock makes this the only poster.
    unsafe {
        let qp = Qp::called(qp);
        let datagram = qp.raw.config().qp_type == QpType::Ud;
        let _sender = qp.sender.lock();
        let convert = |wr: &_| send_request(wr, datagram);
        post_list("ibv_post_send", head, bad, |wr| wr.next, convert, |all| post_sends(&qp.raw, all))
    }
}

pub unsafe extern "C" fn recv(qp: *mut ibv_qp, head: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
    // SAFETY: the verbs contract. The lock makes this the only poster.
    unsafe {
        let qp = Qp::called(qp);
        let _receiver = qp.receiver.lock();
        post_list("ibv_post_recv", head, bad, |wr| wr.next, recv_request, |all| qp.raw.post_recv(all))
    }
}

pub unsafe extern "C" fn srq_recv(
    srq: *mut ibv_srq,
    head: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the verbs contract. The lock makes this the only poster.
    unsafe {
        let srq = Srq::called(srq);
        let _poster = srq.poster.lock();
        post_list("ibv_post_srq_recv", head, bad, |wr| wr.next, recv_request, |all| srq.raw.post_recv(all))
    }
}
