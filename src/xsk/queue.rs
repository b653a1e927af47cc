//! The kernel's AF_XDP socket for one queue of a NIC, with the memory (UMEM) that its frames live in.
//!
//! The UMEM holds the chunks to receive into and then, on the queue that sends, those to send from.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libc::xdp_desc;
use rustix::io::Errno;
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags, XdpUmemReg, XdpUmemRegFlags};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::ioctl::set_socket_option;
use super::ring::Ring;
use crate::error::{Error, Result};
use crate::fork::CloseOnFork;
use crate::memory::{Arena, Pages};

/// The largest chunk that every kernel and page size allows.
pub const CHUNK: usize = 4096;
/// What a received chunk holds, after the kernel's `XDP_PACKET_HEADROOM`.
pub const RECEIVE_ROOM: usize = CHUNK - 256;
/// Room for `struct xsk_tx_metadata`, which has 16 bytes in Linux 6.8 and grows.
pub const TX_METADATA_LEN: usize = 32;

/// Microseconds. An AF_XDP socket polls once whatever this says, but only if it is not zero.
const BUSY_POLL_TIME: i32 = 20;
/// Frames for each poll: the kernel's own NAPI weight.
const BUSY_POLL_BUDGET: i32 = 64;
/// In copy mode every frame that the NIC has not sent yet is charged to this.
const SEND_BUFFER: usize = 4 << 20;

/// Chunks to receive into and to send from. Each is a power of two, or `send` is zero.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub receive: u32,
    pub send: u32,
}

pub struct Queue {
    socket: CloseOnFork<OwnedFd>,
    umem: Arena,
    pub id: u32,
    pub sizes: Sizes,
    /// Sent frames may have metadata in front.
    pub tx_metadata: bool,
}

impl Queue {
    /// With `tx_metadata`, it has that if the kernel does.
    pub fn create(id: u32, sizes: Sizes, tx_metadata: bool) -> Result<Self> {
        let socket =
            rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
                .map_err(|e| {
                    Error::os("create an AF_XDP socket", e).cure(
                "it needs a kernel with CONFIG_XDP_SOCKETS, and a sandbox that allows it; udp: needs neither",
            )
                })?;
        let umem = Arena::new((sizes.receive + sizes.send) as usize * CHUNK)?;
        let register = |with_metadata: bool| {
            let (flags, length) =
                if with_metadata { (libc::XDP_UMEM_TX_METADATA_LEN, TX_METADATA_LEN as u32) } else { (0, 0) };
            let region = XdpUmemReg {
                addr: umem.as_ptr().expose_provenance() as u64,
                len: umem.size() as u64,
                chunk_size: CHUNK as u32,
                headroom: 0,
                flags: XdpUmemRegFlags::from_bits_retain(flags),
                tx_metadata_len: length,
            };
            sockopt::set_xdp_umem_reg(&socket, region).map(|()| with_metadata)
        };
        let tx_metadata = match register(tx_metadata) {
            Err(Errno::INVAL) if tx_metadata => register(false),
            outcome => outcome,
        };
        let tx_metadata = tx_metadata.map_err(|e| {
            Error::os(format_args!("lock {} KiB of memory for queue {id}", umem.size() >> 10), e)
                .cure("raise `ulimit -l`, grant CAP_IPC_LOCK, or ask for a smaller ring")
        })?;
        let queue = Self { socket: CloseOnFork::new(socket), umem, id, sizes, tx_metadata };
        queue.size_rings().map_err(|e| Error::os("create AF_XDP rings", e))?;
        Ok(queue)
    }

    fn size_rings(&self) -> io::Result<()> {
        sockopt::set_xdp_umem_fill_ring_size(self, self.sizes.receive)?;
        sockopt::set_xdp_rx_ring_size(self, self.sizes.receive)?;
        // The kernel insists on a completion ring.
        sockopt::set_xdp_umem_completion_ring_size(self, self.sizes.send.max(1))?;
        if self.sizes.send > 0 {
            sockopt::set_xdp_tx_ring_size(self, self.sizes.send)?;
            sockopt::set_socket_send_buffer_size_force(self, SEND_BUFFER)?;
        }
        Ok(())
    }

    /// The RX ring and the fill ring.
    pub fn map_receive_rings(&self) -> io::Result<(Ring<xdp_desc>, Ring<u64>)> {
        let (layout, size) = (sockopt::xdp_mmap_offsets(self)?, self.sizes.receive);
        Ok((
            Ring::map(self.as_fd(), libc::XDP_PGOFF_RX_RING as u64, layout.rx, size)?,
            Ring::map(self.as_fd(), libc::XDP_UMEM_PGOFF_FILL_RING, layout.fr, size)?,
        ))
    }

    /// The TX ring and the completion ring.
    pub fn map_send_rings(&self) -> io::Result<(Ring<xdp_desc>, Ring<u64>)> {
        let (layout, size) = (sockopt::xdp_mmap_offsets(self)?, self.sizes.send);
        Ok((
            Ring::map(self.as_fd(), u64::from(libc::XDP_PGOFF_TX_RING as u32), layout.tx, size)?,
            Ring::map(self.as_fd(), libc::XDP_UMEM_PGOFF_COMPLETION_RING, layout.cr, size)?,
        ))
    }

    /// A bind that fails may be tried again, with any flags.
    pub fn bind(&self, interface: u32, flags: u16) -> rustix::io::Result<()> {
        rustix::net::bind(
            self,
            &SocketAddrXdp::new(SocketAddrXdpFlags::from_bits_retain(flags), interface, self.id),
        )
    }

    pub fn prefer_busy_polling(&self) -> Result<()> {
        [
            (libc::SO_PREFER_BUSY_POLL, 1),
            (libc::SO_BUSY_POLL, BUSY_POLL_TIME),
            (libc::SO_BUSY_POLL_BUDGET, BUSY_POLL_BUDGET),
        ]
        .into_iter()
        .try_for_each(|(option, value)| set_socket_option(self.as_fd(), option, value))
        .map_err(|e| {
            Error::os("switch busy polling on", e).cure("it needs Linux 5.11 with CONFIG_NET_RX_BUSY_POLL")
        })
    }

    /// Has the kernel look at the TX ring.
    #[inline]
    pub fn kick_sender(&self) -> rustix::io::Result<usize> {
        rustix::net::send(self, &[], SendFlags::DONTWAIT)
    }

    /// Polls or wakes the driver. That fails only while the interface is down, when there is nothing to receive.
    #[inline]
    pub fn kick_receiver(&self) {
        let _ = rustix::net::recv(self, &mut [0u8; 0], RecvFlags::DONTWAIT);
    }

    /// The first byte of the UMEM.
    #[inline]
    pub fn memory(&self) -> *mut u8 {
        self.umem.as_ptr()
    }

    pub fn pages(&self) -> Pages {
        self.umem.pages()
    }
}

impl AsFd for Queue {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
