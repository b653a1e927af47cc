//! A device's rings, as the data path sees them.

use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering, fence};

use super::handshake::Pairing;
use super::ring::{Damaged, Kind, Reader, Writer};
use super::updates::{MAX_PEERS, RingUpdate, RingUpdates, Ticket};
use crate::link::{Arrived, NextHop, Origin, Route};
use crate::signal;
use crate::types::Counters;

/// What one call takes from one ring.
const BURST_BYTES: u64 = 32 * 1024;
/// How many rings' worth of memory frames go round in, all peers together. So memory grows with the ranks of a
/// job, and not with their square, until each ring is down to the least.
const BUDGET_IN_RINGS: usize = 4;
/// Four of the longest frames, so that the writer fills one while the reader empties another.
const LEAST_SPAN: usize = 72 * 1024;

/// A ring that a peer writes.
struct Incoming {
    ring: Reader,
    /// Its next hop is our ring to that peer, if there is one.
    origin: Origin,
    pairing: Pairing,
    serial: u64,
    /// Its writer has gone, so it is dropped once it is empty.
    is_orphan: bool,
}

/// A ring that a peer reads.
struct Outgoing {
    ring: Writer,
    pairing: Pairing,
    ticket: Ticket,
    /// Until it comes the peer has not begun to read, and so cannot have fallen asleep for long.
    doorbell: Option<OwnedFd>,
    /// The peer has a ring to us as well.
    is_heard: bool,
    /// The peer has said that it is closing, or has never been heard.
    may_go: bool,
    /// Where the reader stood at the last audit, if it had more to read, and for how many audits it has.
    stuck_at: Option<u64>,
    stuck_for: u32,
}

impl Outgoing {
    /// Audits the ring, and tells once in every `patience` audits that its reader has not moved.
    fn is_deserted(&mut self, patience: u32) -> Result<bool, Damaged> {
        let before = std::mem::replace(&mut self.stuck_at, self.ring.audit()?);
        self.stuck_for = if before.is_some() && before == self.stuck_at { self.stuck_for + 1 } else { 0 };
        Ok(self.stuck_for % patience == patience - 1 && self.stuck_at.is_some())
    }
}

pub struct Rings {
    incoming: Vec<Incoming>,
    outgoing: Box<[Option<Box<Outgoing>>; MAX_PEERS]>,
    receivers: usize,
    /// Rings whose reader has gone, until the engine has been told.
    #[expect(clippy::vec_box, reason = "its room for every peer stays small")]
    departed: Vec<Box<Outgoing>>,
    /// The slot of the ring that was last written, until it is flushed.
    unflushed: Option<usize>,
    updates: RingUpdates,
    /// Some peer has gone, and that has not been seen through.
    is_unsettled: bool,
    pub counters: Counters,
}

impl Rings {
    pub fn new(updates: RingUpdates) -> Self {
        Self {
            incoming: Vec::with_capacity(MAX_PEERS),
            outgoing: Box::new([const { None }; _]),
            receivers: 0,
            departed: Vec::with_capacity(MAX_PEERS),
            unflushed: None,
            updates,
            is_unsettled: false,
            counters: Counters::default(),
        }
    }

