//! What a socket is asked for, and what it reports.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use rustix::time::{DynamicClockId, clock_gettime_dynamic};

use crate::error::{Error, Result};
use crate::memory::Pages;

/// How frames get between the driver and the rings, from fastest to most widely supported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// The NIC reads and writes our memory.
    ZeroCopy = 1,
    /// The driver runs the XDP program, and the kernel copies each frame.
    Native = 2,
    /// The network stack runs the XDP program, and copies each frame. It works with any driver.
    Generic = 3,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ZeroCopy => "zero-copy",
            Self::Native => "native",
            Self::Generic => "generic",
        })
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().replace(['-', '_'], "").as_str() {
            "zerocopy" => Ok(Self::ZeroCopy),
            "native" => Ok(Self::Native),
            "generic" => Ok(Self::Generic),
            _ => Err(Error::invalid(format!(
                "{text:?} is no XDP mode; they are zero-copy, native and generic"
            ))),
        }
    }
}

/// What to open. Start from [`Config::new`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The UDP port whose datagrams the socket takes.
    pub port: u16,
    /// Another, which the caller holds.
    pub(crate) second_port: Option<u16>,
    /// The destination address that they must have. `None` is each address that the interface has now.
    pub address: Option<IpAddr>,
    /// The mode to use or fail. `None` is the fastest that works.
    pub mode: Option<Mode>,
    /// The queue to send on.
    pub queue: u32,
    /// Add one rule to the NIC that steers the datagrams to `queue`, and receive only there. The rule covers one
    /// address: `address`, or else the interface's first.
    pub steer: bool,
    /// Frames that each queue can hold, a power of two within [`Config::RING_SIZES`]. Half as many can wait to be
    /// sent. `None` is 1024, or 512 with more than eight queues. For zero-copy it is raised to twice the NIC's ring.
    pub ring_size: Option<u32>,
    /// Let a zero-copy driver sleep until it is woken, which saves system calls while it is busy.
    pub need_wakeup: bool,
    /// Run the driver from [`Socket::receive`](super::Socket::receive), in place of its interrupts.
    pub busy_poll: bool,
    /// Set `napi_defer_hard_irqs=2` and `gro_flush_timeout=2000000` while the socket is open, which busy polling
    /// needs to keep interrupts off. They delay the interface's other traffic by up to 2 ms.
    pub defer_irqs: bool,
    /// Stamp received frames, allow stamps and checksum offload on sent ones, and switch the NIC's timestamping on.
    pub timestamps: bool,
}

impl Config {
    /// The limits of [`Config::ring_size`].
    pub const RING_SIZES: RangeInclusive<u32> = 64..=32768;

    /// The defaults: the fastest mode, every queue, `need_wakeup`, and no change to the interface's settings.
    pub fn new(port: u16) -> Self {
        Self {
            port,
            address: None,
            mode: None,
            queue: 0,
            steer: false,
            second_port: None,
            ring_size: None,
            need_wakeup: true,
            busy_poll: false,
            defer_irqs: false,
            timestamps: false,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.port == 0 {
            return Err(Error::invalid("an AF_XDP socket needs a UDP port from 1 to 65535"));
        }
        if let Some(ip) = self.address.filter(|ip| ip.is_unspecified() || ip.is_multicast()) {
            return Err(Error::invalid(format!(
                "an AF_XDP socket receives on a unicast address, not on {ip}"
            )));
        }
        match self.ring_size {
            Some(size) if !(size.is_power_of_two() && Self::RING_SIZES.contains(&size)) => {
                let (least, most) = Self::RING_SIZES.into_inner();
                Err(Error::invalid(format!(
                    "a ring cannot have {size} frames: its size is a power of two from {least} to {most}"
                )))
            }
            _ => Ok(()),
        }
    }
}

/// What an open socket got.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// The mode of the queue that sends.
    pub mode: Mode,
    /// The mode and all else in words, with the kernel's reason for refusing anything better.
    pub description: String,
    /// The interface's address.
    pub mac: [u8; 6],
    /// Its VLAN ID. The rings of a VLAN interface are on its parent, and frames are sent with their tag.
    pub vlan: Option<u16>,
    /// The queues that it receives on.
    pub queues: u32,
    /// Frames that each can hold. A frame counts once for every 3840 bytes.
    pub ring_size: u32,
    /// Bytes in the longest frame that it sends.
    pub max_frame: usize,
    /// The pages behind the frames.
    pub pages: Pages,
    /// The NIC stamps received frames.
    pub hardware_rx_timestamps: bool,
    /// The NIC stamps sent frames on request.
    pub hardware_tx_timestamps: bool,
    /// [`Socket::request_checksum`](super::Socket::request_checksum) works.
    pub checksum_offload: bool,
}

/// What a socket has lost since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Frames that found their ring full, or were too long for a kernel without multi-buffer. In zero-copy mode
    /// the NIC counts its own, in `ethtool -S`.
    pub dropped: u64,
    /// Datagrams for the port that went to the kernel instead: fragmented, with IP options, from this host, or on
    /// a queue added since. At most a socket buffer of them is counted between two readings.
    pub bypassed: u64,
    /// Frames that the kernel or the driver refused to send.
    pub send_errors: u64,
}

/// When a frame passed, in nanoseconds. The two clocks are unrelated: never subtract one from the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timestamps {
    /// On the clock of [`now`]. Received: when the XDP program saw it. Sent: the earliest time at which the driver
    /// is known to have had it.
    pub software: Option<u64>,
    /// On the NIC's clock.
    pub hardware: Option<u64>,
}

/// A received frame.
#[derive(Debug)]
#[non_exhaustive]
pub struct Frame<'a> {
    /// From the Ethernet header on, in one piece.
    pub bytes: &'a mut [u8],
    /// The queue that it came on.
    pub queue: u32,
    /// Empty without [`Config::timestamps`].
    pub timestamps: Timestamps,
}

/// Nanoseconds on `CLOCK_TAI`, the clock of software timestamps.
#[inline]
pub fn now() -> u64 {
    let time = clock_gettime_dynamic(DynamicClockId::Tai).unwrap_or_default();
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
