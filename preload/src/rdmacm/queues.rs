//! The queue pair and the queues that librdmacm creates for an id.

use std::ffi::c_int;
use std::mem::replace;
use std::ptr::null_mut;

use adverb::{QpState, Result};

use super::abi::*;
use super::table::{self, created};
use crate::abi::*;
use crate::call;
use crate::verbs::domain::Pd;
use crate::verbs::{channel, cq, qp, srq, wr};

/// Gives an id a completion queue with a channel of its own, unless it has one. Returns the queue.
///
/// # Safety
/// The pointers must be the id's, and it must be tied to the device.
unsafe fn own_cq(
    (id, verbs): (*mut rdma_cm_id, *mut ibv_context),
    channel: &mut *mut ibv_comp_channel,
    cq: &mut *mut ibv_cq,
    depth: u32,
) -> Result<*mut ibv_cq> {
    // SAFETY: the context is open, and the channel is of that context.
    unsafe {
        if channel.is_null() {
            *channel = created(channel::ibv_create_comp_channel(verbs))?;
        }
        if cq.is_null() {
            *cq = created(cq::ibv_create_cq(verbs, depth.max(1), id.cast(), *channel, 0))?;
        }
    }
    Ok(*cq)
}

/// Fills in what `wanted` leaves out, calls `create` with the protection domain, and readies the result.
///
/// # Safety
/// The verbs contract.
unsafe fn create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    wanted: *mut ibv_qp_init_attr,
    create: impl FnOnce(*mut ibv_pd) -> *mut ibv_qp,
) -> Result<()> {
    table::with(|table| {
        let owner = table.id(id)?;
        let (is_datagram, public) = (owner.is_datagram(), owner.public());
        if public.verbs.is_null() || !public.qp.is_null() {
            return Err(call::invalid("an id takes one queue pair, once its address is bound or resolved"));
        }
        // SAFETY: the verbs contract.
        unsafe {
            let (wanted, place) = (call::required(wanted.as_mut())?, (id, public.verbs));
            if wanted.send_cq.is_null() {
                wanted.send_cq =
                    own_cq(place, &mut public.send_cq_channel, &mut public.send_cq, wanted.cap.max_send_wr)?;
            }
            if wanted.recv_cq.is_null() {
                wanted.recv_cq =
                    own_cq(place, &mut public.recv_cq_channel, &mut public.recv_cq, wanted.cap.max_recv_wr)?;
            }
            if wanted.srq.is_null() {
                wanted.srq = public.srq;
            }
        }
        let pd = if pd.is_null() { public.pd } else { pd };
        (public.qp, public.pd) = (created(create(pd))?, pd);
        let states = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
        owner.move_qp(if is_datagram { &states } else { &states[..1] }).inspect_err(|_| {
            // SAFETY: the program has not seen it.
            unsafe { qp::ibv_destroy_qp(replace(&mut owner.public().qp, null_mut())) };
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    wanted: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the verbs contract.
    call::minus_one("rdma_create_qp", || unsafe {
        create_qp(id, pd, wanted, |pd| qp::ibv_create_qp(pd.cast::<Pd>().as_ref(), wanted.as_mut()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp_ex(id: *mut rdma_cm_id, wanted: *mut ibv_qp_init_attr_ex) -> c_int {
    // SAFETY: the verbs contract. The struct begins with the plain one.
    call::minus_one("rdma_create_qp_ex", || unsafe {
        let has_pd = !wanted.is_null() && (*wanted).comp_mask & IBV_QP_INIT_ATTR_PD != 0;
        create_qp(id, if has_pd { (*wanted).pd } else { null_mut() }, wanted.cast(), |pd| {
            ((*wanted).pd, (*wanted).comp_mask) = (pd, (*wanted).comp_mask | IBV_QP_INIT_ATTR_PD);
            wr::create_qp((*id).verbs, wanted)
        })
    })
}

/// Destroying may wait for the program to acknowledge events, so it happens outside the lock.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    call::value_or("rdma_destroy_qp", (), || {
        let (pair, queues, channels) = table::with(|table| {
            super::multicast::detach_all(table.id(id)?);
            let rdma_cm_id { qp, send_cq, recv_cq, send_cq_channel, recv_cq_channel, .. } =
                table.id(id)?.public();
            Ok((take(qp), take_both(send_cq, recv_cq), take_both(send_cq_channel, recv_cq_channel)))
        })?;
        // SAFETY: they were the id's, which has given them up.
        unsafe {
            pair.map(|pair| qp::ibv_destroy_qp(pair));
            queues.into_iter().flatten().for_each(|queue| _ = cq::ibv_destroy_cq(queue));
            channels.into_iter().flatten().for_each(|channel| _ = channel::ibv_destroy_comp_channel(channel));
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    wanted: Option<&mut ibv_srq_init_attr>,
) -> c_int {
    call::minus_one("rdma_create_srq", || {
        table::with(|table| {
            let public = table.id(id)?.public();
            if !public.srq.is_null() {
                return Err(call::invalid("the id has a shared receive queue already"));
            }
            let pd = if pd.is_null() { public.pd } else { pd };
            // SAFETY: the verbs contract.
            (public.srq, public.pd) =
                (created(srq::ibv_create_srq(Some(unsafe { Pd::from_c(pd) }?), wanted))?, pd);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    call::value_or("rdma_destroy_srq", (), || {
        let queue = table::with(|table| Ok(take(&mut table.id(id)?.public().srq)))?;
        // SAFETY: it was the id's, which has given it up.
        queue.map(|queue| unsafe { srq::ibv_destroy_srq(queue) });
        Ok(())
    });
}

fn take<T>(pointer: &mut *mut T) -> Option<*mut T> {
    Some(replace(pointer, null_mut())).filter(|taken| !taken.is_null())
}

/// rsockets give an id the same queue for both directions.
fn take_both<T>(first: &mut *mut T, second: &mut *mut T) -> [Option<*mut T>; 2] {
    let first = take(first);
    [first, take(second).filter(|&second| Some(second) != first)]
}