    /// Takes in the peers that have come, and notes those that have gone.
    #[cold]
    fn catch_up(&mut self) {
        for update in self.updates.take() {
            match update {
                RingUpdate::Sender(pairing, ring, serial) => {
                    let mut back = self.outgoing.iter_mut().flatten().find(|it| it.pairing == pairing);
                    back.iter_mut().for_each(|back| (back.is_heard, back.may_go) = (true, false));
                    let next_hop = NextHop(back.map_or(0, |back| back.ticket.0));
                    let (source, destination) = (pairing.peer.into(), pairing.ours);
                    let origin = Origin { source, destination, traffic_class: 0, hop_limit: 64, next_hop };
                    self.incoming.push(Incoming { ring, origin, pairing, serial, is_orphan: false });
                }
                RingUpdate::SenderGone(serial) => {
                    self.incoming
                        .iter_mut()
                        .for_each(|incoming| incoming.is_orphan |= incoming.serial == serial);
                    self.is_unsettled = true;
                }
                RingUpdate::Receiver(pairing, ring, ticket) => {
                    let back = self.incoming.iter_mut().rfind(|it| it.pairing == pairing && !it.is_orphan);
                    let is_heard = back.map(|back| back.origin.next_hop = NextHop(ticket.0)).is_some();
                    let outgoing = Outgoing {
                        ring,
                        pairing,
                        ticket,
                        doorbell: None,
                        is_heard,
                        may_go: !is_heard,
                        stuck_at: None,
                        stuck_for: 0,
                    };
                    (self.outgoing[ticket.slot()], self.receivers) =
                        (Some(Box::new(outgoing)), self.receivers + 1);
                }
                RingUpdate::Doorbell(ticket, doorbell) => {
                    if let Some(outgoing) =
                        self.outgoing[ticket.slot()].as_mut().filter(|it| it.ticket == ticket)
                    {
                        signal::raise(outgoing.doorbell.insert(doorbell));
                    }
                }
                RingUpdate::ReceiverGone(ticket) => {
                    self.departed.extend(self.outgoing[ticket.slot()].take());
                    (self.receivers, self.is_unsettled) = (self.receivers - 1, true);
                }
            }
        }
    }

    #[inline(always)]
    fn outgoing(&mut self, route: &Route) -> Option<&mut Outgoing> {
        let ticket = Ticket(route.next_hop.0);
        if self.outgoing[ticket.slot()].as_ref().is_none_or(|outgoing| outgoing.ticket != ticket) {
            self.catch_up();
        }
        if self.unflushed.is_some_and(|slot| slot != ticket.slot()) {
            self.flush();
        }
        self.unflushed = Some(ticket.slot());
        self.outgoing[ticket.slot()].as_deref_mut().filter(|outgoing| outgoing.ticket == ticket)
    }

    /// A full ring drops the packet, as a network would. RC's limit on what is in flight keeps that from happening.
    #[inline(always)]
    pub fn send(&mut self, route: &Route, traffic_class: u8, length: usize, fill: impl FnOnce(&mut [u8])) {
        match self.outgoing(route).map(|outgoing| outgoing.ring.push_packet(traffic_class, length, fill)) {
            Some(true) => self.counters.shm_bytes_sent += length as u64,
            Some(false) => self.counters.dropped_overflow += 1,
            None => self.counters.send_errors += 1,
        }
    }

    #[inline(always)]
    pub fn send_frame(&mut self, route: &Route, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let receivers = self.receivers;
        let span = |size: usize| (size * BUDGET_IN_RINGS / receivers.max(1)).max(LEAST_SPAN);
        let Some(outgoing) = self.outgoing(route) else { return true };
        let is_sent = outgoing.ring.push_frame(length, span, fill);
        self.counters.shm_bytes_sent += if is_sent { length as u64 } else { 0 };
        is_sent
    }

    pub fn hears(&mut self, route: &Route) -> bool {
        self.catch_up();
        self.outgoing(route).is_some_and(|outgoing| outgoing.is_heard)
    }

    #[inline]
    pub fn flush(&mut self) {
        if let Some(outgoing) =
            self.unflushed.take().and_then(|slot| self.outgoing[slot % MAX_PEERS].as_mut())
        {
            outgoing.ring.publish();
            // The reader announces its sleep and then looks for records. One of us sees the other.
            fence(Ordering::SeqCst);
            if outgoing.ring.take_sleeper() {
                outgoing.doorbell.iter().for_each(|doorbell| _ = signal::raise(doorbell));
            }
        }
    }

    /// Whether a peer has written something. Peers that come and go can wait for the next [`Self::receive`].
    #[inline(always)]
    pub fn peek(&self) -> bool {
        // Not `any`, which stays a call.
        for incoming in &self.incoming {
            if !incoming.ring.is_still_empty() {
                return true;
            }
        }
        false
    }

