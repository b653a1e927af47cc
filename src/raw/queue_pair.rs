//! Queue pairs.

use std::net::IpAddr;

use super::backend::{self, Holds, dispatch};
use super::{
    CompletionQueue, Device, ProtectionDomain, SharedReceiveQueue, nothing_posted, ring_bytes, within,
};
use crate::error::{Error, PostError, Result};
use crate::fork::Local;
use crate::memory::headroom;
use crate::types::{
    Counters, Endpoint, QpAttributes, QpConfig, QpState, QpType, RecvRequest, SendRequest, Sge,
};

/// The queues that a queue pair is tied to.
#[derive(Clone, Copy)]
pub struct QpQueues<'a> {
    /// Where send requests complete.
    pub send_cq: &'a CompletionQueue,
    /// Where receives complete.
    pub recv_cq: &'a CompletionQueue,
    /// Where receives come from, if not from a queue of its own.
    pub srq: Option<&'a SharedReceiveQueue>,
}

impl<'a> From<&'a CompletionQueue> for QpQueues<'a> {
    fn from(cq: &'a CompletionQueue) -> Self {
        Self { send_cq: cq, recv_cq: cq, srq: None }
    }
}

/// A send queue and a receive queue. Dropping it discards what is outstanding, with no completion.
pub struct QueuePair {
    pub(super) inner: Local<backend::QueuePair>,
    pub(super) device: Device,
    #[cfg(all(feature = "capi", feature = "verbs"))]
    is_hardware: crate::fork::LocalFlag,
}

impl QueuePair {
    #[cfg(all(feature = "capi", feature = "verbs"))]
    #[inline]
    pub(crate) fn on_hardware(&self) -> Option<&crate::device::verbs::QueuePair> {
        // SAFETY: the flag is set only for that back end.
        self.is_hardware
            .is_set()
            .then(|| unsafe { backend::Holds::get(self.inner.peek()).unwrap_unchecked() })
    }

