//! The software device: rings, transport, regions and a link, driven by whichever thread is at hand.
//!
//! The handles here own the program's ends of the rings. [`engine`] owns the other ends and all protocol state,
//! [`driver`] decides who runs it and when, and [`progress`] stands in for a program that is away.

mod completion_queue;
mod driver;
mod engine;
mod links;
mod numbering;
mod posting;
mod progress;
mod protection_domain;
mod queue_pair;
mod shared;
mod shared_receive_queue;
mod steering;
mod summons;
mod watchdog;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

pub use completion_queue::CompletionQueue;
pub use protection_domain::{AddressHandle, MemoryRegion, ProtectionDomain};
pub use queue_pair::QueuePair;
use shared::Shared;
pub use shared::describe;
pub use shared_receive_queue::SharedReceiveQueue;
pub use steering::Steering;

use crate::error::Result;
use crate::options::DeviceName;
use crate::types::{Counters, CqConfig, DeviceInfo, Event};

#[derive(Clone)]
pub struct Device(Arc<Shared>);

impl Device {
    /// `remark` ends its description.
    pub fn open(name: DeviceName, remark: &str) -> Result<Self> {
        let mut shared = Shared::open(name)?;
        shared.info.description += remark;
        Ok(Self(Arc::new(shared)))
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    pub fn create_pd(&self) -> ProtectionDomain {
        ProtectionDomain::new(self.0.clone())
    }

    pub fn create_cq(&self, config: &CqConfig) -> Result<CompletionQueue> {
        CompletionQueue::new(self.0.clone(), config)
    }

    /// A queue with events, for the connection manager. Arming it does not count as the program's sleeping.
    pub fn create_management_cq(&self, depth: u32) -> Result<CompletionQueue> {
        CompletionQueue::create(self.0.clone(), &CqConfig { depth, events: true, ..CqConfig::default() })
    }

    /// Has the progress thread call `start`, once, if a packet comes for queue pair 1 while there is none.
    pub fn on_management_packet(&self, start: impl FnOnce() + Send + 'static) {
        self.0.driver.summons.set(Box::new(start));
    }

    /// Counts a datagram for queue pair 1 that is no connection management message.
    pub fn count_malformed(&self) {
        self.0.driver.control(|engine| engine.core.count_malformed());
    }

    pub fn has_progress_thread(&self) -> bool {
        self.0.progress.is_some()
    }

    #[inline]
    pub fn progress(&self) {
        self.0.driver.poll();
    }

    pub fn counters(&self) -> Counters {
        self.0.driver.control(|engine| engine.counters())
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.0.event_signal.as_fd()
    }

    pub fn next_event(&self) -> Option<Event> {
        self.0
            .event_signal
            .take()
            .then(|| self.0.driver.control(|engine| engine.core.resources.events.pop()))?
    }
}
