//! Address handles.

use std::fmt;
use std::sync::Arc;

use super::domain::Domain;
use crate::raw;

/// The way to a peer's device, for [`Request::to`](crate::Request::to).
pub struct AddressHandle {
    pub(super) raw: raw::AddressHandle,
    pub(super) domain: Arc<Domain>,
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AddressHandle").finish_non_exhaustive()
    }
}
