//! The layout of each message (sections 12.6 to 12.8 and 12.11). Offsets count from the end of the MAD header.
//!
//! "Local" means the sender's. Times are exponents: 4.096 µs × 2^value. Fields that serve only reliable datagrams
//! and alternate paths are sent as zero and ignored.

use super::fields::{Value, bits, bytes, code, message};
use super::{BODY_LEN, ServiceId};

code! {
    /// The message that a REJ or MRA answers.
    Subject(u8) {
        /// The request.
        REQ = 0,
        /// The reply.
        REP = 1,
        /// Neither, as when the sender gives up waiting.
        OTHER = 2,
    }
}

code! {
    /// Why a connection is refused (section 12.6.7.2).
    RejectReason(u16) {
        /// The sender is out of resources.
        NO_RESOURCES = 3,
        /// The sender gave up waiting. The additional information holds its GUID.
        TIMEOUT = 4,
        /// The sender does not support what was asked.
        UNSUPPORTED = 5,
        /// The sender knows no such connection.
        INVALID_ID = 6,
        /// Nothing listens on that port.
        INVALID_SERVICE = 8,
        /// The listener serves another type of queue pair.
        INVALID_TRANSPORT = 9,
        /// The request repeats one whose connection has ended.
        STALE = 10,
        /// The path MTU is too large. The additional information starts with a 4-bit code for one that would do.
        INVALID_MTU = 26,
        /// The program refused.
        CONSUMER = 28,
    }
}

message! {
    /// A request for a connection.
    Req {
        /// The sender's name for the connection.
        local_id: u32 = bytes(0, 4),
        /// The port that it is for.
        service: ServiceId = bytes(8, 8),
        /// Tells the sender's device from others.
        guid: u64 = bytes(16, 8),
        /// The sender's queue pair.
        qpn: u32 = bytes(32, 3),
        /// READs and atomics that the sender serves at once.
        responder_depth: u8 = bytes(35, 1),
        /// READs and atomics that it wants to have in flight.
        initiator_depth: u8 = bytes(39, 1),
        /// How soon the receiver should answer.
        remote_response_time: u8 = bits(43, 0, 5),
        /// 0 for RC, 1 for UC.
        transport: u8 = bits(43, 5, 2),
        /// The sender's acknowledgements carry credits.
        flow_control: bool = bits(43, 7, 1),
        /// The first PSN that the sender expects to receive.
        psn: u32 = bytes(44, 3),
        /// How soon the sender answers.
        local_response_time: u8 = bits(47, 0, 5),
        /// Retries after a timeout, for both queue pairs.
        retry_count: u8 = bits(47, 5, 3),
        /// The partition.
        pkey: u16 = bytes(48, 2),
        /// The path MTU, from 1 for 256 bytes to 5 for 4096.
        mtu: u8 = bits(50, 0, 4),
        /// Retries that the receiver should make when the sender has no receive.
        rnr_retry: u8 = bits(50, 5, 3),
        /// How often either side may repeat a message.
        max_retries: u8 = bits(51, 0, 4),
        /// The sender's queue pair uses a shared receive queue.
        srq: bool = bits(51, 4, 1),
        /// Nonzero for XRC.
        extended_transport: u8 = bits(51, 5, 3),
        /// The sender's LID; all ones on RoCE.
        local_lid: u16 = bytes(52, 2),
        /// The receiver's LID; all ones on RoCE.
        remote_lid: u16 = bytes(54, 2),
        /// The sender's address.
        local_gid: [u8; 16] = bytes(56, 16),
        /// The receiver's address.
        remote_gid: [u8; 16] = bytes(72, 16),
        /// The path's flow label.
        flow_label: u32 = bits(88, 0, 20),
        /// The path's traffic class.
        traffic_class: u8 = bytes(92, 1),
        /// The path's hop limit.
        hop_limit: u8 = bytes(93, 1),
        /// How long the receiver's queue pair should wait for an acknowledgement.
        ack_timeout: u8 = bits(95, 0, 5),
        /// An [`IpHeader`](super::IpHeader), then the program's own bytes.
        private_data: [u8; 92] = bytes(140, 92),
    }
}

message! {
    /// Says that a message has arrived, and that its answer will take longer.
    Mra {
        /// The sender's name for the connection.
        local_id: u32 = bytes(0, 4),
        /// The receiver's.
        remote_id: u32 = bytes(4, 4),
        /// The message that arrived.
        subject: Subject = bits(8, 0, 2),
        /// How long the answer may take.
        service_time: u8 = bits(9, 0, 5),
    }
}

