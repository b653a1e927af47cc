//! The device option `pcap=FILE`: a link that wraps another, and writes what passes through it to a file.
//!
//! A device without the option has no tap in its path. One with it pays a `write` for each burst, so the file is
//! whole however the program ends.
//!
//! Links do not show their network headers, so each packet gets those of plain RoCEv2 and the ICRC that goes with
//! them. Their destination port is 4791, by which other programs recognise RoCE. A channel's datagrams keep their
//! check, and their port, which tells the devices on one address apart.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::time::SystemTime;

use super::erased::Erased;
use super::{Arrived, Batch, Lane, Link, Origin, Route};
use crate::channel::MAX_BATCH;
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::types::Counters;
use crate::wire::channel::{DATAGRAM, Header, OVERHEAD};
use crate::wire::icrc::{self, Seed};
use crate::wire::{BTH_LEN, ICRC_LEN, ROCE_PORT, ip};

const NANOSECOND_MAGIC: u32 = 0xa1b2_3c4d;
const LINK_TYPE_ETHERNET: u32 = 1;
const SNAP_LENGTH: u32 = 1 << 18;
const ETHERNET_LEN: usize = 14;
/// Linux's default, which a packet leaves with.
const HOP_LIMIT: u8 = 64;
/// More than a record's header and a frame's take together.
const MAX_FRAMING: usize = 128;

/// A link whose packets are recorded.
pub struct Tap {
    link: Erased,
    scratch: Box<[u8]>,
    local: SocketAddr,
    recorder: Recorder,
}

impl Tap {
    /// Creates or empties the file at `path`, in which `%p` stands for the process ID.
    pub fn open(link: impl Link + 'static, local: SocketAddr, path: &str) -> Result<Self> {
        let path = path.replace("%p", &std::process::id().to_string());
        let file = create(&path).map_err(|cause| match cause {
            TryLockError::WouldBlock => Error::new(libc::EBUSY, format!("another device is writing {path}"))
                .cure("give each its own file; %p in the name stands for the process ID"),
            TryLockError::Error(cause) => Error::os(format_args!("write the capture {path}"), cause),
        })?;
        let recorder = Recorder { file: Some(file), path, pending: Vec::with_capacity(SNAP_LENGTH as usize) };
        Ok(Self { link: Erased::new(link), scratch: vec![0; MAX_BATCH].into(), local, recorder })
    }
}

fn create(path: &str) -> std::result::Result<File, TryLockError> {
    // A capture holds payloads and remote keys, so only its owner may read it.
    let opened = File::options().write(true).create(true).truncate(false).mode(0o600).open(path);
    let mut file = opened.map_err(TryLockError::Error)?;
    // A pipe can be neither locked nor emptied.
    if file.metadata().is_ok_and(|about| about.is_file()) {
        file.try_lock()?;
        file.set_len(0).map_err(TryLockError::Error)?;
    }
    // Version 2.4, and two fields that are no longer used.
    let header = [NANOSECOND_MAGIC, 4 << 16 | 2, 0, 0, SNAP_LENGTH, LINK_TYPE_ETHERNET];
    file.write_all(header.map(u32::to_le_bytes).as_flattened()).map_err(TryLockError::Error)?;
    Ok(file)
}

/// The device's `main` address and port, or that port at an `other` address.
fn own(main: SocketAddr, other: Option<IpAddr>) -> SocketAddr {
    SocketAddr::new(other.unwrap_or(main.ip()), main.port())
}

impl Link for Tap {
    fn send(
        &mut self,
        route: &Route,
        traffic_class: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let origin = Origin {
            source: own(self.local, route.source),
            traffic_class,
            hop_limit: HOP_LIMIT,
            next_hop: route.next_hop,
            destination: None,
        };
        self.link.send(route, traffic_class, length, |packet| {
            fill(packet);
            self.recorder.add(&origin, route.peer, Span::from(&*packet));
        })
    }

