//! The congestion window: how loss slows a sender, on networks that drop instead of marking.

use crate::wire::Psn;

/// Two full segmentation batches, so that short transfers never wait for the window.
const INITIAL: u32 = 32;
/// Enough that a lost packet is usually followed by one that makes the responder NAK.
const SMALLEST: u32 = 8;

/// Packets that may be unacknowledged: slow start, then additive increase and multiplicative decrease.
#[derive(Debug)]
pub struct Window {
    packets: u32,
    largest: u32,
    threshold: u32,
    acknowledged: u32,
    /// Losses before this PSN belong to the episode that has already been paid for.
    episode_end: Option<Psn>,
}

impl Window {
    pub fn new(largest: u32) -> Self {
        Self {
            packets: INITIAL.min(largest),
            largest,
            threshold: largest,
            acknowledged: 0,
            episode_end: None,
        }
    }

    #[inline]
    pub fn packets(&self) -> u32 {
        self.packets
    }

    /// Whether a loss has shrunk it, and it has not grown back.
    #[inline]
    pub fn is_shrunk(&self) -> bool {
        self.threshold <= self.packets && self.packets < self.largest
    }

    /// `count` more packets were acknowledged, up to `oldest`.
    #[inline]
    pub fn on_progress(&mut self, count: u32, oldest: Psn) {
        if self.episode_end.is_some_and(|end| !oldest.is_before(end)) {
            self.episode_end = None;
        }
        if self.packets < self.threshold {
            self.packets = (self.packets + count).min(self.threshold);
        } else if self.packets < self.largest {
            self.acknowledged += count;
            if self.acknowledged >= self.packets {
                self.acknowledged -= self.packets;
                self.packets += 1;
            }
        }
    }

    /// A packet was lost while `outstanding` were unacknowledged, up to `frontier`.
    pub fn on_loss(&mut self, outstanding: u32, frontier: Psn) {
        if self.episode_end.is_none() {
            self.episode_end = Some(frontier);
            // A sender that was not using its window must still slow down.
            self.threshold = (self.packets / 2).min(outstanding).max(SMALLEST).min(self.largest);
            (self.packets, self.acknowledged) = (self.threshold, 0);
        }
    }
}
