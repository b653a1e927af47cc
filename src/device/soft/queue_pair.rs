//! The program's end of a queue pair.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::posting::{OneAtATime, RecvQueue, SendQueue};
use super::shared::Shared;
use super::{CompletionQueue, SharedReceiveQueue, Steering};
use crate::engine::numbering;
use crate::engine::{Flush, Path, Post, QueueEnds, ReceiveSource, Receives};
use crate::error::{Error, PostError, Result};
use crate::link::{GroupMembership, Link};
use crate::transport::Parameters;
use crate::types::{
    Address, Counters, DeviceKind, Endpoint, Gid, QpAttributes, QpConfig, QpState, QpType, RecvRequest,
    SendFlags, SendRequest, Status, Wire,
};
use crate::wire::{Psn, ROCE_PORT};

pub struct QueuePair {
    device: Arc<Shared>,
    qpn: u32,
    config: QpConfig,
    first_psn: Arc<AtomicU32>,
    /// The engine's [`QpState`], for posting to look at.
    state: Arc<AtomicU8>,
    sends: OneAtATime<SendQueue>,
    receives: Option<RecvQueue>,
    /// UD only.
    groups: Option<Box<Mutex<BTreeMap<Gid, GroupMembership>>>>,
    _parents: ([CompletionQueue; 2], Option<SharedReceiveQueue>),
}

impl QueuePair {
    pub(super) fn new(
        device: Arc<Shared>,
        domain: u64,
        config: &QpConfig,
        cqs: [&CompletionQueue; 2],
        srq: Option<&SharedReceiveQueue>,
    ) -> Result<Self> {
        let mtu = mtu_within(config, device.info.mtu);
        let (sends, posted, paths) = SendQueue::new(config, mtu, Arc::as_ptr(&device).addr())?;
        let (receives, source, max_sges) = match srq {
            Some(srq) => (None, ReceiveSource::Shared(srq.key_in(&device)?), srq.config().max_sges),
            None => {
                let (queue, posted) = RecvQueue::new(config.recv_depth, config.max_recv_sges)?;
                (Some(queue), ReceiveSource::Own(Receives::new(posted, domain, 0)), config.max_recv_sges)
            }
        };
        let cq_keys = [cqs[0].key_in(&device)?, cqs[1].key_in(&device)?];
        let ends = QueueEnds::new(posted, paths, source, max_sges, cq_keys, domain, config.context);
        let parameters = Parameters {
            qp_type: config.qp_type,
            qpn: 0,
            remote_qpn: 0,
            mtu,
            qkey: config.qkey,
            access: config.access,
            timeout: config.timeout,
            retry_count: config.retry_count,
            rnr_retry: config.rnr_retry,
            min_rnr_timer: config.min_rnr_timer,
            initiator_depth: config.read_depth,
            responder_depth: config.read_depth,
            send_depth: config.send_depth,
            shares_receives: srq.is_some(),
            capacity: device.capacity,
        };
        let state = Arc::new(AtomicU8::new(QpState::Reset as u8));
        let qpn = device.driver.control(|engine| {
            // A datagram's GRH shows it.
            if config.qp_type == QpType::Ud {
                engine.link.report_hop_limits();
            }
            engine.scheduler.add_pair(parameters, ends, state.clone())
        })?;
        Ok(Self {
            first_psn: Arc::new(random_psn().get().into()),
            device,
            qpn,
            config: *config,
            state,
            sends: OneAtATime::new(sends),
            receives,
            groups: (config.qp_type == QpType::Ud).then(Box::default),
            _parents: (cqs.map(Clone::clone), srq.cloned()),
        })
    }

    #[inline]
    pub fn qpn(&self) -> u32 {
        self.qpn
    }

    #[inline]
    fn index(&self) -> u32 {
        numbering::index_of(self.qpn)
    }

    pub fn config(&self) -> &QpConfig {
        &self.config
    }

