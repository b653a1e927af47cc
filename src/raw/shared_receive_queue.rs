//! Shared receive queues.

use super::backend::{self, dispatch};
use super::nothing_posted;
use crate::error::{PostError, Result};
use crate::fork::Local;
use crate::types::{RecvRequest, SrqConfig};

/// Receives that serve several queue pairs. Clones share it.
#[derive(Clone)]
pub struct SharedReceiveQueue(pub(super) Local<backend::SharedReceiveQueue>);

impl SharedReceiveQueue {
    #[cfg(all(feature = "capi", feature = "verbs"))]
    #[inline]
    pub(crate) fn on_hardware(&self) -> Option<&crate::device::verbs::SharedReceiveQueue> {
        backend::Holds::get(self.0.get().ok()?)
    }

    /// Posts receives in order.
    ///
    /// # Safety
    /// No other thread may be posting to this queue, and each request's list must be readable.
    #[inline]
    pub unsafe fn post_recv(&self, requests: &[RecvRequest]) -> std::result::Result<(), PostError> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            dispatch!(SharedReceiveQueue, self.0.get().map_err(nothing_posted)?, |srq| srq
                .post_recv(requests))
        }
    }

    /// What the device granted.
    pub fn config(&self) -> &SrqConfig {
        dispatch!(SharedReceiveQueue, self.0.peek(), |srq| srq.config())
    }

    /// Asks for one `SRQ_LIMIT` event when fewer than `limit` receives remain. 0 withdraws the request.
    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        super::within("the limit", limit, "shared receive queue's depth", self.config().depth)?;
        dispatch!(SharedReceiveQueue, self.0.get()?, |srq| srq.arm_limit(limit))
    }
}
