//! Multicast groups: a datagram for one goes to every UD queue pair that is attached to it.

use core::net::IpAddr;

use super::Scheduler;
use super::context::{Context, Incoming};
use crate::link::Origin;
use crate::memory::Span;
use crate::time::Instant;
use crate::transport::Arrival;
use crate::wire::Headers;

impl Scheduler {
    pub fn attach(&mut self, group: IpAddr, index: u32) {
        self.groups.insert((group, index));
    }

    pub fn detach(&mut self, group: IpAddr, index: u32) {
        self.groups.remove(&(group, index));
    }

    pub(super) fn on_multicast(
        &mut self,
        origin: &Origin,
        headers: &Headers,
        payload: Span<'_>,
        packet_len: usize,
        now: Instant,
    ) {
        let mut first = 0;
        while let Some(group) = origin.destination
            && let Some(&(_, index)) = self.groups.range((group, first)..=(group, u32::MAX)).next()
        {
            first = index + 1;
            let Some(pair) = self.pairs[index as usize].as_deref_mut() else { continue };
            let io = Incoming { payload, origin, local: &self.settings.local, packet_len };
            let arrival =
                Arrival { headers, payload_len: payload.len() as u32, packets: 1, congested: false };
            pair.transport.receive(
                &mut Context { ends: &mut pair.ends, resources: &mut self.resources, io },
                arrival,
                now,
            );
            self.review(index, now);
        }
        self.counters.dropped_unknown_qp += u64::from(first == 0);
    }
}
