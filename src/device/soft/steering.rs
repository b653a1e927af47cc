//! Moving a queue pair from the connection manager's thread, while the program owns it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use super::driver::Engine;
use super::shared::Shared;
use crate::error::{Error, Result};
use crate::types::{Address, Endpoint, Offer, QpAttributes, QpState};
use crate::wire::Psn;

/// It does not keep the queue pair alive, and leaves alone one that has been destroyed or reused.
pub struct Steering {
    pub(super) device: Arc<Shared>,
    pub(super) index: u32,
    /// The handle's own, and so the queue pair's identity.
    pub(super) state: Arc<AtomicU8>,
    pub(super) first_psn: Arc<AtomicU32>,
}

impl Steering {
    /// Takes it from Init to ReadyToSend, unless it has been reset since `ours` was offered.
    pub fn connect(&self, ours: &Offer, theirs: &Offer) -> Result<()> {
        let (peer, send_psn) = (&theirs.endpoint, Psn::new(theirs.endpoint.psn));
        let traffic_class = Some(theirs.traffic_class).filter(|&class| class != 0);
        let destination = Address { traffic_class, source: Some(ours.endpoint.gid), ..peer.into() };
        let path = self.device.path_to_device(&destination, destination.udp_port)?;
        // In an offer the PSN is the one that its side expects, not the one that it sends.
        let expected = Endpoint { psn: ours.endpoint.psn, ..*peer };
        let [mut receive, mut send] =
            QpAttributes::connecting_to(&expected, ours.endpoint.mtu, ours.initiator_depth);
        receive.destination = Some(destination);
        send.retry_count = Some(ours.retry_count.min(theirs.retry_count));
        send.rnr_retry = Some(ours.rnr_retry.min(theirs.rnr_retry));
        self.device.driver.control(|engine| {
            if self.attributes(engine).is_none()
                || self.first_psn.load(Ordering::Relaxed) != ours.endpoint.psn
            {
                let cause =
                    "the queue pair was destroyed, reset or connected elsewhere while it was connecting";
                return Err(Error::new(libc::ECONNABORTED, cause));
            }
            engine.modify(self.index, &receive, Some(path), send_psn)?;
            self.first_psn.store(send_psn.get(), Ordering::Relaxed);
            engine.modify(self.index, &send, None, send_psn)
        })
    }

    /// Moves it to Error, if it is still in the connection for which `ours` was offered.
    pub fn disconnect(&self, ours: &Offer) {
        // The peer's DREQ may have come by the network, ahead of its last ACK in shared memory.
        self.device.driver.catch_up();
        self.device.driver.control(|engine| {
            if self.attributes(engine).is_some_and(|now| now.recv_psn == Some(ours.endpoint.psn)) {
                // Every state may go to Error.
                let _ = engine.modify(self.index, &QpState::Error.into(), None, Psn::new(0));
            }
        });
    }

    fn attributes(&self, engine: &mut Engine) -> Option<QpAttributes> {
        engine.scheduler.holds(self.index, &self.state).then(|| engine.scheduler.attributes(self.index))
    }
}
