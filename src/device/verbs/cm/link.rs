//! One connection's way from a request to its end, and what each step does to its queue pair.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rdma_sys::rdma_cm_event_type::*;

use super::super::identifier::{Identifier, Report};
use super::super::queue_pair::{Core, QueuePair, Tie};
use crate::device::port::Fabric;
use crate::device::rejection;
use crate::error::{Error, Result};
use crate::signal::Signal;
use crate::types::{ConnectionEvent, Offer, QpAttributes, QpState, QpType};
use crate::wire::cm::RejectReason;

/// `RDMA_UDP_QKEY`: the kernel gives it to everyone who looks up a UD queue pair.
const DATAGRAM_QKEY: u32 = 0x0123_4567;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The peer has asked, and the program has not answered.
    Requested,
    /// This side has asked or accepted.
    Connecting,
    Established,
    Over,
}

pub struct Link {
    /// Gone once an attempt has failed.
    id: Option<Identifier>,
    stage: Stage,
    fabric: Fabric,
    tie: Tie,
    ours: Offer,
    /// The private data of a request that waits for its route.
    outgoing: Vec<u8>,
    timeout: Duration,
    events: VecDeque<ConnectionEvent>,
    signal: Option<Arc<Signal>>,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub theirs: Option<Offer>,
    pub private_data: Vec<u8>,
    pub error: Option<Error>,
    pub reject_reason: Option<u16>,
}

impl Link {
    fn new(id: Identifier, fabric: Fabric, stage: Stage) -> Self {
        let [local, peer] = id.addresses();
        Self {
            id: Some(id),
            stage,
            fabric,
            tie: Tie::default(),
            ours: Offer::default(),
            outgoing: Vec::new(),
            timeout: Duration::ZERO,
            events: VecDeque::new(),
            signal: None,
            local,
            peer,
            theirs: None,
            private_data: Vec::new(),
            error: None,
            reject_reason: None,
        }
    }

    pub fn requested(id: Identifier, fabric: Fabric, report: Report) -> Self {
        let mut link = Self::new(id, fabric, Stage::Requested);
        link.hear(report);
        link
    }

    pub fn connect(
        id: Identifier,
        qp: &QueuePair,
        signal: Arc<Signal>,
        peer: SocketAddr,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Self> {
        let ours = qp.offer();
        id.propose(&ours);
        id.resolve_address(peer, timeout)?;
        let (tie, outgoing, signal) = (qp.tie(), private_data.to_vec(), Some(signal));
        Ok(Self {
            tie,
            ours,
            outgoing,
            timeout,
            signal,
            peer,
            ..Self::new(id, qp.device().port.fabric, Stage::Connecting)
        })
    }

    pub fn accept(&mut self, qp: &QueuePair, signal: Arc<Signal>, private_data: &[u8]) -> Result<()> {
        let (Some(id), Stage::Requested) = (&self.id, self.stage) else {
            return Err(Error::new(
                libc::ECONNRESET,
                format!("{} has withdrawn its request; accept sooner", self.peer),
            ));
        };
        let (device, mut ours) = (qp.device(), qp.offer());
        if id.port().is_none_or(|(name, number)| (&name, number) != (&device.port.device, device.port.number))
        {
            return Err(Error::invalid("the queue pair belongs to another device than the listener"));
        }
        (self.tie, self.signal) = (qp.tie(), Some(signal));
        if ours.qp_type == QpType::Ud {
            qp.modify(&QpAttributes { qkey: Some(DATAGRAM_QKEY), ..QpAttributes::default() })?;
        } else {
            narrow(&mut ours, &self.theirs.unwrap_or_default());
            ready(qp, id, &ours)?;
        }
        self.ours = ours;
        id.accept(&ours, private_data)?;
        self.stage = Stage::Connecting;
        if ours.qp_type == QpType::Ud {
            self.establish();
        }
        Ok(())
    }

    pub fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        self.stage = Stage::Over;
        self.id.take().map_or(Ok(()), |id| id.reject(private_data))
    }

    pub fn is_connecting(&self) -> bool {
        self.stage == Stage::Connecting
    }

    pub fn take_event(&mut self) -> Option<ConnectionEvent> {
        self.signal.as_deref().map(Signal::take);
        self.events.pop_front()
    }

    pub fn handle(&mut self, report: Report) {
        if self.stage != Stage::Over
            && let Err(error) = self.advance(report)
        {
            self.fail(error);
        }
    }

