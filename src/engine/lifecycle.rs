//! Creating, modifying and destroying queue pairs.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU8, Ordering};

use super::numbering::{self, ORDINARY};
use super::pair::{Listed, Pair, Path, QueueEnds, ReceiveSource};
use super::{Engine, Flush, Host, Scheduler};
use crate::channel::State;
use crate::error::{ENOMEM, Error, Result};
use crate::link::{Carrier, Link};
use crate::transport::{self, MAX_READ_DEPTH, Parameters};
use crate::types::transition::Transition;
use crate::types::{Counters, QpAttributes, QpState, QpType, Wire};
use crate::wire::Psn;

impl Scheduler {
    fn pair(&mut self, index: u32) -> &mut Pair {
        self.pairs[index as usize].as_mut().expect("a queue pair lives as long as its handle")
    }

    /// Adds a queue pair in Reset, and returns its number.
    pub fn add_pair(
        &mut self,
        mut parameters: Parameters,
        mut ends: QueueEnds,
        state: Arc<AtomicU8>,
    ) -> Result<u32> {
        let is_free = |index: &u32| self.pairs[*index as usize].is_none();
        let mut in_turn = ((self.last_index + 1).max(ORDINARY.start)..ORDINARY.end).chain(ORDINARY);
        let full =
            || format!("this device's max_qps is {}; destroy some, or open another device", ORDINARY.len());
        self.last_index = in_turn.find(is_free).ok_or_else(|| Error::new(ENOMEM, full()))?;
        let index = self.last_index;
        let qpn = numbering::qpn(self.settings.local.port(), index);
        (parameters.qpn, ends.qpn) = (qpn, qpn);
        let transport = transport::QueuePair::new(parameters, 0);
        let pair = Pair {
            transport,
            ends,
            listed: Listed::default(),
            membership: None,
            published_state: state,
            connected_to: None,
        };
        self.pairs[index as usize] = Some(Box::new(pair));
        Ok(qpn)
    }

    /// Whether the queue pair at `index` is the one that publishes its state in `state`.
    pub fn holds(&self, index: u32, state: &Arc<AtomicU8>) -> bool {
        self.pairs[index as usize].as_ref().is_some_and(|pair| Arc::ptr_eq(&pair.published_state, state))
    }

    fn reset(&mut self, index: u32) {
        let pair = self.pair(index);
        pair.ends.free_sends(u32::MAX);
        if let ReceiveSource::Own(receives) = &mut pair.ends.receives {
            while receives.ring.pop().is_some() {}
        }
        let counters = *pair.transport.counters();
        pair.transport = transport::QueuePair::new(*pair.transport.parameters(), pair.ends.sends.head());
        *pair.transport.counters() = counters;
        (pair.ends.path, pair.connected_to) = (None, None);
    }

    pub fn attributes(&mut self, index: u32) -> QpAttributes {
        let pair = self.pair(index);
        let (parameters, connected_to) = (pair.transport.parameters(), pair.connected_to);
        QpAttributes {
            state: Some(pair.transport.state()),
            access: Some(parameters.access),
            qkey: Some(parameters.qkey),
            destination: connected_to.map(|(address, _)| address),
            remote_qpn: connected_to.map(|_| parameters.remote_qpn),
            recv_psn: connected_to.map(|(_, psn)| psn),
            mtu: (connected_to.is_some() || parameters.qp_type == QpType::Ud).then_some(parameters.mtu),
            send_psn: None,
            timeout: Some(parameters.timeout),
            retry_count: Some(parameters.retry_count),
            rnr_retry: Some(parameters.rnr_retry),
            min_rnr_timer: Some(parameters.min_rnr_timer),
            initiator_depth: Some(parameters.initiator_depth),
            responder_depth: Some(parameters.responder_depth),
        }
    }

    /// With those of its channel's datagrams, which it shares with the others to that peer.
    pub fn pair_counters(&mut self, index: u32) -> Counters {
        let mut total = *self.pair(index).transport.counters();
        self.channel_of(index).into_iter().for_each(|channel| total += &channel.counters);
        total
    }

    fn channel_of(&mut self, index: u32) -> Option<&crate::channel::Channel> {
        let key = self.pair(index).membership.as_ref()?.peer;
        self.peers.table[key as usize].channel.as_deref()
    }

    /// The wire of a queue pair, unless it is not connected or its peer has yet to say.
    pub fn wire(&mut self, index: u32) -> Option<Wire> {
        let pair = self.pair(index);
        if pair.ends.path.is_some_and(|path| path.route.carrier != Carrier::Network) {
            return Some(Wire::Shm);
        }
        if !pair.transport.is_framed() {
            return (pair.ends.path.is_some() || pair.ends.paths.is_some()).then_some(Wire::Roce);
        }
        self.channel_of(index)
            .filter(|channel| !matches!(channel.state(), State::Asking(_)))
            .map(|_| Wire::Channel)
    }

    pub(super) fn counters(&mut self) -> Counters {
        let mut total = Counters { events_lost: self.resources.events.lost, ..self.counters };
        self.pairs.iter_mut().flatten().for_each(|pair| total += pair.transport.counters());
        self.peers
            .table
            .iter()
            .flat_map(|(_, peer)| &peer.channel)
            .for_each(|channel| total += &channel.counters);
        total
    }
}