    pub(super) fn new(pd: &ProtectionDomain, config: &QpConfig, queues: QpQueues<'_>) -> Result<Self> {
        let limits = &pd.device.info().limits;
        within("send_depth", config.send_depth, "max_queue_depth", limits.max_queue_depth)?;
        within("max_send_sges", config.max_send_sges, "max_sges", limits.max_sges)?;
        // The default must suit every device.
        let modest = config.max_inline <= QpConfig::default().max_inline;
        let max_inline = if modest { config.max_inline.min(limits.max_inline) } else { config.max_inline };
        within("max_inline", max_inline, "max_inline", limits.max_inline)?;
        if queues.srq.is_none() {
            within("recv_depth", config.recv_depth, "max_queue_depth", limits.max_queue_depth)?;
            within("max_recv_sges", config.max_recv_sges, "max_sges", limits.max_sges)?;
        }
        check_timers(config.timeout, config.retry_count, config.rnr_retry, config.min_rnr_timer)?;
        if config.mtu != 0 {
            check_mtu(config.mtu)?;
        }
        let read_depth = config.read_depth.min(limits.max_read_depth.try_into().unwrap_or(u8::MAX));
        let config = QpConfig { read_depth, max_inline, ..*config };
        let list = |sges: u32| sges * size_of::<Sge>() as u32;
        let receives =
            queues.srq.map_or_else(|| ring_bytes(config.recv_depth, list(config.max_recv_sges)), |_| 0);
        headroom::check(ring_bytes(config.send_depth, list(config.max_send_sges) + max_inline) + receives)?;
        let inner: backend::QueuePair = dispatch!(ProtectionDomain, pd.inner.get()?, |pd| {
            let srq = queues.srq.map(|srq| srq.0.get()?.alike()).transpose()?;
            pd.create_qp(&config, queues.send_cq.0.get()?.alike()?, queues.recv_cq.0.get()?.alike()?, srq)?
                .into()
        });
        let qp = Self {
            #[cfg(all(feature = "capi", feature = "verbs"))]
            is_hardware: crate::fork::LocalFlag::new(matches!(inner, backend::QueuePair::Verbs(_))),
            inner: Local::new(inner),
            device: pd.device.clone(),
        };
        qp.modify(&QpState::Init.into())?;
        if config.qp_type == QpType::Ud {
            qp.modify(&QpState::ReadyToReceive.into())?;
            qp.modify(&QpState::ReadyToSend.into())?;
        }
        Ok(qp)
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its number, as completions and peers know it.
    #[inline]
    pub fn qpn(&self) -> u32 {
        dispatch!(QueuePair, self.inner.peek(), |qp| qp.qpn())
    }

    /// What the device granted, which may be more than was asked for.
    pub fn config(&self) -> &QpConfig {
        dispatch!(QueuePair, self.inner.peek(), |qp| qp.config())
    }

    /// What a peer needs to reach it. A reset changes the PSN.
    pub fn endpoint(&self) -> Result<Endpoint> {
        dispatch!(QueuePair, self.inner.get()?, |qp| Ok(qp.endpoint()), |qp| qp.endpoint())
    }

    /// Like [`Self::endpoint`], with the GID and MTU of the route to `peer`. Use it where the two sides' routes differ.
    pub fn endpoint_toward(&self, peer: IpAddr) -> Result<Endpoint> {
        dispatch!(QueuePair, self.inner.get()?, |qp| qp.endpoint_toward(peer))
    }

    /// Connects an RC or UC queue pair in Init (or Reset) to the peer's, with the smaller of the two path MTUs.
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        if self.config().qp_type == QpType::Ud {
            return Err(Error::invalid(
                "a UD queue pair is not connected; create an address handle for each peer",
            ));
        }
        check_mtu(peer.mtu)
            .map_err(|e| e.cure("the peer's endpoint is empty or was damaged on its way here"))?;
        self.prepare_to_connect()?;
        let mtu = dispatch!(QueuePair, self.inner.get()?, |qp| qp.mtu_toward(peer))?;
        let steps = QpAttributes::connecting_to(peer, mtu, self.config().read_depth);
        steps.iter().try_for_each(|step| self.modify(step))
    }

    pub(super) fn prepare_to_connect(&self) -> Result<()> {
        match self.state()? {
            _ if self.config().qp_type == QpType::Ud => Ok(()),
            QpState::Init => Ok(()),
            QpState::Reset => self.modify(&QpState::Init.into()),
            state => {
                let message =
                    format!("the queue pair is in the state {state:?}; reset it to connect it again");
                Err(Error::new(libc::EISCONN, message))
            }
        }
    }

    /// Changes its state or attributes: all of them, or on failure none.
    pub fn modify(&self, changes: &QpAttributes) -> Result<()> {
        let [timeout, retry_count, rnr_retry, min_rnr_timer] =
            [changes.timeout, changes.retry_count, changes.rnr_retry, changes.min_rnr_timer]
                .map(|value| value.unwrap_or(0));
        check_timers(timeout, retry_count, rnr_retry, min_rnr_timer)?;
        changes.mtu.map_or(Ok(()), check_mtu)?;
        changes.destination.map_or(Ok(()), |_| headroom::check(0))?;
        dispatch!(QueuePair, self.inner.get()?, |qp| qp.modify(changes))
    }

    /// Its state, and every attribute that has a value.
    pub fn query(&self) -> Result<QpAttributes> {
        dispatch!(QueuePair, self.inner.get()?, |qp| Ok(qp.query()), |qp| qp.query())
    }

    /// Its state.
    pub fn state(&self) -> Result<QpState> {
        Ok(self.query()?.state.unwrap_or_default())
    }

    /// How its messages travel. `None` until it is connected and the two devices have found out, and on hardware.
    pub fn wire(&self) -> Result<Option<crate::Wire>> {
        dispatch!(QueuePair, self.inner.get()?, |qp| Ok(qp.wire()), |_| Ok(None))
    }

