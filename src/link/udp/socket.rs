//! A UDP socket with segmentation and receive offload.
//!
//! It makes raw system calls: libc's wrappers are cancellation points, which cost two atomic operations each and
//! could unwind a thread while it holds the claim.

#![allow(unsafe_code)]

use std::io;
use std::mem::{self, MaybeUninit};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use libc::{c_int, c_long};
use rustix::net::SocketAddrAny;

use crate::link::Origin;

/// Room for three control messages of an `int` each, aligned as `cmsghdr` is.
type ControlBuffer = [u64; 9];

pub struct Socket {
    inner: UdpSocket,
    is_ipv4: bool,
    /// What the socket sends with, so that most packets need no control message.
    traffic_class: u8,
}

/// One datagram, which receive offload may have merged from several.
pub struct Datagram {
    pub origin: Origin,
    pub length: usize,
    /// The length of each but the last.
    pub segment: usize,
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl Socket {
    pub fn new(inner: UdpSocket, traffic_class: u8) -> io::Result<Self> {
        let socket = Self { is_ipv4: inner.local_addr()?.is_ipv4(), inner, traffic_class };
        let (level, class) = socket.traffic_class_option();
        socket.set(level, class, traffic_class.into())?;
        if socket.is_ipv4 {
            // Don't Fragment on an unconnected socket makes the kernel send IP ID 0, which the ICRC relies on.
            socket.set(level, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
            socket.set(level, libc::IP_RECVTOS, 1)?;
        } else {
            socket.set(level, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
            socket.set(level, libc::IPV6_RECVTCLASS, 1)?;
            // Other RoCE stacks leave the checksum zero.
            socket.set(libc::SOL_UDP, libc::UDP_NO_CHECK6_RX, 1)?;
        }
        Ok(socket)
    }

    pub fn report_hop_limits(&self) -> io::Result<()> {
        match self.is_ipv4 {
            true => self.set(libc::SOL_IP, libc::IP_RECVTTL, 1),
            false => self.set(libc::SOL_IPV6, libc::IPV6_RECVHOPLIMIT, 1),
        }
    }

    /// Returns false if the kernel has no segmentation offload.
    pub fn probe_segmentation(&self) -> bool {
        self.set(libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }

    /// Returns false if the kernel has no receive offload.
    pub fn enable_merging(&self) -> bool {
        self.set(libc::SOL_UDP, libc::UDP_GRO, 1).is_ok()
    }

    /// Asks for buffers of `bytes`, past the host's cap if this process may. Returns what the receive buffer got.
    pub fn size_buffers(&self, bytes: u32) -> io::Result<u32> {
        for (forced, capped) in
            [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
        {
            self.set(libc::SOL_SOCKET, forced, bytes as c_int)
                .or_else(|_| self.set(libc::SOL_SOCKET, capped, bytes as c_int))?;
        }
        // The kernel doubles the figure, to allow for its own overhead.
        Ok((rustix::net::sockopt::socket_recv_buffer_size(self)? / 2) as u32)
    }

    /// Datagrams that the kernel has dropped on their way into this socket.
    pub fn drops(&self) -> u32 {
        let mut fields = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
        let mut length = size_of_val(&fields) as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes. On failure the fields stay zero.
        unsafe {
            libc::getsockopt(
                self.fd(),
                libc::SOL_SOCKET,
                libc::SO_MEMINFO,
                fields.as_mut_ptr().cast(),
                &mut length,
            )
        };
        fields[libc::SK_MEMINFO_DROPS as usize]
    }

    fn fd(&self) -> c_int {
        self.inner.as_raw_fd()
    }

    fn traffic_class_option(&self) -> (c_int, c_int) {
        if self.is_ipv4 { (libc::SOL_IP, libc::IP_TOS) } else { (libc::SOL_IPV6, libc::IPV6_TCLASS) }
    }

    fn set(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        // SAFETY: the value is an `int`, of the stated size.
        let result = unsafe {
            libc::setsockopt(self.fd(), level, name, (&raw const value).cast(), size_of::<c_int>() as _)
        };
        outcome(result.into()).map(drop)
    }

    /// Sends `bytes` as packets of `segment` bytes, of which the last may be shorter.
    #[inline]
    pub fn send(&self, to: SocketAddr, traffic_class: u8, bytes: &[u8], segment: usize) -> io::Result<()> {
        let to = SocketAddrAny::from(to);
        let (fd, flags) = (c_long::from(self.fd()), c_long::from(libc::MSG_DONTWAIT));
        if bytes.len() <= segment && traffic_class == self.traffic_class {
            let to_len = to.addr_len() as c_long;
            // SAFETY: the kernel reads the bytes and the address, within their stated lengths.
            let sent = unsafe {
                libc::syscall(libc::SYS_sendto, fd, bytes.as_ptr(), bytes.len(), flags, to.as_ptr(), to_len)
            };
            return outcome(sent).map(drop);
        }
        let mut piece = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let mut control: ControlBuffer = [0; _];
        let mut message =
            message(to.as_ptr().cast_mut().cast(), to.addr_len() as usize, &mut piece, &mut control);
        message.msg_controllen = 0;
        // SAFETY: two control messages fit the buffer, and the kernel only reads what `message` points to.
        unsafe {
            if bytes.len() > segment {
                append(&mut message, (libc::SOL_UDP, libc::UDP_SEGMENT), segment as u16);
            }
            if traffic_class != self.traffic_class {
                append(&mut message, self.traffic_class_option(), c_int::from(traffic_class));
            }
            outcome(libc::syscall(libc::SYS_sendmsg, fd, &raw const message, flags)).map(drop)
        }
    }

    /// Takes the next datagram, if one has arrived. `buffer` must hold 64 KiB.
    #[inline]
    pub fn receive(&self, buffer: &mut [u8]) -> Option<Datagram> {
        let mut from = MaybeUninit::<libc::sockaddr_in6>::zeroed();
        let mut piece = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let mut control: ControlBuffer = [0; _];
        let mut message = message(from.as_mut_ptr().cast(), size_of_val(&from), &mut piece, &mut control);
        let (fd, flags) = (c_long::from(self.fd()), c_long::from(libc::MSG_DONTWAIT));
        // SAFETY: the kernel writes within the lengths in `message`.
        let length =
            usize::try_from(unsafe { libc::syscall(libc::SYS_recvmsg, fd, &raw mut message, flags) }).ok()?;

        // SAFETY: the address is initialised, and of the socket's family.
        let source = unsafe {
            if self.is_ipv4 {
                let from = from.as_ptr().cast::<libc::sockaddr_in>().read();
                (Ipv4Addr::from(from.sin_addr.s_addr.to_ne_bytes()), u16::from_be(from.sin_port)).into()
            } else {
                let from = from.assume_init();
                (Ipv6Addr::from(from.sin6_addr.s6_addr), u16::from_be(from.sin6_port)).into()
            }
        };
        let mut datagram =
            Datagram { origin: Origin { source, traffic_class: 0, hop_limit: 0 }, length, segment: length };
        // SAFETY: the kernel has filled the buffer with whole control messages, each padded to at least an `int`.
        unsafe {
            let mut next = libc::CMSG_FIRSTHDR(&message);
            while let Some(header) = next.as_ref() {
                let data = libc::CMSG_DATA(next);
                let int = data.cast::<c_int>().read();
                match (header.cmsg_level, header.cmsg_type) {
                    (libc::SOL_UDP, libc::UDP_GRO) => datagram.segment = int as usize,
                    (libc::SOL_IP, libc::IP_TOS) => datagram.origin.traffic_class = data.read(),
                    (libc::SOL_IPV6, libc::IPV6_TCLASS) => datagram.origin.traffic_class = int as u8,
                    (libc::SOL_IP, libc::IP_TTL) | (libc::SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                        datagram.origin.hop_limit = int as u8
                    }
                    _ => {}
                }
                next = libc::CMSG_NXTHDR(&message, next);
            }
        }
        Some(datagram)
    }
}

#[inline]
fn outcome(result: c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

#[inline]
fn message(
    address: *mut libc::c_void,
    address_len: usize,
    piece: &mut libc::iovec,
    control: &mut ControlBuffer,
) -> libc::msghdr {
    // SAFETY: all zeros is a valid `msghdr`, whose padding fields differ between C libraries.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    (message.msg_name, message.msg_namelen) = (address, address_len as _);
    (message.msg_iov, message.msg_iovlen) = (piece, 1);
    (message.msg_control, message.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(control) as _);
    message
}

/// # Safety
/// The message's control buffer must have room for one more `T`.
#[inline]
unsafe fn append<T>(message: &mut libc::msghdr, (level, kind): (c_int, c_int), value: T) {
    // SAFETY: the used length is a sum of `CMSG_SPACE`s, so the new header is aligned, and the caller gives room.
    unsafe {
        let header = message.msg_control.byte_add(message.msg_controllen as _).cast::<libc::cmsghdr>();
        ((*header).cmsg_level, (*header).cmsg_type) = (level, kind);
        (*header).cmsg_len = libc::CMSG_LEN(size_of::<T>() as _) as _;
        libc::CMSG_DATA(header).cast::<T>().write(value);
        message.msg_controllen = (message.msg_controllen as u32 + libc::CMSG_SPACE(size_of::<T>() as _)) as _;
    }
}
