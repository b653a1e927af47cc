//! A UDP socket with segmentation and receive offload.
//!
//! It makes raw system calls: libc's wrappers are cancellation points, which cost two atomic operations each and
//! could unwind a thread while it holds the engine's lock.

#![allow(unsafe_code)]

use std::io;
use std::mem::{self, MaybeUninit};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{c_int, c_long};
use rustix::net::SocketAddrAny;

use crate::fork::CloseOnFork;
use crate::link::{NextHop, Origin};

/// Messages in one system call.
pub const MAX_MESSAGES: usize = 32;
/// Room for one received datagram. It is no power of two, so that slots do not share cache sets.
pub const SLOT_LEN: usize = (1 << 16) + 17 * 64;
/// On loopback each packet to a closed port leaves an error for the next send to find.
const SEND_ATTEMPTS: u32 = 3;

/// Room for three control messages of an `int` each, aligned as `cmsghdr` is.
type ControlBuffer = [u64; 9];

pub struct Socket {
    inner: CloseOnFork<UdpSocket>,
    local: SocketAddr,
    /// How its datagrams' origins name it: see [`Self::numbered`].
    destination: (Option<IpAddr>, NextHop),
    /// Some call has failed, perhaps for an ICMP error that now waits in the error queue.
    may_have_errors: AtomicBool,
    /// What the socket sends with, so that most packets need no control message.
    traffic_class: u8,
}

/// One datagram, which receive offload may have merged from several.
pub struct Datagram {
    pub origin: Origin,
    /// The length of each but the last.
    pub segment: usize,
}

