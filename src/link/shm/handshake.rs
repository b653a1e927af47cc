//! How two devices meet: over an abstract Unix socket, which leaves no file behind and tells who is calling.
//!
//! The sender offers its ring's file, and the receiver answers with its doorbell. The connection then stays open and
//! silent, so that each learns when the other has gone.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

use super::ring::{Reader, Shape};
use crate::fork::CloseOnFork;
use crate::types::Gid;
use crate::wire::ROCE_PORT;

/// The upper half of every `shm` device's GID: a unique local prefix that spells "adverb".
const PREFIX: u64 = 0xfd61_6476_6572_6200;
/// The version of the handshake and of the ring's layout.
const VERSION: u64 = 1;
/// In a welcome: the receiver takes frames.
const TAKES_FRAMES: u64 = 1;
/// How long an `shm` device waits for a welcome.
const PATIENCE: Duration = Duration::from_secs(10);

pub type Stream = CloseOnFork<UnixStream>;
pub type Listener = CloseOnFork<UnixListener>;

/// The two ends of a ring, as this device knows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pairing {
    /// Our address, unless it is the device's main one.
    pub ours: Option<IpAddr>,
    pub peer: (IpAddr, u16),
}

/// Which devices can find each other.
#[derive(Clone, Debug)]
pub enum Scope {
    /// The `shm` devices of this name. Each has a random number, which is the lower half of its GID.
    Group(String),
    /// The network devices of this network namespace, by their addresses.
    Host,
}

pub fn address_in_group(number: u64) -> SocketAddr {
    (Ipv6Addr::from_bits(u128::from(PREFIX) << 64 | u128::from(number)), ROCE_PORT).into()
}

pub fn number_in_group(ip: IpAddr) -> Option<u64> {
    let IpAddr::V6(ip) = ip else { return None };
    ((ip.to_bits() >> 64) as u64 == PREFIX).then_some(ip.to_bits() as u64)
}

impl Scope {
    fn socket_name(&self, (ip, port): (IpAddr, u16)) -> io::Result<net::SocketAddr> {
        net::SocketAddr::from_abstract_name(match self {
            Self::Group(group) => format!("adverb/shm/{group}/{:016x}", number_in_group(ip).unwrap_or(0)),
            Self::Host => format!("adverb/local/{ip}/{port}"),
        })
    }

    pub fn listen(&self, address: (IpAddr, u16)) -> io::Result<Listener> {
        let listener = UnixListener::bind_addr(&self.socket_name(address)?)?;
        listener.set_nonblocking(true)?;
        Ok(CloseOnFork::new(listener))
    }

    /// Connects to the device at `address`, if it is the same user's.
    pub fn call(&self, address: (IpAddr, u16)) -> io::Result<Stream> {
        let stream = UnixStream::connect_addr(&self.socket_name(address)?)?;
        check_user(&stream)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(CloseOnFork::new(stream))
    }

    /// Offers a ring from the device at `sender`.
    pub fn offer(
        &self,
        stream: &UnixStream,
        (ip, port): (IpAddr, u16),
        file: BorrowedFd<'_>,
        shape: Shape,
    ) -> io::Result<()> {
        let (Shape { size, origin }, bits) = (shape, u128::from_be_bytes(Gid::from(ip).0));
        match self {
            Self::Group(_) => send(stream, &[VERSION, bits as u64, size, origin], file),
            Self::Host => {
                send(stream, &[VERSION, bits as u64, size, origin, (bits >> 64) as u64, port.into()], file)
            }
        }
    }

    /// Takes the ring on offer, and tells whose it is. [`welcome`] must follow.
    pub fn take_offer(&self, stream: &UnixStream, populate: bool) -> io::Result<((IpAddr, u16), Reader)> {
        let ([_, low, size, origin, high, port], file) = receive(stream)?;
        let sender = match self {
            Self::Group(_) => (address_in_group(low).ip(), ROCE_PORT),
            Self::Host => (Gid((u128::from(high) << 64 | u128::from(low)).to_be_bytes()).ip(), port as u16),
        };
        Ok((sender, Reader::open(file.as_fd(), Shape { size, origin }, populate)?))
    }
}

pub fn check_user(stream: &UnixStream) -> io::Result<()> {
    match rustix::net::sockopt::socket_peercred(stream)?.uid == rustix::process::geteuid() {
        true => Ok(()),
        false => Err(rustix::io::Errno::ACCESS.into()),
    }
}

pub fn welcome(stream: &UnixStream, doorbell: BorrowedFd<'_>, takes_frames: bool) -> io::Result<()> {
    send(stream, &[VERSION, if takes_frames { TAKES_FRAMES } else { 0 }, 0, 0], doorbell)
}

/// Returns the receiver's doorbell, and whether it takes frames.
pub fn take_welcome(stream: &UnixStream) -> io::Result<(OwnedFd, bool)> {
    receive(stream).map(|(words, doorbell)| (doorbell, words[1] & TAKES_FRAMES != 0))
}

fn send(stream: &UnixStream, words: &[u64], descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let (descriptors, bytes) =
        ([descriptor], words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>());
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(stream, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// A message has at least four words. Those that it lacks are 0.
fn receive(stream: &UnixStream) -> io::Result<([u64; 6], OwnedFd)> {
    let mut bytes = [[0; 8]; 6];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let pieces = &mut [IoSliceMut::new(bytes.as_flattened_mut())];
    let length = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(stream, pieces, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?
    .bytes;
    let words = bytes.map(u64::from_ne_bytes);
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let descriptor = descriptor.filter(|_| length >= size_of::<[u64; 4]>() && words[0] == VERSION);
    Ok((words, descriptor.ok_or(rustix::io::Errno::CONNRESET)?))
}
