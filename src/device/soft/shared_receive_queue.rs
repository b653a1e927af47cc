//! The program's end of a shared receive queue.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::posting::RecvQueue;
use super::shared::Shared;
use crate::engine::Receives;
use crate::error::{Error, PostError, Result};
use crate::types::{RecvRequest, SrqConfig};

#[derive(Clone)]
pub struct SharedReceiveQueue(Arc<Inner>);

struct Inner {
    device: Arc<Shared>,
    key: usize,
    config: SrqConfig,
    queue: RecvQueue,
}

impl SharedReceiveQueue {
    pub(super) fn new(device: Arc<Shared>, domain: u64, config: &SrqConfig) -> Result<Self> {
        let (queue, posted) = RecvQueue::new(config.depth, config.max_sges)?;
        let receives = Receives::new(posted, domain, config.context);
        let key = device.driver.control(|engine| engine.scheduler.resources.receive_queues.insert(receives));
        Ok(Self(Arc::new(Inner { device, key, config: *config, queue })))
    }

    /// Its place in the engine of `device`, if it belongs to that one.
    pub(super) fn key_in(&self, device: &Arc<Shared>) -> Result<usize> {
        match Arc::ptr_eq(&self.0.device, device) {
            true => Ok(self.0.key),
            false => Err(Error::invalid("the shared receive queue belongs to another device")),
        }
    }

    /// # Safety
    /// No other thread may be posting to this queue, and each request's list must be readable.
    #[inline]
    pub unsafe fn post_recv(&self, requests: &[RecvRequest]) -> std::result::Result<(), PostError> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.queue.post(requests) }
    }

    pub fn config(&self) -> &SrqConfig {
        &self.0.config
    }

    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        self.0
            .device
            .driver
            .control(|engine| engine.scheduler.resources.receive_queues[self.0.key].limit = limit);
        Ok(())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.device.driver.control(|engine| engine.scheduler.resources.receive_queues.remove(self.key));
    }
}
