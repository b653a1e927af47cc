//! Taking datagrams from a socket, and telling RoCEv2 packets from a channel's.

use std::net::SocketAddr;

use super::socket::{Datagram, SLOT_LEN, Socket};
use crate::link::{Arrived, Origin};
use crate::types::Counters;
use crate::wire::channel::DATAGRAM;
use crate::wire::icrc::{self, Seed, SeedCache};

/// Datagrams taken in one system call while they keep coming.
const SLOTS: usize = 16;
/// Longer ones are taken two at a time, so that they are still in the cache when their turn comes.
const LONG: usize = 16 * 1024;
/// Asking for several costs one more look at an empty socket, so a ping-pong must not lead to it.
const STREAK: u8 = 2;
/// An ICMP error quotes no more of our packet than this.
const QUOTED_LEN: usize = 576;

pub struct Intake {
    bytes: Box<[u8]>,
    /// Calls in a row that found something, and whether the last datagram was long.
    streak: u8,
    was_long: bool,
    /// For whole segments, and for short last ones.
    seeds: [SeedCache; 2],
    seeded_for: Option<SocketAddr>,
}

impl Default for Intake {
    fn default() -> Self {
        let bytes = vec![0; SLOTS * SLOT_LEN].into();
        Self { bytes, streak: 0, was_long: false, seeds: Default::default(), seeded_for: None }
    }
}

impl Intake {
    #[inline]
    pub fn receive(
        &mut self,
        socket: &Socket,
        counters: &mut Counters,
        deliver: &mut impl FnMut(&Origin, Arrived<'_>),
    ) -> bool {
        let slots = match (self.streak >= STREAK, self.was_long) {
            (false, _) => 1,
            (true, true) => 2,
            (true, false) => SLOTS,
        };
        let (local, mut received) = (socket.local(), false);
        socket.receive::<SLOTS>(&mut self.bytes[..slots * SLOT_LEN], |datagram, bytes| {
            (received, self.was_long) = (true, bytes.len() > LONG);
            if self.seeded_for.replace(local) != Some(local) {
                self.seeds = Default::default();
            }
            unpack(datagram, bytes, local, &mut self.seeds, counters, deliver);
        });
        self.streak = if received { self.streak.saturating_add(1) } else { 0 };
        // After the datagrams, among which may be the farewell of a peer whose port has closed since.
        if !received && socket.may_have_errors() {
            received = receive_refusals(socket, deliver);
        }
        received
    }
}

#[cold]
fn receive_refusals(socket: &Socket, deliver: &mut dyn FnMut(&Origin, Arrived<'_>)) -> bool {
    let (mut quoted, mut any) = ([0; QUOTED_LEN], false);
    for _ in 0..SLOTS {
        let Some((origin, length, errno)) = socket.take_error(&mut quoted) else { break };
        any = true;
        if errno == libc::ECONNREFUSED {
            deliver(&origin, Arrived::Refused(&quoted[..length]));
        }
    }
    any
}

#[inline(always)]
fn unpack(
    Datagram { origin, segment }: &Datagram,
    mut rest: &[u8],
    local: SocketAddr,
    seeds: &mut [SeedCache; 2],
    counters: &mut Counters,
    deliver: &mut impl FnMut(&Origin, Arrived<'_>),
) {
    let (source, segment) = (origin.source, (*segment).max(1));
    counters.dropped_malformed += u64::from(rest.is_empty());
    // A socket does not show the IPv4 ID. Ours count up from 0 within a batch; any other has to be solved for.
    let mut expected_id: u16 = 0;
    let (mut seed, mut seeded_len) = (Seed::default(), 0);
    while let Some(&opcode) = rest.first() {
        let (mut length, packet) = (segment, rest);
        while opcode == DATAGRAM && rest.get(length) == Some(&DATAGRAM) {
            length += segment;
        }
        let packet = &packet[..length.min(packet.len())];
        rest = &rest[packet.len()..];
        if opcode == DATAGRAM {
            deliver(origin, Arrived::Datagrams(packet));
            continue;
        }
        if packet.len() != seeded_len {
            seeded_len = packet.len();
            let cache = &mut seeds[usize::from(seeded_len < segment)];
            seed = cache.get(source, seeded_len, || Seed::of_datagram(source, local, seeded_len));
        }
        let is_right = match icrc::mismatch(seed.with_id(expected_id), packet) {
            Some(0) => true,
            Some(mismatch) => {
                let difference = icrc::solve_id(mismatch, packet.len()).filter(|_| source.is_ipv4());
                expected_id ^= difference.unwrap_or(0);
                counters.icrc_id_solved += u64::from(difference.is_some() && expected_id != 0);
                counters.dropped_bad_icrc += u64::from(difference.is_none());
                difference.is_some()
            }
            None => {
                counters.dropped_malformed += 1;
                false
            }
        };
        if is_right {
            deliver(origin, Arrived::Packet(packet.into()));
        }
        expected_id = expected_id.wrapping_add(source.is_ipv4().into());
    }
}