message! {
    /// A refusal, or the withdrawal of a request.
    Rej {
        /// The sender's name for the connection, or 0.
        local_id: u32 = bytes(0, 4),
        /// The receiver's, or 0 if the sender has not learnt it.
        remote_id: u32 = bytes(4, 4),
        /// The message refused.
        subject: Subject = bits(8, 0, 2),
        /// Bytes of `info` in use.
        info_len: u8 = bits(9, 0, 7),
        /// Why.
        reason: RejectReason = bytes(10, 2),
        /// Additional information, which depends on the reason.
        info: [u8; 72] = bytes(12, 72),
        /// The program's own bytes.
        private_data: [u8; 148] = bytes(84, 148),
    }
}

message! {
    /// The acceptance of a request.
    Rep {
        /// The sender's name for the connection.
        local_id: u32 = bytes(0, 4),
        /// The receiver's.
        remote_id: u32 = bytes(4, 4),
        /// The sender's queue pair.
        qpn: u32 = bytes(12, 3),
        /// Between adverb devices only, in the unused EE context: a smaller path MTU than the request's, or 0.
        mtu: u8 = bytes(18, 1),
        /// The first PSN that the sender expects to receive.
        psn: u32 = bytes(20, 3),
        /// READs and atomics that the sender serves at once.
        responder_depth: u8 = bytes(24, 1),
        /// READs and atomics that it will have in flight.
        initiator_depth: u8 = bytes(25, 1),
        /// How long the sender may take to acknowledge a packet.
        ack_delay: u8 = bits(26, 0, 5),
        /// The sender's acknowledgements carry credits.
        flow_control: bool = bits(26, 7, 1),
        /// Retries that the receiver should make when the sender has no receive.
        rnr_retry: u8 = bits(27, 0, 3),
        /// The sender's queue pair uses a shared receive queue.
        srq: bool = bits(27, 3, 1),
        /// Tells the sender's device from others.
        guid: u64 = bytes(28, 8),
        /// The program's own bytes.
        private_data: [u8; 196] = bytes(36, 196),
    }
}

message! {
    /// "Ready to use": the requester's confirmation.
    Rtu {
        /// The sender's name for the connection.
        local_id: u32 = bytes(0, 4),
        /// The receiver's.
        remote_id: u32 = bytes(4, 4),
    }
}

message! {
    /// A request to end a connection.
    Dreq {
        /// The sender's name for the connection.
        local_id: u32 = bytes(0, 4),
        /// The receiver's.
        remote_id: u32 = bytes(4, 4),
        /// The receiver's queue pair.
        remote_qpn: u32 = bytes(8, 3),
    }
}

message! {
    /// The confirmation that a connection has ended.
    Drep {
        /// The sender's name for the connection.
        local_id: u32 = bytes(0, 4),
        /// The receiver's.
        remote_id: u32 = bytes(4, 4),
    }
}

message! {
    /// Asks which UD queue pair serves a port.
    SidrReq {
        /// The sender's name for the question.
        request_id: u32 = bytes(0, 4),
        /// The partition.
        pkey: u16 = bytes(4, 2),
        /// The port.
        service: ServiceId = bytes(8, 8),
        /// An [`IpHeader`](super::IpHeader), then the program's own bytes.
        private_data: [u8; 216] = bytes(16, 216),
    }
}

message! {
    /// Names the UD queue pair that serves a port, or refuses.
    SidrRep {
        /// The receiver's name for the question.
        request_id: u32 = bytes(0, 4),
        /// [`Self::ACCEPTED`], or why not.
        status: u8 = bytes(4, 1),
        /// The queue pair.
        qpn: u32 = bytes(8, 3),
        /// The port.
        service: ServiceId = bytes(12, 8),
        /// The queue pair's Q_Key.
        qkey: u32 = bytes(20, 4),
        /// The program's own bytes.
        private_data: [u8; 136] = bytes(96, 136),
    }
}

impl SidrRep {
    /// The queue pair and Q_Key are valid.
    pub const ACCEPTED: u8 = 0;
    /// Nothing listens on that port.
    pub const NO_SERVICE: u8 = 1;
    /// The program refused.
    pub const REJECTED: u8 = 2;
}
