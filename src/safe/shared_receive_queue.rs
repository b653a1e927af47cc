//! Shared receive queues.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::Deref;

use super::post::Gate;
use super::request::Receive;
use crate::error::{PostError, Result};
use crate::raw;
use crate::types::SrqConfig;

/// Receives that serve several queue pairs. Only its owner can post. It has the methods of its [`SrqHandle`] too.
#[derive(Debug)]
pub struct SharedReceiveQueue(pub(super) SrqHandle);

impl SharedReceiveQueue {
    /// Posts receives in order. A full queue is `ENOMEM`.
    #[inline]
    pub fn post_recv(&mut self, receives: &[Receive<'_>]) -> std::result::Result<(), PostError> {
        // SAFETY: the queue's one owner is borrowed exclusively, and the gate vouches for the lists.
        self.0.gate.receive(receives, |batch| unsafe { self.0.raw.post_recv(batch) })
    }

    /// A handle for other threads, which lasts while this one posts.
    pub fn handle(&self) -> SrqHandle {
        self.0.clone()
    }
}

impl Deref for SharedReceiveQueue {
    type Target = SrqHandle;

    fn deref(&self) -> &SrqHandle {
        &self.0
    }
}

/// A shared receive queue without the right to post to it: enough to create queue pairs. Clones share it.
#[derive(Clone)]
pub struct SrqHandle {
    // Never handed out, since a raw queue pair on it could outlive the gate.
    pub(super) raw: raw::SharedReceiveQueue,
    pub(super) gate: Gate,
}

impl SrqHandle {
    /// What the device granted.
    pub fn config(&self) -> &SrqConfig {
        self.raw.config()
    }

    /// Asks for one `SRQ_LIMIT` event when fewer than `limit` receives remain. 0 withdraws the request.
    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        self.raw.arm_limit(limit)
    }
}

impl fmt::Debug for SrqHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SrqHandle").field(self.config()).finish()
    }
}
