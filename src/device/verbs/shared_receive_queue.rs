//! Shared receive queues.

use std::sync::Arc;

use rdma_sys::*;

use super::handle::{Handle, UserContext, blame_memlock, check};
use super::post::Receiver;
use super::protection_domain::ProtectionDomain;
use crate::error::{Error, PostError, Result};
use crate::types::{Capabilities, RecvRequest, SrqConfig};

/// A shared receive queue. Clones share it.
#[derive(Clone)]
pub struct SharedReceiveQueue(Arc<Queue>);

struct Queue {
    handle: Handle<ibv_srq>,
    receiver: Receiver<ibv_srq>,
    config: SrqConfig,
    _context: UserContext,
    pd: ProtectionDomain,
}

impl ProtectionDomain {
    pub fn create_srq(&self, config: &SrqConfig) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::new(self, config)
    }
}

impl SharedReceiveQueue {
    fn new(pd: &ProtectionDomain, config: &SrqConfig) -> Result<Self> {
        let device = pd.device();
        if !device.info().capabilities.contains(Capabilities::SRQ) {
            return Err(Error::unsupported(format!("{} has no shared receive queues", device.info().name)));
        }
        let context = UserContext::new(config.context);
        let attr = ibv_srq_attr { max_wr: config.depth, max_sge: config.max_sges.max(1), srq_limit: 0 };
        let mut wish = ibv_srq_init_attr { srq_context: context.as_ptr(), attr };
        // SAFETY: the domain is alive, and the queue is destroyed before it and before its context.
        let (handle, post) = unsafe {
            let srq = ibv_create_srq(pd.as_ptr(), &mut wish);
            (
                Handle::new(srq, ibv_destroy_srq, "create a shared receive queue"),
                (*device.as_ptr()).ops.post_srq_recv,
            )
        };
        let limits = &device.context.attributes;
        let handle = handle.map_err(|error| match error.errno() {
            libc::EINVAL => error.cure(format_args!(
                "this device allows one a depth of {} and {} SGEs",
                limits.max_srq_wr, limits.max_srq_sge
            )),
            _ => blame_memlock(error),
        })?;
        let config = SrqConfig { depth: wish.attr.max_wr, max_sges: wish.attr.max_sge, ..*config };
        let receiver = Receiver::new(post, config.max_sges, device.port.fabric);
        Ok(Self(Arc::new(Queue { handle, receiver, config, _context: context, pd: pd.clone() })))
    }

    pub fn as_ptr(&self) -> *mut ibv_srq {
        self.0.handle.as_ptr()
    }

    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// # Safety
    /// Each request's list must be readable.
    #[inline]
    pub unsafe fn post_recv(&self, requests: &[RecvRequest]) -> std::result::Result<(), PostError> {
        // SAFETY: the queue is alive, and the caller vouches for the lists.
        unsafe { super::post::post(&self.0.receiver, self.0.handle.as_ptr(), requests) }
    }

    /// # Safety
    /// As for [`Self::post_recv`].
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub unsafe fn try_post_recv(
        &self,
        request: &RecvRequest,
    ) -> Option<std::result::Result<(), super::Declined>> {
        // SAFETY: the queue is alive, and the caller vouches for the rest.
        unsafe { super::post::try_post(&self.0.receiver, || self.0.handle.as_ptr(), request) }
    }

    pub fn config(&self) -> &SrqConfig {
        &self.0.config
    }

    pub fn arm_limit(&self, srq_limit: u32) -> Result<()> {
        let mut attr = ibv_srq_attr { max_wr: 0, max_sge: 0, srq_limit };
        // SAFETY: the queue is alive.
        let code =
            unsafe { ibv_modify_srq(self.as_ptr(), &mut attr, ibv_srq_attr_mask::IBV_SRQ_LIMIT.0 as _) };
        check(code, "set the shared receive queue's limit")
    }
}
