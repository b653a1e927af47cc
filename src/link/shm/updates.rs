//! How rings reach the link, which only the holder of the engine's lock may touch, and how they are taken from it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use rustix::event::{EventfdFlags, eventfd};

use super::handshake::Pairing;
use super::ring::{Reader, Writer};

/// Devices that one device may send to, and hear from.
pub const MAX_PEERS: usize = 1024;

/// Names a ring that a peer reads: a slot in the link's table, and random bits, since slots are used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(pub u64);

impl Ticket {
    pub fn new(slot: usize) -> Self {
        Self((crate::random::u64() | 1 << 63) / MAX_PEERS as u64 * MAX_PEERS as u64 + slot as u64)
    }

    #[inline]
    pub fn slot(self) -> usize {
        self.0 as usize % MAX_PEERS
    }
}

pub enum RingUpdate {
    /// A ring that a peer writes, and its serial number.
    Sender(Pairing, Reader, u64),
    SenderGone(u64),
    /// A ring that a peer is to read.
    Receiver(Pairing, Writer, Ticket),
    /// That peer has taken it, and is woken by this.
    Doorbell(Ticket, OwnedFd),
    ReceiverGone(Ticket),
}

struct Bell {
    /// An update is waiting. Looking at this is all that a poll pays.
    changed: AtomicBool,
    doorbell: OwnedFd,
}

#[derive(Clone)]
pub struct UpdateSender(mpsc::Sender<RingUpdate>, Arc<Bell>);

/// The link's side.
pub struct RingUpdates(mpsc::Receiver<RingUpdate>, Arc<Bell>);

pub fn channel() -> io::Result<(UpdateSender, RingUpdates)> {
    let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let (bell, (sender, receiver)) =
        (Arc::new(Bell { changed: AtomicBool::new(false), doorbell }), mpsc::channel());
    Ok((UpdateSender(sender, bell.clone()), RingUpdates(receiver, bell)))
}

/// Wakes a device's progress thread.
pub fn ring(doorbell: impl AsFd) {
    // It fails only when the count is at its top, and the thread is awake then.
    let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
}

impl UpdateSender {
    pub fn send(&self, update: RingUpdate) {
        // A link that has closed needs none.
        let _ = self.0.send(update);
        self.1.changed.store(true, Ordering::SeqCst);
        ring(self.doorbell());
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.1.doorbell.as_fd()
    }
}

impl RingUpdates {
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.1.changed.load(Ordering::Relaxed)
    }

    pub fn take(&self) -> impl Iterator<Item = RingUpdate> {
        self.1.changed.swap(false, Ordering::SeqCst);
        self.0.try_iter()
    }

    pub fn silence_doorbell(&self) {
        // It fails when nobody has rung.
        let _ = rustix::io::read(&self.1.doorbell, &mut [0; 8]);
    }
}