    fn advance(&mut self, report: Report) -> Result<()> {
        let Some(id) = &self.id else { return Ok(()) };
        let (peer, ip, status) = (self.peer, self.peer.ip(), report.status);
        let cause = || io::Error::from_raw_os_error(if status < 0 { -status } else { libc::EIO });
        match report.kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => id.resolve_route(self.timeout)?,
            RDMA_CM_EVENT_ROUTE_RESOLVED => match id.connect(&self.ours, &self.outgoing) {
                // Soft-iWARP makes its TCP connection inside the call.
                Err(error) if error.errno() == libc::ECONNREFUSED => {
                    return Err(self.refused(RejectReason::INVALID_SERVICE));
                }
                outcome => outcome?,
            },
            RDMA_CM_EVENT_CONNECT_RESPONSE => {
                narrow(&mut self.ours, &report.offer);
                let dropped = || {
                    Err(Error::new(
                        libc::ECONNABORTED,
                        "the queue pair was reset or destroyed while it was connecting",
                    ))
                };
                self.tie.steer(|qp| ready(qp, id, &self.ours)).unwrap_or_else(dropped)?;
                id.establish()?;
                self.hear(report);
                self.establish();
            }
            RDMA_CM_EVENT_ESTABLISHED => {
                // iWARP and UD have no response apart from this.
                if self.theirs.is_none() {
                    self.hear(report);
                }
                self.establish();
            }
            RDMA_CM_EVENT_DISCONNECTED => self.disconnect(),
            RDMA_CM_EVENT_DEVICE_REMOVAL => {
                return Err(Error::new(libc::ENODEV, "the RDMA device was removed"));
            }
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR => {
                let error = Error::os(format_args!("find a route from {} to {ip}", self.local.ip()), cause());
                return Err(
                    error.cure(format_args!("check that `ping -I {} {ip}` is answered", self.local.ip()))
                );
            }
            RDMA_CM_EVENT_REJECTED | RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR => {
                let reason = reject_reason(&report, self.ours.qp_type);
                self.private_data = report.private_data;
                return Err(match reason {
                    Some(reason) => self.refused(reason),
                    None => Error::os(format_args!("connect to {peer}"), cause())
                        .cure("check that a program listens there on an RDMA device of the same kind"),
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn refused(&mut self, reason: RejectReason) -> Error {
        self.reject_reason = Some(reason.0);
        rejection::explain(self.peer, reason)
    }

    fn hear(&mut self, mut report: Report) {
        if self.fabric != Fabric::InfiniBand {
            // There the path record holds other things in these places.
            (report.offer.endpoint.gid, report.offer.endpoint.lid) = (self.peer.ip().into(), 0);
        }
        (self.theirs, self.private_data) = (Some(report.offer), report.private_data);
    }

    fn establish(&mut self) {
        if self.ours.qp_type == QpType::Ud {
            (self.stage, self.tie) = (Stage::Over, Tie::default());
        } else {
            self.tie.steer(Core::mark_connected);
            self.stage = Stage::Established;
        }
        self.announce(ConnectionEvent::Established);
    }

    pub fn give_up(&mut self) {
        let error =
            Error::new(libc::ETIMEDOUT, format!("{} did not accept the connection in time", self.peer));
        self.fail(error.cure("check that a program listens there on an RDMA device, or raise the timeout"));
    }

    fn fail(&mut self, error: Error) {
        (self.id, self.error) = (None, Some(error));
        self.end(ConnectionEvent::Failed);
    }

    pub fn disconnect(&mut self) {
        match (self.stage, &self.id) {
            (Stage::Over, _) => return,
            (Stage::Requested, _) => return self.reject(&[]).unwrap_or(()),
            (Stage::Established, Some(id)) => id.disconnect(),
            _ => self.id = None,
        }
        self.end(ConnectionEvent::Disconnected);
    }

    /// The queue pair comes first, so that whoever sees the event finds its requests flushed.
    fn end(&mut self, event: ConnectionEvent) {
        // One that never met its peer stays in Init, and can try again.
        let met = |qp: &Core| qp.query().is_ok_and(|now| now.state != Some(QpState::Init));
        let tie = std::mem::take(&mut self.tie);
        tie.steer(|qp| {
            (self.ours.qp_type != QpType::Ud && met(qp)).then(|| qp.change(&QpState::Error.into()))
        });
        self.stage = Stage::Over;
        self.announce(event);
    }

    fn announce(&mut self, event: ConnectionEvent) {
        if let Some(signal) = &self.signal {
            self.events.push_back(event);
            signal.raise();
        }
    }
}

/// Lowers the READ depths to what the peer serves and wants.
fn narrow(ours: &mut Offer, theirs: &Offer) {
    ours.initiator_depth = ours.initiator_depth.min(theirs.endpoint.read_depth);
    ours.endpoint.read_depth = ours.endpoint.read_depth.min(theirs.initiator_depth);
}

/// Takes the queue pair through the states that come before accepting or confirming. iWARP drivers do that themselves.
fn ready(qp: &Core, id: &Identifier, ours: &Offer) -> Result<()> {
    if qp.device().port.fabric == Fabric::Iwarp {
        return Ok(());
    }
    [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend]
        .into_iter()
        .try_for_each(|state| qp.follow(state, &id.attributes(state)?, ours))
}

/// The InfiniBand reason that a failure amounts to, if it is a refusal.
fn reject_reason(report: &Report, qp_type: QpType) -> Option<RejectReason> {
    /// `IB_SIDR_REJECT`. The other answers to a UD lookup mean that nobody serves it.
    const LOOKUP_REFUSED: i32 = 2;
    match (report.kind, report.status) {
        (RDMA_CM_EVENT_UNREACHABLE, LOOKUP_REFUSED) if qp_type == QpType::Ud => Some(RejectReason::CONSUMER),
        (RDMA_CM_EVENT_UNREACHABLE, 1..) if qp_type == QpType::Ud => Some(RejectReason::INVALID_SERVICE),
        (RDMA_CM_EVENT_REJECTED, reason @ 0..) => Some(RejectReason(reason as u16)),
        // iWARP gives an errno, which is the same for a closed port as for a refusal without private data.
        (RDMA_CM_EVENT_REJECTED, _) if report.private_data.is_empty() => Some(RejectReason::INVALID_SERVICE),
        (RDMA_CM_EVENT_REJECTED, _) => Some(RejectReason::CONSUMER),
        _ => None,
    }
}
