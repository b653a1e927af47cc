//! The socket as its user sees it: all queues of an interface behind one set of calls.

#![forbid(unsafe_code)]

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::envelope::{ETHERNET_LEN, Envelope};
use super::open::{self, Parts};
use super::queue::Queue;
use super::receiver::Receiver;
use super::router::Router;
use super::transmitter::KERNEL_BATCH;
use super::types::{Config, Frame, Info, Mode, Statistics, Timestamps};
use crate::error::{Error, Result};
use crate::fork::Local;

/// What an empty `receive` must do to keep the driver going.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Upkeep {
    Nothing,
    WakeSleepers,
    BusyPoll,
}

/// AF_XDP rings on an interface, for one UDP port. Dropping it leaves the interface as it was.
///
/// [`reserve`](Self::reserve), [`flush`](Self::flush), [`receive`](Self::receive) and the calls for timestamps and
/// checksums never block, lock or allocate.
pub struct Socket {
    parts: Local<Parts>,
    upkeep: Upkeep,
    timestamps: bool,
    /// The receiver that had the last burst.
    current: usize,
    /// The receiver whose turn it is to be busy-polled beside that one.
    in_turn: usize,
}

impl Socket {
    /// Opens `interface`, which must have no XDP program. It needs `CAP_NET_RAW`, `CAP_NET_ADMIN` and `CAP_BPF`.
    pub fn open(interface: &str, config: &Config) -> Result<Self> {
        let parts = open::open(interface, config)?;
        let upkeep = if config.busy_poll {
            Upkeep::BusyPoll
        } else if config.need_wakeup && parts.info.mode == Mode::ZeroCopy {
            Upkeep::WakeSleepers
        } else {
            Upkeep::Nothing
        };
        Ok(Self { parts: Local::new(parts), upkeep, timestamps: config.timestamps, current: 0, in_turn: 0 })
    }

    /// The mode, limits and offloads that it got.
    pub fn info(&self) -> &Info {
        &self.parts.peek().info
    }

    /// The envelope for datagrams from this socket to `peer`, by the kernel's route and neighbour tables. It
    /// blocks for up to 3.5 seconds if the next hop does not answer.
    pub fn envelope_to(&self, peer: SocketAddr) -> Result<Envelope> {
        self.parts.get()?.router.find(peer)
    }

    /// The envelope for a reply, which goes back the way that `request` came.
    #[inline]
    pub fn envelope_back(&self, request: &Envelope) -> Envelope {
        self.parts.peek().router.envelope(request.source_mac, request.destination, request.source)
    }

    /// Queues a frame of `length` bytes, and lends it out to be filled before the next [`flush`](Self::flush). It
    /// holds what earlier frames left there.
    ///
    /// Fails with `ENOMEM` while the ring is full, and with `EMSGSIZE` past [`Info::max_frame`].
    #[inline]
    pub fn reserve(&mut self, length: usize) -> Result<&mut [u8]> {
        if !(ETHERNET_LEN..=self.parts.peek().info.max_frame).contains(&length) {
            return Err(Error::new(
                libc::EMSGSIZE,
                "a frame has at least 14 bytes, and at most the socket's max_frame",
            ));
        }
        let frame = self.parts.get_mut()?.transmitter.reserve(length);
        frame.ok_or_else(|| Error::new(libc::ENOMEM, "the TX ring is full; flush, and try again"))
    }

    /// Asks for the timestamps of the frame that was reserved last. [`collect_timestamps`](Self::collect_timestamps)
    /// gives them with `tag`. Of more than 64 that wait to be collected, the oldest is forgotten.
    pub fn request_timestamps(&mut self, tag: u64) -> Result<()> {
        if !self.timestamps {
            return Err(Error::invalid("this socket was opened without timestamps"));
        }
        self.check_unflushed()?;
        self.parts.get_mut()?.transmitter.request_timestamps(tag);
        Ok(())
    }

    /// Leaves the UDP checksum of the frame that was reserved last to the NIC. Its headers must be written.
    ///
    /// Fails with `EOPNOTSUPP` without [`Info::checksum_offload`].
    pub fn request_checksum(&mut self) -> Result<()> {
        if !self.parts.peek().info.checksum_offload {
            return Err(Error::unsupported(
                "checksum offload needs a socket with timestamps, Linux 6.11, and in zero-copy mode a driver that has it",
            ));
        }
        self.check_unflushed()?;
        match self.parts.get_mut()?.transmitter.request_checksum() {
            true => Ok(()),
            false => Err(Error::invalid("the frame is not a UDP datagram; write its headers first")),
        }
    }

    fn check_unflushed(&self) -> Result<()> {
        match self.parts.get()?.transmitter.unflushed() {
            0 => Err(Error::invalid(
                "no frame is waiting: ask after reserving a frame, and before flushing it",
            )),
            _ => Ok(()),
        }
    }

