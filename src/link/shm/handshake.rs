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
use crate::wire::ROCE_PORT;

/// The upper half of every `shm` device's GID: a unique local prefix that spells "adverb".
const PREFIX: u64 = 0xfd61_6476_6572_6200;
/// The version of the handshake and of the ring's layout.
const VERSION: u64 = 1;
const PATIENCE: Duration = Duration::from_secs(10);

/// A device's random number, which is the lower half of its GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId(pub u64);

impl DeviceId {
    pub fn of(ip: IpAddr) -> Option<Self> {
        let IpAddr::V6(ip) = ip else { return None };
        ((ip.to_bits() >> 64) as u64 == PREFIX).then_some(Self(ip.to_bits() as u64))
    }

    pub fn address(self) -> SocketAddr {
        (Ipv6Addr::from_bits(u128::from(PREFIX) << 64 | u128::from(self.0)), ROCE_PORT).into()
    }

    fn socket_name(self, group: &str) -> io::Result<net::SocketAddr> {
        net::SocketAddr::from_abstract_name(format!("adverb/shm/{group}/{:016x}", self.0))
    }

    pub fn listen(self, group: &str) -> io::Result<UnixListener> {
        let listener = UnixListener::bind_addr(&self.socket_name(group)?)?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    /// Connects to this device, if it is the same user's.
    pub fn call(self, group: &str) -> io::Result<UnixStream> {
        let stream = UnixStream::connect_addr(&self.socket_name(group)?)?;
        check_user(&stream)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(stream)
    }
}

pub fn check_user(stream: &UnixStream) -> io::Result<()> {
    match rustix::net::sockopt::socket_peercred(stream)?.uid == rustix::process::geteuid() {
        true => Ok(()),
        false => Err(rustix::io::Errno::ACCESS.into()),
    }
}

/// Offers a ring, and returns the receiver's doorbell.
pub fn offer(
    stream: &UnixStream,
    sender: DeviceId,
    file: BorrowedFd<'_>,
    shape: Shape,
) -> io::Result<OwnedFd> {
    send(stream, [VERSION, sender.0, shape.size, shape.origin], file)?;
    receive(stream).map(|(_, doorbell)| doorbell)
}

/// Takes the ring on offer. [`welcome`] must follow.
pub fn take_offer(stream: &UnixStream) -> io::Result<(DeviceId, Reader)> {
    let ([_, sender, size, origin], file) = receive(stream)?;
    Ok((DeviceId(sender), Reader::open(file.as_fd(), Shape { size, origin })?))
}

pub fn welcome(stream: &UnixStream, doorbell: BorrowedFd<'_>) -> io::Result<()> {
    send(stream, [VERSION, 0, 0, 0], doorbell)
}

fn send(stream: &UnixStream, words: [u64; 4], descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let (descriptors, bytes) = ([descriptor], words.map(u64::to_ne_bytes));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(stream, &[IoSlice::new(bytes.as_flattened())], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn receive(stream: &UnixStream) -> io::Result<([u64; 4], OwnedFd)> {
    let mut bytes = [[0; 8]; 4];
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
    let descriptor = descriptor.filter(|_| length == size_of_val(&words) && words[0] == VERSION);
    Ok((words, descriptor.ok_or(rustix::io::Errno::CONNRESET)?))
}
