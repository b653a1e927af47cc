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
    "enhanced connection establishment": ibv_query_ece ibv_set_ece -> c_int = libc::EOPNOTSUPP;
    "looking up MAC addresses": ibv_resolve_eth_l2_from_gid -> c_int = -libc::EOPNOTSUPP;
    "dma-buf memory": ibv_reg_dmabuf_mr -> *mut c_void = null_mut();
    "dma-buf memory": ibv_dm_export_dmabuf_fd ibv_export_buf_dmabuf_fd -> c_int = -1;
    "sharing objects between processes":
        ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm -> *mut c_void = null_mut();
    "sharing objects between processes": ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm -> () = ();
    "DMA handles": ibv_alloc_dmah -> *mut c_void = null_mut();
    "DMA handles": ibv_dealloc_dmah -> c_int = libc::EOPNOTSUPP;
    "a provider's own buffers": ibv_alloc_buf ibv_reg_buf_mr -> *mut c_void = null_mut();
    "a provider's own buffers": ibv_free_buf -> () = ();
    "completion counters": ibv_create_comp_cntr -> *mut c_void = null_mut();
    "completion counters": _ibv_query_comp_cntr_caps ibv_destroy_comp_cntr ibv_qp_attach_comp_cntr ibv_set_comp_cntr
        ibv_inc_comp_cntr ibv_read_comp_cntr ibv_set_err_comp_cntr ibv_inc_err_comp_cntr ibv_read_err_comp_cntr
        -> c_int = libc::EOPNOTSUPP;
}
