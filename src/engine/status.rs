//! How each queue pair stands, for `adverb top`. It is worked out when asked for, from what the engine keeps anyway.

use alloc::vec::Vec;
use core::net::SocketAddr;

use super::Scheduler;
use super::numbering::ORDINARY;
use super::pair::ReceiveSource;
use crate::channel::State;
use crate::time::{Instant, Interval};
use crate::transport::{Failure, Holdup};
use crate::types::{Counters, QpState, QpType, Wire};

/// A peer that owes an answer counts as silent after this long, which is many round trips on any path.
const SILENT_WHEN_ASKED: Interval = Interval::millis(200);
/// And one that owes none after it has missed two keepalives.
const SILENT_WHEN_IDLE: Interval = Interval::millis(2500);

pub struct PairStatus {
    pub qpn: u32,
    pub qp_type: QpType,
    pub state: QpState,
    /// Its device, and its queue pair.
    pub peer: Option<(SocketAddr, u32)>,
    pub wire: Option<Wire>,
    pub sends_outstanding: u32,
    pub receives_posted: u32,
    pub round_trip: Option<Interval>,
    pub failure: Option<Failure>,
    pub wait: Option<Wait>,
    /// Changes whenever a request is posted or gets further.
    pub progress: u32,
    pub counters: Counters,
}

/// What a queue pair needs in order to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Room in a completion queue.
    Poll,
    /// To be connected.
    Connection,
    /// A receive of its own, for a message that it has refused.
    Receive,
    /// Any sign of life from a channel's peer, which gave the last this long ago.
    Peer(Interval),
    /// What holds up its oldest request.
    Request(Holdup),
    /// A message for one of its receives.
    Message,
}

impl Scheduler {
    pub fn statuses(&mut self, now: Instant) -> Vec<PairStatus> {
        ORDINARY.filter_map(|index| self.status(index, now)).collect()
    }

    fn status(&mut self, index: u32, now: Instant) -> Option<PairStatus> {
        self.pairs[index as usize].as_ref()?;
        let (wire, counters) = (self.wire(index), self.pair_counters(index));
        let pair = self.pairs[index as usize].as_deref_mut()?;
        let receives_posted = match &mut pair.ends.receives {
            ReceiveSource::Own(receives) => receives.ring.available(),
            ReceiveSource::Shared(key) => self.resources.receive_queues[*key].ring.available(),
        };
        let (transport, sends_outstanding) = (&pair.transport, pair.ends.sends.available());
        let membership = pair.membership.as_ref().filter(|_| transport.is_framed());
        let channel = membership.and_then(|it| self.peers.table[it.peer as usize].channel.as_deref());
        let holdup = transport.holdup().filter(|_| sends_outstanding > 0);
        let silence =
            channel.filter(|channel| channel.state() == State::Open).map(|channel| now - channel.heard_at);
        let is_silent = silence > Some(if holdup.is_some() { SILENT_WHEN_ASKED } else { SILENT_WHEN_IDLE });
        let wait = match (transport.state(), holdup) {
            _ if pair.listed.stalled => Some(Wait::Poll),
            (QpState::Error, _) => None,
            (QpState::Reset | QpState::Init, _) => Some(Wait::Connection),
            _ if receives_posted == 0 && transport.has_refused_message() => Some(Wait::Receive),
            // Between two tries for a receive the peer has no cause to speak.
            (_, Some(Holdup::NoReceive)) if silence < Some(SILENT_WHEN_IDLE) => holdup.map(Wait::Request),
            _ if is_silent => silence.map(Wait::Peer),
            (_, Some(_)) if channel.is_some_and(|channel| channel.state() == State::Absent) => {
                Some(Wait::Request(Holdup::Ignored))
            }
            (_, Some(holdup)) => Some(Wait::Request(holdup)),
            _ => (receives_posted > 0).then_some(Wait::Message),
        };
        let (parameters, posted) =
            (transport.parameters(), pair.ends.sends.head().wrapping_add(sends_outstanding));
        let round_trip =
            channel.filter(|channel| channel.is_open()).map_or(transport.round_trip(), |it| it.round_trip());
        Some(PairStatus {
            qpn: parameters.qpn,
            qp_type: parameters.qp_type,
            state: transport.state(),
            peer: pair.ends.path.map(|path| (path.route.peer, parameters.remote_qpn)),
            wire,
            sends_outstanding,
            receives_posted,
            round_trip: Some(round_trip).filter(|&time| time != Interval::ZERO),
            failure: transport.failure(),
            wait,
            progress: transport.progress().wrapping_add(posted),
            counters,
        })
    }
}
