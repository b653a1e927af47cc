//! Registered memory, and the two ways to name it: as a local piece, and as a peer sees it.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use super::buffer::Buffer;
use super::domain::{Claims, Domain, Retained};
use crate::error::{Error, Result};
use crate::raw;
use crate::spin::spin;
use crate::types::{Access, Sge};

/// A registered [`Buffer`], whose methods it has too.
///
/// It may be dropped at any time: peers then lose their access, and requests that still name it fail. On a `verbs`
/// device, a buffer that was posted for a receive, or for a READ or atomic of at most 64 bytes, stays shared until
/// that queue is dropped (if there were several, until its whole protection domain is), because some drivers copy
/// short messages while polling.
///
/// No slice of it can be had:
///
/// ```compile_fail,E0596
/// fn fill(region: &mut adverb::Region) {
///     region.get_mut().unwrap().fill(1);
/// }
/// ```
pub struct Region {
    // Dropped before the buffer.
    raw: raw::MemoryRegion,
    buffer: Buffer,
    domain: Arc<Domain>,
    claims: Claims,
}

impl Region {
    pub(super) fn new(domain: &Arc<Domain>, buffer: &Buffer, address: u64, access: Access) -> Result<Self> {
        // SAFETY: the region's share keeps the bytes mapped, and while it lasts no slice of them exists.
        let raw = unsafe { domain.raw.register_owned(buffer.as_ptr(), buffer.size(), address, access) }?;
        Ok(Self { raw, buffer: buffer.clone(), domain: domain.clone(), claims: Claims::default() })
    }

    /// The memory that it registers.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Some of its bytes, for a request. It panics if `range` is out of bounds.
    #[inline]
    #[track_caller]
    pub fn piece(&self, range: impl RangeBounds<usize>) -> Piece<'_> {
        let range = self.buffer.bounds(range);
        // No device takes a message this long, so a longer piece fails as it should.
        let length = range.len().try_into().unwrap_or(u32::MAX);
        Piece { region: self, sge: self.raw.sge(range.start, length) }
    }

    /// What a peer needs to WRITE, READ or use atomics here.
    #[inline]
    pub fn remote(&self) -> Remote {
        Remote { address: self.raw.address(), key: self.raw.rkey() }
    }

    /// Spins until the byte at `offset` is `value`, and drives the device meanwhile. It fails with `ETIMEDOUT`.
    ///
    /// A queue pair's WRITEs land in order, each one's last byte last. So after a wait for that byte, the WRITE and
    /// all before it are there to be read.
    #[track_caller]
    pub fn wait_for_byte(&self, offset: usize, value: u8, timeout: Duration) -> Result<()> {
        self.buffer.bounds(offset..=offset);
        let look = || match self.load_u8(offset) == value {
            true => Ok(Some(())),
            false => self.domain.raw.device().try_progress().map(|()| None),
        };
        let timed_out = "the byte did not arrive in time: check the writer's completion status and address";
        spin(timeout, look)?.ok_or_else(|| Error::new(libc::ETIMEDOUT, timed_out))
    }

    /// The raw region, for its keys.
    pub fn as_raw(&self) -> &raw::MemoryRegion {
        &self.raw
    }

    /// Lets the driver of a queue in `domain` copy into this region, at the address in the request.
    #[inline]
    pub(super) fn claim(&self, domain: &Arc<Domain>, queue: &Arc<Retained>) -> Result<()> {
        if !Arc::ptr_eq(&self.domain, domain) {
            return Err(Error::invalid("the region is in another protection domain than the queue"));
        }
        if self.raw.address() != self.buffer.as_ptr() as u64 {
            return Err(Error::unsupported(
                "on a verbs device, receives and short fetches need a region from `register`, not `register_at`",
            ));
        }
        self.claims.add(queue);
        Ok(())
    }
}

impl Deref for Region {
    type Target = Buffer;

    #[inline]
    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.claims.settle(&self.buffer, &self.domain.retained);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("address", &self.raw.address()).field("size", &self.size()).finish()
    }
}

/// Some bytes of a region, from [`Region::piece`].
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    pub(super) region: &'a Region,
    pub(super) sge: Sge,
}

/// A place in a peer's region. Swap it by any means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Remote {
    /// What the peer calls that byte.
    pub address: u64,
    /// The region's remote key.
    pub key: u32,
}

impl Remote {
    /// Bytes in the portable form.
    pub const LEN: usize = 12;

    /// The place `bytes` further on. The peer checks the bounds.
    #[inline]
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }

    /// The portable form: the address and the key, little-endian.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let packed = (u128::from(self.key) << 64 | u128::from(self.address)).to_le_bytes();
        std::array::from_fn(|index| packed[index])
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Self {
        let [address @ .., a, b, c, d] = *bytes;
        Self { address: u64::from_le_bytes(address), key: u32::from_le_bytes([a, b, c, d]) }
    }
}
