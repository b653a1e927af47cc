//! Faults on purpose: a link that wraps another, and drops, reorders, delays or cuts off what is sent through it.
//!
//! A device without these options has no such link in its path. With them, each packet waits its turn in a queue.

mod breaker;
mod queue;

use std::{fmt, thread};

use self::breaker::Breaker;
use self::queue::{Envelope, Queue};
use super::erased::Erased;
use super::{Arrived, Batch, Lane, Link, Origin, Route};
use crate::clock;
use crate::error::Result;
use crate::options::Options;
use crate::time::{Instant, Interval};
use crate::types::Counters;

/// The longest packet that any link carries.
const MAX_PACKET: usize = 1 << 16;
/// How long a reordered packet waits for one to overtake it: a few round trips on a LAN.
const MAX_OVERTAKING: Interval = Interval::micros(100);
/// How long a closing device waits for room for the packets that are still on their way.
const CLOSING_TIME: Interval = Interval::millis(100);

/// The options that were given.
#[derive(Clone, Copy)]
pub struct Settings {
    drop: Option<f64>,
    reorder: Option<f64>,
    delay_us: Option<u64>,
    break_after: Option<u64>,
    seed: u64,
}

impl Settings {
    /// `None` if no fault is asked for.
    pub fn take(options: &mut Options) -> Result<Option<Self>> {
        let percent = |text: &str| {
            text.trim_end_matches('%').parse().ok().filter(|share| (0.0..=100.0).contains(share))
        };
        let drop = options.take_with("drop", "a percentage from 0 to 100", percent)?;
        let reorder = options.take_with("reorder", "a percentage from 0 to 100", percent)?;
        let delay_us = options.number("delay_us", 0..=1_000_000)?;
        let break_after = options.number("break_after", 0..=u64::MAX)?;
        let seed = options.number("seed", 0..=u64::MAX)?.unwrap_or_else(|| crate::random::u64() >> 32);
        let is_asked = drop > Some(0.0) || reorder > Some(0.0) || delay_us > Some(0) || break_after.is_some();
        Ok(is_asked.then_some(Self { drop, reorder, delay_us, break_after, seed }))
    }

    fn delay(&self) -> Interval {
        Interval::micros(self.delay_us.unwrap_or(0))
    }
}

/// As options that give the same faults again.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = [
            self.drop.map(|percent| format!("drop={percent}")),
            self.reorder.map(|percent| format!("reorder={percent}")),
            self.delay_us.map(|delay| format!("delay_us={delay}")),
            self.break_after.map(|messages| format!("break_after={messages}")),
            self.drop.or(self.reorder).map(|_| format!("seed={}", self.seed)),
        ];
        f.write_str(&options.into_iter().flatten().collect::<Vec<_>>().join(","))
    }
}

pub struct Faults {
    link: Erased,
    settings: Settings,
    /// The state of SplitMix64 (Steele, Lea and Flood, 2014).
    random: u64,
    breaker: Option<Breaker>,
    queue: Queue,
    /// The packet that is being written.
    packet: Vec<u8>,
    /// One that waits to be overtaken, since when, and its bytes.
    reordered: Option<(Envelope, Instant)>,
    reordered_packet: Vec<u8>,
}

impl Faults {
    pub fn new(link: impl Link + 'static, settings: Settings) -> Self {
        Self {
            link: Erased::new(link),
            settings,
            random: settings.seed,
            breaker: settings.break_after.map(|messages| Breaker::new(messages, settings.delay())),
            queue: Queue::new(settings.delay_us > Some(0)),
            packet: vec![0; MAX_PACKET],
            reordered: None,
            reordered_packet: vec![0; MAX_PACKET],
        }
    }

    /// Waits for the packets that it holds to leave. What is in a cable arrives though its sender has closed.
    pub fn drain(&mut self) {
        let deadline = self.due(clock::instant()) + CLOSING_TIME;
        while !self.flush() && clock::instant() < deadline {
            thread::sleep(MAX_OVERTAKING.into());
        }
    }