/// Bytes to send as datagrams of `segment`, of which the last may be shorter.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    /// `None` on a connected socket.
    pub to: Option<SocketAddr>,
    pub traffic_class: u8,
    pub bytes: &'a [u8],
    pub segment: usize,
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl Socket {
    pub fn new(inner: UdpSocket, traffic_class: u8) -> io::Result<Self> {
        let mut socket = Self {
            local: inner.local_addr()?,
            destination: Default::default(),
            may_have_errors: false.into(),
            inner: CloseOnFork::new(inner),
            traffic_class,
        };
        socket.set_traffic_class(traffic_class)?;
        let (level, _) = socket.traffic_class_option();
        if socket.local.is_ipv4() {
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

    #[inline]
    pub fn local(&self) -> SocketAddr {
        self.local
    }

    /// Makes it one of the device's further sockets, which `next_hop` stands for.
    pub fn numbered(mut self, next_hop: NextHop) -> Self {
        self.destination = (Some(self.local.ip()), next_hop);
        self
    }

    /// Lets what it sends to a group leave by `interface`, and cross routers.
    pub fn send_to_groups_by(&self, interface: u32) -> io::Result<()> {
        const HOP_LIMIT: c_int = 64;
        if self.local.is_ipv4() {
            // Here the address that it is bound to chooses the interface.
            return self.set(libc::SOL_IP, libc::IP_MULTICAST_TTL, HOP_LIMIT);
        }
        self.set(libc::SOL_IPV6, libc::IPV6_MULTICAST_IF, interface as c_int)?;
        self.set(libc::SOL_IPV6, libc::IPV6_MULTICAST_HOPS, HOP_LIMIT)
    }

    pub fn traffic_class(&self) -> u8 {
        self.traffic_class
    }

    pub fn set_traffic_class(&mut self, traffic_class: u8) -> io::Result<()> {
        let (level, name) = self.traffic_class_option();
        self.set(level, name, traffic_class.into()).map(|()| self.traffic_class = traffic_class)
    }

    pub fn connect(&self, to: SocketAddr) -> io::Result<()> {
        self.inner.connect(to)
    }

    /// Has the kernel keep ICMP errors for [`Self::take_error`].
    pub fn report_errors(&self) -> io::Result<()> {
        match self.local.is_ipv4() {
            true => self.set(libc::SOL_IP, libc::IP_RECVERR, 1),
            false => self.set(libc::SOL_IPV6, libc::IPV6_RECVERR, 1),
        }
    }

    /// Tells network namespaces apart, since Linux 5.14.
    pub fn namespace(&self) -> Option<[u32; 2]> {
        const SO_NETNS_COOKIE: c_int = 71;
        self.get(libc::SOL_SOCKET, SO_NETNS_COOKIE)
    }

    pub fn report_hop_limits(&self) -> io::Result<()> {
        match self.local.is_ipv4() {
            true => self.set(libc::SOL_IP, libc::IP_RECVTTL, 1),
            false => self.set(libc::SOL_IPV6, libc::IPV6_RECVHOPLIMIT, 1),
        }
    }

    /// Returns false if the kernel has no segmentation offload. gVisor lets any option be set, so this reads it.
    pub fn probe_segmentation(&self) -> bool {
        self.get::<1>(libc::SOL_UDP, libc::UDP_SEGMENT).is_some()
    }

    /// Returns false if the kernel has no receive offload.
    pub fn enable_merging(&self) -> bool {
        self.set(libc::SOL_UDP, libc::UDP_GRO, 1).is_ok()
    }

    /// Asks for buffers of `bytes`, past the host's cap if this process may. Returns what the receive buffer got.
    pub fn size_buffers(&self, bytes: u32) -> io::Result<u32> {
        self.size_send_buffer(bytes)?;
        self.size_buffer(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF, bytes)?;
        // The kernel doubles the figure, to allow for its own overhead.
        Ok((rustix::net::sockopt::socket_recv_buffer_size(self)? / 2) as u32)
    }

    pub fn size_send_buffer(&self, bytes: u32) -> io::Result<()> {
        self.size_buffer(libc::SO_SNDBUFFORCE, libc::SO_SNDBUF, bytes)
    }

    fn size_buffer(&self, forced: c_int, capped: c_int, bytes: u32) -> io::Result<()> {
        self.set(libc::SOL_SOCKET, forced, bytes as c_int)
            .or_else(|_| self.set(libc::SOL_SOCKET, capped, bytes as c_int))
    }

    /// Datagrams that the kernel has dropped on their way into this socket.
    pub fn drops(&self) -> u32 {
        const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
        self.get::<{ DROPS + 1 }>(libc::SOL_SOCKET, libc::SO_MEMINFO).map_or(0, |fields| fields[DROPS])
    }

    fn get<const WORDS: usize>(&self, level: c_int, name: c_int) -> Option<[u32; WORDS]> {
        let mut value = [0; WORDS];
        let mut length = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes.
        (unsafe { libc::getsockopt(self.fd(), level, name, value.as_mut_ptr().cast(), &mut length) } == 0)
            .then_some(value)
    }

    fn fd(&self) -> c_int {
        self.inner.as_raw_fd()
    }

    fn traffic_class_option(&self) -> (c_int, c_int) {
        if self.local.is_ipv4() { (libc::SOL_IP, libc::IP_TOS) } else { (libc::SOL_IPV6, libc::IPV6_TCLASS) }
    }

    fn set(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        // SAFETY: the value is an `int`, of the stated size.
        let result = unsafe {
            libc::setsockopt(self.fd(), level, name, (&raw const value).cast(), size_of::<c_int>() as _)
        };
        outcome(result.into()).map(drop)
    }

    /// Sends up to [`MAX_MESSAGES`] with one system call, and returns how many. It fails only if the first does.
    #[inline]
    pub fn send_all<'a>(
        &self,
        messages: impl ExactSizeIterator<Item = Message<'a>> + Clone,
    ) -> io::Result<usize> {
        let (count, mut attempts) = (messages.len().min(MAX_MESSAGES), 0);
        loop {
            let sent = match messages.clone().next() {
                Some(only) if count == 1 => self.send_one(&only).map(|_| 1),
                _ => self.send_several(messages.clone()),
            };
            if sent.as_ref().is_ok_and(|&sent| sent == count) {
                return sent;
            }
            self.may_have_errors.store(true, Relaxed);
            // The kernel reports an earlier packet's ICMP error in place of sending this one.
            let may_be_stale =
                |error: &io::Error| !matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOBUFS));
            attempts += 1;
            if attempts == SEND_ATTEMPTS || !sent.as_ref().is_err_and(may_be_stale) {
                return sent;
            }
        }
    }

    #[inline]
    fn send_one(&self, message: &Message<'_>) -> io::Result<usize> {
        let (fd, flags) = (c_long::from(self.fd()), c_long::from(libc::MSG_DONTWAIT));
        let Message { bytes, segment, traffic_class, .. } = *message;
        if bytes.len() <= segment && traffic_class == self.traffic_class {
            let to = message.to.map(SocketAddrAny::from);
            let (to, to_len) =
                to.as_ref().map_or((ptr::null(), 0), |to| (to.as_ptr(), to.addr_len() as c_long));
            // SAFETY: the kernel reads the bytes and the address, within their stated lengths.
            return outcome(unsafe {
                libc::syscall(libc::SYS_sendto, fd, bytes.as_ptr(), bytes.len(), flags, to, to_len)
            });
        }
        let mut parts = MaybeUninit::uninit();
        let header = self.prepare(message, &mut parts);
        // SAFETY: the kernel only reads what the header points to, which is the message and `parts`.
        outcome(unsafe { libc::syscall(libc::SYS_sendmsg, fd, &raw const header, flags) })
    }

    #[inline(never)]
    fn send_several<'a>(&self, messages: impl Iterator<Item = Message<'a>>) -> io::Result<usize> {
        let mut parts = [const { MaybeUninit::uninit() }; MAX_MESSAGES];
        let (mut headers, mut count) = ([MaybeUninit::uninit(); MAX_MESSAGES], 0 as c_long);
        for ((header, parts), message) in headers.iter_mut().zip(&mut parts).zip(messages) {
            header.write(libc::mmsghdr { msg_hdr: self.prepare(&message, parts), msg_len: 0 });
            count += 1;
        }
        let (fd, flags) = (c_long::from(self.fd()), c_long::from(libc::MSG_DONTWAIT));
        // SAFETY: `count` headers are initialised, and point to the messages and to `parts`.
        outcome(unsafe { libc::syscall(libc::SYS_sendmmsg, fd, headers.as_mut_ptr(), count, flags) })
    }

    /// The header for `message`. It points into `parts`.
    #[inline]
    fn prepare(&self, message: &Message<'_>, parts: &mut MaybeUninit<Outgoing>) -> libc::msghdr {
        let Message { to, bytes, segment, traffic_class } = *message;
        let piece = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let (to, piece, control) = parts.write((to.map(SocketAddrAny::from), piece, [0; _]));
        let (to, to_len) = to.as_ref().map_or((ptr::null(), 0), |to| (to.as_ptr(), to.addr_len() as usize));
        let mut header = header(to.cast_mut().cast(), to_len, piece, control);
        header.msg_controllen = 0;
        // SAFETY: two control messages fit the buffer.
        unsafe {
            if bytes.len() > segment {
                append(&mut header, (libc::SOL_UDP, libc::UDP_SEGMENT), segment as u16);
            }
            if traffic_class != self.traffic_class {
                append(&mut header, self.traffic_class_option(), c_int::from(traffic_class));
            }
        }
        header
    }

    /// Passes what has arrived to `each`: a datagram for each [`SLOT_LEN`] bytes of `buffer`, and at most `N`.
    #[inline(always)]
    pub fn receive<const N: usize>(&self, buffer: &mut [u8], mut each: impl FnMut(&Datagram, &[u8])) {
        let mut parts = [const { MaybeUninit::<Incoming<ControlBuffer>>::uninit() }; N];
        let (mut headers, mut slots) = ([MaybeUninit::<libc::mmsghdr>::uninit(); N], 0 as c_long);
        for ((header, parts), slot) in
            headers.iter_mut().zip(&mut parts).zip(buffer.as_chunks_mut::<SLOT_LEN>().0)
        {
            header.write(libc::mmsghdr { msg_hdr: Incoming::header(parts, slot), msg_len: 0 });
            slots += 1;
        }
        let (fd, flags) = (c_long::from(self.fd()), c_long::from(libc::MSG_DONTWAIT));
        let first = headers.as_mut_ptr().cast::<libc::mmsghdr>();
        // SAFETY: `slots` headers are initialised, and the kernel writes within the lengths in them.
        let count = unsafe {
            if slots == 1 {
                let length = outcome(libc::syscall(libc::SYS_recvmsg, fd, first, flags));
                length.map(|length| (*first).msg_len = length as _).map(|()| 1)
            } else {
                outcome(libc::syscall(
                    libc::SYS_recvmmsg,
                    fd,
                    first,
                    slots,
                    flags,
                    ptr::null::<libc::timespec>(),
                ))
            }
        };
        if count.as_ref().is_err_and(|error| error.raw_os_error() != Some(libc::EAGAIN)) {
            self.may_have_errors.store(true, Relaxed);
        }
        for (header, slot) in headers[..count.unwrap_or(0)].iter().zip(buffer.as_chunks::<SLOT_LEN>().0) {
            // SAFETY: the kernel has just filled this header and what it points to.
            let (datagram, length) = unsafe {
                let libc::mmsghdr { msg_hdr, msg_len } = header.assume_init_ref();
                (self.describe(msg_hdr, *msg_len as usize).0, *msg_len as usize)
            };
            each(&datagram, &slot[..length]);
        }
    }

    #[inline]
    pub fn may_have_errors(&self) -> bool {
        self.may_have_errors.load(Relaxed)
    }

    /// Takes the next error: where our packet went, how much of it is in `quoted`, and the errno.
    pub fn take_error(&self, quoted: &mut [u8]) -> Option<(Origin, usize, c_int)> {
        let mut parts = MaybeUninit::<Incoming<[u64; 32]>>::uninit();
        let mut header = Incoming::header(&mut parts, quoted);
        let (fd, flags) = (c_long::from(self.fd()), c_long::from(libc::MSG_DONTWAIT | libc::MSG_ERRQUEUE));
        // SAFETY: the kernel writes within the lengths in the header.
        let length = outcome(unsafe { libc::syscall(libc::SYS_recvmsg, fd, &raw mut header, flags) });
        self.may_have_errors.store(length.is_ok(), Relaxed);
        let length = length.ok()?;
        // SAFETY: the kernel has just filled the header and what it points to.
        let (datagram, errno) = unsafe { self.describe(&header, length) };
        Some((datagram.origin, length, errno))
    }

    /// What the kernel says of a datagram, and the errno of one from the error queue.
    ///
    /// # Safety
    /// `header` must come from [`Incoming::header`], and have been filled by the kernel.
    #[inline(always)]
    unsafe fn describe(&self, header: &libc::msghdr, length: usize) -> (Datagram, c_int) {
        // SAFETY: the address is initialised, and of the socket's family.
        let source = unsafe {
            if self.local.is_ipv4() {
                let from = header.msg_name.cast::<libc::sockaddr_in>().read();
                (Ipv4Addr::from(from.sin_addr.s_addr.to_ne_bytes()), u16::from_be(from.sin_port)).into()
            } else {
                let from = header.msg_name.cast::<libc::sockaddr_in6>().read();
                (Ipv6Addr::from(from.sin6_addr.s6_addr), u16::from_be(from.sin6_port)).into()
            }
        };
        let origin = Origin {
            source,
            traffic_class: 0,
            hop_limit: 0,
            next_hop: self.destination.1,
            destination: self.destination.0,
        };
        let (mut datagram, mut errno) = (Datagram { origin, segment: length }, 0);
        // SAFETY: the kernel has filled the buffer with whole control messages, each padded to at least an `int`.
        unsafe {
            let mut next = libc::CMSG_FIRSTHDR(header);
            while let Some(control) = next.as_ref() {
                let data = libc::CMSG_DATA(next);
                let int = data.cast::<c_int>().read();
                match (control.cmsg_level, control.cmsg_type) {
                    (libc::SOL_UDP, libc::UDP_GRO) => datagram.segment = int as usize,
                    (libc::SOL_IP, libc::IP_TOS) => datagram.origin.traffic_class = data.read(),
                    (libc::SOL_IPV6, libc::IPV6_TCLASS) => datagram.origin.traffic_class = int as u8,
                    (libc::SOL_IP, libc::IP_TTL) | (libc::SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                        datagram.origin.hop_limit = int as u8
                    }
                    // `struct sock_extended_err` starts with it.
                    (libc::SOL_IP, libc::IP_RECVERR) | (libc::SOL_IPV6, libc::IPV6_RECVERR) => errno = int,
                    _ => {}
                }
                next = libc::CMSG_NXTHDR(header, next);
            }
        }
        (datagram, errno)
    }
}

/// What the header of a message to send points to.
type Outgoing = (Option<SocketAddrAny>, libc::iovec, ControlBuffer);

/// What the header of a message to receive points to.
struct Incoming<Control>(libc::sockaddr_in6, libc::iovec, Control);

impl<const WORDS: usize> Incoming<[u64; WORDS]> {
    #[inline(always)]
    fn header(parts: &mut MaybeUninit<Self>, buffer: &mut [u8]) -> libc::msghdr {
        let piece = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: all zeros is a valid address.
        let Self(from, piece, control) = parts.write(Self(unsafe { mem::zeroed() }, piece, [0; _]));
        header(ptr::from_mut(from).cast(), size_of::<libc::sockaddr_in6>(), piece, control)
    }
}

#[inline]
fn outcome(result: c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

#[inline]
fn header(
    address: *mut libc::c_void,
    address_len: usize,
    piece: &mut libc::iovec,
    control: &mut [u64],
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
