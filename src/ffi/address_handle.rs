//! Address handles, for UD sends.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use super::call::{guard, guard_or};
use super::device::adv_pd;
use super::growable::{self, byte, growable, or_default};
use super::pointers::{destroy, give, required};
use crate::fork::PerProcess;
use crate::raw;
use crate::types::{Address, Endpoint};

/// The way to a peer's device, for UD sends. It goes straight into adv_send_request.address_handle.
pub struct adv_address_handle;

/// Requests are passed through unconverted, so the handle that C holds is the pointer that a request needs. This
/// leads from it back to its owner, which is a handle of the usual kind.
static OWNERS: PerProcess<Mutex<BTreeMap<usize, Owner>>> = PerProcess::new();

struct Owner(*mut raw::AddressHandle);

// SAFETY: it is the only pointer to a raw handle, and those are `Send`.
unsafe impl Send for Owner {}

/// What an address handle is created with.
#[repr(C)]
pub struct adv_address_config {
    /// sizeof(adv_address_config).
    pub size: u32,
    /// The IP traffic class (DSCP * 4). By default the device's; ADV_ZERO for 0.
    pub traffic_class: u32,
}
growable!(adv_address_config, traffic_class);

/// Finds the way to a peer's device from the `gid`, `udp_port` and `lid` of `peer`. `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_create_address_handle(
    pd: Option<&adv_pd>,
    peer: Option<&Endpoint>,
    config: *const adv_address_config,
    out: Option<&mut MaybeUninit<*mut adv_address_handle>>,
) -> c_int {
    guard(|| {
        let out = required(out, "out")?.write(ptr::null_mut());
        // SAFETY: the caller's struct has the size that it states.
        let class = unsafe { growable::read(config) }?.traffic_class;
        let traffic_class =
            (class != 0).then(|| byte(or_default(class, 0_u32), "traffic_class")).transpose()?;
        let address = Address { traffic_class, ..required(peer, "peer")?.into() };
        let handle = required(pd, "pd")?.0.create_address_handle(&address)?;
        *out = handle.as_ptr().cast_mut().cast();
        OWNERS.get().lock().unwrap_or_else(PoisonError::into_inner).insert(out.addr(), Owner(give(handle)));
        Ok(())
    })
}

/// Destroys an address handle. The requests that name it must have completed.
#[unsafe(no_mangle)]
pub extern "C" fn adv_destroy_address_handle(handle: *mut adv_address_handle) {
    let owner = guard_or(None, || {
        Ok(OWNERS.get().lock().unwrap_or_else(PoisonError::into_inner).remove(&handle.addr()))
    });
    if let Some(Owner(owner)) = owner {
        // SAFETY: it came from `give`, and the table has just lost the only copy.
        unsafe { destroy(owner) }
    }
}
