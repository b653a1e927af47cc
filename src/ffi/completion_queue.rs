//! Completion queues.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use super::call::{guard, guard_int, guard_or};
use super::device::adv_device;
use super::growable::{self, growable, known_bits, or_default};
use super::pointers::{array_out, create, destroy, required};
use crate::error::Error;
use crate::raw;
use crate::types::{Completion, CqConfig};

/// In adv_cq_config.flags: give the queue a descriptor to sleep on.
pub const ADV_CQ_EVENTS: u32 = 1;
/// In adv_cq_config.flags: fill in each completion's `timestamp`.
pub const ADV_CQ_TIMESTAMPS: u32 = 2;
/// For adv_arm_cq(): wake only for a failure or a solicited receive.
pub const ADV_ARM_SOLICITED_ONLY: u32 = 1;

/// A completion queue: where requests report their end.
pub struct adv_cq(pub(super) raw::CompletionQueue);

/// What a completion queue is created with.
#[repr(C)]
pub struct adv_cq_config {
    /// sizeof(adv_cq_config).
    pub size: u32,
    /// Completions that it holds. Default 1024.
    pub depth: u32,
    /// ADV_CQ_ bits.
    pub flags: u32,
    /// Must be zero.
    pub reserved: u32,
    /// Any value. It comes back in asynchronous events.
    pub context: u64,
}
growable!(adv_cq_config, context);

/// Creates a completion queue. `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_create_cq(
    device: Option<&adv_device>,
    config: *const adv_cq_config,
    out: Option<&mut MaybeUninit<*mut adv_cq>>,
) -> c_int {
    create(out, || {
        // SAFETY: the caller's struct has the size that it states.
        let given = unsafe { growable::read(config) }?;
        let flags = known_bits(given.flags, ADV_CQ_EVENTS | ADV_CQ_TIMESTAMPS, "adv_cq_config.flags")?;
        known_bits(given.reserved, 0, "adv_cq_config.reserved")?;
        let config = CqConfig {
            depth: or_default(given.depth, CqConfig::default().depth),
            events: flags & ADV_CQ_EVENTS != 0,
            timestamps: flags & ADV_CQ_TIMESTAMPS != 0,
            context: given.context,
        };
        required(device, "device")?.raw.create_cq(&config).map(adv_cq)
    })
}

/// Gives up the handle. The queue ends with the last queue pair that uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_destroy_cq(cq: *mut adv_cq) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(cq) }
}

/// The completions that it holds, which may be more than were asked for.
#[unsafe(no_mangle)]
pub extern "C" fn adv_cq_depth(cq: Option<&adv_cq>) -> u32 {
    guard_or(0, || Ok(required(cq, "cq")?.0.depth()))
}

/// Moves up to `capacity` completions into `completions`, and returns how many. It never blocks.
/// One thread at a time may poll a queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_poll_cq(
    cq: Option<&adv_cq>,
    completions: *mut Completion,
    capacity: usize,
) -> c_int {
    #[cfg(feature = "verbs")]
    // SAFETY: the caller has room for that many.
    if let Some(outcome) = unsafe { super::shortcuts::poll(cq.map(|cq| &cq.0), completions, capacity) } {
        return outcome;
    }
    // SAFETY: the same, and it is the only thread that polls.
    unsafe { poll(cq, completions, capacity) }
}

/// # Safety
/// As for [`adv_poll_cq`].
#[cfg_attr(feature = "verbs", inline(never))]
unsafe fn poll(cq: Option<&adv_cq>, completions: *mut Completion, capacity: usize) -> c_int {
    // SAFETY: the caller's promise.
    guard_int(|| unsafe {
        Ok(required(cq, "cq")?.0.poll_uninit(array_out(completions, capacity, "completions")?)? as c_int)
    })
}

/// Like adv_poll_cq(), but waits for the first completion: it spins for a millisecond, and then sleeps. Returns 0
/// after `timeout_ms`. A negative timeout never passes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_wait_cq(
    cq: Option<&adv_cq>,
    completions: *mut Completion,
    capacity: usize,
    timeout_ms: c_int,
) -> c_int {
    let timeout = timeout_ms.try_into().map_or(Duration::MAX, Duration::from_millis);
    // SAFETY: the caller has room for that many, and is the only thread that polls.
    guard_int(|| unsafe {
        Ok(required(cq, "cq")?.0.wait(array_out(completions, capacity, "completions")?, timeout)? as c_int)
    })
}

/// Asks for one event on adv_cq_event_fd() at the next completion. `flags` is 0 or ADV_ARM_SOLICITED_ONLY.
/// Poll again after arming, since earlier completions raise none.
#[unsafe(no_mangle)]
pub extern "C" fn adv_arm_cq(cq: Option<&adv_cq>, flags: u32) -> c_int {
    guard(|| required(cq, "cq")?.0.arm(known_bits(flags, ADV_ARM_SOLICITED_ONLY, "`flags`")? != 0))
}

/// Returns a descriptor that is readable while an event waits. Do not read or close it. It needs ADV_CQ_EVENTS.
#[unsafe(no_mangle)]
pub extern "C" fn adv_cq_event_fd(cq: Option<&adv_cq>) -> c_int {
    guard_int(|| match required(cq, "cq")?.0.event_fd() {
        Some(fd) => Ok(fd.as_raw_fd()),
        None => Err(Error::invalid("the completion queue has no descriptor; create it with ADV_CQ_EVENTS")),
    })
}

/// Takes one event and returns 1, or returns 0 if there is none. It never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn adv_take_cq_event(cq: Option<&adv_cq>) -> c_int {
    guard_int(|| required(cq, "cq")?.0.take_event().map(c_int::from))
}
