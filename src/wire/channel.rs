//! The bytes of the channel, the wire between two adverb devices. `docs/wire.md` specifies it.
//!
//! A [`Hello`] sets a channel up. Datagrams, each with a [`Header`], then carry one stream of bytes in each
//! direction, and the stream is a row of [`Frame`]s.

use crc32fast::Hasher;

use super::{BTH_LEN, DEFAULT_PKEY, Headers, ICRC_LEN, Opcode};

/// The BTH opcode of a datagram of the stream. 0xC0 to 0xFF are left to manufacturers (IBA 9.2.1).
pub const DATAGRAM: u8 = 0xc0;
/// The BTH opcode of a [`Hello`].
pub const HELLO: u8 = 0xc1;
/// The opcode of [`Frame::Closed`].
pub const CLOSED: u8 = 0xc2;
/// The opcode of the commonest frame, a whole SEND.
pub const SEND_ONLY: u8 = 4;
/// The version in a [`Hello`].
pub const VERSION: u8 = 1;
/// Bytes in a [`Header`].
pub const HEADER_LEN: usize = 32;
/// Bytes in a [`Sack`].
pub const SACK_LEN: usize = 32;
/// Bytes in the check that ends a datagram.
pub const CHECK_LEN: usize = 4;
/// What a datagram without a [`Sack`] adds to its part of the stream.
pub const OVERHEAD: usize = HEADER_LEN + CHECK_LEN;
/// Bytes in a [`Hello`] without padding, up to the end of its ICRC.
pub const HELLO_LEN: usize = 60;
/// The most payload in one frame.
pub const MAX_FRAME_PAYLOAD: usize = 16 * 1024;
/// A grant counts in units of this many bytes.
pub const GRANT_UNIT: u32 = 1024;
/// Datagram numbers are cut to these bits on the wire.
pub const NUMBER_MASK: u32 = 0xff_ffff;

bitflags::bitflags! {
    /// What a [`Header`] says of its datagram.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// Acknowledge this datagram without delay.
        const ACK_REQUEST = 0x80;
        /// A [`Sack`] follows the header.
        const SACK = 0x40;
        /// Its bytes are repeated only to draw an acknowledgement.
        const PROBE = 0x20;
    }
}

/// What every datagram tells about the opposite direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ack {
    /// Every byte of the stream before this offset has arrived.
    pub offset: u32,
    /// The highest datagram number that has arrived. 0 tells nothing: there are gaps, and this datagram has no SACK.
    pub number: u32,
    /// Microseconds since it did.
    pub delay: u16,
    /// The share of the receiver's buffer that the sender may fill, in [`GRANT_UNIT`]s.
    pub grant: u16,
    /// Datagrams that came with a congestion mark. It wraps.
    pub marks: u8,
    /// Datagrams that were sent again though the first copy arrived. It wraps.
    pub needless: u8,
}

/// Bit `n % 64` of word `n / 64` says that the datagram `n` before [`Ack::number`] has arrived.
pub type Sack = [u64; SACK_LEN / 8];

/// The start of a datagram. Its first twelve bytes are a BTH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The receiver's number for this channel, where a BTH has the queue pair.
    pub channel: u32,
    /// What else there is to know.
    pub flags: Flags,
    /// Counts the datagrams that carry bytes of the stream, from 1. None is used twice.
    pub number: u32,
    /// Bytes in the whole datagram, so that a batch can be cut without knowing its segment size.
    pub length: u16,
    /// Where its bytes belong in the stream. It wraps.
    pub offset: u32,
    /// How the opposite direction stands.
    pub ack: Ack,
}

#[inline(always)]
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    core::array::from_fn(|index| bytes[at + index])
}

/// A BTH's first word: version 0, in the default partition.
const fn first_word(opcode: u8) -> u32 {
    (opcode as u32) << 24 | DEFAULT_PKEY as u32
}

