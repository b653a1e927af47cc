//! How rings reach the link, which only the holder of the engine's lock may touch, and how they are taken from it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use super::handshake::Pairing;
use super::ring::{Reader, Writer};
use crate::error::Result;
use crate::signal::Signal;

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
    doorbell: Signal,
}

#[derive(Clone)]
pub struct UpdateSender(mpsc::Sender<RingUpdate>, Arc<Bell>);

/// The link's side.
pub struct RingUpdates(mpsc::Receiver<RingUpdate>, Arc<Bell>);

pub fn channel() -> Result<(UpdateSender, RingUpdates)> {
    let doorbell = Signal::latch()?;
    let (bell, (sender, receiver)) =
        (Arc::new(Bell { changed: AtomicBool::new(false), doorbell }), mpsc::channel());
    Ok((UpdateSender(sender, bell.clone()), RingUpdates(receiver, bell)))
}

impl UpdateSender {
    pub fn send(&self, update: RingUpdate) {
        // A link that has closed needs none.
        let _ = self.0.send(update);
        self.1.changed.store(true, Ordering::SeqCst);
        self.1.doorbell.raise();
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
        self.1.doorbell.take();
    }
}