impl<L: Link, H: Host> Engine<L, H> {
    /// Sends the ACK that a queue pair has been holding back, so that its peer's last request completes, and cuts
    /// it from that peer.
    fn detach(&mut self, index: u32) {
        let (scheduler, now) = (&mut self.scheduler, self.host.now());
        let pair = scheduler.pairs[index as usize].as_deref_mut().expect("its handle is alive");
        pair.transport.hurry();
        match pair.membership.as_mut().filter(|_| pair.transport.is_framed()) {
            Some(membership) => {
                let key = membership.peer;
                scheduler.peers.table[key as usize].stop_waiting(
                    &mut scheduler.peers.neighbours,
                    index,
                    membership,
                );
                if membership.is_on_ring {
                    membership.must_tell_closed = true;
                    scheduler.take_ring_turn(index, &mut self.link, now);
                } else {
                    scheduler.take_last_turn(key, index, now);
                }
            }
            None => {
                scheduler.activate(index);
                self.transmit(Flush::All, now);
            }
        }
        self.leave(index);
        self.scheduler.unlist(index);
        self.transmit(Flush::All, now);
    }

    pub fn remove_pair(&mut self, index: u32) -> impl Sized + use<L, H> {
        self.detach(index);
        let counters = self.scheduler.pair_counters(index);
        self.scheduler.counters += &counters;
        self.scheduler.pairs[index as usize].take()
    }

    /// Applies all of `changes` or none. `path` is the way to their destination.
    pub fn modify(
        &mut self,
        index: u32,
        changes: &QpAttributes,
        path: Option<Path>,
        first_psn: Psn,
    ) -> Result<()> {
        let transport = &mut self.scheduler.pair(index).transport;
        let (from, qp_type) = (transport.state(), transport.parameters().qp_type);
        let to = changes.state.unwrap_or(from);
        check_transition(qp_type, from, to, changes)?;
        check_values(changes, path.as_ref())?;
        let peer = path
            .filter(|_| qp_type == QpType::Rc)
            .map(|path| self.peer_for(path, changes.remote_qpn.unwrap_or(0)));
        let (peer, transport) = (peer.transpose()?, &mut self.scheduler.pair(index).transport);
        apply(changes, transport.parameters_mut());
        match to {
            QpState::Init => transport.initialise(),
            QpState::ReadyToSend if from != to => transport.start_sending(first_psn),
            QpState::ReadyToReceive if from != to => {
                let psn = Psn::new(changes.recv_psn.unwrap_or(0));
                transport.start_receiving(psn);
                let pair = self.scheduler.pair(index);
                pair.ends.path = path;
                pair.connected_to = changes.destination.map(|address| (address, psn.get()));
                peer.into_iter().for_each(|key| self.join(key, index));
            }
            QpState::ReadyToReceive | QpState::ReadyToSend | QpState::SendQueueError => {}
            QpState::Error => {
                transport.fail();
                transport.hurry();
                self.scheduler.activate(index);
                self.transmit(Flush::All, self.host.now());
            }
            QpState::Reset => {
                self.detach(index);
                self.scheduler.reset(index);
            }
        }
        self.scheduler.pair(index).published_state.store(to as u8, Ordering::Relaxed);
        Ok(())
    }
}

fn check_transition(qp_type: QpType, from: QpState, to: QpState, changes: &QpAttributes) -> Result<()> {
    use QpState::{Init, ReadyToReceive, ReadyToSend};
    let stays = changes.state.is_none() || from == to && to != ReadyToReceive;
    if !stays {
        Transition::between(qp_type, from, to)?;
    }
    let connects = qp_type != QpType::Ud && (from, to) == (Init, ReadyToReceive);
    let connection = [
        ("destination", changes.destination.is_some()),
        ("remote_qpn", changes.remote_qpn.is_some()),
        ("recv_psn", changes.recv_psn.is_some()),
        ("mtu", changes.mtu.is_some()),
    ];
    let wrong: Vec<_> =
        connection.iter().filter(|(_, given)| *given != connects).map(|(name, _)| *name).collect();
    if !wrong.is_empty() {
        return Err(Error::invalid(match connects {
            true => format!("going from Init to ReadyToReceive needs {}", wrong.join(", ")),
            false => {
                format!("{} can be set only when RC or UC goes from Init to ReadyToReceive", wrong.join(", "))
            }
        }));
    }
    if changes.send_psn.is_some() && from as u8 >= ReadyToSend as u8 {
        return Err(Error::invalid(
            "send_psn cannot change once a queue pair is ReadyToSend; reset it first",
        ));
    }
    Ok(())
}

fn check_values(changes: &QpAttributes, path: Option<&Path>) -> Result<()> {
    if let Some(qpn) = changes.remote_qpn.filter(|&qpn| qpn > Psn::MAX) {
        return Err(Error::invalid(format!("remote_qpn is {qpn:#x}, and a queue pair number has 24 bits")));
    }
    if let Some(depth) =
        changes.initiator_depth.max(changes.responder_depth).filter(|&depth| depth > MAX_READ_DEPTH)
    {
        return Err(Error::invalid(format!(
            "a read depth is {depth}, and this device's max_read_depth is {MAX_READ_DEPTH}"
        )));
    }
    match (changes.mtu, path) {
        (Some(mtu), Some(Path { route, .. })) if mtu > route.mtu => Err(Error::invalid(format!(
            "the path MTU is {mtu}, and the route to {} carries only {}; use that on both sides, or raise the network's MTU",
            route.peer.ip(),
            route.mtu
        ))),
        _ => Ok(()),
    }
}

fn apply(changes: &QpAttributes, parameters: &mut Parameters) {
    macro_rules! set {
        ($($field:ident),*) => { $(parameters.$field = changes.$field.unwrap_or(parameters.$field);)* };
    }
    set!(
        access,
        qkey,
        remote_qpn,
        mtu,
        timeout,
        retry_count,
        rnr_retry,
        min_rnr_timer,
        initiator_depth,
        responder_depth
    );
}
