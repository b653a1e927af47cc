//! Memory windows.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::ProtectionDomain;
use super::backend::Holds;
use crate::device::soft;
use crate::error::Result;
use crate::fork::Local;
use crate::types::WindowType;

/// A key that requests open onto part of a region and close again, which costs far less than registering.
///
/// It closes when it or its region is dropped.
pub struct MemoryWindow {
    _inner: Local<soft::MemoryRegion>,
    key: AtomicU32,
}

impl ProtectionDomain {
    /// Creates a closed window. Software devices only.
    pub fn create_window(&self, kind: WindowType) -> Result<MemoryWindow> {
        let pd: &soft::ProtectionDomain = self.inner.get()?.in_software("create memory windows")?;
        let inner = pd.create_window(kind)?;
        Ok(MemoryWindow { key: inner.key().into(), _inner: Local::new(inner) })
    }
}

impl MemoryWindow {
    /// The key that [`Self::next_key`] gave last, or the first one.
    pub fn key(&self) -> u32 {
        self.key.load(Relaxed)
    }

    /// A key for the next [`SendRequest::bind`](crate::SendRequest::bind): the low byte counts up, as with
    /// `ibv_inc_rkey`, so that the last one opens nothing.
    pub fn next_key(&self) -> u32 {
        let key = self.key();
        let next = key & !0xff | key.wrapping_add(1) & 0xff;
        self.key.store(next, Relaxed);
        next
    }
}
