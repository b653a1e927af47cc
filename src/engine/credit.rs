//! Sharing one peer's receive buffer among the queue pairs that send RoCEv2 to it.
//!
//! A UDP socket or an AF_XDP ring cannot push back, so everything in flight to a device together stays within what
//! it holds. Queue pairs that find no room wait in line, and get a quantum each.

use crate::time::{Instant, Interval};
use crate::transport::InFlight;

/// One full segmentation batch.
const QUANTUM: InFlight = InFlight { packets: 128, bytes: 60 * 1024 };

/// A peer that has answered anything this lately is taken to be working through the rest. It spans a 64 KiB batch
/// at 30 Mbit/s, and a few time slices.
const WORKING_TIME: Interval = Interval::millis(20);

/// One queue pair's part.
#[derive(Default)]
pub struct Share {
    counted: InFlight,
    /// How many packets had been sent to the peer, by all queue pairs, before the oldest that this has in flight.
    behind: u32,
}

pub struct PeerCredit {
    capacity: InFlight,
    quantum: InFlight,
    in_flight: InFlight,
    /// Packets that have been answered or written off. It wraps.
    retired: u32,
    /// When it last sent us anything.
    answered_at: Instant,
    /// The queue pair that has been called out of the line, until it has had its turn.
    pub called: Option<u32>,
}

impl PeerCredit {
    pub fn new(capacity: InFlight) -> Self {
        let quantum = InFlight {
            packets: QUANTUM.packets.min(capacity.packets.div_ceil(4)),
            bytes: QUANTUM.bytes.min(capacity.bytes.div_ceil(4)),
        };
        Self {
            capacity,
            quantum,
            in_flight: InFlight::default(),
            retired: 0,
            answered_at: Instant::ZERO,
            called: None,
        }
    }

    /// What the queue pair at `index` may add in the turn that it is starting.
    #[inline]
    pub fn begin_turn(&mut self, index: u32, others_wait: bool) -> InFlight {
        let was_called = self.called.take_if(|called| *called == index).is_some();
        match (others_wait || self.called.is_some(), was_called) {
            (false, _) => self.capacity - self.in_flight,
            (true, true) => self.quantum,
            (true, false) => InFlight::default(),
        }
    }

    /// A queue pair now has `in_flight`.
    #[inline]
    pub fn update(&mut self, share: &mut Share, in_flight: InFlight) {
        if share.counted.packets == 0 && in_flight.packets > 0 {
            share.behind = self.retired.wrapping_add(self.in_flight.packets);
        }
        self.retired = self.retired.wrapping_add((share.counted - in_flight).packets);
        self.in_flight = self.in_flight - core::mem::replace(&mut share.counted, in_flight) + in_flight;
    }

    #[inline]
    pub fn on_answer(&mut self, now: Instant) {
        self.answered_at = now;
    }

    /// Whether a queue pair hears nothing only because others are ahead of it, in this line or on the way.
    pub fn is_queued(&self, share: &Share, is_in_line: bool, now: Instant) -> bool {
        let is_behind = match share.counted.packets {
            0 => is_in_line,
            _ => share.behind.wrapping_sub(self.retired) as i32 > 0,
        };
        is_behind && now < self.answered_at + WORKING_TIME
    }

    /// Whether the next in line may be called.
    #[inline]
    pub fn has_quantum(&self) -> bool {
        let room = self.capacity - self.in_flight;
        self.called.is_none() && room.packets >= self.quantum.packets && room.bytes >= self.quantum.bytes
    }
}