impl Header {
    /// Reads the start of a datagram, if it is one of the stream.
    #[inline(always)]
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        let bytes: &[u8; HEADER_LEN] = datagram.first_chunk()?;
        let word = |at| u32::from_be_bytes(field(bytes, at));
        let half = |at| u16::from_be_bytes(field(bytes, at));
        (word(0) == first_word(DATAGRAM)).then(|| Self {
            channel: word(4) & NUMBER_MASK,
            flags: Flags::from_bits_truncate(bytes[8]),
            number: word(8) & NUMBER_MASK,
            length: half(12),
            offset: word(16),
            ack: Ack {
                grant: half(14),
                offset: word(20),
                marks: bytes[24],
                number: word(24) & NUMBER_MASK,
                delay: half(28),
                needless: bytes[30],
            },
        })
    }

    /// The selective acknowledgement and the stream's bytes in `datagram`, unless its length contradicts this.
    #[inline(always)]
    pub fn body<'a>(&self, datagram: &'a [u8]) -> Option<(Option<Sack>, &'a [u8])> {
        let body = datagram.get(..usize::from(self.length).checked_sub(CHECK_LEN)?)?.get(HEADER_LEN..)?;
        if !self.flags.contains(Flags::SACK) {
            return Some((None, body));
        }
        let (sack, rest) = body.split_first_chunk::<SACK_LEN>()?;
        Some((Some(core::array::from_fn(|index| u64::from_be_bytes(field(sack, 8 * index)))), rest))
    }

    /// Writes it, with `sack` if its flags say so, and returns the place for the stream's bytes.
    ///
    /// # Panics
    /// If `datagram` is too short for those and the check.
    #[inline(always)]
    pub fn write<'a>(&self, sack: &Sack, datagram: &'a mut [u8]) -> &'a mut [u8] {
        let Self { channel, flags, number, length, offset, ack } = *self;
        let words = [
            first_word(DATAGRAM),
            channel & NUMBER_MASK,
            u32::from(flags.bits()) << 24 | number & NUMBER_MASK,
            u32::from(length) << 16 | u32::from(ack.grant),
            offset,
            ack.offset,
            u32::from(ack.marks) << 24 | ack.number & NUMBER_MASK,
            u32::from(ack.delay) << 16 | u32::from(ack.needless) << 8,
        ];
        let end = datagram.len() - CHECK_LEN;
        let (head, body) = datagram[..end].split_at_mut(HEADER_LEN);
        head.copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
        if !flags.contains(Flags::SACK) {
            return body;
        }
        let (place, rest) = body.split_at_mut(SACK_LEN);
        place.copy_from_slice(sack.map(u64::to_be_bytes).as_flattened());
        rest
    }
}

/// The CRC-32 of one direction of a channel. It starts from the token that the receiver issued.
#[derive(Clone, Debug)]
pub struct Check(Hasher);

impl Check {
    /// For datagrams to the side that issued `token`.
    pub fn new(token: u64) -> Self {
        Self(Hasher::new_with_initial(token as u32))
    }

    #[inline(always)]
    fn of(&self, covered: &[u8]) -> [u8; CHECK_LEN] {
        let mut hasher = self.0.clone();
        hasher.update(covered);
        hasher.finalize().to_le_bytes()
    }

    /// Fills in the last four bytes of `datagram`.
    ///
    /// # Panics
    /// If it is shorter than that.
    #[inline(always)]
    pub fn seal(&self, datagram: &mut [u8]) {
        let (covered, check) = datagram.split_at_mut(datagram.len() - CHECK_LEN);
        check.copy_from_slice(&self.of(covered));
    }

    /// Whether the last four bytes of `datagram` are right.
    #[inline(always)]
    pub fn passes(&self, datagram: &[u8]) -> bool {
        datagram.split_last_chunk().is_some_and(|(covered, check)| self.of(covered) == *check)
    }
}

bitflags::bitflags! {
    /// What a [`Hello`] is for.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct HelloFlags: u8 {
        /// It answers a hello.
        const ANSWER = 0x40;
        /// The sender has no queue pair connected to the receiver, and so no channel.
        const ABSENT = 0x20;
        /// It went to port 24791 in place of 4791, and so must its answer.
        const ALTERNATE = 0x10;
    }
}

/// Opens a channel, ends it, keeps it alive and measures its path. It is a RoCEv2 packet with an ordinary ICRC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    /// What it is for.
    pub flags: HelloFlags,
    /// Bytes in the packet with its padding: a multiple of 4, from [`HELLO_LEN`].
    pub length: u16,
    /// The secret that the sender issues for this channel.
    pub token: u64,
    /// The receiver's, or 0 if the sender has not learnt it.
    pub echo: u64,
    /// Tells the sending device from an earlier one with its address and port.
    pub device: u64,
    /// The UDP port by which the sending device is known.
    pub port: u16,
    /// In an answer, the length of the hello that it answers.
    pub answered: u16,
    /// What datagrams to the sender must carry as [`Header::channel`].
    pub channel: u32,
    /// As [`Ack::grant`].
    pub grant: u16,
    /// The longest datagram that the sender can receive.
    pub largest: u16,
}

