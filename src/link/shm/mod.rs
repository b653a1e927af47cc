//! Packets between the processes of one user on one host, through rings in shared memory.
//!
//! Memory does not corrupt packets, so they carry no ICRC. A full ring drops a packet, as a network would: waiting
//! for it would let one stopped peer hold up the others. RC's limit on what is in flight keeps that from happening.

mod handshake;
mod news;
mod porter;
mod ring;
mod routes;

pub use routes::MTU;

use std::sync::atomic::{Ordering, fence};

use handshake::DeviceId;
use news::{Change, Incoming, MAX_PEERS, News, Outgoing};
use routes::Routes;

use super::{Arrived, Batch, Capacity, Link, NextHop, Opened, Origin, Properties, Route};
use crate::error::{Error, Result};
use crate::options::Options;
use crate::types::{Counters, DeviceKind};

const DEFAULT_RING: u32 = 1 << 20;
/// With the prefix and a device's number, it must fit a Unix socket's name.
const MAX_NAME: usize = 64;
/// What one call takes from one ring.
const BURST_BYTES: u64 = 32 * 1024;
/// The most that a record adds to its payload.
const RECORD_OVERHEAD: u32 = 128;

pub struct Shm {
    incoming: Vec<Incoming>,
    outgoing: Box<[Option<Outgoing>]>,
    /// The slots that have been written since the last flush.
    unflushed: Vec<usize>,
    news: News,
    /// Some ring's writer has gone.
    has_orphans: bool,
    counters: Counters,
}

/// Opens a device that reaches the others named `group`.
pub fn open(group: &str, options: &mut Options) -> Result<Opened<Shm>> {
    let ring_size = options.number("buffer", 1 << 18..=1 << 28)?.unwrap_or(DEFAULT_RING);
    if group.is_empty() || group.len() > MAX_NAME {
        return Err(Error::invalid(format!(
            "an shm device needs a name of 1 to {MAX_NAME} bytes, the same on all sides, such as shm:job"
        )));
    }
    let (newsdesk, news) = news::channel().map_err(|e| Error::os("create an eventfd", e))?;
    let id = DeviceId(routes::random());
    let control = Box::new(Routes::open(group, id, ring_size as usize, newsdesk)?);
    // A ring holds our requests and our answers to the peer's, and each may be a whole capacity.
    let bytes = ring_size / 8 * 3;
    let properties = Properties {
        kind: DeviceKind::Shm,
        name: format!("shm:{group}"),
        description: format!("shared memory, a ring of {} KiB to each peer", ring_size / 1024),
        interface: String::new(),
        local: id.address(),
        mtu: routes::MTU,
        capacity: Capacity { packets: ring_size / 16 / RECORD_OVERHEAD, bytes },
    };
    let link = Shm {
        incoming: Vec::with_capacity(MAX_PEERS),
        outgoing: (0..MAX_PEERS).map(|_| None).collect(),
        unflushed: Vec::with_capacity(MAX_PEERS),
        news,
        has_orphans: false,
        counters: Counters::default(),
    };
    Ok(Opened { link, control, properties })
}

impl Shm {
    /// Takes in the peers that have come, and lets go of those that have gone.
    #[cold]
    fn catch_up(&mut self) {
        for change in self.news.take() {
            match change {
                Change::Sender(incoming) => self.incoming.push(incoming),
                Change::SenderGone(serial) => {
                    self.incoming.iter_mut().for_each(|incoming| incoming.gone |= incoming.serial == serial)
                }
                Change::Receiver(slot, outgoing) => self.outgoing[slot] = outgoing,
            }
        }
        // What a peer wrote before it went still counts: its last ACK is there.
        self.incoming.retain(|incoming| !incoming.gone || !incoming.ring.is_empty());
        self.has_orphans = self.incoming.iter().any(|incoming| incoming.gone);
    }
}

impl Link for Shm {
    #[inline(always)]
    fn send(
        &mut self,
        route: &Route,
        traffic_class: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let slot = route.next_hop.0 as usize % MAX_PEERS;
        let is_routed = |outgoing: &Outgoing| outgoing.ticket == route.next_hop.0;
        if !self.outgoing[slot].as_ref().is_some_and(is_routed) {
            self.catch_up();
        }
        let Some(outgoing) = self.outgoing[slot].as_mut().filter(|outgoing| is_routed(outgoing)) else {
            self.counters.send_errors += 1;
            return true;
        };
        self.counters.dropped_overflow += u64::from(!outgoing.ring.push(traffic_class, length, fill));
        if !std::mem::replace(&mut outgoing.unflushed, true) {
            self.unflushed.push(slot);
        }
        true
    }

    fn send_batch(&mut self, _: &Batch<'_>, _: impl FnMut(usize, &mut [u8])) -> usize {
        unreachable!("its routes carry no datagrams")
    }

    #[inline]
    fn flush(&mut self) -> bool {
        while let Some(slot) = self.unflushed.pop() {
            let Some(outgoing) = &mut self.outgoing[slot] else { continue };
            outgoing.unflushed = false;
            outgoing.ring.publish();
            // The reader announces its sleep and then looks for records. One of us sees the other.
            fence(Ordering::SeqCst);
            if outgoing.ring.take_sleeper() {
                news::ring(&outgoing.doorbell);
            }
        }
        true
    }

    #[inline]
    fn receive(&mut self, mut deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool {
        if self.news.is_waiting() || self.has_orphans {
            self.catch_up();
        }
        let (mut received, mut damaged) = (false, None);
        for (index, Incoming { ring, source, .. }) in self.incoming.iter_mut().enumerate() {
            if ring.is_empty() {
                continue;
            }
            received = true;
            let mut origin = Origin {
                source: *source,
                traffic_class: 0,
                hop_limit: 64,
                next_hop: NextHop::default(),
                destination: None,
            };
            let drained = ring.drain(BURST_BYTES, |traffic_class, packet| {
                origin.traffic_class = traffic_class;
                deliver(&origin, Arrived::Packet(packet));
            });
            damaged = drained.err().map(|_| index).or(damaged);
        }
        if let Some(index) = damaged {
            self.counters.dropped_malformed += 1;
            self.incoming.swap_remove(index);
        }
        received
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.news.silence_doorbell();
        self.catch_up();
        self.incoming.iter().all(|incoming| incoming.ring.prepare_to_sleep())
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
