//! Opening a device, and what belongs to it as a whole.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::backend::{self, dispatch};
use super::{CompletionQueue, ProtectionDomain, check_cq_depth, choice};
use crate::device::{closing, soft_cm};
use crate::error::Result;
use crate::fork::Local;
use crate::memory::headroom;
use crate::options::DeviceName;
use crate::types::{Completion, Counters, CqConfig, DeviceInfo, Event};

/// What opening maps at most: tables, buffers and the threads' stacks.
const DEVICE_BYTES: usize = 12 << 20;

/// An open RDMA device. Clones share it.
#[derive(Clone)]
pub struct Device(pub(super) Local<backend::Device>, pub(super) Local<Option<soft_cm::ConnectionManager>>);

impl Device {
    /// Opens `udp:IP`, `udp:IFNAME`, `udp:SUBNET`, `xdp:IFNAME`, `shm:NAME`, `verbs:DEVICE` or `auto`, with options
    /// as `,key=value`. A name that is empty or holds only options extends `ADVERB_DEVICE`, or else `auto`.
    pub fn open(name: &str) -> Result<Self> {
        headroom::check(DEVICE_BYTES)?;
        closing::wait_for_all();
        Self::new(choice::open(DeviceName::parse(name)?)?)
    }

    fn new(device: backend::Device) -> Result<Self> {
        let manager =
            dispatch!(Device, &device, |device| Some(soft_cm::ConnectionManager::new(device)?), |_| None);
        Ok(Self(Local::new(device), Local::new(manager)))
    }

    /// What it is and what it can do.
    pub fn info(&self) -> &DeviceInfo {
        dispatch!(Device, self.0.peek(), |device| device.info())
    }

    /// Creates a protection domain. A queue pair reaches only the regions of its own.
    pub fn create_pd(&self) -> Result<ProtectionDomain> {
        headroom::check(0)?;
        let inner =
            dispatch!(Device, self.0.get()?, |device| Local::new(device.create_pd()), |device| Local::new(
                device.create_pd()?
            ));
        Ok(ProtectionDomain { device: self.clone(), inner, monitor: Local::new(Arc::default()) })
    }

    /// Creates a completion queue.
    pub fn create_cq(&self, config: &CqConfig) -> Result<CompletionQueue> {
        check_cq_depth(config.depth, &self.info().limits)?;
        headroom::check(config.depth.next_power_of_two() as usize * size_of::<Completion>())?;
        Ok(CompletionQueue::new(dispatch!(Device, self.0.get()?, |device| device.create_cq(config)?.into())))
    }

    /// Sends, receives and retransmits what is due, without blocking.
    ///
    /// Polling does this too. Call it while spinning on memory that a peer will write, so as not to wait for the
    /// progress thread. On hardware it does nothing.
    #[inline]
    pub fn progress(&self) {
        let _ = self.try_progress();
    }

    #[inline]
    pub(crate) fn try_progress(&self) -> Result<()> {
        dispatch!(Device, self.0.get()?, |device| device.progress(), |_| ());
        Ok(())
    }

    /// Totals for the device and all its queue pairs, past and present.
    pub fn counters(&self) -> Result<Counters> {
        dispatch!(Device, self.0.get()?, |device| Ok(device.counters()), |device| device.counters())
    }

    /// A descriptor that is readable while [`Self::next_event`] has something.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        dispatch!(Device, self.0.peek(), |device| device.event_fd())
    }

    /// Takes the oldest asynchronous event, without blocking.
    pub fn next_event(&self) -> Result<Option<Event>> {
        dispatch!(Device, self.0.get()?, |device| Ok(device.next_event()), |device| device.next_event())
    }
}
