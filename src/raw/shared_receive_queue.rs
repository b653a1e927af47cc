//! Shared receive queues.

use crate::device::soft;
use crate::error::{PostError, Result};
use crate::types::{RecvRequest, SrqConfig};

/// Receives that serve several queue pairs. Clones share it.
#[derive(Clone)]
pub struct SharedReceiveQueue(pub(super) soft::SharedReceiveQueue);

impl SharedReceiveQueue {
    /// Posts receives in order.
    ///
    /// # Safety
    /// No other thread may be posting to this queue, and each request's list must be readable.
    #[inline]
    pub unsafe fn post_recv(&self, requests: &[RecvRequest]) -> std::result::Result<(), PostError> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.post_recv(requests) }
    }

    /// What the device granted.
    pub fn config(&self) -> &SrqConfig {
        self.0.config()
    }

    /// Asks for one `SRQ_LIMIT` event when fewer than `limit` receives remain. 0 withdraws the request.
    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        super::within("the limit", limit, "shared receive queue's depth", self.config().depth)?;
        self.0.arm_limit(limit);
        Ok(())
    }
}