    fn send_batch(&mut self, batch: &Batch<'_>, mut fill: impl FnMut(usize, &mut [u8])) -> usize {
        let Batch { route, traffic_class, segment, length, .. } = *batch;
        let origin = Origin {
            source: own(self.local, route.source),
            traffic_class,
            hop_limit: HOP_LIMIT,
            next_hop: route.next_hop,
            destination: None,
        };
        let taken = self.link.send_batch(batch, &mut fill);
        // Only now is it known which were sent.
        for (index, start) in (0..length).step_by(segment).take(taken).enumerate() {
            let datagram = &mut self.scratch[..segment.min(length - start)];
            fill(index, datagram);
            self.recorder.add(&origin, route.peer, Span::from(&*datagram));
        }
        taken
    }

    fn flush(&mut self) -> bool {
        let is_done = self.link.flush();
        self.recorder.write();
        is_done
    }

    fn receive(&mut self, mut deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool {
        let received = self.link.receive(|origin, arrived| {
            match arrived {
                Arrived::Packet(packet) => {
                    self.recorder.add(origin, own(self.local, origin.destination), packet)
                }
                Arrived::Datagrams(mut rest) => {
                    while !rest.is_empty() {
                        let length = Header::parse(rest).map_or(0, |header| header.length.into());
                        let datagram;
                        (datagram, rest) = rest
                            .split_at_checked(length)
                            .filter(|_| length >= OVERHEAD)
                            .unwrap_or((rest, &[]));
                        self.recorder.add(origin, own(self.local, origin.destination), datagram.into());
                    }
                }
                Arrived::Frame(_) | Arrived::Gone { .. } | Arrived::Refused(_) => {}
            }
            deliver(origin, arrived);
        });
        self.recorder.write();
        received
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.link.prepare_to_sleep()
    }

    fn open_lane(&mut self, route: &Route, held: usize) -> Option<Lane> {
        self.link.open_lane(route, held)
    }

    fn close_lane(&mut self, lane: Lane) {
        self.link.close_lane(lane);
    }

    fn counters(&self) -> Counters {
        self.link.counters()
    }
}

struct Recorder {
    /// `None` once a write has failed.
    file: Option<File>,
    path: String,
    /// Whole records. It never grows.
    pending: Vec<u8>,
}

impl Recorder {
    fn add(&mut self, origin: &Origin, destination: SocketAddr, packet: Span<'_>) {
        if self.pending.len() + MAX_FRAMING + packet.len() > self.pending.capacity() {
            self.write();
        }
        let mut opcode = [0];
        packet.part(0, packet.len().min(1)).copy_to(&mut opcode[..packet.len().min(1)]);
        let is_datagram = opcode == [DATAGRAM];
        let destination =
            if is_datagram { destination } else { SocketAddr::new(destination.ip(), ROCE_PORT) };
        let (headers, headers_len) =
            ip::headers(origin.source, destination, origin.traffic_class, origin.hop_limit, packet.len());
        let headers = &headers[..headers_len];
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let frame_len = (ETHERNET_LEN + headers_len + packet.len()) as u32;
        let record = [now.as_secs() as u32, now.subsec_nanos(), frame_len, frame_len].map(u32::to_le_bytes);
        let ether_type = if headers[0] >> 4 == 4 { [0x08, 0x00] } else { [0x86, 0xdd] };
        for part in [record.as_flattened(), &[0; 12], &ether_type, headers] {
            self.pending.extend_from_slice(part);
        }
        let start = self.pending.len();
        self.pending.resize(start + packet.len(), 0);
        packet.copy_to(&mut self.pending[start..]);
        let has_icrc = packet.len() >= BTH_LEN + ICRC_LEN && !is_datagram;
        if let Some(seed) = Seed::of_headers(headers).filter(|_| has_icrc) {
            icrc::seal(seed, &mut self.pending[start..]);
        }
    }

    /// A full disk ends the capture, not the traffic. No call is waiting for the error, so it is printed.
    fn write(&mut self) {
        if let Some(Err(cause)) = self.file.as_mut().map(|file| file.write_all(&self.pending)) {
            let _ = writeln!(io::stderr(), "adverb: the capture {} ends here: {cause}", self.path);
            self.file = None;
        }
        self.pending.clear();
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.write();
    }
}
