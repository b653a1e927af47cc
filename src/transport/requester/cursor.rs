//! Positions in the stream of packets that a send queue stands for.

use crate::transport::host::Work;
use crate::transport::{InFlight, Parameters};
use crate::wire::Psn;

/// A READ asks for at most this much at a time, because nothing slows its responses.
const READ_PIECE: u32 = 64 * 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// The request.
    pub index: u32,
    /// Bytes into it, a multiple of the MTU.
    pub offset: u32,
    pub psn: Psn,
    /// All payload before here. It wraps.
    pub bytes: u32,
    /// Local requests before here. They take no PSN. It wraps.
    pub locals: u32,
}

impl Cursor {
    /// The position `length` bytes further into `work`, or the start of the next request if that ends it.
    #[inline]
    pub fn after(&self, parameters: &Parameters, work: &Work, length: u32) -> Self {
        let ends = self.offset + length == work.length;
        Self {
            index: self.index.wrapping_add(u32::from(ends)),
            offset: if ends { 0 } else { self.offset + length },
            psn: self.psn + parameters.packets_in(length),
            bytes: self.bytes.wrapping_add(length),
            locals: self.locals,
        }
    }

    /// The position after the local request that is here.
    pub fn after_local(&self) -> Self {
        Self { index: self.index.wrapping_add(1), locals: self.locals.wrapping_add(1), ..*self }
    }

    /// The bytes of `work` in the next `packets` packets.
    #[inline]
    pub fn length_of(&self, parameters: &Parameters, work: &Work, packets: u32) -> u32 {
        (work.length - self.offset).min(packets.saturating_mul(parameters.mtu))
    }

    /// The bytes from here to the end of the READ request that covers this position.
    ///
    /// Pieces end at fixed offsets, since a responder accepts a repeated request only within the original's bounds.
    #[inline]
    pub fn rest_of_piece(&self, parameters: &Parameters, work: &Work) -> u32 {
        let InFlight { packets, bytes } = parameters.capacity;
        let room = READ_PIECE.min(bytes / 2).min(packets.saturating_mul(parameters.mtu) / 2);
        let piece = 1 << room.max(parameters.mtu).ilog2();
        (work.length - self.offset).min(piece - self.offset % piece)
    }

    #[inline]
    pub fn since(&self, earlier: &Self) -> InFlight {
        InFlight { packets: self.psn.since(earlier.psn), bytes: self.bytes.wrapping_sub(earlier.bytes) }
    }
}
