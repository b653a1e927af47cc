//! Registered regions by key. This is the one place where an address from a request or a peer becomes a pointer.

#![allow(unsafe_code)]

use alloc::vec::Vec;
use alloc::{format, vec};
use core::ptr::NonNull;

use super::windows::{self, Window};
use super::{Guard, RegionSpan, SpanMut};
use crate::error::{ENOMEM, Error, Result};
use crate::types::{Access, Binding};

pub const MAX_REGIONS: u32 = 1 << 20;
const WRITING: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);

/// Memory that may be reached, and by whom.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    start: *mut u8,
    length: u64,
    address: u64,
    domain: u64,
    access: Access,
    /// For memory that the program might unmap.
    guard: Option<NonNull<Guard>>,
}

// SAFETY: the pointer is only ever used through spans, which any thread may copy from and to.
unsafe impl Send for Region {}

impl Region {
    /// `length` bytes at `start`, which requests in `domain` call `address`.
    ///
    /// # Safety
    /// While the region is in a table, the bytes must stay mapped, and writable if `access` allows any writing.
    pub unsafe fn new(start: *mut u8, length: usize, address: u64, domain: u64, access: Access) -> Self {
        Self { start, length: length as u64, address, domain, access, guard: None }
    }

    /// The same, but the bytes may be unmapped if `guard` hears of it.
    ///
    /// # Safety
    /// `guard` must live while the region is in a table.
    pub unsafe fn guarded_by(self, guard: Option<&Guard>) -> Self {
        Self { guard: guard.map(NonNull::from), ..self }
    }
}

/// A range that someone asks for, and what they present for it.
#[derive(Clone, Copy, Debug)]
pub struct AccessCheck {
    pub domain: u64,
    /// The queue pair that a peer comes through. Only windows ask.
    pub qpn: u32,
    pub key: u32,
    pub address: u64,
    pub length: u32,
}

/// What a key stands for.
#[derive(Clone, Copy, Debug)]
pub enum Entry {
    Region { region: Region, windows: u32 },
    Window(Window),
}

impl From<Region> for Entry {
    fn from(region: Region) -> Self {
        Self::Region { region, windows: 0 }
    }
}

impl From<Window> for Entry {
    fn from(window: Window) -> Self {
        Self::Window(window)
    }
}

/// The low byte of a window's key is the program's to change, as `ibv_inc_rkey` does.
const TAG_BITS: u32 = 8;

/// Every key is 32 unpredictable bits, drawn until those above its low byte name a free slot. A lookup is therefore
/// one probe, and doubling the table cannot make two keys collide.
pub struct Regions {
    slots: Vec<Option<(u32, Entry)>>,
    count: u32,
}

impl Default for Regions {
    fn default() -> Self {
        Self { slots: vec![None; 16], count: 0 }
    }
}

impl Regions {
    /// Adds a region or a window, and returns its key, which comes from `random`.
    pub fn insert(&mut self, entry: impl Into<Entry>, mut random: impl FnMut() -> u64) -> Result<u32> {
        if self.count == MAX_REGIONS {
            let message =
                format!("this device's max_regions is {MAX_REGIONS}; register fewer, larger regions");
            return Err(Error::new(ENOMEM, message));
        }
        if self.count as usize * 2 >= self.slots.len() {
            self.grow()?;
        }
        loop {
            let key = random() as u32;
            let slot = self.slot(key);
            if key >> TAG_BITS != 0 && self.slots[slot].is_none() {
                (self.slots[slot], self.count) = (Some((key, entry.into())), self.count + 1);
                return Ok(key);
            }
        }
    }

    fn grow(&mut self) -> Result<()> {
        let old_len = self.slots.len();
        self.slots.try_reserve_exact(old_len).map_err(|_| Error::out_of_memory("the table of regions"))?;
        self.slots.resize(2 * old_len, None);
        for slot in 0..old_len {
            if let Some((key, _)) = self.slots[slot] {
                let moved = self.slot(key);
                self.slots.swap(slot, moved);
            }
        }
        Ok(())
    }

    /// Gives another region to a key that is in the table.
    pub fn replace(&mut self, key: u32, new: Region) {
        let slot = self.slot(key);
        if let Some((_, Entry::Region { region, .. })) = &mut self.slots[slot] {
            *region = new;
        }
    }

    /// Removes what [`Self::insert`] gave `key` to.
    pub fn remove(&mut self, key: u32) {
        let slot = self.slot(key);
        let removed = self.slots[slot].take_if(|(held, _)| *held >> TAG_BITS == key >> TAG_BITS);
        self.count -= u32::from(removed.is_some());
        if let Some((_, Entry::Window(window))) = removed {
            self.count_window(&window, -1);
        }
    }

    pub fn has_windows(&self, key: u32) -> bool {
        matches!(self.slots[self.slot(key)], Some((_, Entry::Region { windows: 1.., .. })))
    }

    /// Binds the window that `key` belongs to, for queue pair `qpn` of `domain`, and makes that its key.
    pub fn bind(&mut self, key: u32, to: &Binding, domain: u64, qpn: u32) -> Option<()> {
        let fits = |region: &Region| {
            let end = to.address.checked_sub(region.address).and_then(|offset| offset.checked_add(to.length));
            end.is_some_and(|end| end <= region.length)
                && region.domain == domain
                && region.access.contains(windows::rights_behind(to.access))
        };
        (to.length == 0 || self.region(to.region).is_some_and(fits)).then_some(())?;
        self.change_window(key, |_, window| window.bound_to(to, domain, qpn))
    }

