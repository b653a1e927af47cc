//! Posting requests. They reach the device as C wrote them.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use super::call::guard;
use super::pointers::{array, required};
use super::queue_pair::adv_qp;
use super::shared_receive_queue::adv_srq;
#[cfg(feature = "verbs")]
use super::shortcuts::post_lone;
use crate::error::PostError;
use crate::types::{RecvRequest, SendRequest};

/// Posts with the `verbs` device's method `$lone` if that will do, and otherwise with the raw queue's `$general`.
macro_rules! post {
    ($queue:ident, $requests:ident, $count:ident, $posted:ident, $general:ident, $lone:ident) => {{
        #[cfg(feature = "verbs")]
        let mut $posted = $posted;
        #[cfg(feature = "verbs")]
        if let Some(outcome) = post_lone($requests, $count, $posted.as_deref_mut(), |request| {
            $queue?.0.on_hardware()?.$lone(request)
        }) {
            return outcome;
        }
        post($queue, $requests, $count, $posted, stringify!($queue), |queue, all| queue.0.$general(all))
    }};
}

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
    unsafe { post!(qp, requests, count, posted, post_send, try_post_send) }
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
    unsafe { post!(qp, requests, count, posted, post_recv, try_post_recv) }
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
    unsafe { post!(srq, requests, count, posted, post_recv, try_post_recv) }
}

/// # Safety
/// `requests` must be NULL or `count` readable requests.
#[cfg_attr(feature = "verbs", inline(never))]
unsafe fn post<Q, R>(
    queue: Option<&Q>,
    requests: *const R,
    count: usize,
    posted: Option<&mut MaybeUninit<usize>>,
    queue_name: &str,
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
