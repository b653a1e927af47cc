//! Posting requests. They reach the device as C wrote them.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use super::call::guard;
use super::pointers::{array, required};
use super::queue_pair::adv_qp;
use super::shared_receive_queue::adv_srq;
use crate::error::PostError;
use crate::types::{RecvRequest, SendRequest};

/// Posts `count` send requests in order. One thread at a time may post sends to a queue pair.
///
/// Unless `posted` is NULL it gets the number that were posted. After a failure the next one is at fault, and none
/// after it was posted. A full queue is -ENOMEM: a slot is free again once its request, or a later one, has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_post_send(
    qp: Option<&adv_qp>,
    requests: *const SendRequest,
    count: usize,
    posted: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    // SAFETY: the caller posts from one thread, and each of its pointers is either NULL, which is refused, or valid.
    unsafe { post(qp, "qp", requests, count, posted, |qp, requests| qp.0.post_send(requests)) }
}

/// Posts `count` receives in order, as adv_post_send() does. One thread at a time may post receives to a queue pair.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_post_recv(
    qp: Option<&adv_qp>,
    requests: *const RecvRequest,
    count: usize,
    posted: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    // SAFETY: as in `adv_post_send`.
    unsafe { post(qp, "qp", requests, count, posted, |qp, requests| qp.0.post_recv(requests)) }
}

/// Like adv_post_recv(), for a shared receive queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_post_srq_recv(
    srq: Option<&adv_srq>,
    requests: *const RecvRequest,
    count: usize,
    posted: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    // SAFETY: as in `adv_post_send`.
    unsafe { post(srq, "srq", requests, count, posted, |srq, requests| srq.0.post_recv(requests)) }
}

/// # Safety
/// `requests` must be NULL or `count` readable requests.
#[inline]
unsafe fn post<Q, R>(
    queue: Option<&Q>,
    queue_name: &str,
    requests: *const R,
    count: usize,
    posted: Option<&mut MaybeUninit<usize>>,
    submit: impl FnOnce(&Q, &[R]) -> Result<(), PostError>,
) -> c_int {
    let mut done = 0;
    let outcome = guard(|| {
        // SAFETY: the caller vouches for the array.
        let requests = unsafe { array(requests, count, "requests") }?;
        submit(required(queue, queue_name)?, requests).inspect_err(|failure| done = failure.posted)?;
        done = count;
        Ok(())
    });
    if let Some(posted) = posted {
        posted.write(done);
    }
    outcome
}