    /// Closes the window of type 2 that has `key`, for this side or for the peer of queue pair `qpn`.
    pub fn invalidate(&mut self, key: u32, domain: u64, qpn: Option<u32>) -> Option<()> {
        self.change_window(key, |held, window| window.invalidated(domain, qpn).filter(|_| held == key))
    }

    fn change_window(&mut self, key: u32, change: impl FnOnce(u32, Window) -> Option<Window>) -> Option<()> {
        let slot = self.slot(key);
        let (held, Entry::Window(before)) = self.slots[slot]? else { return None };
        let after = change(held, before).filter(|_| held >> TAG_BITS == key >> TAG_BITS)?;
        self.slots[slot] = Some((key, after.into()));
        self.count_window(&before, -1);
        self.count_window(&after, 1);
        Some(())
    }

    fn count_window(&mut self, window: &Window, change: i32) {
        let Some(key) = window.region() else { return };
        let slot = self.slot(key);
        if let Some((held, Entry::Region { windows, .. })) = &mut self.slots[slot]
            && *held == key
        {
            *windows = windows.saturating_add_signed(change);
        }
    }

    #[inline]
    fn slot(&self, key: u32) -> usize {
        (key >> TAG_BITS) as usize & (self.slots.len() - 1)
    }

    #[inline(always)]
    fn region(&self, key: u32) -> Option<&Region> {
        match &self.slots[self.slot(key)] {
            Some((held, Entry::Region { region, .. })) if *held == key => Some(region),
            _ => None,
        }
    }

    /// The region behind a window, the range in its terms, and the rights that it must have.
    #[inline(never)]
    fn through_window(&self, reach: AccessCheck, access: Access) -> Option<(&Region, AccessCheck, Access)> {
        let (held, Entry::Window(window)) = self.slots[self.slot(reach.key)].as_ref()? else { return None };
        let reach = window.translate(reach, access).filter(|_| *held == reach.key)?;
        Some((self.region(reach.key)?, reach, windows::rights_behind(access)))
    }

    /// The range, if key, domain and bounds are right and the region has `access`.
    #[inline(always)]
    pub fn readable(&self, reach: AccessCheck, access: Access) -> Option<RegionSpan<'_>> {
        let (region, reach, access) = match self.region(reach.key) {
            Some(region) => (region, reach, access),
            None => self.through_window(reach, access)?,
        };
        let offset = reach.address.checked_sub(region.address)?;
        let inside = offset <= region.length && u64::from(reach.length) <= region.length - offset;
        let allowed = region.domain == reach.domain && region.access.contains(access);
        let start = region.start.wrapping_add(offset as usize);
        // SAFETY: the range is inside a region, which keeps its memory or its guard until `remove` can borrow the table.
        (inside && allowed).then(|| unsafe {
            RegionSpan::new(start, reach.length as usize, region.guard.map(|guard| guard.as_ref()))
        })
    }

    /// Like `readable`, for an `access` that allows writing.
    #[inline(always)]
    pub fn writable(&self, reach: AccessCheck, access: Access) -> Option<SpanMut<'_>> {
        let bytes = self.readable(reach, access).filter(|_| access.intersects(WRITING))?;
        // SAFETY: a region with such a right is writable.
        Some(unsafe { SpanMut::new(bytes) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static BYTES: [u8; 100] = [7; 100];

    fn region() -> Region {
        // SAFETY: a static stays mapped, and no right allows writing.
        unsafe { Region::new(BYTES.as_ptr().cast_mut(), BYTES.len(), 5000, 1, Access::REMOTE_READ) }
    }

    #[test]
    fn key_domain_bounds_and_rights_are_each_checked() {
        let mut regions = Regions::default();
        let key = regions.insert(region(), crate::random::u64).unwrap();
        let whole = AccessCheck { domain: 1, qpn: 0, key, address: 5000, length: 100 };
        assert!(regions.readable(whole, Access::REMOTE_READ).is_some());
        for wrong in [
            AccessCheck { key: key ^ 1 << 31, ..whole },
            AccessCheck { domain: 2, ..whole },
            AccessCheck { address: 4999, length: 1, ..whole },
            AccessCheck { address: 5001, ..whole },
            AccessCheck { address: u64::MAX, length: 5010, ..whole },
            AccessCheck { length: u32::MAX, ..whole },
        ] {
            assert!(regions.readable(wrong, Access::REMOTE_READ).is_none(), "{wrong:?}");
        }
        assert!(regions.writable(whole, Access::REMOTE_WRITE).is_none());
        assert!(regions.writable(whole, Access::REMOTE_READ).is_none());
        regions.remove(key);
        assert!(regions.readable(whole, Access::REMOTE_READ).is_none());
    }

    #[test]
    fn keys_survive_growth_and_use_all_their_bits() {
        let mut regions = Regions::default();
        let keys: Vec<u32> =
            (0..10_000).map(|_| regions.insert(region(), crate::random::u64).unwrap()).collect();
        for &key in &keys {
            assert!(
                regions
                    .readable(
                        AccessCheck { domain: 1, qpn: 0, key, address: 5000, length: 1 },
                        Access::empty()
                    )
                    .is_some()
            );
        }
        for bit in 0..32 {
            assert!(
                (4500..5500).contains(&keys.iter().filter(|&key| key >> bit & 1 == 1).count()),
                "bit {bit}"
            );
        }
    }
}
