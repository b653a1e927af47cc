//! The longest datagram that reaches a peer, found with padded hellos and without ICMP (RFC 8899).

use core::net::IpAddr;

use crate::wire::ip;

/// What a path is taken to carry until that is disproved.
const ETHERNET_MTU: u16 = 1500;
/// No datagram need be shorter than those of RoCEv2's least path MTU.
const SHORTEST: u16 = 292;
/// A path that is narrower than its route is tried again after 1, 2, 4 and at most this many keepalive periods.
const LONGEST_PAUSE: u8 = 64;

/// Which lengths are to be tried now.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Search {
    None,
    Ceiling,
    /// The ceiling, and those that are a half, a quarter, an eighth and so on of the way there.
    Above(u16),
}

pub struct PathMtu {
    /// In bytes of UDP payload, like the rest.
    pub datagram: u16,
    /// What the route and the peer take.
    ceiling: u16,
    search: Search,
    /// Datagrams of the present length do not get through, so the next answer replaces it.
    is_in_doubt: bool,
    /// Periods since the last search, and between searches.
    pause: (u8, u8),
}

impl PathMtu {
    /// Jumbo frames are used only once they are seen to arrive.
    pub fn new(peer: IpAddr, ceiling: u16) -> Self {
        let ceiling = ceiling.max(SHORTEST) & !3;
        let datagram = ceiling.min(ETHERNET_MTU - ip::headers_len(peer) as u16);
        let search = if datagram < ceiling { Search::Ceiling } else { Search::None };
        Self { datagram, ceiling, search, is_in_doubt: false, pause: (0, 1) }
    }

    /// The peer answers hellos, and not data.
    pub fn on_black_hole(&mut self) {
        (self.search, self.is_in_doubt, self.pause) = (Search::Above(SHORTEST - 4), true, (0, 1));
    }

    /// One keepalive period has passed.
    pub fn on_period(&mut self) {
        self.pause.0 += 1;
        if self.pause.0 >= self.pause.1 {
            self.pause = (0, (2 * self.pause.1).min(LONGEST_PAUSE));
            self.search_on();
        }
    }

    fn search_on(&mut self) {
        self.search = if self.datagram < self.ceiling { Search::Above(self.datagram) } else { Search::None };
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.search != Search::None
    }

    /// The lengths to try now, longest first.
    pub fn take_due(&mut self) -> impl Iterator<Item = u16> + use<> {
        let (base, count) = match core::mem::replace(&mut self.search, Search::None) {
            Search::None => (0, 0),
            Search::Ceiling => (0, 1),
            Search::Above(base) => (base, u16::BITS),
        };
        let way = self.ceiling - base;
        (0..count).map(move |halvings| base + (way >> halvings & !3)).take_while(move |&length| length > base)
    }

    /// A hello of this length has arrived. Returns whether datagrams have been too long.
    pub fn on_answer(&mut self, length: u16) -> bool {
        let before = self.datagram;
        let is_probe = (SHORTEST..=self.ceiling).contains(&length) && length.is_multiple_of(4);
        if is_probe && (core::mem::take(&mut self.is_in_doubt) || length > self.datagram) {
            self.datagram = length;
            self.search_on();
        }
        self.datagram < before
    }
}
