//! Raw AF_XDP rings.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::call::{c_string, guard, guard_int};
use super::growable::{self, growable, known_bits};
use super::pointers::{array_out, create, destroy, required, text};
use super::xsk_envelope::{adv_xsk_envelope, read_envelope};
use crate::error::{Error, Result};
use crate::xsk::{self, Config, Mode, Socket};

/// An XDP mode: the NIC reads and writes our memory.
pub const ADV_XSK_MODE_ZERO_COPY: u32 = 1;
/// The driver runs the XDP program, and the kernel copies each frame.
pub const ADV_XSK_MODE_NATIVE: u32 = 2;
/// The network stack runs the XDP program, and copies each frame. It works with any driver.
pub const ADV_XSK_MODE_GENERIC: u32 = 3;
/// In adv_xsk_config.flags: stamp received frames, allow stamps and checksum offload on sent ones, and switch the
/// NIC's timestamping on.
pub const ADV_XSK_TIMESTAMPS: u32 = 1;
/// In adv_xsk_config.flags: add one rule to the NIC that steers the port to `queue`, and receive only there.
pub const ADV_XSK_STEER: u32 = 2;
/// In adv_xsk_config.flags: run the driver from adv_xsk_receive(), in place of its interrupts.
pub const ADV_XSK_BUSY_POLL: u32 = 4;
/// In adv_xsk_config.flags: set napi_defer_hard_irqs=2 and gro_flush_timeout=2000000 until the socket closes.
pub const ADV_XSK_DEFER_IRQS: u32 = 8;
/// In adv_xsk_config.flags: bind without XDP_USE_NEED_WAKEUP.
pub const ADV_XSK_NO_NEED_WAKEUP: u32 = 16;
/// In adv_xsk_info.offloads: the NIC stamps received frames.
pub const ADV_XSK_OFFLOAD_RX_TIMESTAMPS: u32 = 1;
/// In adv_xsk_info.offloads: the NIC stamps sent frames on request.
pub const ADV_XSK_OFFLOAD_TX_TIMESTAMPS: u32 = 2;
/// In adv_xsk_info.offloads: adv_xsk_request_checksum() works.
pub const ADV_XSK_OFFLOAD_CHECKSUM: u32 = 4;

const MODES: [(u32, Mode); 3] = [
    (ADV_XSK_MODE_ZERO_COPY, Mode::ZeroCopy),
    (ADV_XSK_MODE_NATIVE, Mode::Native),
    (ADV_XSK_MODE_GENERIC, Mode::Generic),
];

/// AF_XDP rings on an interface. They take the UDP datagrams for one port, and can send any Ethernet frame.
/// One thread at a time may use a socket.
pub struct adv_xsk {
    socket: Socket,
    description: CString,
}

/// What a socket is opened with.
#[repr(C)]
pub struct adv_xsk_config {
    /// sizeof(adv_xsk_config).
    pub size: u32,
    /// ADV_XSK_TIMESTAMPS, ADV_XSK_STEER, ADV_XSK_BUSY_POLL, ADV_XSK_DEFER_IRQS and ADV_XSK_NO_NEED_WAKEUP.
    pub flags: u32,
    /// The one IP address to receive on, as text. Default: each that the interface has now.
    pub address: *const c_char,
    /// The ADV_XSK_MODE_ to use or fail. Default: the fastest that works.
    pub mode: u32,
    /// The queue to send on.
    pub queue: u32,
    /// Frames that each queue holds, a power of two from 64 to 32768. Default 1024, or 512 past eight queues.
    pub ring_size: u32,
    /// Must be zero.
    pub reserved: u32,
}
growable!(adv_xsk_config, reserved);

