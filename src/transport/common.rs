//! What a queue pair, its requester and its responder all speak of.

use core::ops::{Add, Sub};

use super::host::{Outbound, Source, Unsent};
use super::pacer::Pacer;
use crate::time::Instant;
use crate::types::{Access, Counters, QpState, QpType, Status};
use crate::wire::{Headers, Nak, Service};

/// Bytes in the longest message. At the smallest MTU that is a quarter of the PSN space.
pub const MAX_MESSAGE: u32 = 1 << 30;
/// READs and atomics in flight in each direction.
pub const MAX_READ_DEPTH: u8 = 16;

/// An amount of traffic. Receivers run out of buffers or of bytes, whichever comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InFlight {
    pub packets: u32,
    pub bytes: u32,
}

impl InFlight {
    pub const UNLIMITED: Self = Self { packets: u32::MAX, bytes: u32::MAX };
}

impl Add for InFlight {
    type Output = Self;
    #[inline]
    fn add(self, other: Self) -> Self {
        Self { packets: self.packets + other.packets, bytes: self.bytes + other.bytes }
    }
}

impl Sub for InFlight {
    type Output = Self;
    /// Stops at zero.
    #[inline]
    fn sub(self, other: Self) -> Self {
        Self {
            packets: self.packets.saturating_sub(other.packets),
            bytes: self.bytes.saturating_sub(other.bytes),
        }
    }
}

/// A queue pair's settings, as the verbs attributes of the same names.
#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    pub qp_type: QpType,
    pub qpn: u32,
    pub remote_qpn: u32,
    /// A power of two.
    pub mtu: u32,
    pub qkey: u32,
    pub access: Access,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub initiator_depth: u8,
    pub responder_depth: u8,
    pub send_depth: u32,
    /// Its receives are shared, so a failure leaves them for others.
    pub shares_receives: bool,
    /// What the peer is taken to hold.
    pub capacity: InFlight,
}

impl Parameters {
    #[inline]
    pub(super) fn service(&self) -> Service {
        match self.qp_type {
            QpType::Rc => Service::Reliable,
            QpType::Uc => Service::Unreliable,
            QpType::Ud => Service::Datagram,
        }
    }

    /// The packets, and so the PSNs, that `length` bytes take.
    #[inline]
    pub(super) fn packets_in(&self, length: u32) -> u32 {
        (length.saturating_sub(1) >> self.mtu.trailing_zeros()) + 1
    }
}

/// A packet that has passed the link's checks and comes from the right peer.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    pub headers: &'a Headers,
    pub payload_len: u32,
    /// The PSNs that its sender counted for the payload: 1, unless it is a frame.
    pub packets: u32,
    /// A router marked it Congestion Experienced.
    pub congested: bool,
}

/// Why a queue pair stopped transmitting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Blocked {
    /// It has nothing to send until a post, a packet or its deadline.
    Idle,
    /// It has used its allowance, and has more to send.
    Allowance,
    /// It has had a long turn, and should get another after the others.
    Turn,
    /// The link has no room.
    Link,
}

/// Why a queue pair went to Error by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Request(Status),
    /// It refused a request of its peer's.
    Refusal(Nak),
}

/// Why the oldest request has not ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holdup {
    Unsent,
    Unanswered,
    /// The peer has no receive.
    NoReceive,
    /// The peer's queue pair takes no requests.
    Ignored,
}

/// What both halves use.
#[derive(Debug)]
pub(super) struct Common {
    pub parameters: Parameters,
    pub state: QpState,
    pub failure: Option<Failure>,
    pub counters: Counters,
    pub pacer: Pacer,
    /// Its packets travel as frames in a channel, so it needs neither window nor retransmission timer.
    pub framed: bool,
}

impl Common {
    #[inline(always)]
    pub fn count(&mut self, arrival: &Arrival<'_>) {
        self.counters.packets_received += u64::from(arrival.packets);
        self.counters.bytes_received += u64::from(arrival.payload_len);
    }

    /// Sends and counts one packet.
    #[inline(always)]
    pub fn send<H: Outbound>(
        &mut self,
        host: &mut H,
        headers: &Headers,
        source: Source,
        now: Instant,
    ) -> Result<(), Unsent> {
        host.send(headers, source)?;
        self.counters.packets_sent += 1;
        let length = match source {
            Source::Nothing => return Ok(()),
            Source::Work { length, .. } => length,
            Source::Region(range) => range.length,
        };
        self.counters.bytes_sent += u64::from(length);
        if H::FRAMED {
            self.counters.packets_sent += u64::from(self.parameters.packets_in(length) - 1);
        } else {
            self.pacer.on_send(length, now);
        }
        Ok(())
    }
}