    /// Decides the fate of the packet that `fill` writes. Returns false, without calling it, if there is no room.
    fn take(&mut self, mut envelope: Envelope, now: Instant, fill: impl FnOnce(&mut [u8])) -> bool {
        if !self.queue.has_room(2, 2 * MAX_PACKET) {
            return false;
        }
        let packet = &mut self.packet[..envelope.length];
        fill(packet);
        if let Some(breaker) = &mut self.breaker {
            envelope.length = breaker.pass(&envelope.route, packet, now);
        }
        if envelope.length == 0 || self.happens(self.settings.drop) {
            return true;
        }
        if self.reordered.is_none() && self.happens(self.settings.reorder) {
            std::mem::swap(&mut self.packet, &mut self.reordered_packet);
            self.reordered = Some((envelope, now));
        } else {
            self.queue.push(envelope, self.due(now), &self.packet);
            self.release_reordered(now);
        }
        true
    }

    fn happens(&mut self, percent: Option<f64>) -> bool {
        percent.is_some_and(|percent| {
            self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let bits = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            (bits >> 32) as f64 / 2f64.powi(32) * 100.0 < percent
        })
    }

    fn due(&self, now: Instant) -> Instant {
        now + self.settings.delay()
    }

    fn release_reordered(&mut self, now: Instant) {
        if let Some((envelope, _)) = self.reordered.take() {
            self.queue.push(envelope, self.due(now), &self.reordered_packet);
        }
    }
}

impl Link for Faults {
    fn send(
        &mut self,
        route: &Route,
        traffic_class: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let now = clock::instant();
        self.queue.send_due(&mut self.link, now)
            && self.take(Envelope { route: *route, lane: None, traffic_class, length }, now, fill)
    }

    fn send_batch(&mut self, batch: &Batch<'_>, mut fill: impl FnMut(usize, &mut [u8])) -> usize {
        let now = clock::instant();
        if !self.queue.send_due(&mut self.link, now) {
            return 0;
        }
        let &Batch { route, lane, traffic_class, segment, length } = batch;
        let starts = (0..length).step_by(segment).enumerate();
        let taken = starts.take_while(|&(index, start)| {
            let envelope = Envelope {
                route: *route,
                lane: Some(lane),
                traffic_class,
                length: segment.min(length - start),
            };
            self.take(envelope, now, |datagram| fill(index, datagram))
        });
        let taken = taken.count();
        self.queue.send_due(&mut self.link, now);
        taken
    }

    /// It returns false for as long as it holds a packet, so the engine comes back for it.
    fn flush(&mut self) -> bool {
        let now = clock::instant();
        if self.reordered.is_some_and(|(_, since)| now >= since + MAX_OVERTAKING) {
            self.release_reordered(now);
        }
        self.queue.send_due(&mut self.link, now);
        self.link.flush() && self.queue.is_empty() && self.reordered.is_none()
    }

    fn receive(&mut self, mut deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool {
        for (route, hello) in self.breaker.iter_mut().flat_map(Breaker::take_bounced) {
            let origin = Origin {
                source: route.peer,
                traffic_class: 0,
                hop_limit: 0,
                next_hop: route.next_hop,
                destination: route.source,
            };
            deliver(&origin, Arrived::Refused(&hello));
        }
        self.link.receive(deliver)
    }

    fn prepare_to_sleep(&mut self) -> bool {
        !self.breaker.as_ref().is_some_and(Breaker::has_bounced) && self.link.prepare_to_sleep()
    }

    fn report_hop_limits(&mut self) {
        self.link.report_hop_limits();
    }

    fn open_lane(&mut self, route: &Route, held: usize) -> Option<Lane> {
        self.link.open_lane(route, held)
    }

    fn close_lane(&mut self, lane: Lane) {
        self.release_reordered(clock::instant());
        self.queue.vacate(lane);
        self.link.close_lane(lane);
    }

    fn counters(&self) -> Counters {
        self.link.counters()
    }
}
