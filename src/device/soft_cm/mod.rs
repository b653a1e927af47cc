//! Connection management for software devices: the state machine of `transport::cm` on queue pair 1.
//!
//! This is the control plane. It has a lock and a thread, both made when first needed, and it uses the device as
//! any program would. Each side passes in an [`Offer`], and may have its queue pair moved for it.

mod explain;
mod handles;
mod mailbox;
mod relay;
mod service;
mod ties;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

pub use handles::{Connection, Listener, Request};
use service::Service;

use super::soft;
use crate::error::Result;
use crate::types::{ConnectConfig, ListenConfig, Offer};

/// A device's connection manager. Clones share it.
#[derive(Clone)]
pub struct ConnectionManager(Arc<Lazy>);

struct Lazy {
    device: soft::Device,
    service: Mutex<Option<Arc<Service>>>,
}

impl ConnectionManager {
    /// It starts at its first use, or when a request arrives, which may be for another process on this address.
    pub fn new(device: &soft::Device) -> Self {
        let lazy = Arc::new(Lazy { device: device.clone(), service: Mutex::default() });
        let weak = Arc::downgrade(&lazy);
        device.on_management_packet(move || {
            // Not on the progress thread, which must never be left with the last handle to its own device.
            let _ = crate::threads::spawn("adverb-cm-start", move || {
                drop(weak.upgrade().map(|lazy| lazy.service()))
            });
        });
        Self(lazy)
    }

    pub fn listen(&self, port: u16, config: &ListenConfig) -> Result<Listener> {
        Listener::new(self.0.service()?, port, config)
    }

    pub fn connect(
        &self,
        offer: &Offer,
        qp: Option<&soft::QueuePair>,
        peer: SocketAddr,
        private_data: &[u8],
        config: &ConnectConfig,
    ) -> Result<Connection> {
        Connection::connect(self.0.service()?, offer, qp, peer, private_data, config)
    }
}

impl Lazy {
    fn service(&self) -> Result<Arc<Service>> {
        let mut service = self.service.lock().unwrap_or_else(PoisonError::into_inner);
        match &*service {
            Some(running) => Ok(running.clone()),
            None => Ok(service.insert(Arc::new(Service::start(&self.device)?)).clone()),
        }
    }
}