/// What an open socket got, and what it has lost so far.
#[repr(C)]
pub struct adv_xsk_info {
    /// Set it to sizeof(adv_xsk_info) before the call.
    pub size: u32,
    /// One of ADV_XSK_MODE_.
    pub mode: u32,
    /// The mode and all else in words, with the reason for anything refused. It lasts until adv_close_xsk().
    pub description: *const c_char,
    /// ADV_XSK_OFFLOAD_ bits.
    pub offloads: u32,
    /// The queues that it receives on.
    pub queues: u32,
    /// Frames that each holds. A frame counts once for every 3840 bytes.
    pub ring_size: u32,
    /// Bytes in the longest frame that it sends.
    pub max_frame: u32,
    /// The interface's address.
    pub mac: [u8; 6],
    /// Its VLAN ID, or 0.
    pub vlan: u16,
    /// Frames that found their ring full.
    pub dropped: u64,
    /// Datagrams for the port that went to the kernel instead: fragmented, with IP options, or from this host.
    pub bypassed: u64,
    /// Frames that the kernel or the driver refused to send.
    pub send_errors: u64,
}
growable!(adv_xsk_info, send_errors);

/// When a frame passed, in nanoseconds, with 0 for a missing stamp. Never subtract one field from the other.
#[repr(C)]
pub struct adv_xsk_timestamps {
    /// On the clock of adv_xsk_now(). Received: when the XDP program saw it. Sent: the earliest time at which the
    /// driver is known to have had it.
    pub software: u64,
    /// On the NIC's clock.
    pub hardware: u64,
}

impl From<xsk::Timestamps> for adv_xsk_timestamps {
    fn from(stamps: xsk::Timestamps) -> Self {
        Self { software: stamps.software.unwrap_or(0), hardware: stamps.hardware.unwrap_or(0) }
    }
}

/// A received frame.
#[repr(C)]
pub struct adv_xsk_frame {
    /// From the Ethernet header on. They last until the next adv_xsk_receive() or adv_xsk_wait().
    pub bytes: *mut u8,
    /// How many they are.
    pub length: u32,
    /// The queue that it came on.
    pub queue: u32,
    /// Zero without ADV_XSK_TIMESTAMPS.
    pub timestamps: adv_xsk_timestamps,
    /// Zero.
    pub reserved: [u64; 2],
}

/// Opens rings for UDP `port` on `interface`. `config` may be NULL. Fails with -EPERM without CAP_NET_RAW,
/// CAP_NET_ADMIN and CAP_BPF, -EBUSY if the interface has an XDP program, and -EADDRINUSE if the port is taken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_open_xsk(
    interface: *const c_char,
    port: u16,
    config: *const adv_xsk_config,
    out: Option<&mut MaybeUninit<*mut adv_xsk>>,
) -> c_int {
    const FLAGS: u32 =
        ADV_XSK_TIMESTAMPS | ADV_XSK_STEER | ADV_XSK_BUSY_POLL | ADV_XSK_DEFER_IRQS | ADV_XSK_NO_NEED_WAKEUP;
    create(out, || {
        // SAFETY: the caller's struct has the size that it states.
        let given = unsafe { growable::read(config) }?;
        // SAFETY: the caller passes C strings or NULL.
        let (interface, address) =
            unsafe { (text(interface, "interface")?, text(given.address, "adv_xsk_config.address")?) };
        let flags = known_bits(given.flags, FLAGS, "adv_xsk_config.flags")?;
        known_bits(given.reserved, 0, "adv_xsk_config.reserved")?;
        let mode = MODES.into_iter().find(|&(number, _)| number == given.mode).map(|(_, mode)| mode);
        if mode.is_none() && given.mode != 0 {
            return Err(Error::invalid(format!(
                "adv_xsk_config.mode is {}, which is no ADV_XSK_MODE_",
                given.mode
            )));
        }
        let config = Config {
            second_port: None,
            port,
            address: address.map(parse_ip).transpose()?,
            mode,
            queue: given.queue,
            steer: flags & ADV_XSK_STEER != 0,
            ring_size: Some(given.ring_size).filter(|&size| size != 0),
            need_wakeup: flags & ADV_XSK_NO_NEED_WAKEUP == 0,
            busy_poll: flags & ADV_XSK_BUSY_POLL != 0,
            defer_irqs: flags & ADV_XSK_DEFER_IRQS != 0,
            timestamps: flags & ADV_XSK_TIMESTAMPS != 0,
        };
        let socket = Socket::open(required(interface, "interface")?, &config)?;
        Ok(adv_xsk { description: c_string(&socket.info().description), socket })
    })
}

