//! A device's report: JSON, with each queue pair's wait and error in words. It holds no key, PSN or payload.

use std::fmt::{Display, Write};
use std::net::SocketAddr;

use crate::engine::{PairStatus, Wait};
use crate::time::Instant;
use crate::transport::{Failure, Holdup};
use crate::types::{Counters, DeviceKind, QpState, Status, Wire};
use crate::wire::{Nak, ROCE_PORT};

/// What a device has to tell.
pub struct Report<'a> {
    pub time: Instant,
    pub kind: DeviceKind,
    pub faults: Option<&'a str>,
    pub counters: Counters,
    pub pairs: Vec<PairStatus>,
}

impl Report<'_> {
    pub fn to_json(&self) -> String {
        let pairs: Vec<_> = self.pairs.iter().map(|pair| self.pair(pair)).collect();
        object([
            ("time_ns", number(self.time.as_nanos())),
            ("faults", self.faults.and_then(text)),
            ("counters", counters(&self.counters)),
            ("qps", Some(format!("[{}]", pairs.join(",")))),
        ])
    }

    fn pair(&self, pair: &PairStatus) -> String {
        let wire = pair.wire.map(|wire| if self.kind == DeviceKind::Shm { Wire::Shm } else { wire });
        let link = if wire == Some(Wire::Shm) { DeviceKind::Shm } else { self.kind };
        let is_stuck = !matches!(pair.wait, None | Some(Wait::Message | Wait::Connection));
        object([
            ("qpn", number(pair.qpn)),
            ("type", text(format!("{:?}", pair.qp_type).to_uppercase())),
            ("state", text(state(pair.state))),
            ("peer", pair.peer.and_then(|(device, _)| text(address(device)))),
            ("peer_qpn", pair.peer.and_then(|(_, qpn)| number(qpn))),
            ("wire", wire.and_then(text)),
            ("link", text(format!("{link:?}").to_lowercase())),
            ("sends_outstanding", number(pair.sends_outstanding)),
            ("receives_posted", number(pair.receives_posted)),
            ("round_trip_ns", pair.round_trip.and_then(|time| number(time.as_nanos()))),
            ("last_error", error(pair).and_then(text)),
            ("waiting_for", pair.wait.map(waiting_for).and_then(text)),
            ("stuck", number(is_stuck)),
            ("progress", number(pair.progress)),
            ("counters", counters(&pair.counters)),
        ])
    }
}

/// The verbs manual's names.
fn state(state: QpState) -> String {
    match state {
        QpState::ReadyToReceive => "RTR".into(),
        QpState::ReadyToSend => "RTS".into(),
        QpState::Error => "ERR".into(),
        other => format!("{other:?}").to_uppercase(),
    }
}

fn address(device: SocketAddr) -> String {
    if device.port() == ROCE_PORT { device.ip().to_string() } else { device.to_string() }
}

fn error(pair: &PairStatus) -> Option<String> {
    let refused = |status: Status| format!("it refused a request, and the peer was told that {status}");
    Some(match pair.failure? {
        Failure::Request(status) => status.to_string(),
        Failure::Refusal(Nak::RemoteAccess) => refused(Status::REMOTE_ACCESS),
        Failure::Refusal(Nak::InvalidRequest) => refused(Status::REMOTE_INVALID_REQUEST),
        Failure::Refusal(_) => {
            "a receive was too short for its message, or its memory is not registered".into()
        }
    })
}

fn waiting_for(wait: Wait) -> String {
    let words = match wait {
        Wait::Poll => "the program to poll: a completion queue is full",
        Wait::Connection => "the program to connect it",
        Wait::Receive => "the program to post a receive: the peer's message is being refused (RNR)",
        Wait::Peer(silence) => {
            return format!(
                "the peer, which has been silent for {:.1} s: its process is stopped, or the path is broken",
                silence.as_micros() as f64 / 1e6
            );
        }
        Wait::Request(Holdup::NoReceive) => "the peer to post a receive (RNR)",
        Wait::Request(Holdup::Ignored) => {
            "the peer's queue pair, which is not connected to this one or has failed"
        }
        Wait::Request(Holdup::Unanswered) => {
            "an acknowledgement from the peer: check that it runs and is connected, and the firewall and the MTU"
        }
        Wait::Request(Holdup::Unsent) => "its turn to send: the window to this peer or the link is full",
        Wait::Message => "a message from the peer",
    };
    words.into()
}

/// Leaves out the fields that have no value.
fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    let fields: Vec<_> =
        fields.into_iter().filter_map(|(name, value)| Some(format!("\"{name}\":{}", value?))).collect();
    format!("{{{}}}", fields.join(","))
}

fn counters(counters: &Counters) -> Option<String> {
    Some(object(counters.iter().map(|(name, value)| (name, number(value)))))
}

fn number(value: impl Display) -> Option<String> {
    Some(value.to_string())
}

fn text(value: impl Display) -> Option<String> {
    let mut quoted = String::from('"');
    for character in value.to_string().chars() {
        match character {
            '"' | '\\' | '\0'..' ' => write!(quoted, "\\u{:04x}", u32::from(character)).ok()?,
            _ => quoted.push(character),
        }
    }
    Some(quoted + "\"")
}
