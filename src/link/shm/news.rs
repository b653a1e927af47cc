//! How rings reach the link, which only the holder of the claim may touch, and how they are taken from it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use rustix::event::{EventfdFlags, eventfd};

use super::ring::{Reader, Writer};

/// Devices that one device may send to, and hear from.
pub const MAX_PEERS: usize = 1024;

/// A ring that a peer writes.
pub struct Incoming {
    pub ring: Reader,
    pub source: SocketAddr,
    pub serial: u64,
    /// Its writer has gone, so it is dropped once it is empty.
    pub gone: bool,
}

/// A ring that a peer reads.
pub struct Outgoing {
    pub ring: Writer,
    pub doorbell: OwnedFd,
    /// What its routes carry as their next hop. A slot that is used again gets another.
    pub ticket: u64,
    /// It has been written since the last flush.
    pub unflushed: bool,
}

pub enum Change {
    Sender(Incoming),
    SenderGone(u64),
    /// What a slot in the table of outgoing rings holds from now on.
    Receiver(usize, Option<Outgoing>),
}

struct Bell {
    /// A change is waiting. Looking at this is all that a poll pays.
    changed: AtomicBool,
    doorbell: OwnedFd,
}

/// The side that reports changes.
#[derive(Clone)]
pub struct Newsdesk(mpsc::Sender<Change>, Arc<Bell>);

/// The link's side.
pub struct News(mpsc::Receiver<Change>, Arc<Bell>);

pub fn channel() -> io::Result<(Newsdesk, News)> {
    let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let (bell, (sender, receiver)) =
        (Arc::new(Bell { changed: AtomicBool::new(false), doorbell }), mpsc::channel());
    Ok((Newsdesk(sender, bell.clone()), News(receiver, bell)))
}

/// Wakes a device's progress thread.
pub fn ring(doorbell: impl AsFd) {
    // It fails only when the count is at its top, and the thread is awake then.
    let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
}

impl Newsdesk {
    pub fn tell(&self, change: Change) {
        // A link that has closed needs no news.
        let _ = self.0.send(change);
        self.1.changed.store(true, Ordering::SeqCst);
        ring(self.doorbell());
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.1.doorbell.as_fd()
    }
}

impl News {
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.1.changed.load(Ordering::Relaxed)
    }

    pub fn take(&self) -> impl Iterator<Item = Change> {
        self.1.changed.swap(false, Ordering::SeqCst);
        self.0.try_iter()
    }

    pub fn silence_doorbell(&self) {
        // It fails when nobody has rung.
        let _ = rustix::io::read(&self.1.doorbell, &mut [0; 8]);
    }
}
