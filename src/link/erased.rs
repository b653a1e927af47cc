//! Any link behind one type, so that a link which wraps another is compiled once.

use super::{Arrived, Batch, Lane, Link, Origin, Route};
use crate::types::Counters;

pub struct Erased(Box<dyn DynLink>);

impl Erased {
    pub fn new(link: impl Link + 'static) -> Self {
        Self(Box::new(link))
    }
}

type Fill<'a> = &'a mut dyn FnMut(usize, &mut [u8]);

/// [`Link`] without generic methods.
trait DynLink: Send {
    fn dyn_send(&mut self, route: &Route, class: u8, length: usize, fill: Fill<'_>) -> bool;
    fn dyn_send_batch(&mut self, batch: &Batch<'_>, fill: Fill<'_>) -> usize;
    fn dyn_flush(&mut self) -> bool;
    fn dyn_receive(&mut self, deliver: &mut dyn FnMut(&Origin, Arrived<'_>)) -> bool;
    fn dyn_prepare_to_sleep(&mut self) -> bool;
    fn dyn_report_hop_limits(&mut self);
    fn dyn_open_lane(&mut self, route: &Route, held: usize) -> Option<Lane>;
    fn dyn_close_lane(&mut self, lane: Lane);
    fn dyn_counters(&self) -> Counters;
}

impl<L: Link> DynLink for L {
    fn dyn_send(&mut self, route: &Route, class: u8, length: usize, fill: Fill<'_>) -> bool {
        self.send(route, class, length, |packet| fill(0, packet))
    }

    fn dyn_send_batch(&mut self, batch: &Batch<'_>, fill: Fill<'_>) -> usize {
        self.send_batch(batch, fill)
    }

    fn dyn_flush(&mut self) -> bool {
        self.flush()
    }

    fn dyn_receive(&mut self, deliver: &mut dyn FnMut(&Origin, Arrived<'_>)) -> bool {
        self.receive(deliver)
    }

    fn dyn_prepare_to_sleep(&mut self) -> bool {
        self.prepare_to_sleep()
    }

    fn dyn_report_hop_limits(&mut self) {
        self.report_hop_limits();
    }

    fn dyn_open_lane(&mut self, route: &Route, held: usize) -> Option<Lane> {
        self.open_lane(route, held)
    }

    fn dyn_close_lane(&mut self, lane: Lane) {
        self.close_lane(lane);
    }

    fn dyn_counters(&self) -> Counters {
        self.counters()
    }
}

impl Link for Erased {
    fn send(&mut self, route: &Route, class: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let mut fill = Some(fill);
        self.0.dyn_send(route, class, length, &mut |_, packet| {
            fill.take().into_iter().for_each(|fill| fill(packet))
        })
    }

    fn send_batch(&mut self, batch: &Batch<'_>, mut fill: impl FnMut(usize, &mut [u8])) -> usize {
        self.0.dyn_send_batch(batch, &mut fill)
    }

    fn flush(&mut self) -> bool {
        self.0.dyn_flush()
    }

    fn receive(&mut self, mut deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool {
        self.0.dyn_receive(&mut deliver)
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.0.dyn_prepare_to_sleep()
    }

    fn report_hop_limits(&mut self) {
        self.0.dyn_report_hop_limits();
    }

    fn open_lane(&mut self, route: &Route, held: usize) -> Option<Lane> {
        self.0.dyn_open_lane(route, held)
    }

    fn close_lane(&mut self, lane: Lane) {
        self.0.dyn_close_lane(lane);
    }

    fn counters(&self) -> Counters {
        self.0.dyn_counters()
    }
}
