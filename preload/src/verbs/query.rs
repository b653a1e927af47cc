//! What the device and its one port say about themselves.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};

use adverb::{DeviceKind, Error, MAX_MULTICAST_GROUPS, Result};

use super::{address, cq, domain, srq};
use crate::abi::*;
use crate::adapter::port::{self, GID_TABLE_LENGTH, Port, VENDOR_ID};
use crate::call;

pub const PORT: u8 = 1;

/// The default partition, with full membership.
pub const PKEY: u16 = 0xffff;

const PART_ID: u32 = 1;

/// The `ibv_mtu` for a number of bytes.
pub fn mtu_code(bytes: u32) -> u32 {
    bytes.clamp(256, 4096).ilog2() - 7
}

pub fn check_port(port: impl Into<u32>) -> Result<()> {
    match port.into() {
        1 => Ok(()),
        port => Err(call::invalid(format!("there is no port {port}; the only port is 1"))),
    }
}

/// Gives `value` to a caller whose version of the struct has `size` bytes.
///
/// # Safety
/// `out` must be null or have room for `size` bytes.
unsafe fn write_sized<T>(out: *mut T, size: usize, value: &T) -> Result<()> {
    let out = call::required(std::ptr::NonNull::new(out))?.cast::<u8>();
    // SAFETY: neither write passes `size`.
    unsafe {
        out.write_bytes(0, size);
        out.copy_from_nonoverlapping(std::ptr::NonNull::from(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

fn device_attributes(port: &Port) -> ibv_device_attr {
    let limits = &port.info.limits;
    let groups = if port.info.kind == DeviceKind::Udp { MAX_MULTICAST_GROUPS } else { 0 };
    ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION")),
        node_guid: port.guid().to_be(),
        sys_image_guid: port.guid().to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !(rustix::param::page_size() as u64 - 1),
        vendor_id: VENDOR_ID,
        vendor_part_id: PART_ID,
        max_qp: limits.max_qps,
        max_qp_wr: limits.max_queue_depth,
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_sge: limits.max_sges,
        max_sge_rd: limits.max_sges,
        max_cq: cq::QUEUES.most,
        max_cqe: limits.max_cq_depth,
        max_mr: limits.max_regions,
        max_mw: limits.max_regions,
        max_pd: domain::DOMAINS.most,
        max_qp_rd_atom: limits.max_read_depth,
        max_res_rd_atom: limits.max_read_depth * limits.max_qps,
        max_qp_init_rd_atom: limits.max_read_depth,
        atomic_cap: IBV_ATOMIC_HCA,
        max_mcast_grp: groups,
        max_mcast_qp_attach: groups.min(1) * limits.max_qps,
        max_total_mcast_qp_attach: groups * limits.max_qps,
        max_ah: address::HANDLES.most,
        max_srq: srq::QUEUES.most,
        max_srq_wr: limits.max_queue_depth,
        max_srq_sge: limits.max_sges,
        max_pkeys: 1,
        // 4.096 µs × 2^12 is 17 ms: an acknowledgement may have to wait for the scheduler.
        local_ca_ack_delay: 12,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
    // SAFETY: the verbs contract. The extended struct begins with this one.
    unsafe { device_ex(context, std::ptr::null(), out.cast(), size_of::<ibv_device_attr>()) }
}

pub unsafe extern "C" fn device_ex(
    _: *mut ibv_context,
    _input: *const u32,
    out: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    call::errno("ibv_query_device", || {
        let orig_attr = device_attributes(&*port::known()?);
        let attributes = ibv_device_attr_ex {
            orig_attr,
            completion_timestamp_mask: u64::MAX,
            // In kHz: timestamps count nanoseconds.
            hca_core_clock: 1_000_000,
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            phys_port_cnt_ex: 1,
            ..Default::default()
        };
        // SAFETY: the verbs contract.
        unsafe { write_sized(out, size, &attributes) }
    })
}

/// Callers of this symbol may have the first version of the struct.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(context: *mut ibv_context, number: u8, out: *mut ibv_port_attr) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { port(context, number, out, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

pub unsafe extern "C" fn port(
    _: *mut ibv_context,
    number: u8,
    out: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    const WIDTH_1X: u8 = 1;
    const SPEED_25_GBIT: u8 = 32;
    const DISABLED: u8 = 3;
    const LINK_UP: u8 = 5;
    call::errno("ibv_query_port", || {
        check_port(number)?;
        let port = port::refresh()?;
        let info = &port.info;
        let attributes = ibv_port_attr {
            state: if port.is_up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            max_mtu: IBV_MTU_4096,
            active_mtu: mtu_code(info.mtu),
            gid_tbl_len: GID_TABLE_LENGTH,
            port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
            max_msg_sz: info.limits.max_message,
            pkey_tbl_len: 1,
            lid: port.lid(),
            max_vl_num: 1,
            // Nominal. UCX ranks its transports by these.
            active_width: WIDTH_1X,
            active_speed: SPEED_25_GBIT,
            phys_state: if port.is_up { LINK_UP } else { DISABLED },
            link_layer: IBV_LINK_LAYER_ETHERNET,
            flags: IBV_QPF_GRH_REQUIRED,
            ..Default::default()
        };
        // SAFETY: the verbs contract.
        unsafe { write_sized(out, size, &attributes) }
    })
}

/// In units of 100 Mbit/s.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_port_speed(
    _: *mut ibv_context,
    port: u32,
    out: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    call::errno("ibv_query_port_speed", || {
        check_port(port).and(call::required(out)).map(|out| _ = out.write(250))
    })
}

/// `None` for an empty entry.
fn gid_entry(port_number: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
    check_port(port_number)?;
    if index >= GID_TABLE_LENGTH {
        return Err(call::invalid(format!("there is no GID index {index}; use 0")));
    }
    Ok(port::known()?.gid(index).map(|address| entry_of(index, address)))
}

fn entry_of(index: u32, address: &port::Address) -> ibv_gid_entry {
    let name = c_text::<{ libc::IFNAMSIZ }>(&address.interface);
    ibv_gid_entry {
        gid: ibv_gid { raw: address.gid.0 },
        gid_index: index,
        port_num: PORT.into(),
        gid_type: IBV_GID_TYPE_ROCE_V2,
        // SAFETY: the name is terminated.
        ndev_ifindex: unsafe { libc::if_nametoindex(name.as_ptr()) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(_: *mut ibv_context, port: u8, index: u32, out: *mut ibv_gid) -> c_int {
    // SAFETY: the verbs contract.
    call::minus_one("ibv_query_gid", || unsafe {
        let entry = gid_entry(port.into(), index)?.unwrap_or_default();
        write_sized(out, size_of::<ibv_gid>(), &entry.gid)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    _: *mut ibv_context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    // SAFETY: the verbs contract.
    call::errno("ibv_query_gid_ex", || unsafe {
        match gid_entry(port, index)? {
            _ if flags != 0 => Err(call::invalid("flags must be 0")),
            Some(entry) => write_sized(out, size, &entry),
            None => Err(Error::new(libc::ENODATA, format!("the GID at index {index} is empty"))),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    _: *mut ibv_context,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let fill = || {
        let port = port::refresh()?;
        let count = port.gids().count();
        if flags != 0 || room < count {
            return Err(call::invalid(format!(
                "flags must be 0, and the table needs room for {count} entries"
            )));
        }
        for (place, (index, address)) in port.gids().enumerate() {
            // SAFETY: the verbs contract, which gives `room` entries of `size` bytes.
            unsafe { write_sized(out.wrapping_byte_add(place * size), size, &entry_of(index, address)) }?;
        }
        Ok(count as isize)
    };
    call::guarded(fill).unwrap_or_else(|error| -call::fail("ibv_query_gid_table", &error) as isize)
}

/// Private to rdma-core, whose `ibv_devinfo` and pyverbs call it.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    _: *mut ibv_context,
    port: u8,
    index: u32,
    out: Option<&mut MaybeUninit<u32>>,
) -> c_int {
    call::minus_one("ibv_query_gid_type", || {
        // 1 is RoCE v2. An empty entry has type 0.
        call::required(out)?.write(gid_entry(port.into(), index)?.is_some().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    _: *mut ibv_context,
    port: u8,
    index: u32,
    out: Option<&mut MaybeUninit<u16>>,
) -> c_int {
    call::minus_one("ibv_query_pkey", || {
        check_port(port)?;
        check_pkey_index(index)?;
        call::required(out)?.write(PKEY.to_be());
        Ok(())
    })
}

pub fn check_pkey_index(index: u32) -> Result<()> {
    if index == 0 { Ok(()) } else { Err(call::invalid(format!("there is no P_Key index {index}; use 0"))) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(_: *mut ibv_context, port: u8, pkey: u16) -> c_int {
    call::minus_one("ibv_get_pkey_index", || match u16::from_be(pkey) {
        PKEY => check_port(port),
        _ => Err(Error::new(libc::ENOENT, "the only P_Key is 0xffff")),
    })
}

/// The clock of completion timestamps.
pub unsafe extern "C" fn clock(_: *mut ibv_context, values: *mut ibv_values_ex) -> c_int {
    call::errno("ibv_query_rt_values_ex", || {
        // SAFETY: the verbs contract.
        let values = call::required(unsafe { values.as_mut() })?;
        values.comp_mask &= IBV_VALUES_MASK_RAW_CLOCK;
        // As from a NIC, the whole count goes into the nanoseconds.
        values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: adverb::clock::now() as _ };
        Ok(())
    })
}
