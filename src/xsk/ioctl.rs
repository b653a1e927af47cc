//! The interface ioctls and socket options that no crate of ours wraps. Requests are plain bytes.

#![allow(unsafe_code)]

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, SocketAddrAny, SocketFlags, SocketType};

/// The driver of one interface, in the network namespace where this was made.
pub struct Driver {
    socket: OwnedFd,
    index: u32,
}

/// Sends ethtool commands. Tests put a model of a NIC behind it.
pub trait Ethtool {
    /// `command` is the whole struct in 32-bit words, its number first, with room for all that it says it holds.
    fn ethtool(&self, command: &mut [u32]) -> io::Result<()>;
}

impl Driver {
    pub fn new(index: u32) -> io::Result<Self> {
        let socket =
            rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        Ok(Self { socket, index })
    }

    /// `SIOCGHWTSTAMP` or `SIOCSHWTSTAMP`. Gives the configuration that the driver answers with.
    pub fn timestamping(
        &self,
        request: libc::c_ulong,
        mut config: libc::hwtstamp_config,
    ) -> io::Result<libc::hwtstamp_config> {
        assert!(request == libc::SIOCGHWTSTAMP || request == libc::SIOCSHWTSTAMP);
        // SAFETY: both requests read or write one `hwtstamp_config`.
        unsafe { self.call(request, (&raw mut config).cast()) }.map(|()| config)
    }

    /// # Safety
    /// `data` must be valid for all that `request` reads and writes.
    unsafe fn call(&self, request: libc::c_ulong, data: *mut libc::c_char) -> io::Result<()> {
        // The name is looked up each time, so that no other interface is touched after a renaming.
        let name = rustix::net::netdevice::index_to_name(&self.socket, self.index)?;
        let mut frame =
            libc::ifreq { ifr_name: [0; _], ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: data } };
        frame.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as libc::c_char);
        // SAFETY: the name is terminated, being shorter than the array, and the caller vouches for the data.
        match unsafe { libc::ioctl(self.socket.as_raw_fd(), request as _, &raw mut frame) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

impl Ethtool for Driver {
    fn ethtool(&self, command: &mut [u32]) -> io::Result<()> {
        // SAFETY: the kernel stays within the command's struct, which this module's users size as the trait says.
        unsafe { self.call(libc::SIOCETHTOOL, command.as_mut_ptr().cast()) }
    }
}

/// Sets an integer at the level `SOL_SOCKET`.
pub fn set_socket_option(socket: BorrowedFd<'_>, option: i32, value: i32) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, option, value)
}

/// Has a UDP socket queue ICMP errors for [`take_error`].
pub fn keep_errors(socket: BorrowedFd<'_>, is_ipv4: bool) -> io::Result<()> {
    let (level, option) =
        if is_ipv4 { (libc::SOL_IP, libc::IP_RECVERR) } else { (libc::SOL_IPV6, libc::IPV6_RECVERR) };
    set_option(socket, level, option, 1)
}

/// The destination and errno of the oldest error. `quoted` gets the start of the payload that caused it.
pub fn take_error(socket: BorrowedFd<'_>, quoted: &mut [u8]) -> Option<(Option<SocketAddr>, i32)> {
    let mut payload = libc::iovec { iov_base: quoted.as_mut_ptr().cast(), iov_len: quoted.len() };
    let mut control = [0u64; 16];
    // SAFETY: the structs are plain data, and the kernel writes within the lengths in the header. Its only control
    // message is `struct sock_extended_err`, which starts with the errno.
    unsafe {
        let (mut name, mut header): (libc::sockaddr_storage, libc::msghdr) = std::mem::zeroed();
        (header.msg_name, header.msg_namelen) = ((&raw mut name).cast(), size_of_val(&name) as _);
        (header.msg_iov, header.msg_iovlen) = (&raw mut payload, 1);
        (header.msg_control, header.msg_controllen) =
            (control.as_mut_ptr().cast(), size_of_val(&control) as _);
        if libc::recvmsg(socket.as_raw_fd(), &mut header, libc::MSG_ERRQUEUE | libc::MSG_DONTWAIT) < 0 {
            // An error that found the queue full is left only here, and would make `poll` return for ever.
            let _ = rustix::net::sockopt::socket_error(socket);
            return None;
        }
        let errno =
            libc::CMSG_FIRSTHDR(&header).as_ref().map_or(0, |first| *libc::CMSG_DATA(first).cast::<i32>());
        let peer = (header.msg_namelen != 0)
            .then(|| SocketAddrAny::read(header.msg_name.cast(), header.msg_namelen));
        Some((peer.and_then(|peer| peer.try_into().ok()), errno))
    }
}

fn set_option(socket: BorrowedFd<'_>, level: i32, option: i32, value: i32) -> io::Result<()> {
    let length = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the value is readable for that length.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
