//! Arenas and registered regions.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use super::call::{guard_int, guard_or};
use super::device::adv_pd;
use super::pointers::{create, destroy, required};
use crate::error::Error;
use crate::memory::Arena;
use crate::raw;
use crate::types::{Access, Sge};

/// For adv_create_arena(): leave the choice of NUMA node to the kernel.
pub const ADV_ANY_NODE: c_int = -1;

/// Zeroed memory on the largest pages that the host gives.
pub struct adv_arena(Arc<Arena>);

/// Registered memory.
pub struct adv_region {
    pub(super) raw: raw::MemoryRegion,
    /// Dropped after the registration.
    _arena: Option<Arc<Arena>>,
}

/// Maps `size` zeroed bytes, aligned to 2 MiB, on hugetlb pages, else transparent hugepages, else plain ones. They
/// come from `numa_node` while it has any, or with ADV_ANY_NODE from wherever they are first touched.
#[unsafe(no_mangle)]
pub extern "C" fn adv_create_arena(
    size: usize,
    numa_node: c_int,
    out: Option<&mut MaybeUninit<*mut adv_arena>>,
) -> c_int {
    create(out, || {
        let arena = match u32::try_from(numa_node) {
            Ok(node) => Arena::on_node(size, node)?,
            Err(_) if numa_node == ADV_ANY_NODE => Arena::new(size)?,
            Err(_) => {
                return Err(Error::invalid(format!(
                    "there is no NUMA node {numa_node}; pass ADV_ANY_NODE for any"
                )));
            }
        };
        Ok(adv_arena(Arc::new(arena)))
    })
}

/// Gives up the handle. The memory is unmapped once the regions from adv_register_arena() are deregistered too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_destroy_arena(arena: *mut adv_arena) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(arena) }
}

/// The arena's first byte.
#[unsafe(no_mangle)]
pub extern "C" fn adv_arena_data(arena: Option<&adv_arena>) -> *mut c_void {
    guard_or(ptr::null_mut(), || Ok(required(arena, "arena")?.0.as_ptr().cast()))
}

/// The size that the arena was created with.
#[unsafe(no_mangle)]
pub extern "C" fn adv_arena_size(arena: Option<&adv_arena>) -> usize {
    guard_or(0, || Ok(required(arena, "arena")?.0.size()))
}

/// Returns the pages that the arena got: one of ADV_PAGES_.
#[unsafe(no_mangle)]
pub extern "C" fn adv_arena_pages(arena: Option<&adv_arena>) -> c_int {
    guard_int(|| Ok(required(arena, "arena")?.0.pages() as c_int))
}

/// Registers a whole arena with the ADV_ACCESS_ bits in `access`. The region keeps the arena's memory mapped.
#[unsafe(no_mangle)]
pub extern "C" fn adv_register_arena(
    pd: Option<&adv_pd>,
    arena: Option<&adv_arena>,
    access: u32,
    out: Option<&mut MaybeUninit<*mut adv_region>>,
) -> c_int {
    create(out, || {
        let (pd, arena) = (required(pd, "pd")?, &required(arena, "arena")?.0);
        // SAFETY: an arena is writable, Rust never borrows it, and the region keeps it mapped.
        let raw = unsafe {
            pd.0.register_owned(
                arena.as_ptr(),
                arena.size(),
                arena.as_ptr() as u64,
                Access::from_bits_retain(access),
            )
        }?;
        Ok(adv_region { raw, _arena: Some(arena.clone()) })
    })
}

/// Registers `size` bytes of the caller's with the ADV_ACCESS_ bits in `access`; local reading is always allowed.
/// It fails with -EFAULT unless they are mapped, and writable if any writing is allowed. Requests for a part that is
/// unmapped later fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_register(
    pd: Option<&adv_pd>,
    start: *mut c_void,
    size: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut adv_region>>,
) -> c_int {
    // SAFETY: the caller's promise is the same.
    unsafe { adv_register_at(pd, start, size, start as u64, access, out) }
}

/// Like adv_register(), but requests and peers call the first byte `address`. With 0 they use plain offsets.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_register_at(
    pd: Option<&adv_pd>,
    start: *mut c_void,
    size: usize,
    address: u64,
    access: u32,
    out: Option<&mut MaybeUninit<*mut adv_region>>,
) -> c_int {
    create(out, || {
        let (pd, access) = (required(pd, "pd")?, Access::from_bits_retain(access));
        // SAFETY: the caller keeps the memory mapped until it deregisters.
        let raw = unsafe { pd.0.register_at(start.cast(), size, address, access) }?;
        Ok(adv_region { raw, _arena: None })
    })
}

/// Ends a registration. Once it returns no peer touches that memory, and requests that still name it fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_deregister(region: *mut adv_region) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(region) }
}

/// What requests and peers call the region's first byte.
#[unsafe(no_mangle)]
pub extern "C" fn adv_region_address(region: Option<&adv_region>) -> u64 {
    guard_or(0, || Ok(required(region, "region")?.raw.address()))
}

/// The region's length in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn adv_region_size(region: Option<&adv_region>) -> usize {
    guard_or(0, || Ok(required(region, "region")?.raw.size()))
}

/// The key for local scatter/gather entries.
#[unsafe(no_mangle)]
pub extern "C" fn adv_region_lkey(region: Option<&adv_region>) -> u32 {
    guard_or(0, || Ok(required(region, "region")?.raw.lkey()))
}

/// The key to give to peers.
#[unsafe(no_mangle)]
pub extern "C" fn adv_region_rkey(region: Option<&adv_region>) -> u32 {
    guard_or(0, || Ok(required(region, "region")?.raw.rkey()))
}

/// The scatter/gather entry for `length` bytes at `offset`. Its bounds are checked when it is used.
#[unsafe(no_mangle)]
pub extern "C" fn adv_region_sge(region: Option<&adv_region>, offset: usize, length: u32) -> Sge {
    // An empty entry would pass for a message of no bytes. This one fails its request.
    let nowhere = Sge { length, ..Sge::default() };
    guard_or(nowhere, || Ok(required(region, "region")?.raw.sge(offset, length)))
}
