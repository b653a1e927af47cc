//! The interface ioctls and socket options that no crate of ours wraps. Requests are plain bytes.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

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
    let length = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the value is readable for that length.
    match unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, (&raw const value).cast(), length)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
