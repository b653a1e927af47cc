//! Queue pairs, whole and in halves.

#![allow(unsafe_code)]

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use super::completion_queue::{CompletionQueue, CqHandle};
use super::domain::Domain;
use super::post::Gate;
use super::request::{Receive, Request};
use super::shared_receive_queue::SrqHandle;
use crate::error::{PostError, Result};
use crate::raw;
use crate::types::{Counters, Endpoint, QpAttributes, QpConfig, QpState, QpType};

/// The queues that a queue pair is tied to. One completion queue converts into this, and then serves both sides.
#[derive(Clone, Copy, Debug)]
pub struct QpQueues<'a> {
    /// Where send requests complete.
    pub send_cq: &'a CqHandle,
    /// Where receives complete.
    pub recv_cq: &'a CqHandle,
    /// Where receives come from, if not from a queue of its own.
    pub srq: Option<&'a SrqHandle>,
}

impl<'a> From<&'a CqHandle> for QpQueues<'a> {
    fn from(cq: &'a CqHandle) -> Self {
        Self { send_cq: cq, recv_cq: cq, srq: None }
    }
}

impl<'a> From<&'a CompletionQueue> for QpQueues<'a> {
    fn from(cq: &'a CompletionQueue) -> Self {
        Self::from(&cq.0)
    }
}

/// What the two halves share. The fields drop in this order, so the gates outlive the queue pair.
struct Shared {
    raw: raw::QueuePair,
    gate: Gate,
    datagrams: bool,
    _srq: Option<SrqHandle>,
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:#x}", self.raw.config().qp_type, self.raw.qpn())
    }
}

/// A send queue and a receive queue. Dropping it discards what is outstanding, with no completion.
///
/// Its completion queues are owned apart from it, so one thread may post while another polls. To post sends and
/// receives from different threads, [`split`](Self::split) it. Two threads cannot post to one side:
///
/// ```compile_fail,E0596
/// fn post_twice(qp: &adverb::QueuePair) {
///     std::thread::scope(|threads| {
///         threads.spawn(|| qp.post_send(&[]));
///         threads.spawn(|| qp.post_send(&[]));
///     });
/// }
/// ```
#[derive(Debug)]
pub struct QueuePair {
    send: SendQueue,
    recv: RecvQueue,
}

impl QueuePair {
    pub(super) fn new(domain: &Arc<Domain>, config: &QpConfig, queues: QpQueues<'_>) -> Result<Self> {
        let QpQueues { send_cq, recv_cq, srq } = queues;
        let queues = raw::QpQueues { send_cq: &send_cq.0, recv_cq: &recv_cq.0, srq: srq.map(|srq| &srq.raw) };
        let shared = Arc::new(Shared {
            raw: domain.raw.create_qp(config, queues)?,
            gate: Gate::new(domain),
            datagrams: config.qp_type == QpType::Ud,
            _srq: srq.cloned(),
        });
        Ok(Self { send: SendQueue(shared.clone()), recv: RecvQueue(shared) })
    }

    /// Its number, as completions and peers know it.
    #[inline]
    pub fn qpn(&self) -> u32 {
        self.as_raw().qpn()
    }

    /// What the device granted, which may be more than was asked for.
    pub fn config(&self) -> &QpConfig {
        self.as_raw().config()
    }

    /// What a peer needs to reach it. A reset changes the PSN.
    pub fn endpoint(&self) -> Result<Endpoint> {
        self.as_raw().endpoint()
    }

    /// Like [`Self::endpoint`], with the GID and MTU of the route to `peer`.
    pub fn endpoint_toward(&self, peer: IpAddr) -> Result<Endpoint> {
        self.as_raw().endpoint_toward(peer)
    }

    /// Connects an RC or UC queue pair to the peer's, which must make the same call. It sends nothing.
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        self.as_raw().connect(peer)
    }

    /// Changes its state or attributes: all of them, or on failure none.
    pub fn modify(&self, changes: &QpAttributes) -> Result<()> {
        self.as_raw().modify(changes)
    }

    /// Its state, and every attribute that has a value.
    pub fn query(&self) -> Result<QpAttributes> {
        self.as_raw().query()
    }

    /// Its state.
    pub fn state(&self) -> Result<QpState> {
        self.as_raw().state()
    }

    /// How its messages travel. `None` until it is connected and the two devices have found out, and on hardware.
    pub fn wire(&self) -> Result<Option<crate::Wire>> {
        self.as_raw().wire()
    }

    /// Its totals since it was created, with the losses of the channel that it shares with others to its peer.
    pub fn counters(&self) -> Result<Counters> {
        self.as_raw().counters()
    }

    /// As [`SendQueue::post_send`].
    #[inline]
    pub fn post_send(&mut self, requests: &[Request<'_>]) -> std::result::Result<(), PostError> {
        self.send.post_send(requests)
    }

    /// As [`RecvQueue::post_recv`].
    #[inline]
    pub fn post_recv(&mut self, receives: &[Receive<'_>]) -> std::result::Result<(), PostError> {
        self.recv.post_recv(receives)
    }

    /// Its two sides, each for a thread of its own. The queue pair lasts as long as either.
    pub fn split(self) -> (SendQueue, RecvQueue) {
        (self.send, self.recv)
    }

    /// Undoes [`Self::split`]. Halves of different queue pairs are given back.
    pub fn join(send: SendQueue, recv: RecvQueue) -> std::result::Result<Self, (SendQueue, RecvQueue)> {
        if Arc::ptr_eq(&send.0, &recv.0) { Ok(Self { send, recv }) } else { Err((send, recv)) }
    }

    /// The raw queue pair.
    #[inline]
    pub fn as_raw(&self) -> &raw::QueuePair {
        &self.send.0.raw
    }
}

/// The sending half of a [`QueuePair`].
#[derive(Debug)]
pub struct SendQueue(Arc<Shared>);

impl SendQueue {
    /// The number of its queue pair.
    pub fn qpn(&self) -> u32 {
        self.0.raw.qpn()
    }

    /// Posts requests in order, with no lock and no allocation.
    ///
    /// A full queue is `ENOMEM`. A slot is free again once its request, or a later one, has completed, so signal at
    /// least one request in every `send_depth`.
    #[inline]
    pub fn post_send(&mut self, requests: &[Request<'_>]) -> std::result::Result<(), PostError> {
        let Shared { raw, gate, datagrams, .. } = &*self.0;
        // SAFETY: a queue pair's only sending half is borrowed exclusively, and the gate vouches for the pointers.
        gate.send(
            requests,
            *datagrams,
            #[inline(always)]
            |batch| unsafe { raw.post_send(batch) },
        )
    }
}

/// The receiving half of a [`QueuePair`].
#[derive(Debug)]
pub struct RecvQueue(Arc<Shared>);

impl RecvQueue {
    /// The number of its queue pair.
    pub fn qpn(&self) -> u32 {
        self.0.raw.qpn()
    }

    /// Posts receives in order, with no lock and no allocation. A full queue is `ENOMEM`.
    #[inline]
    pub fn post_recv(&mut self, receives: &[Receive<'_>]) -> std::result::Result<(), PostError> {
        // SAFETY: a queue pair's only receiving half is borrowed exclusively, and the gate vouches for the lists.
        self.0.gate.receive(
            receives,
            #[inline(always)]
            |batch| unsafe { self.0.raw.post_recv(batch) },
        )
    }
}
