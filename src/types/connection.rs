//! Connecting by IP address and port.

use core::net::IpAddr;
use core::time::Duration;

use super::{Endpoint, QpType};

/// What a listener is created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListenConfig {
    /// The type of queue pair that it serves. UD has a port space of its own. Default RC.
    pub qp_type: QpType,
    /// Requests that may wait to be taken, from 1 to 4096. Later ones are ignored, and so repeated. Default 128.
    pub backlog: u32,
    /// On a software device with several addresses, the one that it serves, or with a wildcard that family. Other
    /// listeners may then have its port on the rest. Default `None`: all.
    pub address: Option<IpAddr>,
}

impl Default for ListenConfig {
    fn default() -> Self {
        Self { qp_type: QpType::Rc, backlog: 128, address: None }
    }
}

/// How a connection is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectConfig {
    /// How long the peer may take to accept. Default 10 s.
    pub timeout: Duration,
    /// The port that the listener sees the request come from. Default 0: any.
    pub source_port: u16,
    /// How long a software device keeps asking when it is told that nothing listens. Default 0.
    pub listener_grace: Duration,
}

impl Default for ConnectConfig {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(10), source_port: 0, listener_grace: Duration::ZERO }
    }
}

/// A step in a connection's life. The last is `Disconnected` or `Failed`; for UD, `Established` or `Failed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConnectionEvent {
    /// The listener has accepted. Only callers that move their queue pair themselves see this.
    Accepted = 1,
    /// Both queue pairs are ready.
    Established = 2,
    /// Either side has ended the connection.
    Disconnected = 3,
    /// It was refused, or the peer did not answer.
    Failed = 4,
}

/// What one side tells the other about its queue pair while they connect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// The queue pair. Here `psn` is the first that it expects to receive, and `read_depth` what it serves.
    pub endpoint: Endpoint,
    /// Its type.
    pub qp_type: QpType,
    /// READs and atomics that it wants to have in flight.
    pub initiator_depth: u8,
    /// The requester's proposal for both sides, as in [`QpConfig`](super::QpConfig).
    pub timeout: u8,
    /// The requester's proposal for both sides, as in [`QpConfig`](super::QpConfig).
    pub retry_count: u8,
    /// The retries that the other side should make when this one has no receive.
    pub rnr_retry: u8,
    /// The requester's IP traffic class (DSCP × 4), which the other side should use too.
    pub traffic_class: u8,
    /// It uses a shared receive queue.
    pub srq: bool,
}
