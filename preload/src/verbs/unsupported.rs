//! Calls that fail with `EOPNOTSUPP`. They are here because the real ones would crash on our objects.
//!
//! Each ignores its arguments, which the C calling convention allows.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use crate::call;

macro_rules! unsupported {
    ($($feature:literal: $($name:ident)+ -> $type:ty = $failure:expr;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            call::fail(stringify!($name), &call::unsupported($feature));
            $failure
        }
    )+)*};
}

unsupported! {
    "multicast": ibv_attach_mcast ibv_detach_mcast -> c_int = libc::EOPNOTSUPP;
    "enhanced connection establishment": ibv_query_ece ibv_set_ece -> c_int = libc::EOPNOTSUPP;
    "looking up MAC addresses": ibv_resolve_eth_l2_from_gid -> c_int = -libc::EOPNOTSUPP;
    "dma-buf memory": ibv_reg_dmabuf_mr -> *mut c_void = null_mut();
    "sharing objects between processes":
        ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm -> *mut c_void = null_mut();
    "sharing objects between processes": ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm -> () = ();
    "this call of later rdma-core releases":
        ibv_reg_mr_ex ibv_alloc_dmah ibv_alloc_buf ibv_reg_buf_mr -> *mut c_void = null_mut();
    "this call of later rdma-core releases": ibv_query_port_speed -> c_int = libc::EOPNOTSUPP;
}
