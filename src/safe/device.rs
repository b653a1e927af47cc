//! Devices and protection domains, from which everything else is created.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::address_handle::AddressHandle;
use super::buffer::Buffer;
use super::completion_queue::{CompletionQueue, CqHandle};
use super::domain::{Domain, Retained};
use super::post::Gate;
use super::queue_pair::{QpQueues, QueuePair};
use super::region::Region;
use super::shared_receive_queue::{SharedReceiveQueue, SrqHandle};
use crate::error::Result;
use crate::raw;
use crate::types::{Access, Address, Counters, CqConfig, DeviceInfo, Event, QpConfig, SrqConfig};

/// An open RDMA device. Clones share it, and it closes with the last thing that was created from it.
#[derive(Clone)]
pub struct Device(raw::Device);

impl Device {
    /// Opens `udp:IP`, `udp:IFNAME`, `udp:SUBNET`, `xdp:IFNAME`, `shm:NAME`, `verbs:DEVICE` or `auto`, with options
    /// as `,key=value`. A name that is empty or holds only options extends `ADVERB_DEVICE`, or else `auto`.
    pub fn open(name: &str) -> Result<Self> {
        raw::Device::open(name).map(Self)
    }

    /// What it is and what it can do.
    pub fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    /// Creates a protection domain. A queue pair reaches only the regions of its own.
    pub fn create_pd(&self) -> Result<ProtectionDomain> {
        Ok(ProtectionDomain(Arc::new(Domain { raw: self.0.create_pd()?, retained: Retained::default() })))
    }

    /// Creates a completion queue.
    pub fn create_cq(&self, config: &CqConfig) -> Result<CompletionQueue> {
        Ok(CompletionQueue(CqHandle(self.0.create_cq(config)?)))
    }

    /// Sends, receives and retransmits what is due, without blocking. Polling and [`Region::wait_for_byte`] do this
    /// too, and the progress thread does it for a program that is away. On hardware it does nothing.
    #[inline]
    pub fn progress(&self) {
        self.0.progress();
    }

    /// Totals for the device and all its queue pairs, past and present.
    pub fn counters(&self) -> Result<Counters> {
        self.0.counters()
    }

    /// A descriptor that is readable while [`Self::next_event`] has something.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.0.event_fd()
    }

    /// Takes the oldest asynchronous event, without blocking.
    pub fn next_event(&self) -> Result<Option<Event>> {
        self.0.next_event()
    }

    /// The raw device.
    pub fn as_raw(&self) -> &raw::Device {
        &self.0
    }
}

impl From<raw::Device> for Device {
    fn from(device: raw::Device) -> Self {
        Self(device)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info().name).finish()
    }
}

/// A set of regions and the queue pairs that may reach them. Clones share it.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Domain>);

impl ProtectionDomain {
    /// The device that it belongs to.
    pub fn device(&self) -> Device {
        Device(self.0.raw.device().clone())
    }

    /// Registers a buffer, which may be registered with other domains and devices too.
    pub fn register(&self, buffer: &Buffer, access: Access) -> Result<Region> {
        self.register_at(buffer, buffer.as_ptr() as u64, access)
    }

    /// Like [`Self::register`], but peers call the first byte `address`. With 0 they use plain offsets.
    ///
    /// On a `verbs` device such a region cannot take receives, or READs and atomics of at most 64 bytes.
    pub fn register_at(&self, buffer: &Buffer, address: u64, access: Access) -> Result<Region> {
        Region::new(&self.0, buffer, address, access)
    }

    /// Creates a closed memory window, if the device has [`Capabilities::WINDOWS`](crate::Capabilities::WINDOWS).
    pub fn create_window(&self, kind: crate::WindowType) -> Result<super::Window> {
        self.0.raw.create_window(kind).map(super::Window)
    }

    /// Creates a queue pair. RC and UC start in Init, so receives can be posted before connecting; UD is ready.
    pub fn create_qp<'a>(&self, config: &QpConfig, queues: impl Into<QpQueues<'a>>) -> Result<QueuePair> {
        QueuePair::new(&self.0, config, queues.into())
    }

    /// Creates a receive queue that several queue pairs can share.
    pub fn create_srq(&self, config: &SrqConfig) -> Result<SharedReceiveQueue> {
        Ok(SharedReceiveQueue(SrqHandle { raw: self.0.raw.create_srq(config)?, gate: Gate::new(&self.0) }))
    }

    /// Finds the way to a peer for UD sends, from its `&Endpoint`, its `Gid` or a full [`Address`].
    pub fn create_address_handle(&self, address: impl Into<Address>) -> Result<AddressHandle> {
        Ok(AddressHandle { raw: self.0.raw.create_address_handle(&address.into())?, domain: self.0.clone() })
    }

    /// The raw domain, to register memory that no [`Buffer`] can own.
    pub fn as_raw(&self) -> &raw::ProtectionDomain {
        &self.0.raw
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProtectionDomain").field(&self.device()).finish()
    }
}
