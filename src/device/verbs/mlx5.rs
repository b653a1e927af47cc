//! Creating queue pairs on ConnectX NICs without "scatter to CQE".
//!
//! By default the NIC puts a message of up to 64 bytes into the completion, and the provider copies it to the request's
//! address while polling, with no key to check or translate it. That address is no pointer in a region that has
//! another address, and may be unmapped by then in any region.

use std::ffi::{CStr, c_void};
use std::mem::{transmute, zeroed};

use rdma_sys::*;

/// `struct mlx5dv_qp_init_attr` of infiniband/mlx5dv.h.
#[repr(C)]
struct Extras {
    mask: u64,
    create_flags: u32,
    unused: [u64; 3],
}

const MASK_CREATE_FLAGS: u64 = 1;
const DISABLE_SCATTER_TO_CQE: u32 = 1 << 3;

type IsSupported = unsafe extern "C" fn(*mut ibv_device) -> bool;
type CreateQp = unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut Extras) -> *mut ibv_qp;

/// `ibv_create_qp`, for any device.
///
/// # Safety
/// As for that call.
pub unsafe fn create_qp(pd: *mut ibv_pd, wish: &mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the caller's promise. The functions have the types in the header, and the structs are plain data.
    unsafe {
        let context = (*pd).context;
        let ours = |&[is_supported, _]: &[_; 2]| {
            transmute::<*mut c_void, IsSupported>(is_supported)((*context).device)
        };
        let Some([_, create]) = find([c"mlx5dv_is_supported", c"mlx5dv_create_qp"]).filter(ours) else {
            return ibv_create_qp(pd, wish);
        };
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *wish;
        let comp_mask = ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0;
        let mut extended = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask,
            pd,
            ..zeroed()
        };
        let mut extras =
            Extras { mask: MASK_CREATE_FLAGS, create_flags: DISABLE_SCATTER_TO_CQE, unused: [0; 3] };
        let qp = transmute::<*mut c_void, CreateQp>(create)(context, &mut extended, &mut extras);
        wish.cap = extended.cap;
        qp
    }
}

/// Functions of the provider, if libibverbs has loaded it. Linking with it would make every host need it.
fn find(names: [&CStr; 2]) -> Option<[*mut c_void; 2]> {
    // SAFETY: nothing is loaded here, and libibverbs never unloads a provider.
    unsafe {
        let library = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        let found = names.map(|name| libc::dlsym(library, name.as_ptr()));
        libc::dlclose(library);
        found.iter().all(|function| !function.is_null()).then_some(found)
    }
}
