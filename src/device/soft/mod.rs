//! The software device: rings, transport, regions and a link, driven by whichever thread is at hand.
//!
//! The handles here own the program's ends of the rings. [`crate::engine`] owns the other ends and all protocol state,
//! [`driver`] decides who runs it and when, and [`progress`] stands in for a program that is away.

mod completion_queue;
mod driver;
mod exit;
mod linger;
mod links;
mod posting;
mod progress;
mod protection_domain;
mod queue_pair;
mod reader;
mod reporter;
mod shared;
mod shared_receive_queue;
mod shortcuts;
mod starvation;
mod steering;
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

use crate::engine::{Notice, Notify};
use crate::error::Result;
use crate::options::DeviceName;
use crate::types::Gid;
use crate::types::{Address, Counters, CqConfig, DeviceInfo, Event};
use crate::wire::cm::Mad;
use std::net::{IpAddr, SocketAddr};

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

    /// Opens queue pair 1 for the connection manager, which `notify` wakes.
    pub fn open_management(&self, notify: Arc<dyn Notify>) {
        self.0.driver.control(|engine| engine.open_management(notify));
    }

    /// Takes up to `most` of the connection manager's notices.
    pub fn take_notices(&self, most: usize) -> Vec<Notice> {
        self.0.driver.control(|engine| std::iter::from_fn(|| engine.take_notice()).take(most).collect())
    }

    /// The address that packets to `peer` leave from, and their largest path MTU.
    pub fn route(&self, from: Option<IpAddr>, peer: IpAddr) -> Result<(IpAddr, u32)> {
        self.0.route(from, peer)
    }

    pub fn other_addresses(&self) -> Vec<IpAddr> {
        self.0.control.other_addresses()
    }

    pub fn rescan_addresses(&self) {
        self.0.control.rescan();
    }

    /// Sends from queue pair 1. A failure is one more way to lose a datagram.
    pub fn send_management(&self, from: Option<IpAddr>, to: SocketAddr, mad: &Mad) {
        let address = Address { source: from.map(Gid::from), ..Gid::from(to.ip()).into() };
        if let Ok(path) = self.0.path(&address, to.port()) {
            self.0.driver.control(|engine| engine.send_management(&path, mad));
        }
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
            .then(|| self.0.driver.control(|engine| engine.scheduler.resources.events.pop()))?
    }
}