    /// Sends the reserved frames. Gives false if the driver has not taken them all yet: call it again soon.
    ///
    /// Fails with `ENETDOWN` while the interface is down, and the frames then stay queued.
    #[inline]
    pub fn flush(&mut self) -> Result<bool> {
        self.parts.get_mut()?.transmitter.flush().map_err(|errno| {
            let message = match errno {
                Errno::NETDOWN => "cannot send: the interface is down",
                Errno::NXIO => "cannot send: the interface or its queue is gone",
                _ => "cannot send: the kernel refuses the TX ring",
            };
            Error::new(errno.raw_os_error(), message)
        })
    }

    /// The tag and timestamps of the oldest request whose frame has left. Call it often: the software stamp can be
    /// no earlier than the call that notices it.
    pub fn collect_timestamps(&mut self) -> Option<(u64, Timestamps)> {
        self.parts.get_mut().ok()?.transmitter.collect_timestamps()
    }

    /// Passes up to `most` frames to `deliver`, and returns how many. One call serves one queue, each in turn.
    #[inline]
    pub fn receive(&mut self, most: usize, deliver: impl FnMut(Frame<'_>)) -> usize {
        let Ok(Parts { receivers, .. }) = self.parts.get_mut() else { return 0 };
        // Not before now, so that the C API can lend a burst out until its next call.
        receivers[self.current].release();
        let mut at = self.current;
        loop {
            at = if at + 1 == receivers.len() { 0 } else { at + 1 };
            if receivers[at].has_frames() {
                self.current = at;
                return receivers[at].receive(most, deliver);
            }
            if at == self.current {
                break;
            }
        }
        if self.upkeep != Upkeep::Nothing {
            self.keep_driver_going();
        }
        0
    }

    fn keep_driver_going(&mut self) {
        let receivers = &self.parts.peek().receivers;
        if self.upkeep == Upkeep::WakeSleepers {
            receivers
                .iter()
                .filter(|receiver| receiver.needs_wakeup())
                .for_each(|receiver| receiver.queue.kick_receiver());
            return;
        }
        // A system call for every queue would make each wait for all. A flow stays on one.
        receivers[self.current].queue.kick_receiver();
        self.in_turn = (self.in_turn + 1) % receivers.len();
        if self.in_turn != self.current {
            receivers[self.in_turn].queue.kick_receiver();
        }
    }

    /// Sleeps until a frame has arrived, `timeout` has passed or a signal is handled. Gives true for the first.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        self.parts.get_mut()?.receivers[self.current].release();
        let mut watched: Vec<_> =
            self.descriptors().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match rustix::event::poll(&mut watched, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(self.has_frames()),
            Err(errno) => Err(Error::os("wait for frames", errno)),
        }
    }

    /// Hands the busy polling to whoever calls the result, usually a thread on another core. From now on
    /// [`receive`](Self::receive) makes no system call.
    pub fn split_poller(&mut self) -> Result<Poller> {
        if self.upkeep != Upkeep::BusyPoll {
            return Err(Error::invalid(
                "only a socket that was opened with busy polling has a poller, and only one",
            ));
        }
        self.upkeep = Upkeep::Nothing;
        Ok(Poller(Local::new(
            self.parts.get()?.receivers.iter().map(|receiver| receiver.queue.clone()).collect::<Vec<_>>(),
        )))
    }

    /// What it has lost so far. This makes system calls.
    pub fn statistics(&self) -> Statistics {
        let Ok(parts) = self.parts.get() else { return Statistics::default() };
        let mut total = Statistics {
            dropped: 0,
            bypassed: parts.router.count_bypassed(),
            send_errors: parts.transmitter.refused,
        };
        for queue in self.descriptors().flat_map(rustix::net::sockopt::xdp_statistics) {
            total.dropped += queue.rx_dropped + queue.rx_ring_full.unwrap_or(0);
            total.send_errors += queue.tx_invalid_descs;
        }
        total
    }

    /// Fails in a forked child, where the calls that return no `Result` do nothing.
    #[cfg(feature = "capi")]
    pub(crate) fn check_owner(&self) -> Result<()> {
        self.parts.get().map(drop)
    }

    pub(crate) fn has_frames(&self) -> bool {
        self.parts.peek().receivers.iter().any(Receiver::has_frames)
    }

    /// As many frames are reserved as one system call sends.
    #[inline]
    pub(crate) fn has_full_batch(&self) -> bool {
        self.parts.peek().transmitter.unflushed() >= KERNEL_BATCH
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.parts.peek().receivers.iter().map(|receiver| receiver.queue.as_fd())
    }

    pub(crate) fn router(&self) -> &Arc<Router> {
        &self.parts.peek().router
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Socket").field(self.info()).finish()
    }
}

/// Busy-polls a socket's driver from another thread. The queues stay bound until this is dropped too.
pub struct Poller(Local<Vec<Arc<Queue>>>);

impl Poller {
    /// Runs the driver once for each queue.
    pub fn poll(&self) {
        self.0.get().into_iter().flatten().for_each(|queue| queue.kick_receiver());
    }
}

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller").field("queues", &self.0.peek().len()).finish()
    }
}
