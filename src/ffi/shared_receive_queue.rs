//! Shared receive queues.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use super::call::guard;
use super::device::adv_pd;
use super::growable::{self, growable, known_bits, or_default};
use super::pointers::{create, destroy, required};
use crate::raw;
use crate::types::SrqConfig;

/// A shared receive queue: receives that serve several queue pairs.
pub struct adv_srq(pub(super) raw::SharedReceiveQueue);

/// What a shared receive queue is created with.
#[repr(C)]
pub struct adv_srq_config {
    /// sizeof(adv_srq_config).
    pub size: u32,
    /// Receives that it holds. Default 512.
    pub depth: u32,
    /// Entries in a receive's list. Default 1.
    pub max_sges: u32,
    /// Must be zero.
    pub reserved: u32,
    /// Any value. It comes back in asynchronous events.
    pub context: u64,
}
growable!(adv_srq_config, context);

/// Creates a shared receive queue, to be named in adv_qp_config.srq. `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_create_srq(
    pd: Option<&adv_pd>,
    config: *const adv_srq_config,
    out: Option<&mut MaybeUninit<*mut adv_srq>>,
) -> c_int {
    create(out, || {
        // SAFETY: the caller's struct has the size that it states.
        let (given, default) = (unsafe { growable::read(config) }?, SrqConfig::default());
        known_bits(given.reserved, 0, "adv_srq_config.reserved")?;
        let config = SrqConfig {
            depth: or_default(given.depth, default.depth),
            max_sges: or_default(given.max_sges, default.max_sges),
            context: given.context,
        };
        required(pd, "pd")?.0.create_srq(&config).map(adv_srq)
    })
}

/// Gives up the handle. The queue ends with the last queue pair that uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_destroy_srq(srq: *mut adv_srq) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(srq) }
}

/// Fills `config`, whose `size` must be set, with what the device granted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_srq_config(srq: Option<&adv_srq>, config: *mut adv_srq_config) -> c_int {
    guard(|| {
        let &SrqConfig { depth, max_sges, context } = required(srq, "srq")?.0.config();
        // SAFETY: the caller's struct has the size that it states.
        unsafe {
            growable::write(
                config,
                "config",
                adv_srq_config { size: 0, depth, max_sges, reserved: 0, context },
            )
        }
    })
}

/// Asks for one ADV_EVENT_SRQ_LIMIT when fewer than `limit` receives remain. 0 withdraws the request.
#[unsafe(no_mangle)]
pub extern "C" fn adv_arm_srq(srq: Option<&adv_srq>, limit: u32) -> c_int {
    guard(|| required(srq, "srq")?.0.arm_limit(limit))
}
