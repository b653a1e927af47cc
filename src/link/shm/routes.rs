//! The way to a peer: a ring of ours that it reads.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::POPULATED_PEERS;
use super::acceptor::{Acceptor, Directory, Receiver};
use super::handshake::{self, Listener, Pairing, Scope};
use super::ring::Writer;
use super::updates::{MAX_PEERS, RingUpdate, Ticket};
use crate::error::{Error, Result};
use crate::link::{Carrier, Control, NextHop, Route};

/// Large enough that headers cost nothing, and small enough that both sides copy one message at the same time.
pub const MTU: u32 = 16 * 1024;

pub struct Routes {
    directory: Arc<Directory>,
    local: SocketAddr,
    /// The addresses that peers can offer rings to. Only those offer any, so that both directions take one link.
    listening: Vec<Option<IpAddr>>,
    ring_size: usize,
    /// Held while a ring is offered, so that a peer gets only one.
    offering: Mutex<()>,
    acceptor: Acceptor,
}

impl Routes {
    pub fn open(
        directory: Directory,
        local: SocketAddr,
        listeners: Vec<(Option<IpAddr>, Listener)>,
        ring_size: usize,
    ) -> Result<Self> {
        let (directory, listening) = (Arc::new(directory), listeners.iter().map(|(ours, _)| *ours).collect());
        let acceptor = Acceptor::start(listeners, directory.clone())?;
        Ok(Self { directory, local, listening, ring_size, offering: Mutex::default(), acceptor })
    }

    /// The ring to the network device at `peer`, if that is this user's and takes rings.
    pub fn beside(&self, source: Option<IpAddr>, peer: SocketAddr) -> Result<Option<Route>> {
        if !self.listening.contains(&source) {
            return Ok(None);
        }
        match self.find(source, peer) {
            Err(cause)
                if matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::PermissionDenied) =>
            {
                Ok(None)
            }
            outcome => outcome.map(Some).map_err(|cause| self.explain(cause)),
        }
    }

    fn find(&self, ours: Option<IpAddr>, peer: SocketAddr) -> io::Result<Route> {
        let pairing = Pairing { ours, peer: (peer.ip(), peer.port()) };
        let _alone = self.offering.lock().unwrap_or_else(PoisonError::into_inner);
        let known =
            self.directory.receivers().iter().map(|(_, it)| it).find(|it| it.pairing == pairing).cloned();
        let Receiver { ticket, takes_frames, .. } = match known {
            Some(receiver) if !has_hung_up(&receiver) => receiver,
            stale => {
                stale.into_iter().for_each(|receiver| self.directory.forget(receiver.ticket));
                self.offer(pairing)?
            }
        };
        let carrier = if takes_frames { Carrier::FramedRing } else { Carrier::Ring };
        Ok(Route { peer, source: ours, mtu: MTU, datagram: 0, carrier, next_hop: NextHop(ticket.0) })
    }

    fn offer(&self, pairing: Pairing) -> io::Result<Receiver> {
        let Directory { scope, takes_frames, updates, .. } = &*self.directory;
        let (stream, peers) = (scope.call(pairing.peer)?, self.directory.receivers().len());
        if peers == MAX_PEERS {
            return Err(ErrorKind::QuotaExceeded.into());
        }
        let (ring, file, shape) =
            Writer::create(self.ring_size, crate::random::u64(), peers < POPULATED_PEERS)?;
        scope.offer(
            &stream,
            (pairing.ours.unwrap_or(self.local.ip()), self.local.port()),
            file.as_fd(),
            shape,
        )?;
        // Every network device that takes rings takes frames, so nothing has to wait for one that is stopped.
        let welcome =
            matches!(scope, Scope::Group(_)).then(|| handshake::take_welcome(&stream)).transpose()?;
        let takes_frames = *takes_frames && welcome.as_ref().is_none_or(|(_, takes_frames)| *takes_frames);

        let mut receivers = self.directory.receivers();
        let (ticket, has_welcomed) = (Ticket::new(receivers.vacant_key()), welcome.is_some());
        let receiver = Receiver { pairing, stream: Arc::new(stream), ticket, takes_frames, has_welcomed };
        receivers.insert(receiver.clone());
        updates.send(RingUpdate::Receiver(pairing, ring, ticket));
        welcome.into_iter().for_each(|(doorbell, _)| updates.send(RingUpdate::Doorbell(ticket, doorbell)));
        drop(receivers);
        self.acceptor.wake();
        Ok(receiver)
    }

    fn explain(&self, cause: io::Error) -> Error {
        let cure = match cause.kind() {
            ErrorKind::QuotaExceeded => {
                let message =
                    format!("a device has at most {MAX_PEERS} peers in shared memory; open another device");
                return Error::new(libc::ENOMEM, message);
            }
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
        match &self.directory.scope {
            Scope::Group(group) => Error::os(format_args!("reach the peer on shm:{group}"), cause).cure(cure),
            Scope::Host => Error::os("share memory with a peer on this host", cause)
                .cure(format_args!("{cure}, or give the device option local=off")),
        }
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.directory.updates.doorbell()
    }
}

/// The acceptor may not have seen it yet, and another process may have the peer's address already.
fn has_hung_up(receiver: &Receiver) -> bool {
    let mut watched = [PollFd::new(&*receiver.stream, PollFlags::RDHUP)];
    poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}

impl Control for Routes {
    fn route(&self, peer: SocketAddr) -> Result<Route> {
        let number = handshake::number_in_group(peer.ip()).ok_or_else(|| {
            let message = format!(
                "the peer's GID {} is not that of an shm device; open both sides as `shm:NAME`",
                peer.ip()
            );
            Error::new(libc::EHOSTUNREACH, message)
        })?;
        self.find(None, handshake::address_in_group(number)).map_err(|cause| self.explain(cause))
    }

    fn departures(&self) -> u64 {
        self.directory.departures.load(Ordering::Relaxed)
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.doorbell()]
    }
}