    #[inline(always)]
    pub fn receive(&mut self, deliver: &mut impl FnMut(&Origin, Arrived<'_>)) -> bool {
        if self.updates.is_waiting() {
            self.catch_up();
        }
        let mut received = false;
        for Incoming { ring, origin, is_orphan, .. } in &mut self.incoming {
            if ring.is_empty() {
                continue;
            }
            received = true;
            let drained = ring.drain(
                BURST_BYTES,
                #[inline(always)]
                |kind, bytes| {
                    self.counters.shm_bytes_received += bytes.len() as u64;
                    match kind {
                        Kind::Frame => deliver(origin, Arrived::Frame(bytes)),
                        Kind::Packet(traffic_class) => {
                            deliver(&Origin { traffic_class, ..*origin }, Arrived::Packet(bytes))
                        }
                    }
                },
            );
            if drained.is_err() {
                self.counters.dropped_malformed += 1;
                (*is_orphan, self.is_unsettled) = (true, true);
                deliver(origin, Arrived::Gone { is_orderly: false });
            }
        }
        if self.is_unsettled { self.see_off(deliver) || received } else { received }
    }

    /// Reports the peers that have gone, once all that they wrote has been read: their last ACKs are there.
    #[cold]
    fn see_off(&mut self, deliver: &mut dyn FnMut(&Origin, Arrived<'_>)) -> bool {
        for Incoming { origin, .. } in self.incoming.iter().filter(|incoming| incoming.ring.is_closing()) {
            let ticket = Ticket(origin.next_hop.0);
            let backs = self.outgoing[ticket.slot()].iter_mut().chain(&mut self.departed);
            backs.filter(|back| back.ticket == ticket).for_each(|back| back.may_go = true);
        }
        self.incoming.retain(|incoming| !incoming.is_orphan || !incoming.ring.is_empty());
        let before = self.departed.len();
        self.departed.retain(|gone| {
            let next_hop = NextHop(gone.ticket.0);
            let has_more =
                self.incoming.iter().any(|it| it.origin.next_hop == next_hop && !it.ring.is_empty());
            if !has_more {
                let (source, destination) = (gone.pairing.peer.into(), gone.pairing.ours);
                let origin = Origin { source, destination, traffic_class: 0, hop_limit: 0, next_hop };
                deliver(&origin, Arrived::Gone { is_orderly: gone.may_go });
            }
            has_more
        });
        self.is_unsettled =
            !self.departed.is_empty() || self.incoming.iter().any(|incoming| incoming.is_orphan);
        self.departed.len() < before
    }

    /// Reports the peers whose rings have been damaged where no record shows it, and those that read no more.
    pub fn audit(&mut self, patience: u32, deliver: &mut dyn FnMut(&Origin)) {
        for Incoming { ring, origin, is_orphan, .. } in self.incoming.iter_mut().filter(|it| !it.is_orphan) {
            let back = self.outgoing[Ticket(origin.next_hop.0).slot()].as_mut();
            let back = back.filter(|back| back.ticket.0 == origin.next_hop.0);
            match ring.audit().and(back.map_or(Ok(false), |back| back.is_deserted(patience))) {
                Ok(false) => {}
                Ok(true) => deliver(origin),
                Err(Damaged) => {
                    self.counters.dropped_malformed += 1;
                    (*is_orphan, self.is_unsettled) = (true, true);
                    deliver(origin);
                }
            }
        }
    }

    /// Tells every peer that this device's going will be no failure.
    pub fn announce_closing(&mut self) {
        self.catch_up();
        self.outgoing.iter().flatten().for_each(|outgoing| outgoing.ring.announce_closing());
    }

    pub fn prepare_to_sleep(&mut self) -> bool {
        self.updates.silence_doorbell();
        self.catch_up();
        !self.is_unsettled && self.incoming.iter().all(|incoming| incoming.ring.prepare_to_sleep())
    }
}
