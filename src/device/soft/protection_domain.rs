//! Protection domains, regions and address handles.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use super::posting::Destination;
use super::shared::Shared;
use super::{CompletionQueue, QueuePair, SharedReceiveQueue};
use crate::error::{Error, Result};
use crate::memory::{Guard, Region, Window};
use crate::types::{Access, Address, QpConfig, SrqConfig, WindowType};
use crate::wire::ROCE_PORT;

#[derive(Clone)]
pub struct ProtectionDomain {
    device: Arc<Shared>,
    number: u64,
}

impl ProtectionDomain {
    pub(super) fn new(device: Arc<Shared>) -> Self {
        Self { number: device.serial(), device }
    }

    /// # Safety
    /// Until the region is dropped `guard` must live, or else the memory stay mapped, and writable if `access` says so.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        address: u64,
        access: Access,
        guard: Option<&Guard>,
    ) -> Result<MemoryRegion> {
        // SAFETY: dropping the handle takes the region out of the table.
        let region = unsafe { Region::new(start, length, address, self.number, access).guarded_by(guard) };
        let key = self
            .device
            .driver
            .control(|engine| engine.scheduler.resources.regions.insert(region, crate::random::u64))?;
        Ok(MemoryRegion { device: self.device.clone(), key })
    }

    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn reregister(
        &self,
        held: &MemoryRegion,
        start: *mut u8,
        length: usize,
        address: u64,
        access: Access,
        guard: Option<&Guard>,
    ) -> Result<()> {
        if !Arc::ptr_eq(&held.device, &self.device) {
            return Err(Error::invalid("the region belongs to another device"));
        }
        // SAFETY: dropping the handle takes the region out of the table.
        let region = unsafe { Region::new(start, length, address, self.number, access).guarded_by(guard) };
        self.device.driver.control(|engine| engine.scheduler.resources.regions.replace(held.key, region));
        Ok(())
    }

    pub fn create_window(&self, kind: WindowType) -> Result<MemoryRegion> {
        let window = Window::new(kind, self.number);
        let key = self
            .device
            .driver
            .control(|engine| engine.scheduler.resources.regions.insert(window, crate::random::u64))?;
        Ok(MemoryRegion { device: self.device.clone(), key })
    }

    /// Creates a queue pair in Reset.
    pub fn create_qp(
        &self,
        config: &QpConfig,
        send_cq: &CompletionQueue,
        recv_cq: &CompletionQueue,
        srq: Option<&SharedReceiveQueue>,
    ) -> Result<QueuePair> {
        QueuePair::new(self.device.clone(), self.number, config, [send_cq, recv_cq], srq)
    }

    pub fn create_srq(&self, config: &SrqConfig) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::new(self.device.clone(), self.number, config)
    }

    pub fn create_address_handle(&self, address: &Address) -> Result<AddressHandle> {
        let is_group = address.gid.ip().is_multicast();
        let port_follows_qpn = address.udp_port == 0 && !is_group;
        let port = if port_follows_qpn || is_group { ROCE_PORT } else { address.udp_port };
        let (path, control) = (self.device.path(address, port)?, &self.device.control);
        let nearby = control.may_have_shortcut(&path.route).then(|| control.clone());
        let path = if nearby.is_some() { path } else { self.device.await_next_hop(path)? };
        let destination =
            Destination { path, port_follows_qpn, nearby, device: Arc::as_ptr(&self.device).addr() };
        Ok(AddressHandle { destination: Arc::new(destination), _device: self.device.clone() })
    }
}

/// A region or a window.
pub struct MemoryRegion {
    device: Arc<Shared>,
    key: u32,
}

impl MemoryRegion {
    pub fn key(&self) -> u32 {
        self.key
    }

    pub fn has_windows(&self) -> bool {
        self.device.driver.control(|engine| engine.scheduler.resources.regions.has_windows(self.key))
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        self.device.driver.control(|engine| engine.scheduler.resources.regions.remove(self.key));
    }
}

pub struct AddressHandle {
    /// Not a `Box`, whose moves would invalidate the pointer.
    destination: Arc<Destination>,
    _device: Arc<Shared>,
}

impl AddressHandle {
    #[inline]
    pub fn as_ptr(&self) -> *const c_void {
        Arc::as_ptr(&self.destination).cast()
    }
}