fn parse_ip(text: &str) -> Result<IpAddr> {
    text.trim().parse().map_err(|_| Error::invalid(format!("{text:?} is no IPv4 or IPv6 address")))
}

/// Closes the socket, and restores each setting of the interface that it changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_close_xsk(xsk: *mut adv_xsk) {
    // SAFETY: the caller gives up its handle.
    unsafe { destroy(xsk) }
}

/// Fills `info`, whose `size` must be set. This makes system calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_query_xsk(xsk: Option<&adv_xsk>, info: *mut adv_xsk_info) -> c_int {
    guard(|| {
        let xsk = required(xsk, "xsk")?;
        let (facts, lost) = (xsk.socket.info(), xsk.socket.statistics());
        let bit = |bit, set| if set { bit } else { 0 };
        let value = adv_xsk_info {
            size: 0,
            mode: MODES.into_iter().find(|&(_, mode)| mode == facts.mode).map_or(0, |(number, _)| number),
            description: xsk.description.as_ptr(),
            offloads: bit(ADV_XSK_OFFLOAD_RX_TIMESTAMPS, facts.hardware_rx_timestamps)
                | bit(ADV_XSK_OFFLOAD_TX_TIMESTAMPS, facts.hardware_tx_timestamps)
                | bit(ADV_XSK_OFFLOAD_CHECKSUM, facts.checksum_offload),
            queues: facts.queues,
            ring_size: facts.ring_size,
            max_frame: facts.max_frame as u32,
            mac: facts.mac,
            vlan: facts.vlan.unwrap_or(0),
            dropped: lost.dropped,
            bypassed: lost.bypassed,
            send_errors: lost.send_errors,
        };
        // SAFETY: the caller's struct has the size that it states.
        unsafe { growable::write(info, "info", value) }
    })
}

/// Gives the envelope for datagrams to `port` at the IP `address`, by the kernel's route and neighbour tables.
/// If the next hop does not answer, it fails with -EHOSTUNREACH after 3.5 seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_xsk_envelope_to(
    xsk: Option<&adv_xsk>,
    address: *const c_char,
    port: u16,
    envelope: Option<&mut MaybeUninit<adv_xsk_envelope>>,
) -> c_int {
    guard(|| {
        let (xsk, envelope) = (required(xsk, "xsk")?, required(envelope, "envelope")?);
        // SAFETY: the caller passes a C string or NULL.
        let ip = parse_ip(required(unsafe { text(address, "address") }?, "address")?)?;
        envelope.write(xsk.socket.envelope_to(SocketAddr::new(ip, port))?.into());
        Ok(())
    })
}

/// Turns a request's envelope into that of its reply, which goes back the way that the request came.
#[unsafe(no_mangle)]
pub extern "C" fn adv_xsk_envelope_back(
    xsk: Option<&adv_xsk>,
    envelope: Option<&mut adv_xsk_envelope>,
) -> c_int {
    guard(|| {
        let (xsk, envelope) = (required(xsk, "xsk")?, required(envelope, "envelope")?);
        *envelope = xsk.socket.envelope_back(&read_envelope(Some(envelope), "envelope")?).into();
        Ok(())
    })
}

/// Queues a frame of `length` bytes, and points `frame` at it, to be filled before the next adv_xsk_flush().
/// Fails with -ENOMEM while the ring is full, and with -EMSGSIZE below 14 bytes or past `max_frame`.
#[unsafe(no_mangle)]
pub extern "C" fn adv_xsk_reserve(
    xsk: Option<&mut adv_xsk>,
    length: usize,
    frame: Option<&mut MaybeUninit<*mut u8>>,
) -> c_int {
    guard(|| {
        let frame = required(frame, "frame")?.write(std::ptr::null_mut());
        *frame = required(xsk, "xsk")?.socket.reserve(length)?.as_mut_ptr();
        Ok(())
    })
}

