//! Hands datagrams from the owner of port 4791 to other processes on the same IP address, and takes requests to
//! the listeners on `shm`.
//!
//! Each listener reserves an abstract Unix socket, which is unique in its network namespace and vanishes with its
//! process. Such a socket has no permissions, so both ends check that the other is of the same user.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::event::epoll;
use rustix::io::{self, Errno};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

use crate::fork::CloseOnFork;
use crate::types::Gid;
use crate::wire::cm::{MAD_LEN, Mad, ServiceId};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Each datagram comes on a connection of its own. This many are taken from one reservation at a time.
const BURST: usize = 64;

/// What a process receives datagrams for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reservation {
    /// Requests for a service at one of the device's addresses.
    Service(ServiceId, IpAddr),
    /// Other stacks' answers to the device with this UDP port.
    Device(u16),
}

pub struct Relay {
    ip: IpAddr,
    /// An `shm` device's name. All devices of that name share their ports, whatever the address.
    group: Option<String>,
    reservations: BTreeMap<Reservation, CloseOnFork<OwnedFd>>,
    /// Connections whose datagram has not arrived yet.
    open: VecDeque<OwnedFd>,
}

impl Relay {
    pub fn new(ip: IpAddr, group: Option<String>) -> Self {
        Self { ip, group, reservations: BTreeMap::new(), open: VecDeque::new() }
    }

    fn socket_for(&self, reservation: Reservation) -> io::Result<(OwnedFd, SocketAddrUnix)> {
        let name = match reservation {
            Reservation::Service(service, ip) => {
                let scope = self.group.clone().unwrap_or_else(|| ip.to_string());
                format!("adverb/cm/{scope}/{:#x}/{}", service.0 >> 16, service.port())
            }
            Reservation::Device(port) => format!("adverb/cm/{}/device/{port}", self.ip),
        };
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
    }

    /// Fails with `ADDRINUSE` if any process has it. `epoll` wakes when [`Self::receive`] has work.
    pub fn reserve(&mut self, reservation: Reservation, epoll: BorrowedFd<'_>) -> io::Result<()> {
        let (socket, name) = self.socket_for(reservation)?;
        net::bind(&socket, &name)?;
        net::listen(&socket, 1024)?;
        watch(epoll, &socket)?;
        self.reservations.insert(reservation, CloseOnFork::new(socket));
        Ok(())
    }

    pub fn release(&mut self, reservation: Reservation) {
        self.reservations.remove(&reservation);
    }

    /// Returns false if no process of this user has the reservation.
    pub fn hand_on(&self, reservation: Reservation, source: IpAddr, mad: &Mad) -> bool {
        let attempt = || {
            let (socket, name) = self.socket_for(reservation)?;
            net::connect(&socket, &name)?;
            if !is_same_user(&socket) {
                return Err(Errno::CONNREFUSED);
            }
            net::send(&socket, &[&Gid::from(source).0[..], &mad.to_bytes()].concat(), SendFlags::NOSIGNAL)
        };
        // Any other failure passes, and the sender repeats itself.
        attempt() != Err(Errno::CONNREFUSED)
    }

    /// Adds what was handed on, with its source. Returns true if there may be more.
    pub fn receive(&mut self, epoll: BorrowedFd<'_>, out: &mut Vec<(IpAddr, Mad)>) -> bool {
        let mut more = false;
        let mut is_pending = |socket: &OwnedFd| {
            let mut frame = [0; 16 + MAD_LEN];
            let result = net::recv(socket, &mut frame, RecvFlags::empty());
            if let Ok((length, _)) = result
                && let Some((&source, payload)) = frame[..length].split_first_chunk()
            {
                out.extend(Mad::parse(payload).map(|mad| (Gid(source).ip(), mad)));
            }
            result == Err(Errno::AGAIN)
        };
        self.open.retain(&mut is_pending);
        for listener in self.reservations.values() {
            let accepted = std::iter::from_fn(|| net::accept_with(listener, FLAGS).ok());
            for (count, socket) in (1..=BURST).zip(accepted) {
                more |= count == BURST;
                if is_same_user(&socket) && is_pending(&socket) && watch(epoll, &socket).is_ok() {
                    self.open.truncate(BURST - 1);
                    self.open.push_front(socket);
                }
            }
        }
        more
    }
}

/// Edge-triggered, so that a socket which cannot be served, for want of descriptors, does not make the thread spin.
fn watch(epoll: BorrowedFd<'_>, socket: &OwnedFd) -> io::Result<()> {
    epoll::add(epoll, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN | epoll::EventFlags::ET)
}

fn is_same_user(socket: &OwnedFd) -> bool {
    sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}
