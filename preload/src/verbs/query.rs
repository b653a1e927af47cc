//! What the device and its one port say about themselves.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};

use adverb::{DeviceInfo, Error, Result};

use crate::abi::*;
use crate::call;
use crate::context::Context;

pub const PORT: u8 = 1;

/// The default partition, with full membership.
pub const PKEY: u16 = 0xffff;

/// A locally administered identifier, so that no program takes us for some vendor's NIC.
const VENDOR_ID: u32 = 0x02_adbe;
const PART_ID: u32 = 1;

/// Command lines written for other devices name GID 0, 1 or 3, so all of those hold our address. The rest are empty.
const GIDS: u32 = 4;
const GID_TABLE_LENGTH: u32 = 8;

/// For things that only memory limits.
const UNLIMITED: u32 = 1 << 24;

/// The node's GUID in network order: the vendor, then the last five bytes of the address.
pub fn guid(info: &DeviceInfo) -> u64 {
    (u64::from(VENDOR_ID) << 40 | u128::from_be_bytes(info.gid.0) as u64 & ((1 << 40) - 1)).to_be()
}

/// The last 16 bits of the address. RoCE has no LIDs, but with these, programs that swap only LIDs can meet.
pub fn lid(info: &DeviceInfo) -> u16 {
    u128::from_be_bytes(info.gid.0) as u16
}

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

/// Whether that entry of the GID table holds our address.
pub fn has_gid(index: u32) -> Result<bool> {
    if index >= GID_TABLE_LENGTH {
        return Err(call::invalid(format!("there is no GID index {index}; use 0")));
    }
    Ok(index < GIDS)
}

/// # Safety
/// The verbs contract.
unsafe fn info<'a>(context: *mut ibv_context) -> Result<&'a DeviceInfo> {
    // SAFETY: the caller's promise is the same.
    Ok(unsafe { Context::from_c(context) }?.device()?.info())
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

fn device_attributes(info: &DeviceInfo) -> ibv_device_attr {
    let limits = &info.limits;
    ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION")),
        node_guid: guid(info),
        sys_image_guid: guid(info),
        max_mr_size: u64::MAX,
        page_size_cap: !(rustix::param::page_size() as u64 - 1),
        vendor_id: VENDOR_ID,
        vendor_part_id: PART_ID,
        max_qp: limits.max_qps,
        max_qp_wr: limits.max_queue_depth,
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN,
        max_sge: limits.max_sges,
        max_sge_rd: limits.max_sges,
        max_cq: UNLIMITED,
        max_cqe: limits.max_cq_depth,
        max_mr: limits.max_regions,
        max_pd: UNLIMITED,
        max_qp_rd_atom: limits.max_read_depth,
        max_res_rd_atom: limits.max_read_depth * limits.max_qps,
        max_qp_init_rd_atom: limits.max_read_depth,
        atomic_cap: IBV_ATOMIC_HCA,
        max_ah: UNLIMITED,
        max_srq: UNLIMITED,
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
    context: *mut ibv_context,
    _input: *const u32,
    out: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    call::errno("ibv_query_device", || {
        // SAFETY: the verbs contract.
        let orig_attr = device_attributes(unsafe { info(context) }?);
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
    context: *mut ibv_context,
    number: u8,
    out: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    const WIDTH_1X: u8 = 1;
    const SPEED_25_GBIT: u8 = 32;
    const LINK_UP: u8 = 5;
    call::errno("ibv_query_port", || {
        check_port(number)?;
        // SAFETY: the verbs contract.
        let info = unsafe { info(context) }?;
        let attributes = ibv_port_attr {
            state: IBV_PORT_ACTIVE,
            max_mtu: IBV_MTU_4096,
            active_mtu: mtu_code(info.mtu),
            gid_tbl_len: GID_TABLE_LENGTH,
            port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
            max_msg_sz: info.limits.max_message,
            pkey_tbl_len: 1,
            lid: lid(info),
            max_vl_num: 1,
            // Nominal. UCX ranks its transports by these.
            active_width: WIDTH_1X,
            active_speed: SPEED_25_GBIT,
            phys_state: LINK_UP,
            link_layer: IBV_LINK_LAYER_ETHERNET,
            flags: IBV_QPF_GRH_REQUIRED,
            ..Default::default()
        };
        // SAFETY: the verbs contract.
        unsafe { write_sized(out, size, &attributes) }
    })
}

/// `None` for an empty entry.
fn gid_entry(info: &DeviceInfo, port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
    check_port(port)?;
    let name = c_text::<{ libc::IFNAMSIZ }>(&info.interface);
    Ok(has_gid(index)?.then(|| ibv_gid_entry {
        gid: ibv_gid { raw: info.gid.0 },
        gid_index: index,
        port_num: port,
        gid_type: IBV_GID_TYPE_ROCE_V2,
        // SAFETY: the name is terminated.
        ndev_ifindex: unsafe { libc::if_nametoindex(name.as_ptr()) },
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    out: *mut ibv_gid,
) -> c_int {
    // SAFETY: the verbs contract.
    call::minus_one("ibv_query_gid", || unsafe {
        let entry = gid_entry(info(context)?, port.into(), index)?.unwrap_or_default();
        write_sized(out, size_of::<ibv_gid>(), &entry.gid)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    // SAFETY: the verbs contract.
    call::errno("ibv_query_gid_ex", || unsafe {
        match gid_entry(info(context)?, port, index)? {
            _ if flags != 0 => Err(call::invalid("flags must be 0")),
            Some(entry) => write_sized(out, size, &entry),
            None => Err(Error::new(libc::ENODATA, format!("the GID at index {index} is empty"))),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let failure = call::errno("ibv_query_gid_table", || {
        if flags != 0 || room < GIDS as usize {
            return Err(call::invalid(format!(
                "flags must be 0, and the table needs room for {GIDS} entries"
            )));
        }
        // SAFETY: the verbs contract, which gives `room` entries of `size` bytes.
        (0..GIDS).try_for_each(|index| unsafe {
            let entry = gid_entry(info(context)?, PORT.into(), index)?.unwrap_or_default();
            write_sized(out.wrapping_byte_add(index as usize * size), size, &entry)
        })
    });
    if failure == 0 { GIDS as isize } else { -failure as isize }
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
        check_port(port)?;
        // 1 is RoCE v2. An empty entry has type 0.
        call::required(out)?.write(has_gid(index)?.into());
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
