//! The helpers that touch no object. They are here for programs whose `dlopen` of libibverbs gave them this library.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::call;

/// Declares functions that name the values of an enum, from `$first` on. The words are rdma-core's, as logs show them.
macro_rules! names {
    ($($function:ident($first:literal, $other:literal): $($name:literal)+;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function(value: c_int) -> *const c_char {
            let place = usize::try_from(value.saturating_sub($first)).unwrap_or(usize::MAX);
            [$($name),+].get(place).copied().unwrap_or($other).as_ptr()
        }
    )*};
}

names! {
    ibv_node_type_str(1, c"unknown"): c"InfiniBand channel adapter" c"InfiniBand switch" c"InfiniBand router"
        c"iWARP NIC" c"usNIC" c"usNIC UDP" c"unspecified";
    ibv_port_state_str(0, c"unknown"): c"no state change (NOP)" c"down" c"init" c"armed" c"active" c"active defer";
    ibv_event_type_str(0, c"unknown"): c"CQ error" c"local work queue catastrophic error"
        c"invalid request local work queue error" c"local access violation work queue error"
        c"communication established" c"send queue drained" c"path migrated" c"path migration request error"
        c"local catastrophic error" c"port active" c"port error" c"LID change" c"P_Key change" c"SM change"
        c"SRQ catastrophic error" c"SRQ limit reached" c"last WQE reached" c"client reregistration"
        c"GID table change" c"WQ fatal";
    ibv_wc_status_str(0, c"unknown"): c"success" c"local length error" c"local QP operation error"
        c"local EE context operation error" c"local protection error" c"Work Request Flushed Error"
        c"memory management operation error" c"bad response error" c"local access error"
        c"remote invalid request error" c"remote access error" c"remote operation error"
        c"transport retry counter exceeded" c"RNR retry counter exceeded" c"local RDD violation error"
        c"remote invalid RD request" c"aborted error" c"invalid EE context number" c"invalid EE context state"
        c"fatal error" c"response timeout error" c"general error" c"TM error" c"TM software rendezvous";
    rdma_event_str(0, c"UNKNOWN EVENT"): c"RDMA_CM_EVENT_ADDR_RESOLVED" c"RDMA_CM_EVENT_ADDR_ERROR"
        c"RDMA_CM_EVENT_ROUTE_RESOLVED" c"RDMA_CM_EVENT_ROUTE_ERROR" c"RDMA_CM_EVENT_CONNECT_REQUEST"
        c"RDMA_CM_EVENT_CONNECT_RESPONSE" c"RDMA_CM_EVENT_CONNECT_ERROR" c"RDMA_CM_EVENT_UNREACHABLE"
        c"RDMA_CM_EVENT_REJECTED" c"RDMA_CM_EVENT_ESTABLISHED" c"RDMA_CM_EVENT_DISCONNECTED"
        c"RDMA_CM_EVENT_DEVICE_REMOVAL" c"RDMA_CM_EVENT_MULTICAST_JOIN" c"RDMA_CM_EVENT_MULTICAST_ERROR"
        c"RDMA_CM_EVENT_ADDR_CHANGE" c"RDMA_CM_EVENT_TIMEWAIT_EXIT";
}

/// For each `enum ibv_rate` from 2 on: its Mbit/s, and its multiple of 2.5 Gbit/s or -1.
#[rustfmt::skip]
const RATES: [(c_int, c_int); 23] = [
    (2500, 1), (10_000, 4), (30_000, 12), (5000, 2), (20_000, 8), (40_000, 16), (60_000, 24), (80_000, 32),
    (120_000, 48), (14_062, -1), (56_250, -1), (112_500, -1), (168_750, -1), (25_781, -1), (103_125, -1),
    (206_250, -1), (309_375, -1), (28_125, 11), (53_125, 20), (425_000, 160), (637_500, 240), (850_000, 320),
    (1_275_000, 480),
];

fn rates() -> impl Iterator<Item = (c_int, (c_int, c_int))> {
    (2..).zip(RATES)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_rate_to_mbps(rate: c_int) -> c_int {
    rates().find(|entry| entry.0 == rate).map_or(-1, |(_, (mbps, _))| mbps)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_rate_to_mult(rate: c_int) -> c_int {
    rates().find(|entry| entry.0 == rate).map_or(-1, |(_, (_, multiple))| multiple)
}

#[unsafe(no_mangle)]
extern "C" fn mbps_to_ibv_rate(wanted: c_int) -> c_int {
    rates().find(|&(_, (mbps, _))| mbps == wanted).map_or(0, |entry| entry.0)
}

#[unsafe(no_mangle)]
extern "C" fn mult_to_ibv_rate(wanted: c_int) -> c_int {
    rates().find(|&(_, (_, multiple))| multiple == wanted && wanted > 0).map_or(0, |entry| entry.0)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Gives the file's text without its line end, and returns the length.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    file: *const c_char,
    out: *mut u8,
    room: usize,
) -> c_int {
    // SAFETY: the verbs contract: both names are terminated, and `out` has `room` bytes.
    call::value_or("ibv_read_sysfs_file", -1, || unsafe {
        let path = [CStr::from_ptr(folder).to_bytes(), CStr::from_ptr(file).to_bytes()].join(&b'/');
        let path = Path::new(OsStr::from_bytes(&path));
        let mut text = std::fs::read(path).map_err(|e| call::os(&format!("read {}", path.display()), e))?;
        text.pop_if(|last| *last == b'\n');
        text.push(0);
        if text.len() > room {
            return Err(call::invalid(format!("{} does not fit in {room} bytes", path.display())));
        }
        out.copy_from(text.as_ptr(), text.len());
        Ok(text.len() as c_int - 1)
    })
}
