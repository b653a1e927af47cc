//! The way to a peer: a ring of ours that it has agreed to read.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use slab::Slab;

use super::handshake::{self, DeviceId};
use super::news::{Change, MAX_PEERS, Newsdesk, Outgoing};
use super::porter::Porter;
use super::ring::Writer;
use crate::error::{Error, Result};
use crate::link::{Control, NextHop, Route};

/// Large enough that headers cost nothing, and small enough that both sides copy one message at the same time.
pub const MTU: u32 = 16 * 1024;

struct Receiver {
    id: DeviceId,
    stream: UnixStream,
    ticket: u64,
}

pub struct Routes {
    group: String,
    id: DeviceId,
    ring_size: usize,
    news: Newsdesk,
    receivers: Mutex<Slab<Receiver>>,
    _porter: Porter,
}

pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}

impl Routes {
    pub fn open(group: &str, id: DeviceId, ring_size: usize, news: Newsdesk) -> Result<Self> {
        let listener = id.listen(group).map_err(|e| Error::os("listen on an abstract Unix socket", e))?;
        let _porter = Porter::start(listener, news.clone())?;
        Ok(Self { group: group.to_owned(), id, ring_size, news, receivers: Mutex::default(), _porter })
    }

    /// Frees the rings of the peers that have gone.
    fn sweep(&self, receivers: &mut Slab<Receiver>) {
        let mut watched: Vec<_> =
            receivers.iter().map(|(_, peer)| PollFd::new(&peer.stream, PollFlags::IN)).collect();
        // On failure nothing is ready, and a later call sweeps.
        let _ = poll(&mut watched, Some(&Timespec::default()));
        let slots = receivers.iter().map(|(slot, _)| slot);
        let gone: Vec<_> =
            slots.zip(watched).filter(|(_, fd)| !fd.revents().is_empty()).map(|(slot, _)| slot).collect();
        for slot in gone {
            receivers.remove(slot);
            self.news.tell(Change::Receiver(slot, None));
        }
    }

    fn attach(&self, id: DeviceId, slot: usize) -> io::Result<Receiver> {
        let stream = id.call(&self.group)?;
        let (ring, file, shape) = Writer::create(self.ring_size, random())?;
        let doorbell = handshake::offer(&stream, self.id, file.as_fd(), shape)?;
        let ticket = random() / MAX_PEERS as u64 * MAX_PEERS as u64 + slot as u64;
        self.news.tell(Change::Receiver(slot, Some(Outgoing { ring, doorbell, ticket, unflushed: false })));
        Ok(Receiver { id, stream, ticket })
    }

    fn explain(&self, cause: io::Error) -> Error {
        let cure = match cause.kind() {
            ErrorKind::ConnectionRefused => {
                "it has exited, its device has another name after `shm:`, or it is on another host or in another \
                 network namespace; use `udp:` for those"
            }
            ErrorKind::PermissionDenied => "it belongs to another user; run both as one user, or use `udp:`",
            ErrorKind::WouldBlock => "it does not answer; see whether its process is stopped",
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                "it refused: it is closing, is out of descriptors or memory, or has its limit of 1024 peers"
            }
            _ => "check `ulimit -n`, `ulimit -v` and free memory",
        };
        Error::os(format_args!("reach the peer on shm:{}", self.group), cause).cure(cure)
    }
}

impl Control for Routes {
    fn route(&self, peer: SocketAddr) -> Result<Route> {
        let id = DeviceId::of(peer.ip()).ok_or_else(|| {
            let message = format!(
                "the peer's GID {} is not that of an shm device; open both sides as `shm:NAME`",
                peer.ip()
            );
            Error::new(libc::EHOSTUNREACH, message)
        })?;
        let mut receivers = self.receivers.lock().unwrap_or_else(PoisonError::into_inner);
        self.sweep(&mut receivers);
        let slot = match receivers.iter().find(|(_, receiver)| receiver.id == id) {
            Some((slot, _)) => slot,
            None if receivers.len() == MAX_PEERS => {
                let message = format!("an shm device has at most {MAX_PEERS} peers; open another device");
                return Err(Error::new(libc::ENOMEM, message));
            }
            None => {
                let receiver =
                    self.attach(id, receivers.vacant_key()).map_err(|cause| self.explain(cause))?;
                receivers.insert(receiver)
            }
        };
        Ok(Route {
            peer: id.address(),
            mtu: MTU,
            datagram: 0,
            next_hop: NextHop(receivers[slot].ticket),
            source: None,
        })
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.news.doorbell()]
    }
}
