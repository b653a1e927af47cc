//! Counters. C reads them by name, so that more can be added.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;

use super::call::{guard, guard_or, static_name};
use super::device::adv_device;
use super::pointers::{required, text};
use super::queue_pair::adv_qp;
use crate::error::{Error, Result};
use crate::types::Counters;

/// The name of counter number `index`, such as "retransmissions", as a constant string. NULL past the last one.
#[unsafe(no_mangle)]
pub extern "C" fn adv_counter_name(index: usize) -> *const c_char {
    guard_or(ptr::null(), || {
        Ok(Counters::default().iter().nth(index).map_or(ptr::null(), |(name, _)| static_name(name)))
    })
}

/// Reads the named total for the device and all its queue pairs, past and present. An unknown name is -ENOENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_device_counter(
    device: Option<&adv_device>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    // SAFETY: the caller passes a C string or NULL.
    guard(|| unsafe { pick(&required(device, "device")?.raw.counters()?, name, value) })
}

/// Like adv_query_device_counter(), for one queue pair.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_qp_counter(
    qp: Option<&adv_qp>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    // SAFETY: the caller passes a C string or NULL.
    guard(|| unsafe { pick(&required(qp, "qp")?.0.counters()?, name, value) })
}

/// # Safety
/// `name` must be NULL or a C string.
unsafe fn pick(counters: &Counters, name: *const c_char, value: Option<&mut MaybeUninit<u64>>) -> Result<()> {
    // SAFETY: the caller's promise is the same.
    let wanted = required(unsafe { text(name, "name") }?, "name")?;
    let Some((_, total)) = counters.iter().find(|&(name, _)| name == wanted) else {
        return Err(Error::new(
            libc::ENOENT,
            format!("there is no counter {wanted:?}; adv_counter_name() lists them"),
        ));
    };
    required(value, "value")?.write(total);
    Ok(())
}
