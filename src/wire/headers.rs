//! The base transport header and the extended headers that follow it.

use core::fmt;

use super::opcode::part;
use super::{BTH_LEN, DEFAULT_PKEY, ICRC_LEN, Opcode, Psn};

const LOW_24_BITS: u32 = 0xff_ffff;

/// The base transport header, which starts every packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bth {
    /// What the packet is.
    pub opcode: Opcode,
    /// The receiver should wake a program that waits for solicited completions.
    pub solicited: bool,
    /// Backward congestion notification, set on a CNP.
    pub becn: bool,
    /// The responder must acknowledge this packet.
    pub ack_request: bool,
    /// The partition.
    pub pkey: u16,
    /// The queue pair that the packet is for.
    pub dest_qp: u32,
    /// The packet's sequence number.
    pub psn: Psn,
}

/// The datagram extended header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deth {
    /// Must equal the receiving queue pair's Q_Key.
    pub qkey: u32,
    /// The sending queue pair.
    pub source_qp: u32,
}

/// The remote memory that a WRITE, READ or atomic names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    /// The virtual address in the responder's region.
    pub address: u64,
    /// The region's remote key.
    pub rkey: u32,
    /// Bytes in the whole transfer. Atomics do not carry it, and parse as 8.
    pub length: u32,
}

/// Why a responder refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Nak {
    /// A packet is missing. The NAK's PSN is the one expected.
    Sequence,
    /// The request makes no sense here: wrong opcode, length or alignment.
    InvalidRequest,
    /// The key, bounds or rights are wrong.
    RemoteAccess,
    /// The responder failed for a reason of its own.
    RemoteOperation,
    /// A code that RC does not use.
    Other(u8),
}

/// The verdict in an acknowledgement header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Syndrome {
    /// Received, with a 5-bit credit code.
    Ack(u8),
    /// No receive was posted. Carries the 5-bit code of the time to wait.
    ReceiverNotReady(u8),
    /// Refused.
    Nak(Nak),
    /// The kind that the specification reserves, with its five low bits.
    Reserved(u8),
}

impl Syndrome {
    /// An ACK that gives no credit count, so that the requester does not wait for credits.
    pub const ACK: Self = Self::Ack(0x1f);

    #[inline]
    const fn from_byte(byte: u8) -> Self {
        match (byte >> 5 & 3, byte & 0x1f) {
            (0, credits) => Self::Ack(credits),
            (1, timer) => Self::ReceiverNotReady(timer),
            (2, bits) => Self::Reserved(bits),
            (_, 0) => Self::Nak(Nak::Sequence),
            (_, 1) => Self::Nak(Nak::InvalidRequest),
            (_, 2) => Self::Nak(Nak::RemoteAccess),
            (_, 3) => Self::Nak(Nak::RemoteOperation),
            (_, code) => Self::Nak(Nak::Other(code)),
        }
    }

    #[inline]
    const fn to_byte(self) -> u8 {
        let (kind, value) = match self {
            Self::Ack(credits) => (0, credits),
            Self::ReceiverNotReady(timer) => (1, timer),
            Self::Reserved(bits) => (2, bits),
            Self::Nak(Nak::Sequence) => (3, 0),
            Self::Nak(Nak::InvalidRequest) => (3, 1),
            Self::Nak(Nak::RemoteAccess) => (3, 2),
            Self::Nak(Nak::RemoteOperation) => (3, 3),
            Self::Nak(Nak::Other(code)) => (3, code),
        };
        kind << 5 | value & 0x1f
    }
}

/// The acknowledgement extended header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    /// ACK or NAK.
    pub syndrome: Syndrome,
    /// Messages that the responder has completed, modulo 2^24.
    pub msn: u32,
}

