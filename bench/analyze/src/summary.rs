//! What `adverb analyze --json` prints. Fields are only ever added.
//!
//! Nothing here depends on the file's name or format, so that one capture has one summary.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The value of [`Summary::schema`].
pub const SCHEMA: u32 = 1;

/// Everything that a capture showed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub schema: u32,
    /// Whether it holds RDMA, in a sentence.
    pub verdict: String,
    /// Frames in the file. Each sFlow sample is one.
    pub packets: u64,
    /// Their original lengths, link headers included.
    pub bytes: u64,
    pub duration_ns: u64,
    pub mean_packet_bytes: f64,
    pub mean_gap_ns: f64,
    /// Largest first.
    pub protocols: Vec<Share>,
    /// The largest few.
    pub conversations: Vec<Conversation>,
    pub rdma: Rdma,
    /// What the traffic says about the network and the programs.
    pub findings: Vec<Remark>,
    /// What limits the analysis.
    pub warnings: Vec<Remark>,
}

/// The frames of one protocol.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Share {
    pub protocol: String,
    pub packets: u64,
    pub bytes: u64,
}

/// The frames between two ends, in both directions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conversation {
    pub ends: [String; 2],
    pub protocol: String,
    /// What usually runs on one of the ports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    pub packets: u64,
    pub bytes: u64,
}

/// The RDMA in a capture.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rdma {
    /// RoCE, InfiniBand and channels, where a packet is a datagram or a hello.
    #[serde(flatten)]
    pub counts: Counts,
    /// Packets by BTH opcode.
    pub opcodes: BTreeMap<String, u64>,
    /// Datagrams to a RoCE port that are not RoCE.
    pub malformed: u64,
    /// Datagrams that GSO or GRO had merged. Their parts count as packets.
    pub merged_datagrams: u64,
    /// Packets seen again on another interface, which count once.
    pub copies: u64,
    /// RDMAP messages.
    pub iwarp_messages: u64,
    /// In order of appearance.
    pub flows: Vec<Flow>,
    pub handshakes: Vec<Handshake>,
    pub channels: Vec<Channel>,
}

/// The datagrams in one direction of a channel, which carry the flows between two adverb devices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Channel {
    pub source: String,
    pub destination: String,
    /// The ICRC is the datagram's check, and gaps are in the datagrams' numbers.
    #[serde(flatten)]
    pub counts: Counts,
    /// Those of the retransmitted that were sent only to draw an acknowledgement.
    pub probes: u64,
    /// Datagrams that came after later ones.
    pub reordered: u64,
    /// Congestion marks that the sender reported on the other direction.
    pub marks_reported: u64,
    /// Headers and payloads of its frames, without retransmissions.
    pub stream_bytes: u64,
}

/// What is counted both for each flow and in total.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub packets: u64,
    pub icrc_ok: u64,
    pub icrc_bad: u64,
    pub icrc_not_checked: u64,
    /// Requests that repeat a PSN.
    pub retransmitted: u64,
    /// Times that the PSN jumped forward.
    pub gaps: u64,
    pub naks: u64,
    pub naks_by_kind: Naks,
    pub cnps: u64,
    pub ecn: Ecn,
}

/// Negative acknowledgements, by their reason.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Naks {
    pub sequence: u64,
    pub receiver_not_ready: u64,
    pub invalid_request: u64,
    pub remote_access: u64,
    pub remote_operation: u64,
    pub other: u64,
}

/// Packets by ECN code point.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ecn {
    pub not_ect: u64,
    pub ect0: u64,
    pub ect1: u64,
    pub ce: u64,
}

/// The packets to one queue pair from one sender, or one direction of an iWARP connection.
///
/// For iWARP, a packet is an MPA frame, the ICRC is its CRC, and ECN, gaps, retransmissions and ACKs are TCP's.
/// On a channel, packets are those that its frames stand for, and loss shows in the [`Channel`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Flow {
    pub protocol: String,
    /// `RC`, `UC`, `UD`, `XRC` or `RD`; empty if it carried only CNPs.
    pub service: String,
    pub source: String,
    pub destination: String,
    /// Known from a datagram's header, or from the flow in the other direction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_qp: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination_qp: Option<u32>,
    #[serde(flatten)]
    pub counts: Counts,
    /// Messages by kind, each counted once however often it was sent.
    pub operations: BTreeMap<String, u64>,
    /// Sizes of SENDs, WRITEs, atomics and the READs asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message_bytes: Option<Spread>,
    /// Without retransmissions.
    pub payload_bytes: u64,
    pub duration_ns: u64,
    /// `payload_bytes` over `duration_ns`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goodput_gbit_per_s: Option<f64>,
    /// From a request to its answer, as the capture saw them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ack_latency_ns: Option<Spread>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_mtu: Option<u32>,
}

/// How some values are distributed. Percentiles are right to within 2%.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spread {
    pub count: u64,
    pub min: u64,
    pub p50: u64,
    pub p99: u64,
    pub max: u64,
    pub mean: f64,
}

/// One attempt to connect, by CM messages or by MPA.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Handshake {
    pub client: String,
    pub server: String,
    /// The port asked for, if the service is named by one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The first few messages, in order.
    pub messages: Vec<String>,
    pub outcome: Outcome,
    /// Why it was rejected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// From the first request until it was established.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setup_ns: Option<u64>,
}

/// How far a handshake got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Unanswered,
    /// The server agreed, and the client did not confirm.
    Accepted,
    Established,
    Rejected,
    Disconnected,
}

/// A finding or a warning.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remark {
    /// A fixed name for programs to match.
    pub kind: String,
    pub text: String,
}

impl Rdma {
    pub fn is_empty(&self) -> bool {
        self.counts.packets == 0 && self.flows.is_empty()
    }
}

impl Handshake {
    /// Its two ends, for a sentence or a table.
    pub fn name(&self) -> String {
        let port = self.port.map(|port| format!(" port {port}"));
        format!("{} → {}{}", self.client, self.server, port.unwrap_or_default())
    }
}

impl Channel {
    /// Its two ends, for a sentence or a table.
    pub fn name(&self) -> String {
        format!("{} → {}", self.source, self.destination)
    }
}

impl Flow {
    /// Its two ends, for a sentence or a table.
    pub fn name(&self) -> String {
        let queue_pair = self.destination_qp.map(|number| format!(" QP {number:#x}"));
        format!("{} → {}{}", self.source, self.destination, queue_pair.unwrap_or_default())
    }
}