    pub fn endpoint(&self) -> Endpoint {
        let (info, attributes) = (&self.device.info, self.query());
        Endpoint {
            gid: info.gid,
            qpn: self.qpn,
            psn: self.first_psn.load(Ordering::Relaxed),
            mtu: mtu_within(&self.config, info.mtu),
            qkey: attributes.qkey.unwrap_or(0),
            udp_port: if info.kind == DeviceKind::Shm { ROCE_PORT } else { info.udp_port },
            read_depth: attributes.responder_depth.unwrap_or(0),
            ..Endpoint::default()
        }
    }

    pub fn endpoint_toward(&self, peer: IpAddr) -> Result<Endpoint> {
        let mut endpoint = self.endpoint();
        if self.device.info.kind != DeviceKind::Shm {
            let (source, mtu) = self.device.route(None, peer)?;
            (endpoint.gid, endpoint.mtu) = (source.into(), mtu_within(&self.config, mtu));
        }
        Ok(endpoint)
    }

    /// The largest path MTU that this side can use with `peer`, if it can talk to it at all.
    pub fn mtu_toward(&self, peer: &Endpoint) -> Result<u32> {
        if peer.udp_port == 0 {
            self.device.check_foreign_peer()?;
        }
        let route = self.path_to(&peer.into(), peer.qpn)?.route;
        Ok(mtu_within(&self.config, self.device.info.mtu.min(route.mtu)))
    }

    fn path_to(&self, address: &Address, qpn: u32) -> Result<Path> {
        if address.gid.ip().is_multicast() {
            return Err(Error::invalid(format!(
                "{} is a multicast group, which only UD sends to",
                address.gid
            )));
        }
        let port = match (address.udp_port, numbering::port_of(qpn)) {
            (0, Some(port)) => port,
            (0, None) => self.device.check_foreign_peer().map(|()| ROCE_PORT)?,
            (port, _) => port,
        };
        self.device.await_next_hop(self.device.path_to_device(address, port)?)
    }

    pub fn modify(&self, changes: &QpAttributes) -> Result<()> {
        let path = changes
            .destination
            .map(|address| self.path_to(&address, changes.remote_qpn.unwrap_or(0)))
            .transpose()?;
        let first_psn = Psn::new(changes.send_psn.unwrap_or(self.first_psn.load(Ordering::Relaxed)));
        self.device.driver.control(|engine| engine.modify(self.index(), changes, path, first_psn))?;
        // A fresh PSN keeps the last connection's packets out of the next.
        let next = if changes.state == Some(QpState::Reset) { random_psn() } else { first_psn };
        self.first_psn.store(next.get(), Ordering::Relaxed);
        Ok(())
    }

    /// A hold on it for the connection manager of `device`, which must be its own.
    pub fn steering(&self, device: &super::Device) -> Result<Steering> {
        if !Arc::ptr_eq(&self.device, &device.0) {
            return Err(Error::invalid("the queue pair belongs to another device than the listener"));
        }
        let (state, first_psn) = (self.state.clone(), self.first_psn.clone());
        Ok(Steering { device: self.device.clone(), index: self.index(), state, first_psn })
    }

    pub fn attach(&self, group: Gid) -> Result<()> {
        let Some(mut groups) = self.groups().filter(|_| group.ip().is_multicast()) else {
            return Err(Error::invalid(format!(
                "cannot attach to {group}: that takes a multicast address and a UD queue pair"
            )));
        };
        groups.insert(group, self.device.control.join(group.ip())?);
        self.device.driver.control(|engine| engine.scheduler.attach(group.ip(), self.index()));
        Ok(())
    }

    pub fn detach(&self, group: Gid) -> Result<()> {
        let mut groups = self.groups();
        groups
            .as_mut()
            .and_then(|groups| groups.remove(&group))
            .ok_or_else(|| Error::invalid(format!("the queue pair is not attached to {group}")))?;
        self.device.driver.control(|engine| engine.scheduler.detach(group.ip(), self.index()));
        Ok(())
    }

    pub fn attached(&self) -> Vec<Gid> {
        self.groups().iter().flat_map(|groups| groups.keys().copied()).collect()
    }