/// All transport headers of one packet. The opcode says which fields are on the wire; the rest are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Headers {
    /// Always present.
    pub bth: Bth,
    /// On datagrams.
    pub deth: Deth,
    /// On the first packet of a WRITE, on READ requests and on atomics.
    pub reth: Reth,
    /// On ACKs, NAKs and all responses but the middle of a READ's.
    pub aeth: Aeth,
    /// What an atomic request adds or swaps in; in its answer, what the memory held before. For an ATOMIC WRITE,
    /// its bytes read as big-endian.
    pub atomic: u64,
    /// What a compare-and-swap expects.
    pub compare: u64,
    /// Immediate data, or the key to invalidate.
    pub immediate: u32,
}

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Malformed {
    /// It ends before its headers, padding and ICRC do.
    Truncated,
    /// The opcode is reserved, or of a service other than RC, UC and UD.
    UnknownOpcode,
    /// The transport version is not 0.
    UnknownVersion,
    /// Payload and padding are not a multiple of four bytes.
    Unaligned,
    /// It has a payload, and its opcode allows none.
    UnexpectedPayload,
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Truncated => "the packet is shorter than its headers",
            Self::UnknownOpcode => "the opcode is not one of RC, UC, UD or CNP",
            Self::UnknownVersion => "the transport version is not 0",
            Self::Unaligned => "the padded payload is not a multiple of 4 bytes",
            Self::UnexpectedPayload => "the opcode allows no payload",
        })
    }
}

impl core::error::Error for Malformed {}

impl Headers {
    /// Headers in the default partition, with every optional field zero.
    #[inline]
    pub const fn new(opcode: Opcode, dest_qp: u32, psn: Psn) -> Self {
        Self {
            bth: Bth {
                opcode,
                solicited: false,
                becn: false,
                ack_request: false,
                pkey: DEFAULT_PKEY,
                dest_qp,
                psn,
            },
            deth: Deth { qkey: 0, source_qp: 0 },
            reth: Reth { address: 0, rkey: 0, length: 0 },
            aeth: Aeth { syndrome: Syndrome::ACK, msn: 0 },
            atomic: 0,
            compare: 0,
            immediate: 0,
        }
    }

    /// Parses the headers at the start of `head`, and returns them with the payload's length.
    ///
    /// `packet_len` counts from the BTH to the end of the ICRC. `head` may be shorter, as in a capture with a
    /// short snap length. The payload starts at [`Opcode::headers_len`].
    #[inline(always)]
    pub fn parse(head: &[u8], packet_len: usize) -> Result<(Self, usize), Malformed> {
        let mut rest = Reader(head);
        let [code, flags, pkey @ ..] = rest.take::<4>()?;
        let opcode = Opcode::new(code).ok_or(Malformed::UnknownOpcode)?;
        if flags & 0x0f != 0 {
            return Err(Malformed::UnknownVersion);
        }
        let (destination, sequence) = (rest.u32()?, rest.u32()?);
        let mut headers = Self::new(opcode, destination & LOW_24_BITS, Psn::new(sequence));
        headers.bth.solicited = flags & 0x80 != 0;
        headers.bth.becn = destination & 1 << 30 != 0;
        headers.bth.ack_request = sequence & 1 << 31 != 0;
        headers.bth.pkey = u16::from_be_bytes(pkey);
        if opcode.headers_len() > BTH_LEN {
            headers.parse_extensions(rest)?;
        }

        let padded = packet_len.checked_sub(opcode.headers_len() + ICRC_LEN).ok_or(Malformed::Truncated)?;
        let payload_len = padded.checked_sub(usize::from(flags >> 4 & 3)).ok_or(Malformed::Truncated)?;
        if padded % 4 != 0 {
            Err(Malformed::Unaligned)
        } else if padded != 0 && !opcode.has_payload() {
            Err(Malformed::UnexpectedPayload)
        } else {
            Ok((headers, payload_len))
        }
    }

    #[inline(always)]
    fn parse_extensions(&mut self, mut rest: Reader<'_>) -> Result<(), Malformed> {
        let opcode = self.bth.opcode;
        if opcode.has(part::DETH) {
            self.deth = Deth { qkey: rest.u32()?, source_qp: rest.u32()? & LOW_24_BITS };
        }
        if opcode.has(part::RETH) {
            self.reth = Reth { address: rest.u64()?, rkey: rest.u32()?, length: rest.u32()? };
        }
        if opcode.has(part::ATOMIC_ETH) {
            self.reth = Reth { address: rest.u64()?, rkey: rest.u32()?, length: 8 };
            (self.atomic, self.compare) = (rest.u64()?, rest.u64()?);
        }
        if opcode.has(part::AETH) {
            let word = rest.u32()?;
            self.aeth = Aeth { syndrome: Syndrome::from_byte((word >> 24) as u8), msn: word & LOW_24_BITS };
        }
        if opcode.has(part::WORD) {
            self.atomic = rest.u64()?;
        }
        if opcode.has(part::IMMEDIATE | part::INVALIDATE) {
            self.immediate = rest.u32()?;
        }
        Ok(())
    }