/// Asks for the timestamps of the frame that was reserved last, before it is flushed. It needs ADV_XSK_TIMESTAMPS.
/// Of more than 64 that wait for adv_xsk_collect_timestamps(), the oldest is forgotten.
#[unsafe(no_mangle)]
pub extern "C" fn adv_xsk_request_timestamps(xsk: Option<&mut adv_xsk>, tag: u64) -> c_int {
    guard(|| required(xsk, "xsk")?.socket.request_timestamps(tag))
}

/// Leaves the UDP checksum of the frame that was reserved last to the NIC. Its headers must be written.
/// Fails with -EOPNOTSUPP without ADV_XSK_OFFLOAD_CHECKSUM.
#[unsafe(no_mangle)]
pub extern "C" fn adv_xsk_request_checksum(xsk: Option<&mut adv_xsk>) -> c_int {
    guard(|| required(xsk, "xsk")?.socket.request_checksum())
}

/// Sends the reserved frames. Returns 1, or 0 if the driver has not taken them all yet: call it again soon.
/// Fails with -ENETDOWN while the interface is down, and the frames then stay queued.
#[unsafe(no_mangle)]
pub extern "C" fn adv_xsk_flush(xsk: Option<&mut adv_xsk>) -> c_int {
    guard_int(|| required(xsk, "xsk")?.socket.flush().map(c_int::from))
}

/// Gives the tag and timestamps of the oldest request whose frame has left and returns 1, or returns 0 if there is
/// none. Call it often: the software stamp may be as late as the call that notices it.
#[unsafe(no_mangle)]
pub extern "C" fn adv_xsk_collect_timestamps(
    xsk: Option<&mut adv_xsk>,
    tag: Option<&mut MaybeUninit<u64>>,
    timestamps: Option<&mut MaybeUninit<adv_xsk_timestamps>>,
) -> c_int {
    guard_int(|| {
        let (tag, timestamps) = (required(tag, "tag")?, required(timestamps, "timestamps")?);
        let socket = &mut required(xsk, "xsk")?.socket;
        socket.check_owner()?;
        let Some(collected) = socket.collect_timestamps() else { return Ok(0) };
        tag.write(collected.0);
        timestamps.write(collected.1.into());
        Ok(1)
    })
}

/// Lends out up to `capacity` frames from one queue, each queue in turn, and returns how many. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn adv_xsk_receive(
    xsk: Option<&mut adv_xsk>,
    frames: *mut adv_xsk_frame,
    capacity: usize,
) -> c_int {
    guard_int(|| {
        // SAFETY: the caller has room for that many.
        let mut slots = unsafe { array_out(frames, capacity, "frames") }?.iter_mut();
        let socket = &mut required(xsk, "xsk")?.socket;
        socket.check_owner()?;
        let count = socket.receive(capacity, |frame| {
            slots.next().expect("no more than `capacity` are delivered").write(adv_xsk_frame {
                bytes: frame.bytes.as_mut_ptr(),
                length: frame.bytes.len() as u32,
                queue: frame.queue,
                timestamps: frame.timestamps.into(),
                reserved: [0; 2],
            });
        });
        Ok(count as c_int)
    })
}

/// Sleeps until a frame has arrived and returns 1, or returns 0 after `timeout_ms` or a signal. A negative timeout
/// never passes.
#[unsafe(no_mangle)]
pub extern "C" fn adv_xsk_wait(xsk: Option<&mut adv_xsk>, timeout_ms: c_int) -> c_int {
    let timeout = timeout_ms.try_into().map_or(Duration::MAX, Duration::from_millis);
    guard_int(|| required(xsk, "xsk")?.socket.wait(timeout).map(c_int::from))
}

/// Nanoseconds on CLOCK_TAI, the clock of software timestamps.
#[unsafe(no_mangle)]
pub extern "C" fn adv_xsk_now() -> u64 {
    xsk::now()
}
