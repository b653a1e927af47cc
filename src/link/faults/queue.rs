//! Packets on their way to the wrapped link, each with the time at which it is due there.

use std::collections::VecDeque;

use crate::channel::MAX_BATCH;
use crate::link::{Batch, Lane, Link, Route};
use crate::time::Instant;

/// With a delay it holds two full channel windows, and otherwise a few batches.
const DELAYED_BYTES: usize = 16 << 20;
const PROMPT_BYTES: usize = 512 << 10;
/// Linux segments no more than this in one call (`UDP_MAX_SEGMENTS`).
const MAX_SEGMENTS: usize = 64;
/// There is an entry for a packet of every so many bytes.
const BYTES_PER_ENTRY: usize = 512;

/// What a link is told about a packet.
#[derive(Clone, Copy, PartialEq)]
pub struct Envelope {
    pub route: Route,
    /// Only a channel's datagrams have one.
    pub lane: Option<Lane>,
    pub traffic_class: u8,
    pub length: usize,
}

/// It never grows.
pub struct Queue {
    entries: VecDeque<(Envelope, Instant)>,
    bytes: VecDeque<u8>,
}

impl Queue {
    pub fn new(delays: bool) -> Self {
        let bytes = if delays { DELAYED_BYTES } else { PROMPT_BYTES };
        Self {
            entries: VecDeque::with_capacity(bytes / BYTES_PER_ENTRY),
            bytes: VecDeque::with_capacity(bytes),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_room(&self, packets: usize, bytes: usize) -> bool {
        self.entries.len() + packets <= self.entries.capacity()
            && self.bytes.len() + bytes <= self.bytes.capacity()
    }

    /// Takes the packet at the start of `buffer`.
    pub fn push(&mut self, envelope: Envelope, due: Instant, buffer: &[u8]) {
        self.entries.push_back((envelope, due));
        self.bytes.extend(&buffer[..envelope.length]);
    }

    /// Moves the datagrams on a lane that is about to close to the one that stays.
    pub fn vacate(&mut self, lane: Lane) {
        for (envelope, _) in self.entries.iter_mut().filter(|(envelope, _)| envelope.lane == Some(lane)) {
            envelope.lane = Some(Lane::SHARED);
        }
    }

    /// Returns false if the link has no room for all that is due.
    pub fn send_due(&mut self, link: &mut impl Link, now: Instant) -> bool {
        while let Some(&(first, _)) = self.entries.front().filter(|&&(_, due)| due <= now) {
            let Envelope { route, lane, traffic_class, length } = first;
            let sent = match lane {
                None => link.send(&route, traffic_class, length, |packet| self.copy(0, packet)).into(),
                Some(lane) => {
                    let alike =
                        self.entries.iter().take_while(|&&(envelope, due)| envelope == first && due <= now);
                    let count = alike.take((MAX_BATCH / length).clamp(1, MAX_SEGMENTS)).count();
                    let batch =
                        Batch { route: &route, lane, traffic_class, segment: length, length: count * length };
                    link.send_batch(&batch, |index, datagram| self.copy(index * length, datagram))
                }
            };
            if sent == 0 {
                return false;
            }
            self.entries.drain(..sent);
            self.bytes.drain(..sent * length);
        }
        true
    }

    fn copy(&self, from: usize, to: &mut [u8]) {
        let (front, back) = self.bytes.as_slices();
        let (back, front) = (&back[from.saturating_sub(front.len())..], &front[from.min(front.len())..]);
        let (head, tail) = to.split_at_mut(front.len().min(to.len()));
        head.copy_from_slice(&front[..head.len()]);
        tail.copy_from_slice(&back[..tail.len()]);
    }
}