    /// Bytes from the BTH to the end of the ICRC in a packet with this much payload.
    #[inline]
    pub const fn packet_len(&self, payload_len: usize) -> usize {
        self.bth.opcode.headers_len() + payload_len.next_multiple_of(4) + ICRC_LEN
    }

    /// Writes the headers and the padding into `packet`, and returns the place for the payload.
    ///
    /// # Panics
    /// If `packet` is shorter than [`Self::packet_len`].
    #[inline(always)]
    pub fn write<'a>(&self, packet: &'a mut [u8], payload_len: usize) -> &'a mut [u8] {
        let Bth { opcode, solicited, becn, ack_request, pkey, dest_qp, psn } = self.bth;
        let pad = payload_len.wrapping_neg() % 4;
        let (head, body) = packet.split_at_mut(opcode.headers_len());
        let mut out = Writer(head);
        let flags = u32::from(solicited) << 7 | (pad as u32) << 4;
        out.u32(u32::from(opcode.code()) << 24 | flags << 16 | u32::from(pkey));
        out.u32(u32::from(becn) << 30 | dest_qp & LOW_24_BITS);
        out.u32(u32::from(ack_request) << 31 | psn.get());
        if opcode.headers_len() > BTH_LEN {
            self.write_extensions(out);
        }
        if pad != 0 {
            body[payload_len + pad - 4..][..4].fill(0);
        }
        &mut body[..payload_len]
    }

    #[inline(always)]
    fn write_extensions(&self, mut out: Writer<'_>) {
        let opcode = self.bth.opcode;
        if opcode.has(part::DETH) {
            out.u32(self.deth.qkey);
            out.u32(self.deth.source_qp & LOW_24_BITS);
        }
        if opcode.has(part::RETH | part::ATOMIC_ETH) {
            out.u64(self.reth.address);
            out.u32(self.reth.rkey);
        }
        if opcode.has(part::RETH) {
            out.u32(self.reth.length);
        }
        if opcode.has(part::AETH) {
            out.u32(u32::from(self.aeth.syndrome.to_byte()) << 24 | self.aeth.msn & LOW_24_BITS);
        }
        if opcode.has(part::ATOMIC_ETH | part::WORD) {
            out.u64(self.atomic);
        }
        if opcode.has(part::ATOMIC_ETH) {
            out.u64(self.compare);
        }
        if opcode.has(part::IMMEDIATE | part::INVALIDATE) {
            out.u32(self.immediate);
        }
        if opcode.has(part::CNP_PADDING) {
            out.0.fill(0);
        }
    }
}

/// A whole packet, parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// Its transport headers.
    pub headers: Headers,
    /// Its payload, without padding.
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Parses the bytes from the BTH to the end of the ICRC. It does not check the ICRC.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let (headers, payload_len) = Headers::parse(bytes, bytes.len())?;
        Ok(Self { headers, payload: &bytes[headers.bth.opcode.headers_len()..][..payload_len] })
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*field)
    }

    #[inline]
    fn u32(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_be_bytes)
    }

    #[inline]
    fn u64(&mut self) -> Result<u64, Malformed> {
        self.take().map(u64::from_be_bytes)
    }
}

struct Writer<'a>(&'a mut [u8]);

impl Writer<'_> {
    #[inline]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        let (field, rest) = core::mem::take(&mut self.0).split_at_mut(N);
        field.copy_from_slice(&bytes);
        self.0 = rest;
    }

    #[inline]
    fn u32(&mut self, value: u32) {
        self.put(value.to_be_bytes());
    }

    #[inline]
    fn u64(&mut self, value: u64) {
        self.put(value.to_be_bytes());
    }
}