impl Hello {
    /// A UDP socket can check only 16 bits of an ICRC, so the fields have a CRC of their own, up to here.
    const CHECKED_LEN: usize = HELLO_LEN - ICRC_LEN;

    /// Reads the start of a packet, if it is an undamaged hello of this version.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let bytes: &[u8; Self::CHECKED_LEN] = packet.first_chunk()?;
        let half = |at| u16::from_be_bytes(field(bytes, at));
        let long = |at| u64::from_be_bytes(field(bytes, at));
        (bytes[0] == HELLO && bytes[14] == VERSION && Check::new(0).passes(bytes)).then(|| Self {
            flags: HelloFlags::from_bits_truncate(bytes[8]),
            length: half(12),
            token: long(16),
            echo: long(24),
            device: long(32),
            port: half(40),
            answered: half(42),
            channel: u32::from_be_bytes(field(bytes, 44)) & NUMBER_MASK,
            grant: half(48),
            largest: half(50),
        })
    }

    /// Writes all of `packet` but its ICRC.
    ///
    /// # Panics
    /// If it is shorter than [`HELLO_LEN`].
    pub fn write(&self, packet: &mut [u8]) {
        let end = packet.len() - ICRC_LEN;
        packet[..end].fill(0);
        for (at, bytes) in [
            (0, &first_word(HELLO).to_be_bytes()[..]),
            (8, &[self.flags.bits()]),
            (12, &self.length.to_be_bytes()),
            (14, &[VERSION]),
            (16, &self.token.to_be_bytes()),
            (24, &self.echo.to_be_bytes()),
            (32, &self.device.to_be_bytes()),
            (40, &self.port.to_be_bytes()),
            (42, &self.answered.to_be_bytes()),
            (44, &self.channel.to_be_bytes()),
            (48, &self.grant.to_be_bytes()),
            (50, &self.largest.to_be_bytes()),
        ] {
            packet[at..][..bytes.len()].copy_from_slice(bytes);
        }
        Check::new(0).seal(&mut packet[..Self::CHECKED_LEN]);
    }
}

/// One item of the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// RC packets of one message with consecutive PSNs, as one: their headers, and the length of their payload.
    Packets(Headers, usize),
    /// The sender's queue pair with this number takes no requests.
    Closed(u32),
}

impl Frame {
    /// Bytes in the headers of the frame that starts with `opcode`. `None` if no frame does.
    #[inline(always)]
    pub fn headers_len(opcode: u8) -> Option<usize> {
        if opcode == CLOSED { Some(BTH_LEN) } else { Opcode::new(opcode).map(Opcode::headers_len) }
    }

    /// Reads the headers at the start of `head`. `None` if they are cut short or make no sense.
    #[inline(always)]
    pub fn parse(head: &[u8]) -> Option<Self> {
        let bth: &[u8; BTH_LEN] = head.first_chunk()?;
        if bth[0] == CLOSED {
            return Some(Self::Closed(u32::from_be_bytes(field(bth, 4)) & NUMBER_MASK));
        }
        let opcode = Opcode::new(bth[0])?;
        let (mut headers, _) = Headers::parse(head, opcode.headers_len() + ICRC_LEN).ok()?;
        headers.bth.becn = false;
        let length = usize::from(core::mem::replace(&mut headers.bth.pkey, DEFAULT_PKEY));
        let limit = if opcode.has_payload() { MAX_FRAME_PAYLOAD } else { 0 };
        (length <= limit).then_some(Self::Packets(headers, length))
    }

    /// Writes its headers to the start of `head`, and returns their length.
    ///
    /// # Panics
    /// If they do not fit.
    #[inline(always)]
    pub fn write(&self, head: &mut [u8]) -> usize {
        match self {
            Self::Packets(headers, length) => {
                headers.write(head, 0);
                head[2..4].copy_from_slice(&(*length as u16).to_be_bytes());
                headers.bth.opcode.headers_len()
            }
            Self::Closed(qpn) => {
                let words = [u32::from(CLOSED) << 24, qpn & NUMBER_MASK, 0];
                head[..BTH_LEN].copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
                BTH_LEN
            }
        }
    }
}

/// What [`Frame::Packets`] says of its sender, in bits that a BTH reserves.
///
/// No timer runs for a request in a channel, so a queue pair that was connected wrongly has to be found out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(u16);

impl Stamp {
    const QPN_MASK: u32 = 0xfff;

    /// For the queue pair `qpn`, whose path MTU is `mtu`.
    #[inline(always)]
    pub fn new(qpn: u32, mtu: u32) -> Self {
        Self((mtu.trailing_zeros().wrapping_sub(8) % 8 * 0x1000 + (qpn & Self::QPN_MASK)) as u16)
    }

