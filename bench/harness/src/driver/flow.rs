//! A rig with its messages in motion.

use std::sync::atomic::Ordering;

use adverb::{Completion, CompletionKind, Status};
use anyhow::{Result, anyhow};

use super::inbox::{CREDIT, Inbox};
use super::layout::Layout;
use super::outbox::Outbox;
use super::plan::Test;
use super::rig::Rig;
use crate::control::Role;

/// Two full batches of the `udp` link's smallest packets.
const POLL_BATCH: usize = 256;

pub struct Flow {
    pub rig: Rig,
    pub outbox: Outbox,
    pub inbox: Inbox,
    completions: Box<[Completion]>,
}

impl Flow {
    /// Posts the receives. The other side may send once it has been told so.
    pub fn new(rig: Rig, role: Role) -> Result<Self> {
        let plan = &rig.plan;
        let is_target = role == Role::Server || plan.bidirectional || plan.test == Test::Latency;
        for lane in 0..rig.qps.len() {
            rig.memory.word(Layout::credit_in(lane)).store(plan.rx_depth().into(), Ordering::Release);
        }
        Ok(Self {
            outbox: Outbox::new(&rig),
            inbox: Inbox::new(&rig, is_target && plan.uses_receives())?,
            completions: vec![Completion::default(); POLL_BATCH].into(),
            rig,
        })
    }

    /// Handles what has completed, and says whether there was anything. A software device works inside this call.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        // SAFETY: only this thread polls.
        let count = unsafe { self.rig.cq.poll(&mut self.completions) }?;
        for completion in &self.completions[..count] {
            if completion.status != Status::SUCCESS {
                return Err(failure(&self.rig, completion));
            } else if matches!(completion.kind, CompletionKind::RECV | CompletionKind::RECV_WRITE) {
                self.inbox.arrive(&self.rig, completion)?;
            } else if completion.id & CREDIT == 0 {
                self.outbox.complete(&self.rig, completion.id)?;
            } else {
                self.inbox.granted(&self.rig, completion.id)?;
            }
        }
        Ok(count > 0)
    }

    /// Posts what fits and polls once. Says whether anything happened.
    #[inline]
    pub fn step(&mut self) -> Result<bool> {
        Ok(self.outbox.pump(&self.rig)? | self.poll()?)
    }

    /// The messages and the bytes that have completed.
    #[inline]
    pub fn sent(&self) -> [u64; 2] {
        [self.outbox.completed, self.outbox.completed_bytes]
    }

    pub fn verified_bytes(&self) -> u64 {
        self.inbox.verified_bytes + self.outbox.verified_bytes
    }
}

#[cold]
fn failure(rig: &Rig, completion: &Completion) -> anyhow::Error {
    let event = rig.device.next_event().ok().flatten();
    let event = event.map(|event| format!("; the device reported {}", event.kind.name())).unwrap_or_default();
    anyhow!("a {} of {} bytes failed: {}{event}", rig.plan.op, rig.plan.sizes(), completion.status)
}
