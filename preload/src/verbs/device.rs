//! Listing, opening and closing the one device.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use adverb::Result;

use super::{cq, cq_ex, post, query, wr};
use crate::abi::*;
use crate::adapter::Adapter;
use crate::context::Context;
use crate::{call, device_node};

const NAME: &str = "adverb0";

#[repr(C)]
struct Listed {
    public: ibv_device,
    /// Providers' own calls, such as `mlx5dv_is_supported`, read libibverbs' private fields here.
    private: [usize; 16],
}

static DEVICE: LazyLock<Listed> = LazyLock::new(|| Listed {
    public: ibv_device {
        node_type: IBV_NODE_CA,
        transport_type: IBV_TRANSPORT_IB,
        name: c_text(NAME),
        dev_name: c_text(device_node::NAME),
        dev_path: c_text(&format!("/sys/class/infiniband_verbs/{}", device_node::NAME)),
        ibdev_path: c_text(&format!("/sys/class/infiniband/{NAME}")),
        ..Default::default()
    },
    private: [0; _],
});

/// The GUID at the last listing.
static GUID: AtomicU64 = AtomicU64::new(0);

#[repr(C)]
struct List {
    devices: [*mut ibv_device; 2],
    /// Listing opens the device, to report a wrong name at once. This saves `ibv_open_device` from doing it again.
    adapter: Arc<Adapter>,
}

fn device() -> *mut ibv_device {
    ptr::from_ref(&*DEVICE).cast_mut().cast()
}

/// What `ibv_open_device` does.
pub fn open_context() -> Result<*mut ibv_context> {
    let ops = ibv_context_ops {
        poll_cq: Some(cq::poll),
        req_notify_cq: Some(cq::request_notification),
        post_send: Some(post::send),
        post_recv: Some(post::recv),
        post_srq_recv: Some(post::srq_recv),
        ..Default::default()
    };
    Context::open(verbs_context {
        query_port: Some(query::port),
        query_device_ex: Some(query::device_ex),
        query_rt_values: Some(query::clock),
        create_cq_ex: Some(cq_ex::create),
        create_qp_ex: Some(wr::create_qp),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device: device(),
            ops,
            num_comp_vectors: cq::VECTORS as c_int,
            // All ones marks a context that has a `verbs_context` in front of it.
            abi_compat: usize::MAX,
            ..Default::default()
        },
        ..Default::default()
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut MaybeUninit<c_int>>) -> *mut List {
    let list = call::pointer("ibv_get_device_list", || {
        let adapter = Adapter::get()?;
        GUID.store(query::guid(adapter.device()?.info()), Ordering::Relaxed);
        Ok(Box::into_raw(Box::new(List { devices: [device(), ptr::null_mut()], adapter })))
    });
    if let Some(count) = count {
        count.write((!list.is_null()).into());
    }
    list
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(list: Option<Box<List>>) {
    call::errno("ibv_free_device_list", || {
        drop(list);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(_: *mut ibv_device) -> *const c_char {
    DEVICE.public.name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_: *mut ibv_device) -> u64 {
    GUID.load(Ordering::Relaxed)
}

/// -1 says that the kernel has no index for it.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(listed: *mut ibv_device) -> *mut ibv_context {
    call::pointer("ibv_open_device", || match listed == device() {
        true => open_context(),
        false => Err(call::invalid("the device does not come from ibv_get_device_list")),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the verbs contract.
    call::minus_one("ibv_close_device", || unsafe { Context::close(context) })
}

/// No page is pinned, so `fork` needs no preparation.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}
