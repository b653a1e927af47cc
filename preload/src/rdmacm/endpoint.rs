//! The short, synchronous way to a connection, made of the other calls.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::abi::*;
use super::binding::{rdma_bind_addr, rdma_resolve_addr, rdma_resolve_route};
use super::id::{Id, Role};
use super::lifecycle::{rdma_create_id, rdma_destroy_id};
use super::queues::{rdma_create_qp, rdma_destroy_qp, rdma_destroy_srq};
use super::{events, table};
use crate::abi::{ibv_pd, ibv_qp_init_attr};
use crate::call;

/// Hands the id out if it is `ready`, and else destroys it and keeps `errno`.
fn conclude(ready: bool, id: *mut rdma_cm_id, out: &mut MaybeUninit<*mut rdma_cm_id>) -> c_int {
    if ready {
        out.write(id);
        return 0;
    }
    let cause = std::io::Error::last_os_error();
    rdma_destroy_ep(id);
    call::minus_one("the endpoint", || Err(call::os("set it up", cause)))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_create_ep(
    out: Option<&mut MaybeUninit<*mut rdma_cm_id>>,
    place: Option<&rdma_addrinfo>,
    pd: *mut ibv_pd,
    mut wanted: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    let (Some(out), Some(place)) = (out, place) else {
        return call::minus_one("rdma_create_ep", || call::required(None));
    };
    let mut id = MaybeUninit::uninit();
    if rdma_create_id(null_mut(), Some(&mut id), null_mut(), place.ai_port_space) != 0 {
        return -1;
    }
    wanted.iter_mut().for_each(|wanted| wanted.qp_type = place.ai_qp_type);
    let remember = |id: &mut Id| {
        id.template = wanted.as_deref().copied();
        id.public().pd = if pd.is_null() { id.public().pd } else { pd };
    };
    // SAFETY: the verbs contract, and success has written the id.
    unsafe {
        let id = id.assume_init();
        let ready = if place.ai_flags & RAI_PASSIVE != 0 {
            rdma_bind_addr(id, place.ai_src_addr) == 0
                && table::with(|table| table.id(id).map(remember)).is_ok()
        } else {
            rdma_resolve_addr(id, place.ai_src_addr, place.ai_dst_addr, 0) == 0
                && rdma_resolve_route(id, 0) == 0
                && wanted.is_none_or(|wanted| rdma_create_qp(id, pd, wanted) == 0)
        };
        conclude(ready, id, out)
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    out: Option<&mut MaybeUninit<*mut rdma_cm_id>>,
) -> c_int {
    const NAME: &str = "rdma_get_request";
    let read = |id: &mut Id| match id {
        Id { role: Role::Listening(_), .. } if id.is_synchronous() => {
            Ok((id.public().channel, id.public().pd, id.template))
        }
        _ => Err(call::invalid("the id must be listening, and have no event channel")),
    };
    let found = call::value_or(NAME, None, || {
        Ok(Some((call::required(out)?, table::with(|table| read(table.id(listener)?))?)))
    });
    let Some((out, (channel, pd, template))) = found else { return -1 };
    // SAFETY: the channel is the listener's, whose only events are requests, each with a new id.
    unsafe {
        let Some(event) = events::take(NAME, channel) else { return -1 };
        let id = (*event).id;
        (*id).event = event;
        conclude(template.is_none_or(|mut wanted| rdma_create_qp(id, pd, &raw mut wanted) == 0), id, out)
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_ep(id: *mut rdma_cm_id) {
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    rdma_destroy_id(id);
}
