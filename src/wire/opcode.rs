//! BTH opcodes: the service in the top three bits, the operation and position in the low five.

/// The transport service that an opcode belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Service {
    /// Reliable connection (RC).
    Reliable = 0x00,
    /// Unreliable connection (UC).
    Unreliable = 0x20,
    /// Unreliable datagram (UD).
    Datagram = 0x60,
    /// RoCEv2 congestion notification.
    Congestion = 0x80,
}

/// What a packet asks for or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// Part of a SEND.
    Send,
    /// Part of an RDMA WRITE.
    Write,
    /// An RDMA READ request.
    ReadRequest,
    /// Part of the answer to an RDMA READ.
    ReadResponse,
    /// An ACK or NAK.
    Acknowledge,
    /// The answer to an atomic request.
    AtomicAcknowledge,
    /// A compare-and-swap request.
    CompareSwap,
    /// A fetch-and-add request.
    FetchAdd,
    /// A congestion notification packet.
    Cnp,
    /// An ATOMIC WRITE request (annex A19). Its answer is a READ response of no bytes.
    AtomicWrite,
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Position {
    /// The first of several.
    First,
    /// Neither first nor last.
    Middle,
    /// The last of several.
    Last,
    /// The whole message.
    Only,
}

impl Position {
    /// The position of a packet that starts its message, ends it, or both.
    #[inline]
    pub const fn new(starts: bool, ends: bool) -> Self {
        match (starts, ends) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    /// Whether the packet starts its message.
    #[inline]
    pub const fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    /// Whether the packet ends its message.
    #[inline]
    pub const fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// Bits that say which parts follow the BTH, in wire order.
pub(super) mod part {
    pub const DETH: u8 = 1;
    pub const RETH: u8 = 2;
    pub const ATOMIC_ETH: u8 = 4;
    pub const AETH: u8 = 8;
    /// The AtomicAckETH, or the data of an ATOMIC WRITE.
    pub const WORD: u8 = 16;
    pub const IMMEDIATE: u8 = 32;
    pub const INVALIDATE: u8 = 64;
    pub const CNP_PADDING: u8 = 128;
    pub const LENGTHS: [u8; 8] = [8, 16, 28, 4, 8, 4, 4, 16];
}

/// A BTH opcode of the RC, UC or UD service, or the CNP, with what it implies already decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(align(8))] // Copied as one word.
pub struct Opcode {
    code: u8,
    service: Service,
    operation: Operation,
    position: Position,
    parts: u8,
    headers_len: u8,
}

/// Not a static, which another crate could not look into while it is compiled.
const KNOWN: &[Option<Opcode>; 256] = &{
    let mut table = [None; 256];
    let mut code = 0;
    while code < table.len() {
        table[code] = Opcode::decode(code as u8);
        code += 1;
    }
    table
};

impl Opcode {
    /// RC RDMA WRITE of one packet.
    pub const WRITE_ONLY: Self = Self::decode(10).unwrap();
    /// RC RDMA READ request.
    pub const READ_REQUEST: Self = Self::decode(12).unwrap();
    /// RC ACK or NAK.
    pub const ACKNOWLEDGE: Self = Self::decode(17).unwrap();
    /// RC answer to an atomic request.
    pub const ATOMIC_ACKNOWLEDGE: Self = Self::decode(18).unwrap();
    /// RC compare-and-swap.
    pub const COMPARE_SWAP: Self = Self::decode(19).unwrap();
    /// RC fetch-and-add.
    pub const FETCH_ADD: Self = Self::decode(20).unwrap();
    /// RC ATOMIC WRITE. Its 8 bytes of data are treated as a header: see [`Headers::atomic`](super::Headers::atomic).
    pub const ATOMIC_WRITE: Self = Self::decode(29).unwrap();
    /// Congestion notification.
    pub const CNP: Self = Self::decode(0x81).unwrap();

    /// The opcode with this number, unless it is reserved or belongs to another service.
    #[inline]
    pub fn new(code: u8) -> Option<Self> {
        KNOWN[usize::from(code)]
    }

    /// A packet of a SEND, if `service` has one. `immediate` counts only where the message ends.
    #[inline]
    pub fn send(service: Service, position: Position, immediate: bool) -> Option<Self> {
        Self::new(service as u8 + Self::variant(position, immediate))
    }

    /// A packet of an RC SEND with invalidate. The key goes with the last.
    #[inline]
    pub const fn send_with_invalidate(position: Position) -> Self {
        match position {
            Position::First => const { Self::decode(0).unwrap() },
            Position::Middle => const { Self::decode(1).unwrap() },
            Position::Last => const { Self::decode(22).unwrap() },
            Position::Only => const { Self::decode(23).unwrap() },
        }
    }

    /// A packet of an RDMA WRITE, if `service` has one.
    #[inline]
    pub fn write(service: Service, position: Position, immediate: bool) -> Option<Self> {
        Self::new(service as u8 + 6 + Self::variant(position, immediate))
    }

    /// A packet of the answer to an RDMA READ.
    #[inline]
    pub const fn read_response(position: Position) -> Self {
        match position {
            Position::First => const { Self::decode(13).unwrap() },
            Position::Middle => const { Self::decode(14).unwrap() },
            Position::Last => const { Self::decode(15).unwrap() },
            Position::Only => const { Self::decode(16).unwrap() },
        }
    }

    /// The number on the wire.
    #[inline]
    pub const fn code(self) -> u8 {
        self.code
    }

    /// The service that it belongs to.
    #[inline]
    pub const fn service(self) -> Service {
        self.service
    }

    /// What the packet asks for or answers.
    #[inline]
    pub const fn operation(self) -> Operation {
        self.operation
    }

    /// Where the packet stands in its message.
    #[inline]
    pub const fn position(self) -> Position {
        self.position
    }

    /// Bytes from the start of the BTH to the payload.
    #[inline]
    pub const fn headers_len(self) -> usize {
        self.headers_len as usize
    }

    /// Whether a responder sends it.
    #[inline]
    pub const fn is_response(self) -> bool {
        matches!(
            self.operation,
            Operation::ReadResponse | Operation::Acknowledge | Operation::AtomicAcknowledge
        )
    }

    /// Whether it may carry a payload.
    #[inline]
    pub const fn has_payload(self) -> bool {
        matches!(self.operation, Operation::Send | Operation::Write | Operation::ReadResponse)
    }

    /// Whether it carries immediate data.
    #[inline]
    pub const fn has_immediate(self) -> bool {
        self.has(part::IMMEDIATE)
    }

    /// Whether it carries a key to invalidate.
    #[inline]
    pub const fn has_invalidate(self) -> bool {
        self.has(part::INVALIDATE)
    }

    /// Whether it carries an acknowledgement header.
    #[inline]
    pub const fn has_aeth(self) -> bool {
        self.has(part::AETH)
    }

    #[inline]
    pub(super) const fn has(self, parts: u8) -> bool {
        self.parts & parts != 0
    }

    #[inline]
    const fn variant(position: Position, immediate: bool) -> u8 {
        match position {
            Position::First => 0,
            Position::Middle => 1,
            Position::Last => 2 + immediate as u8,
            Position::Only => 4 + immediate as u8,
        }
    }

    const fn decode(code: u8) -> Option<Self> {
        use {Operation::*, Position::*, part::*};
        let (service, extra) = match code {
            0x00..=0x17 | 0x1d => (Service::Reliable, 0),
            0x20..=0x2b => (Service::Unreliable, 0),
            0x64..=0x65 => (Service::Datagram, DETH),
            0x81 => (Service::Congestion, CNP_PADDING),
            _ => return None,
        };
        let (operation, position, parts) = match code & 0x1f {
            _ if code == 0x81 => (Cnp, Only, 0),
            0 => (Send, First, 0),
            1 => (Send, Middle, 0),
            2 => (Send, Last, 0),
            3 => (Send, Last, IMMEDIATE),
            4 => (Send, Only, 0),
            5 => (Send, Only, IMMEDIATE),
            6 => (Write, First, RETH),
            7 => (Write, Middle, 0),
            8 => (Write, Last, 0),
            9 => (Write, Last, IMMEDIATE),
            10 => (Write, Only, RETH),
            11 => (Write, Only, RETH | IMMEDIATE),
            12 => (ReadRequest, Only, RETH),
            13 => (ReadResponse, First, AETH),
            14 => (ReadResponse, Middle, 0),
            15 => (ReadResponse, Last, AETH),
            16 => (ReadResponse, Only, AETH),
            17 => (Acknowledge, Only, AETH),
            18 => (AtomicAcknowledge, Only, AETH | WORD),
            19 => (CompareSwap, Only, ATOMIC_ETH),
            20 => (FetchAdd, Only, ATOMIC_ETH),
            22 => (Send, Last, INVALIDATE),
            23 => (Send, Only, INVALIDATE),
            29 => (AtomicWrite, Only, RETH | WORD),
            _ => return None,
        };
        let parts = parts | extra;
        let (mut headers_len, mut bit) = (super::BTH_LEN as u8, 0);
        while bit < LENGTHS.len() {
            headers_len += LENGTHS[bit] * (parts >> bit & 1);
            bit += 1;
        }
        Some(Self { code, service, operation, position, parts, headers_len })
    }
}
