//! Protection domains and registered memory.

use std::sync::Arc;

use rdma_sys::*;

use super::device::Device;
use super::handle::{Handle, blame_memlock};
use crate::error::{Error, Result};
use crate::types::{Access, Capabilities};

/// The vendor ID that the kernel's `siw` driver reports.
const SOFT_IWARP: u32 = 0x62_6d74;

/// A protection domain. Clones share it.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<(Handle<ibv_pd>, Device)>);

impl Device {
    pub fn create_pd(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self)
    }
}

impl ProtectionDomain {
    fn new(device: &Device) -> Result<Self> {
        // SAFETY: the device is open, and is kept so.
        let handle = unsafe {
            Handle::new(ibv_alloc_pd(device.as_ptr()), ibv_dealloc_pd, "allocate a protection domain")
        }?;
        Ok(Self(Arc::new((handle, device.clone()))))
    }

    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.0.0.as_ptr()
    }

    pub fn device(&self) -> &Device {
        &self.0.1
    }

    /// `access` without the right to atomics if the device has none, or to windows, since some drivers refuse those bits.
    pub fn supported(&self, access: Access) -> Access {
        let atomics = self.device().info().capabilities.contains(Capabilities::ATOMICS);
        let access = access - Access::WINDOW_BIND;
        if atomics { access } else { access - Access::REMOTE_ATOMIC }
    }

    /// Pins the memory and tells the device of it.
    ///
    /// # Safety
    /// The memory must stay mapped until the region is dropped.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        address: u64,
        access: Access,
    ) -> Result<MemoryRegion> {
        // Drivers refuse an empty region. No key is checked for zero bytes, so none is needed.
        if length == 0 {
            return Ok(MemoryRegion { handle: None, _pd: self.clone() });
        }
        if address != start as u64 && self.device().context.attributes.vendor_id == SOFT_IWARP {
            return Err(Error::unsupported(
                "Soft-iWARP would reach the wrong pages of a region that has another address",
            ));
        }
        let access = self.supported(access);
        // SAFETY: the caller keeps the memory, and the region keeps the domain.
        let handle = unsafe {
            let region = ibv_reg_mr_iova2(self.as_ptr(), start.cast(), length, address, access.bits());
            Handle::new(region, ibv_dereg_mr, format_args!("register {length} bytes"))
        };
        let handle = handle.map_err(|error| match error.errno() {
            libc::EFAULT => {
                error.cure("all of it must be mapped, and writable if the access allows any writing")
            }
            libc::EINVAL if address != start as u64 => {
                error.cure("the address must have the same offset within a page as the memory")
            }
            _ => blame_memlock(error),
        })?;
        Ok(MemoryRegion { handle: Some(handle), _pd: self.clone() })
    }
}

/// Registered memory.
pub struct MemoryRegion {
    handle: Option<Handle<ibv_mr>>,
    _pd: ProtectionDomain,
}

impl MemoryRegion {
    /// The local and the remote key.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: the region is alive, and its keys do not change.
        self.handle
            .as_ref()
            .map_or((0, 0), |handle| unsafe { ((*handle.as_ptr()).lkey, (*handle.as_ptr()).rkey) })
    }
}
