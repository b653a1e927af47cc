//! Joining and leaving multicast groups. A group's GID is its IP address.

use std::ffi::{c_int, c_void};

use adverb::{Gid, Result};
use libc::sockaddr as c_sockaddr;

use super::abi::*;
use super::channel::Notice;
use super::id::{Id, Membership};
use super::{events, sockaddr, table};
use crate::call;
use crate::verbs::address;
use crate::verbs::qp::Qp;

/// What a datagram for a group is addressed to.
const MULTICAST_QPN: u32 = 0xff_ffff;

/// # Safety
/// As for [`sockaddr::read`].
unsafe fn read_group(address: *const c_sockaddr) -> Result<Gid> {
    // SAFETY: the caller's promise is the same.
    match call::required(unsafe { sockaddr::read(address) }?)?.ip().to_canonical() {
        ip if ip.is_multicast() => Ok(ip.into()),
        ip => Err(call::invalid(format!("{ip} is no multicast address"))),
    }
}

fn qp_of<'a>(id: &mut Id) -> Result<Option<&'a Qp>> {
    // SAFETY: the verbs contract: it is null or alive.
    unsafe { Qp::optional(id.public().qp) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_join_multicast_ex(
    id: *mut rdma_cm_id,
    wanted: Option<&rdma_cm_join_mc_attr_ex>,
    context: *mut c_void,
) -> c_int {
    events::complete("rdma_join_multicast", id, |table| {
        let (wanted, joining) = (call::required(wanted)?, table.id(id)?);
        if wanted.comp_mask != RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS
            || wanted.join_flags > RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
        {
            return Err(call::invalid(
                "comp_mask must name the address and the flags, and those a kind of member",
            ));
        }
        if !joining.is_datagram() || joining.public().verbs.is_null() {
            return Err(call::invalid("joining takes an RDMA_PS_UDP id whose address is bound or resolved"));
        }
        // SAFETY: the verbs contract.
        let group = unsafe { read_group(wanted.addr) }?;
        joining.groups.insert(
            group,
            Membership { context, receives: wanted.join_flags == RDMA_MC_JOIN_FLAG_FULLMEMBER },
        );
        table
            .post_notice(Notice { id, kind: RDMA_CM_EVENT_MULTICAST_JOIN, status: 0, group: Some(group) })
            .map(|()| true)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_join_multicast(
    id: *mut rdma_cm_id,
    addr: *const c_sockaddr,
    context: *mut c_void,
) -> c_int {
    let comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    let wanted = rdma_cm_join_mc_attr_ex { comp_mask, join_flags: RDMA_MC_JOIN_FLAG_FULLMEMBER, addr };
    // SAFETY: the contract is the same.
    unsafe { rdma_join_multicast_ex(id, Some(&wanted), context) }
}

/// Fills in the event of a join. As in librdmacm, the id's queue pair is attached when the program takes that.
pub fn finish_join(id: &mut Id, group: Gid, event: &mut rdma_cm_event) {
    let membership = id.groups.get(&group).copied();
    let attach = |qp: Option<&Qp>| {
        qp.filter(|_| membership.is_some_and(|it| it.receives)).map_or(Ok(()), |qp| qp.raw.attach(group))
    };
    if let Err(error) = qp_of(id).and_then(attach) {
        call::explain(&error);
        (event.event, event.status) = (RDMA_CM_EVENT_MULTICAST_ERROR, -error.errno());
    }
    event.param.ud = rdma_ud_param {
        private_data: membership.map_or(std::ptr::null(), |it| it.context),
        private_data_len: 0,
        ah_attr: address::vector(id.ours.endpoint.gid, group, id.ours.traffic_class),
        qp_num: MULTICAST_QPN,
        qkey: RDMA_UDP_QKEY,
    };
}

/// Detaches the id's queue pair from its groups, without which it could not be destroyed.
pub fn detach_all(id: &mut Id) {
    if let Ok(Some(qp)) = qp_of(id) {
        id.groups.keys().for_each(|&group| _ = qp.raw.detach(group));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(id: *mut rdma_cm_id, address: *const c_sockaddr) -> c_int {
    call::minus_one("rdma_leave_multicast", || {
        // SAFETY: the verbs contract.
        let group = unsafe { read_group(address) }?;
        table::with(|table| {
            let leaving = table.id(id)?;
            if leaving.groups.remove(&group).is_none() {
                return Err(adverb::Error::new(
                    libc::EADDRNOTAVAIL,
                    format!("the id has not joined {group}"),
                ));
            }
            // One that only sends was never attached.
            qp_of(leaving)?.inspect(|qp| _ = qp.raw.detach(group));
            Ok(())
        })
    })
}
