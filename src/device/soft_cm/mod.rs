//! Connection management for software devices: the state machine of `transport::cm` on queue pair 1.
//!
//! This is the control plane. It has a lock and a thread, and takes its datagrams from
//! the engine. Each side passes in an [`Offer`], and may have its queue pair moved for it.

mod bindings;
mod explain;
mod handles;
mod relay;
mod service;

use std::net::SocketAddr;
use std::sync::Arc;

pub use handles::{Connection, Listener, Request};
use service::Service;

use super::soft;
use crate::error::Result;
use crate::types::{ConnectConfig, ListenConfig, Offer};

/// A device's connection manager. Clones share it.
#[derive(Clone)]
pub struct ConnectionManager(Arc<Service>);

impl ConnectionManager {
    /// On a network it answers from now on, since a request may be for another process on this address.
    pub fn new(device: &soft::Device) -> Result<Self> {
        Service::open(device).map(Arc::new).map(Self)
    }

    pub fn listen(&self, port: u16, config: &ListenConfig) -> Result<Listener> {
        self.0.start()?;
        Listener::new(self.0.clone(), port, config)
    }

    pub fn connect(
        &self,
        offer: &Offer,
        qp: Option<&soft::QueuePair>,
        peer: SocketAddr,
        private_data: &[u8],
        config: &ConnectConfig,
    ) -> Result<Connection> {
        self.0.start()?;
        Connection::connect(self.0.clone(), offer, qp, peer, private_data, config)
    }
}