    fn groups(&self) -> Option<MutexGuard<'_, BTreeMap<Gid, GroupMembership>>> {
        Some(self.groups.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn query(&self) -> QpAttributes {
        let attributes = self.device.driver.control(|engine| engine.scheduler.attributes(self.index()));
        QpAttributes { send_psn: Some(self.first_psn.load(Ordering::Relaxed)), ..attributes }
    }

    pub fn wire(&self) -> Option<Wire> {
        let wire = self.device.driver.control(|engine| engine.scheduler.wire(self.index()));
        wire.map(|wire| if self.device.info.kind == DeviceKind::Shm { Wire::Shm } else { wire })
    }

    pub fn counters(&self) -> Counters {
        self.device.driver.control(|engine| engine.scheduler.pair_counters(self.index()))
    }

    /// # Safety
    /// As for the raw API's `post_send`.
    #[inline(always)]
    pub unsafe fn post_send(&self, requests: &[SendRequest]) -> std::result::Result<(), PostError> {
        if self.state.load(Ordering::Relaxed) < QpState::ReadyToSend as u8 {
            let error = Error::invalid("the queue pair is not ready to send; connect it first");
            return Err(PostError { posted: 0, error });
        }
        // SAFETY: the caller is the only poster.
        let queue = unsafe { self.sends.get() };
        // Acknowledgements may be waiting, and a program that only posts has no other occasion to take them in.
        if !queue.has_room() {
            self.device.driver.poll();
        }
        let mut post = Post { is_signaled: self.config.signal_all, ..Post::default() };
        let outcome = requests.iter().try_for_each(|request| {
            // SAFETY: the caller vouches for what the request points to.
            post.bytes = post.bytes.saturating_add(unsafe { queue.post(request) }?);
            post.requests += 1;
            post.is_signaled |= request.flags.contains(SendFlags::SIGNALED);
            Ok(())
        });
        if post.requests > 0 {
            self.device
                .driver
                .posted(self.index(), post, self.config.send_depth, || self.config.send_depth - queue.room());
        }
        outcome.map_err(|error| PostError { posted: post.requests as usize, error })
    }

    /// # Safety
    /// As for the raw API's `post_send`.
    pub unsafe fn post_failure(&self, id: u64, status: Status) -> Result<()> {
        // SAFETY: the caller is the only poster. Posting nothing checks the state, and makes room.
        unsafe {
            self.post_send(&[])?;
            self.sends.get().post_failure(id, status)?;
        }
        self.device.driver.send(self.index(), Flush::All);
        Ok(())
    }

    /// # Safety
    /// As for the raw API's `post_send`.
    pub unsafe fn check_sends(&self, requests: &[SendRequest]) -> Result<()> {
        // SAFETY: the caller is the only poster.
        let queue = unsafe { self.sends.get() };
        // SAFETY: the caller vouches for what the requests point to.
        let mut check = || unsafe { queue.check_all(requests) };
        check().or_else(|_| {
            // As in `post_send`, acknowledgements may be waiting.
            self.device.driver.poll();
            check()
        })
    }

    /// # Safety
    /// As for the raw API's `post_recv`.
    #[inline(always)]
    pub unsafe fn post_recv(&self, requests: &[RecvRequest]) -> std::result::Result<(), PostError> {
        let refuse = |message| Err(PostError { posted: 0, error: Error::invalid(message) });
        let Some(queue) = &self.receives else {
            return refuse("this queue pair has a shared receive queue; post receives there");
        };
        if self.state.load(Ordering::Relaxed) == QpState::Reset as u8 {
            return refuse("the queue pair is in the Reset state; move it to Init first");
        }
        // SAFETY: the caller's promise is the same.
        let outcome = unsafe { queue.post(requests) };
        // The engine publishes a failure and then flushes, with a fence between: it sees these, or this sees it.
        fence(Ordering::SeqCst);
        if self.state.load(Ordering::Relaxed) == QpState::Error as u8 {
            self.device.driver.send(self.index(), Flush::All);
        }
        outcome
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.attached().into_iter().for_each(|group| _ = self.detach(group));
        // Its rings are freed here, after the lock is released.
        let _pair = self.device.driver.control(|engine| engine.remove_pair(self.index()));
    }
}

fn random_psn() -> Psn {
    Psn::new(crate::random::u64() as u32)
}

fn mtu_within(config: &QpConfig, mtu: u32) -> u32 {
    if config.mtu == 0 { mtu } else { mtu.min(config.mtu) }
}
