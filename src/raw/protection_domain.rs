//! Protection domains, with their regions and address handles.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use super::backend::{self, Holds, dispatch};
use super::{Device, QpQueues, QueuePair, SharedReceiveQueue, ring_bytes, within};
use crate::device::soft;
use crate::error::{Error, Result};
use crate::fork::Local;
use crate::memory::{Monitor, Watch, headroom};
use crate::types::{Access, Address, QpConfig, Sge, SrqConfig};

/// A set of regions and the queue pairs that may reach them. Clones share it.
#[derive(Clone)]
pub struct ProtectionDomain {
    pub(super) device: Device,
    pub(super) inner: Local<backend::ProtectionDomain>,
    /// Kept from the first region on, so that registering and deregistering does not start a thread each time.
    pub(super) monitor: Local<Arc<OnceLock<Arc<Monitor>>>>,
}

impl ProtectionDomain {
    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Registers `length` bytes at `start`. A software device touches and pins none of them.
    ///
    /// It fails with `EFAULT` unless all are mapped, and writable if `access` allows any writing.
    ///
    /// # Safety
    /// The memory must stay mapped, and writable if `access` allows any writing, until the region is dropped.
    /// No Rust reference may cover bytes that a request or a peer may be changing.
    pub unsafe fn register(&self, start: *mut u8, length: usize, access: Access) -> Result<MemoryRegion> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.register_at(start, length, start as u64, access) }
    }

    /// Like [`Self::register`], but requests and peers call the first byte `address`.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn register_at(
        &self,
        start: *mut u8,
        length: usize,
        address: u64,
        access: Access,
    ) -> Result<MemoryRegion> {
        check_region(start, length, address, access)?;
        let watch =
            dispatch!(ProtectionDomain, self.inner.get()?, |_| self.watch(start, length, access)?, |_| None);
        // SAFETY: the caller's promise is the same.
        unsafe { self.add_region(start, length, address, access, watch) }
    }

    /// Like [`Self::register_at`], for an arena or buffer that the region keeps alive, and that needs no watching.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub(crate) unsafe fn register_owned(
        &self,
        start: *mut u8,
        length: usize,
        address: u64,
        access: Access,
    ) -> Result<MemoryRegion> {
        check_region(start, length, address, access)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.add_region(start, length, address, access, None) }
    }

    fn watch(&self, start: *mut u8, length: usize, access: Access) -> Result<Option<Watch>> {
        if length == 0 {
            return Ok(None);
        }
        let kept = self.monitor.get()?;
        let monitor = kept.get().cloned().map_or_else(Monitor::shared, Ok)?;
        let range = start.addr()..start.addr() + length;
        kept.get_or_init(|| monitor).watch(range, access.contains(Access::LOCAL_WRITE)).map(Some)
    }

    /// # Safety
    /// As for [`Self::register`].
    unsafe fn add_region(
        &self,
        start: *mut u8,
        length: usize,
        address: u64,
        access: Access,
        watch: Option<Watch>,
    ) -> Result<MemoryRegion> {
        // SAFETY: the caller keeps the memory mapped, and the watch is dropped after the registration.
        let inner: backend::MemoryRegion = unsafe {
            dispatch!(
                ProtectionDomain,
                self.inner.get()?,
                |pd| pd.register(start, length, address, access, watch.as_ref().map(Watch::guard))?.into(),
                |pd| pd.register(start, length, address, access)?.into()
            )
        };
        let (lkey, rkey) = dispatch!(MemoryRegion, &inner, |mr| (mr.key(), mr.key()), |mr| mr.keys());
        Ok(MemoryRegion { address, length, lkey, rkey, inner: Local::new(inner), watch: Local::new(watch) })
    }

    /// Makes `region` what [`Self::register_at`] would give, but keeps its keys. Software devices only.
    ///
    /// The region may come from another domain of the same device. On failure it is unchanged.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn reregister(
        &self,
        region: &mut MemoryRegion,
        start: *mut u8,
        length: usize,
        address: u64,
        access: Access,
    ) -> Result<()> {
        let pd: &soft::ProtectionDomain = self.inner.get()?.in_software("change a region in place")?;
        check_region(start, length, address, access)?;
        let watch = self.watch(start, length, access)?;
        let guard = watch.as_ref().map(Watch::guard);
        // SAFETY: the caller keeps the memory mapped, and the watch is dropped after the registration.
        unsafe { pd.reregister(region.inner.get()?.alike()?, start, length, address, access, guard) }?;
        (region.address, region.length, region.watch) = (address, length, Local::new(watch));
        Ok(())
    }

    /// Creates a queue pair. RC and UC start in Init, so receives can be posted before connecting; UD is ready.
    pub fn create_qp(&self, config: &QpConfig, queues: QpQueues<'_>) -> Result<QueuePair> {
        QueuePair::new(self, config, queues)
    }

    /// Creates a receive queue that several queue pairs can share.
    pub fn create_srq(&self, config: &SrqConfig) -> Result<SharedReceiveQueue> {
        let limits = &self.device.info().limits;
        if config.depth == 0 {
            return Err(Error::invalid("a shared receive queue needs a depth of at least 1"));
        }
        within("the shared receive queue's depth", config.depth, "max_queue_depth", limits.max_queue_depth)?;
        within("max_sges", config.max_sges, "max_sges", limits.max_sges)?;
        headroom::check(ring_bytes(config.depth, config.max_sges * size_of::<Sge>() as u32))?;
        Ok(SharedReceiveQueue(dispatch!(ProtectionDomain, self.inner.get()?, |pd| Local::new(
            pd.create_srq(config)?
        ))))
    }

    /// Finds the way to a peer for UD sends.
    pub fn create_address_handle(&self, address: &Address) -> Result<AddressHandle> {
        headroom::check(0)?;
        Ok(AddressHandle(dispatch!(ProtectionDomain, self.inner.get()?, |pd| Local::new(
            pd.create_address_handle(address)?
        ))))
    }
}

