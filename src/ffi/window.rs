//! Memory windows.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use super::call::guard;
use super::device::adv_pd;
use super::memory::adv_region;
use super::pointers::{create, destroy, required};
use crate::error::Error;
use crate::raw;
use crate::types::{Access, Binding, SendRequest, WindowType};

/// A key that requests open onto part of a region and close again, which costs far less than registering.
pub struct adv_window(raw::MemoryWindow);

/// Creates a closed window, on a device with ADV_CAP_WINDOWS. Of `kind` 1, any queue pair of `pd` reaches it, and
/// binding it again moves it. Of `kind` 2, only the one that bound it does, until it is invalidated.
#[unsafe(no_mangle)]
pub extern "C" fn adv_create_window(
    pd: Option<&adv_pd>,
    kind: u32,
    out: Option<&mut MaybeUninit<*mut adv_window>>,
) -> c_int {
    create(out, || {
        let pd = required(pd, "pd")?;
        let known = [WindowType::One, WindowType::Two].into_iter().find(|&known| known as u32 == kind);
        let kind = known.ok_or_else(|| Error::invalid(format!("a window's kind is 1 or 2, not {kind}")))?;
        pd.0.create_window(kind).map(adv_window)
    })
}

/// Closes and destroys a window. Deregistering its region closes it too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_destroy_window(window: *mut adv_window) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(window) }
}

/// Fills in the unsignalled request that opens `window` onto `length` bytes at `offset` of `region`, with the
/// ADV_ACCESS_REMOTE_ bits in `access`. Give the peer its `remote_address` and its `remote_key`, which is new each time.
#[unsafe(no_mangle)]
pub extern "C" fn adv_bind_request(
    window: Option<&adv_window>,
    region: Option<&adv_region>,
    offset: usize,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<SendRequest>>,
) -> c_int {
    guard(|| {
        let (window, region, out) =
            (required(window, "window")?, &required(region, "region")?.raw, required(out, "out")?);
        let access = Access::from_bits(access)
            .ok_or_else(|| Error::invalid(format!("the access flags {access:#x} hold an unknown bit")))?;
        let address = region.address().wrapping_add(offset as u64);
        let to = Binding { region: region.lkey(), address, length: length as u64, access, zero_based: false };
        out.write(SendRequest::bind(0, window.0.next_key(), &to));
        Ok(())
    })
}
