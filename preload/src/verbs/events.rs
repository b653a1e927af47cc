//! Asynchronous events.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering;

use adverb::EventKind;

use super::cq::Cq;
use super::qp::Qp;
use super::query::PORT;
use super::srq::Srq;
use crate::abi::*;
use crate::context::Context;
use crate::registry::Member;
use crate::{adapter, call, wait};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    out: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    const NAME: &str = "ibv_get_async_event";
    // SAFETY: the verbs contract.
    let find = || adapter::watch_port().and(unsafe { Context::from_c(context) }).map(Some);
    let Some(Context { registry, .. }) = call::value_or(NAME, None, find) else { return -1 };
    let Some(event) = wait::until(NAME, registry.fd(), || Ok(registry.take_event(PORT))) else { return -1 };
    if EventKind(event.event_type) == EventKind::SRQ_LIMIT {
        // SAFETY: the event keeps its queue from being destroyed until it is acknowledged.
        unsafe { &*with_exposed_provenance_mut::<Srq>(event.element) }.limit.store(0, Ordering::Relaxed);
    }
    out.write(event);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    let element = with_exposed_provenance_mut::<()>(event.element);
    // SAFETY: the event's type says what its element is, and that lives until this acknowledgement.
    let member: &dyn Member = unsafe {
        match EventKind(event.event_type) {
            EventKind::CQ_ERROR => &*element.cast::<Cq>(),
            EventKind::SRQ_ERROR | EventKind::SRQ_LIMIT => &*element.cast::<Srq>(),
            EventKind::QP_FATAL
            | EventKind::QP_INVALID_REQUEST
            | EventKind::QP_ACCESS
            | EventKind::ESTABLISHED
            | EventKind::LAST_RECEIVE => &*element.cast::<Qp>(),
            _ => return,
        }
    };
    member.unacknowledged().acknowledge(1);
}
