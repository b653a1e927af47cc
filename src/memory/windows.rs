//! Memory windows: keys that requests open and close, onto part of a region (InfiniBand, section 10.6.7.2).
//!
//! A window holds no pointer. Each access goes on through its region's key, so it ends with that region.

use super::AccessCheck;
use crate::types::{Access, Binding, WindowType};

const REMOTE: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC);

#[derive(Clone, Copy, Debug)]
pub struct Window {
    kind: WindowType,
    domain: u64,
    /// With the number of the queue pair that bound it.
    bound: Option<(Binding, u32)>,
}

impl Window {
    pub fn new(kind: WindowType, domain: u64) -> Self {
        Self { kind, domain, bound: None }
    }

    /// The key of the region that it is bound to.
    pub fn region(&self) -> Option<u32> {
        self.bound.map(|(binding, _)| binding.region)
    }

    /// The window after a bind by queue pair `qpn` of `domain`, if its type and state allow one.
    pub fn bound_to(self, binding: &Binding, domain: u64, qpn: u32) -> Option<Self> {
        let is_allowed = match self.kind {
            WindowType::One => !binding.zero_based,
            WindowType::Two => self.bound.is_none() && binding.length != 0,
        };
        let bound = (binding.length != 0).then_some((*binding, qpn));
        (is_allowed && domain == self.domain).then_some(Self { bound, ..self })
    }

    /// The window after an invalidation. A peer may ask for one only through the queue pair `qpn` that bound it.
    pub fn invalidated(self, domain: u64, qpn: Option<u32>) -> Option<Self> {
        let is_its_own = self.bound.zip(qpn).is_none_or(|((_, owner), qpn)| owner == qpn);
        (self.kind == WindowType::Two && domain == self.domain && is_its_own)
            .then_some(Self { bound: None, ..self })
    }

    /// What a peer's `reach` means in the region, if the window allows it.
    pub fn translate(&self, reach: AccessCheck, access: Access) -> Option<AccessCheck> {
        let (binding, owner) = self.bound?;
        let offset = reach.address.checked_sub(if binding.zero_based { 0 } else { binding.address })?;
        let is_allowed = REMOTE.intersects(access)
            && binding.access.contains(access)
            && (self.kind == WindowType::One || owner == reach.qpn)
            && reach.domain == self.domain
            && offset.checked_add(reach.length.into())? <= binding.length;
        is_allowed.then(|| AccessCheck {
            key: binding.region,
            address: binding.address.wrapping_add(offset),
            ..reach
        })
    }
}

/// The rights that a region needs for a window onto it to give `access`.
pub fn rights_behind(access: Access) -> Access {
    let writes = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    Access::WINDOW_BIND | if writes { Access::LOCAL_WRITE } else { Access::empty() }
}
