//! The rings that a UD queue pair's datagrams take to devices on this host.
//!
//! An address handle may name only a host, and each request's queue pair number then tells the device. So the first
//! datagram to a device waits while a ring is set up, as a first packet waits for ARP. Later ones only look it up.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use crate::link::{Control, Route};

#[derive(Default)]
pub struct Shortcuts {
    /// By source and destination. A device that shares no memory keeps its route through the network.
    routes: BTreeMap<(Option<IpAddr>, SocketAddr), Route>,
    departures: u64,
}

impl Shortcuts {
    pub fn find(&mut self, control: &dyn Control, route: Route) -> Route {
        // Another device may have taken the place of one that has gone.
        let departures = control.departures();
        if std::mem::replace(&mut self.departures, departures) != departures {
            self.routes.clear();
        }
        *self
            .routes
            .entry((route.source, route.peer))
            .or_insert_with(|| control.shortcut(route).unwrap_or(route))
    }
}
