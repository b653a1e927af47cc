//! Puts headers and an ICRC around outgoing packets. Both depend only on route and length, so they are kept.

use crate::link::{Carrier, Lane, NextHop, Route};
use crate::wire::channel::HELLO;
use crate::wire::icrc::{self, Seed};
use crate::xsk::{Envelope, Headers};

/// A message has packets of up to three lengths, and ACKs have another.
const TEMPLATES: usize = 4;
/// Lanes send from the dynamic ports (RFC 6335), as NICs do. Nothing comes back to them.
const LANE_PORTS: u16 = 0xc000;

/// A MAC address as [`Route::next_hop`].
pub fn next_hop([a, b, c, d, e, f]: [u8; 6]) -> NextHop {
    NextHop(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
}

/// What the frames for one route, traffic class and length share.
#[derive(Clone, Copy)]
pub struct Template {
    route: Route,
    mac: NextHop,
    lane: Lane,
    traffic_class: u8,
    length: usize,
    headers: Headers,
    seed: Seed,
}

impl Template {
    fn new(
        ours: &Envelope,
        route: Route,
        mac: NextHop,
        lane: Lane,
        traffic_class: u8,
        length: usize,
    ) -> Self {
        let [destination_mac @ .., _, _] = mac.0.to_le_bytes();
        let mut source = ours.source;
        if lane != Lane::SHARED {
            source.set_port(LANE_PORTS | lane.0);
        }
        let headers = Envelope { source, destination_mac, destination: route.peer, traffic_class, ..*ours }
            .headers(length);
        let seed = Seed::of_headers(&headers.as_bytes()[ours.ip_at()..]).unwrap_or_default();
        Self { route, mac, lane, traffic_class, length, headers, seed }
    }

    #[inline]
    pub fn frame_len(&self) -> usize {
        self.headers.as_bytes().len() + self.length
    }

    /// Writes the headers, and returns the place for what follows them.
    #[inline]
    pub fn begin<'f>(&self, frame: &'f mut [u8]) -> &'f mut [u8] {
        let (headers, packet) = frame.split_at_mut(self.headers.as_bytes().len());
        headers.copy_from_slice(self.headers.as_bytes());
        packet
    }

    #[inline]
    pub fn write(&self, frame: &mut [u8], fill: impl FnOnce(&mut [u8])) {
        let packet = self.begin(frame);
        fill(packet);
        icrc::seal(self.seed, packet);
        if packet[0] == HELLO {
            add_checksum(frame);
        }
    }
}

/// A host says that a port is closed only to an IPv6 datagram that has a checksum.
#[cold]
fn add_checksum(frame: &mut [u8]) {
    if let Some((envelope, _)) = Envelope::parse(frame) {
        envelope.write_checksum(frame);
    }
}

pub struct Framing {
    ours: Envelope,
    templates: [Template; TEMPLATES],
    oldest: usize,
}

impl Framing {
    /// `ours` gives the sender's half of every frame.
    pub fn new(ours: Envelope) -> Self {
        let unused = Template::new(
            &ours,
            Route {
                peer: ours.source,
                mtu: 0,
                datagram: 0,
                carrier: Carrier::Network,
                next_hop: NextHop::default(),
                source: None,
            },
            NextHop::default(),
            Lane::SHARED,
            0,
            0,
        );
        Self { ours, templates: [unused; TEMPLATES], oldest: 0 }
    }

    pub fn link_header_len(&self) -> usize {
        self.ours.ip_at()
    }

    #[inline]
    pub fn template(
        &mut self,
        route: &Route,
        mac: NextHop,
        lane: Lane,
        traffic_class: u8,
        length: usize,
    ) -> &Template {
        let fits = |kept: &Template| {
            kept.length == length
                && kept.traffic_class == traffic_class
                && kept.mac == mac
                && kept.lane == lane
                && kept.route == *route
        };
        let at = self.templates.iter().position(fits).unwrap_or_else(|| {
            let at = self.oldest;
            self.templates[at] = Template::new(&self.ours, *route, mac, lane, traffic_class, length);
            self.oldest = (at + 1) % TEMPLATES;
            at
        });
        &self.templates[at]
    }
}
