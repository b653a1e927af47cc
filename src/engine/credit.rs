//! Sharing one peer's receive buffer among the queue pairs that send RoCEv2 to it.
//!
//! A UDP socket or an AF_XDP ring cannot push back, so everything in flight to a device together stays within what
//! it holds. Queue pairs that find no room wait in line, and get a quantum each.

use crate::transport::InFlight;

/// One full segmentation batch.
const QUANTUM: InFlight = InFlight { packets: 128, bytes: 60 * 1024 };

pub struct PeerCredit {
    capacity: InFlight,
    quantum: InFlight,
    in_flight: InFlight,
    /// The queue pair that has been called out of the line, until it has had its turn.
    pub called: Option<u32>,
}

impl PeerCredit {
    pub fn new(capacity: InFlight) -> Self {
        let quantum = InFlight {
            packets: QUANTUM.packets.min(capacity.packets.div_ceil(4)),
            bytes: QUANTUM.bytes.min(capacity.bytes.div_ceil(4)),
        };
        Self { capacity, quantum, in_flight: InFlight::default(), called: None }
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

    /// A queue pair that had `counted` in flight now has `in_flight`.
    #[inline]
    pub fn update(&mut self, counted: &mut InFlight, in_flight: InFlight) {
        self.in_flight = self.in_flight - core::mem::replace(counted, in_flight) + in_flight;
    }

    /// Whether the next in line may be called.
    #[inline]
    pub fn has_quantum(&self) -> bool {
        let room = self.capacity - self.in_flight;
        self.called.is_none() && room.packets >= self.quantum.packets && room.bytes >= self.quantum.bytes
    }
}
