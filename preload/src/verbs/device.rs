//! Listing, opening and closing the one device.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use adverb::Result;

use super::{cq, cq_ex, post, query, window, wr};
use crate::abi::*;
use crate::adapter::{self, port};
use crate::context::Context;
use crate::{call, sysfs};

#[repr(C)]
struct Listed {
    public: ibv_device,
    /// Providers' own calls, such as `mlx5dv_is_supported`, read libibverbs' private fields here.
    private: [usize; 16],
}

static DEVICE: OnceLock<Listed> = OnceLock::new();

#[repr(C)]
struct List {
    devices: [*mut ibv_device; 2],
    /// This saves `ibv_open_device` from opening the device again.
    _adapter: adapter::Use,
}

fn device() -> Result<*mut ibv_device> {
    let name = port::device_name()?;
    let listed = DEVICE.get_or_init(|| Listed {
        public: ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: c_text(&name),
            dev_name: c_text(sysfs::UVERBS),
            dev_path: c_text(&format!("{}/{}", sysfs::VERBS_CLASS, sysfs::UVERBS)),
            ibdev_path: c_text(&format!("{}/{name}", sysfs::CLASS)),
            ..Default::default()
        },
        private: [0; _],
    });
    Ok(ptr::from_ref(listed).cast_mut().cast())
}

/// What `ibv_open_device` does.
pub fn open_context() -> Result<*mut ibv_context> {
    let ops = ibv_context_ops {
        alloc_mw: Some(window::create),
        bind_mw: Some(window::bind),
        dealloc_mw: Some(window::destroy),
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
            device: device()?,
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
        let devices = [device().inspect_err(|error| call::say(error))?, ptr::null_mut()];
        Ok(Box::into_raw(Box::new(List { devices, _adapter: adapter::Use::new()? })))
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
extern "C" fn ibv_get_device_name(device: Option<&ibv_device>) -> *const c_char {
    device.map_or(ptr::null(), |device| device.name.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_: *mut ibv_device) -> u64 {
    call::value_or("ibv_get_device_guid", 0, || Ok(port::known()?.guid().to_be()))
}

/// -1 says that the kernel has no index for it.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(listed: *mut ibv_device) -> *mut ibv_context {
    call::pointer("ibv_open_device", || match listed == device()? {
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