    /// Has a UD queue pair receive what is sent to a multicast `group`, which is its IP address. `udp` devices only.
    ///
    /// Senders use an address handle for the group, and the queue pair number 0xffffff.
    pub fn attach(&self, group: crate::Gid) -> Result<()> {
        self.in_software("join a multicast group")?.attach(group)
    }

    /// Undoes [`Self::attach`], as dropping it does too.
    pub fn detach(&self, group: crate::Gid) -> Result<()> {
        self.in_software("leave a multicast group")?.detach(group)
    }

    /// The groups that it is attached to.
    pub fn attached(&self) -> Result<Vec<crate::Gid>> {
        Ok(dispatch!(QueuePair, self.inner.get()?, |qp| qp.attached(), |_| Vec::new()))
    }

    fn in_software(&self, action: &str) -> Result<&crate::device::soft::QueuePair> {
        self.inner.get()?.in_software(action)
    }

    /// Its totals since it was created, with the losses of the channel that it shares with others to its peer.
    pub fn counters(&self) -> Result<Counters> {
        dispatch!(QueuePair, self.inner.get()?, |qp| Ok(qp.counters()), |qp| qp.device().counters())
    }

    /// Posts send requests in order. A slot is free again once its request, or a later one, has completed.
    ///
    /// # Safety
    /// No other thread may be posting sends to this queue pair. Each request's list must be readable, and for an
    /// inline send its data too. A UD request's address handle must be alive and of this device.
    #[inline(always)]
    pub unsafe fn post_send(&self, requests: &[SendRequest]) -> std::result::Result<(), PostError> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            dispatch!(QueuePair, self.inner.get().map_err(nothing_posted)?, |qp| qp.post_send(requests))
        }
    }

    /// Fails if a request is wrong or the send queue lacks room for all of them, and posts nothing. Call it before
    /// [`Self::post_send`] to post a batch whole or not at all. Software devices only.
    ///
    /// # Safety
    /// As for [`Self::post_send`].
    pub unsafe fn check_sends(&self, requests: &[SendRequest]) -> Result<()> {
        let qp: &crate::device::soft::QueuePair =
            self.inner.get()?.in_software("check requests without posting them")?;
        // SAFETY: the caller's promise is the same.
        unsafe { qp.check_sends(requests) }
    }

    /// Posts a request that completes in its turn with `status`, and fails the queue pair. A NIC does that with some
    /// requests that [`Self::post_send`] refuses at once. Software devices only.
    ///
    /// # Safety
    /// No other thread may be posting sends to this queue pair.
    pub unsafe fn post_failure(&self, id: u64, status: crate::types::Status) -> Result<()> {
        let qp: &crate::device::soft::QueuePair = self.inner.get()?.in_software("post a failure")?;
        // SAFETY: the caller's promise is the same.
        unsafe { qp.post_failure(id, status) }
    }

    /// Posts receives in order.
    ///
    /// # Safety
    /// No other thread may be posting receives to this queue pair, and each request's list must be readable.
    #[inline(always)]
    pub unsafe fn post_recv(&self, requests: &[RecvRequest]) -> std::result::Result<(), PostError> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            dispatch!(QueuePair, self.inner.get().map_err(nothing_posted)?, |qp| qp.post_recv(requests))
        }
    }
}

fn check_timers(timeout: u8, retry_count: u8, rnr_retry: u8, min_rnr_timer: u8) -> Result<()> {
    let fields = [
        ("timeout", timeout, 31),
        ("retry_count", retry_count, 7),
        ("rnr_retry", rnr_retry, 7),
        ("min_rnr_timer", min_rnr_timer, 31),
    ];
    match fields.into_iter().find(|&(_, value, most)| value > most) {
        Some((name, value, most)) => {
            Err(Error::invalid(format!("{name} is {value}, and can be at most {most}")))
        }
        None => Ok(()),
    }
}

fn check_mtu(mtu: u32) -> Result<()> {
    if mtu >= 256 && mtu.is_power_of_two() {
        return Ok(());
    }
    Err(Error::invalid(format!("{mtu} is not a path MTU, which is 256, 512, 1024, 2048 or 4096 bytes")))
}
