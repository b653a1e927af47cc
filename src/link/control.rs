//! What a device needs of its link outside the data path.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use super::{Capacity, Route};
use crate::error::Result;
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

    /// Waits until the route's first hop has answered, on a link that would lose packets until then.
    fn await_next_hop(&self, _route: &Route) -> Result<()> {
        Ok(())
    }

    /// One of these becomes readable when packets arrive.
    fn wakeups(&self) -> Vec<BorrowedFd<'_>>;
}

/// A link that has just been opened.
pub struct Opened<L> {
    pub link: L,
    pub control: Box<dyn Control>,
    pub properties: Properties,
}