fn check_region(start: *mut u8, length: usize, address: u64, access: Access) -> Result<()> {
    headroom::check(0)?;
    if start.is_null() && length != 0 {
        return Err(Error::invalid("cannot register memory at a null pointer"));
    }
    if start.addr().checked_add(length).is_none() || address.checked_add(length as u64).is_none() {
        return Err(Error::invalid(format!(
            "a region of {length} bytes runs past the end of the address space"
        )));
    }
    if !Access::all().contains(access) {
        return Err(Error::invalid(format!("the access flags {:#x} hold an unknown bit", access.bits())));
    }
    if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
        && !access.contains(Access::LOCAL_WRITE)
    {
        return Err(Error::invalid("a region with REMOTE_WRITE or REMOTE_ATOMIC needs LOCAL_WRITE too"));
    }
    Ok(())
}

/// Registered memory. Once it is dropped, no request or peer touches that memory again.
pub struct MemoryRegion {
    inner: Local<backend::MemoryRegion>,
    watch: Local<Option<Watch>>,
    address: u64,
    length: usize,
    lkey: u32,
    rkey: u32,
}

impl MemoryRegion {
    /// What requests and peers call its first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.length
    }

    /// The key for local scatter/gather entries.
    #[inline]
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// The key to give to peers.
    #[inline]
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// Whether a window is bound to it.
    pub fn has_windows(&self) -> Result<bool> {
        Ok(dispatch!(MemoryRegion, self.inner.get()?, |region| region.has_windows(), |_| false))
    }

    /// The scatter/gather entry for `length` bytes at `offset`. Its bounds are checked when it is used.
    #[inline]
    pub fn sge(&self, offset: usize, length: u32) -> Sge {
        Sge { address: self.address.wrapping_add(offset as u64), length, lkey: self.lkey }
    }
}

/// The way to a peer, for UD sends. On hardware it must outlive the requests that name it.
pub struct AddressHandle(Local<backend::AddressHandle>);

impl AddressHandle {
    /// The value for [`SendRequest::address_handle`](crate::SendRequest::address_handle). Moving the handle keeps it valid.
    #[inline]
    pub fn as_ptr(&self) -> *const c_void {
        dispatch!(AddressHandle, self.0.peek(), |handle| handle.as_ptr())
    }
}
