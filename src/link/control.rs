//! What a device needs of its link outside the data path.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use super::{Capacity, Route};
use crate::error::{Error, Result};
use crate::types::DeviceKind;

/// What does not change while a link is open.
#[derive(Clone, Debug)]
pub struct Properties {
    pub kind: DeviceKind,
    /// The device's name in full.
    pub name: String,
    /// The mode and offloads in use, in words.
    pub description: String,
    pub interface: String,
    /// Where it receives.
    pub local: SocketAddr,
    /// Its largest path MTU.
    pub mtu: u32,
    /// What it can hold between two calls of `receive`. A RoCEv2 peer is assumed to hold as much.
    pub capacity: Capacity,
}

/// The part of a link that any thread may use at any time, and that may block.
pub trait Control: Send + Sync {
    /// Finds the way to `peer`, or says why there is none.
    fn route(&self, peer: SocketAddr) -> Result<Route>;

    /// The ring in shared memory to the device that `route` leads to, if there can be one, or else `route`.
    fn shortcut(&self, route: Route) -> Result<Route> {
        Ok(route)
    }

    /// Whether `route` leads to this host, where [`Self::shortcut`] may find a ring.
    fn may_have_shortcut(&self, _route: &Route) -> bool {
        false
    }

    /// How many peers in shared memory have gone. It takes no lock.
    fn departures(&self) -> u64 {
        0
    }

    /// Waits until the route's first hop has answered, on a link that would lose packets until then.
    fn await_next_hop(&self, _route: &Route) -> Result<()> {
        Ok(())
    }

    /// Like [`Self::route`], from one of [`Self::other_addresses`] or an address that the host has gained since.
    fn route_from(&self, source: IpAddr, _peer: SocketAddr) -> Result<Route> {
        Err(not_ours(source))
    }

    /// The addresses that it has besides its main one.
    fn other_addresses(&self) -> Vec<IpAddr> {
        Vec::new()
    }

    /// Takes up the addresses that the host has gained, if it is to have them all.
    fn rescan(&self) {}

    /// Receives what is sent to `group`, for as long as the result is kept.
    fn join(&self, _group: IpAddr) -> Result<GroupMembership> {
        Err(Error::unsupported("only a udp device has multicast"))
    }

    /// One of these becomes readable when packets arrive.
    fn wakeups(&self) -> Vec<BorrowedFd<'_>>;
}

pub type GroupMembership = std::sync::Arc<dyn Send + Sync>;

pub fn not_ours(address: IpAddr) -> Error {
    Error::new(libc::EADDRNOTAVAIL, format!("this device does not have the address {address}"))
}

/// A link that has just been opened.
pub struct Opened<L> {
    pub link: L,
    pub control: Box<dyn Control>,
    pub properties: Properties,
}