    /// Reads it from a frame's headers.
    ///
    /// # Panics
    /// If `head` is shorter than a BTH.
    #[inline(always)]
    pub fn read(head: &[u8]) -> Self {
        Self(u16::from_be_bytes([head[8] & 0x7f, head[4]]))
    }

    /// Adds it to the headers that [`Frame::write`] has written for `headers`.
    ///
    /// # Panics
    /// If `head` is shorter than a BTH.
    #[inline(always)]
    pub fn write(self, headers: &Headers, head: &mut [u8]) {
        let [high, low] = self.0.to_be_bytes();
        (head[8], head[4]) = (u8::from(headers.bth.ack_request) << 7 | high, low);
    }

    /// Whether the queue pair with this number may have sent the frame.
    #[inline(always)]
    pub fn is_from(self, qpn: u32) -> bool {
        u32::from(self.0) & Self::QPN_MASK == qpn & Self::QPN_MASK
    }

    /// The PSNs that a frame with this much payload takes.
    #[inline(always)]
    pub fn packets_in(self, length: u32) -> u32 {
        (length.saturating_sub(1) >> (8 + (self.0 >> 12))) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{MAX_HEADERS_LEN, Position, Psn, Service};

    #[test]
    fn a_datagram_has_the_bytes_of_the_specification() {
        let ack = Ack { offset: 0x11, number: 0x12, delay: 0x13, grant: 0x14, marks: 0x15, needless: 0x16 };
        let header = Header { channel: 1, flags: Flags::ACK_REQUEST, number: 2, length: 39, offset: 3, ack };
        let mut datagram = [0; 39];
        header.write(&Sack::default(), &mut datagram).copy_from_slice(b"abc");
        let words = [0xc000_ffff, 1, 0x8000_0002, 0x0027_0014, 3, 0x11, 0x1500_0012, 0x0013_1600]
            .map(u32::to_be_bytes);
        assert_eq!(&datagram[..HEADER_LEN], words.as_flattened());
        assert_eq!(Header::parse(&datagram), Some(header));
        assert_eq!(header.body(&datagram), Some((None, &b"abc"[..])));
        assert_eq!(Header { flags: Flags::SACK, ..header }.body(&datagram), None);
    }

    #[test]
    fn the_check_finds_any_two_flipped_bits_and_a_wrong_token() {
        let mut datagram = [7; 64];
        Check::new(5).seal(&mut datagram);
        assert!(Check::new(5).passes(&datagram) && !Check::new(6).passes(&datagram));
        for (first, second) in (0..512).flat_map(|first| (0..first).map(move |second| (first, second))) {
            let mut damaged = datagram;
            [first, second].into_iter().for_each(|bit: usize| damaged[bit / 8] ^= 1 << (bit % 8));
            assert!(!Check::new(5).passes(&damaged));
        }
    }

    #[test]
    fn hellos_and_frames_come_back_as_they_were_written() {
        let (flags, mut packet) = (HelloFlags::ANSWER, [0xee; 80]);
        let hello = Hello { flags, length: 80, token: 1, echo: 2, device: 3, port: 4, ..Hello::default() };
        let hello = Hello { answered: 5, channel: 6, grant: 7, largest: 8, ..hello };
        hello.write(&mut packet);
        assert_eq!(Hello::parse(&packet), Some(hello));
        packet[20] ^= 1;
        assert_eq!(Hello::parse(&packet), None);

        let headers =
            Headers::new(Opcode::write(Service::Reliable, Position::Only, true).unwrap(), 9, Psn::new(1));
        let mut head = [0; MAX_HEADERS_LEN];
        for frame in [Frame::Packets(headers, 1025), Frame::Closed(0xc0_0002)] {
            let length = frame.write(&mut head);
            assert_eq!(
                (Frame::headers_len(head[0]), Frame::parse(&head[..length])),
                (Some(length), Some(frame))
            );
        }
        Frame::Packets(headers, 1025).write(&mut head);
        Stamp::new(0xc0_0aff, 512).write(&headers, &mut head);
        let stamp = Stamp::read(&head);
        assert_eq!(Frame::parse(&head), Some(Frame::Packets(headers, 1025)));
        assert_eq!(
            (stamp.is_from(0xc0_0aff), stamp.is_from(0xc0_0afe), stamp.packets_in(1025)),
            (true, false, 3)
        );
        Frame::Packets(headers, MAX_FRAME_PAYLOAD + 1).write(&mut head);
        assert_eq!(Frame::parse(&head), None);
    }
}
