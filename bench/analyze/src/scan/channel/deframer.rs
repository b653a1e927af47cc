//! Cuts a channel's stream into frames, and finds the next one after a part that the capture lacks.

use adverb::wire::channel::{self, Stamp};
use adverb::wire::{BTH_LEN, MAX_HEADERS_LEN, Psn, Service};

use crate::scan::layers::Bytes;

/// Every adverb queue pair number has these bits set.
const QPN_MARKER: u32 = 0xc0_0000;
/// Queue pairs that a stream remembers, to know their frames again.
const REMEMBERED: usize = 16;
/// Bytes searched at a time, which bounds the work that a crafted datagram causes.
const SEARCH_SPAN: usize = 2048;

/// A frame's headers.
#[derive(Clone, Copy)]
pub struct Frame {
    pub content: channel::Frame,
    pub stamp: Stamp,
}

impl Frame {
    fn parse(head: &[u8]) -> Option<Self> {
        Some(Self { content: channel::Frame::parse(head)?, stamp: Stamp::read(head) })
    }

    /// As [`Self::parse`], with every test that a frame of requests or responses must pass. Random bytes do so
    /// about once in 60,000.
    fn guess(head: &[u8]) -> Option<Self> {
        let frame = (head.get(1)? & 0x7f == 0).then(|| Self::parse(head))??;
        let channel::Frame::Packets(headers, length) = frame.content else { return None };
        let (opcode, is_full) =
            (headers.bth.opcode, length > 0 && length.is_multiple_of(frame.path_mtu() as usize));
        let is_adverb = headers.bth.dest_qp & QPN_MARKER == QPN_MARKER;
        (is_adverb && opcode.service() == Service::Reliable && (opcode.position().ends() || is_full))
            .then_some(frame)
    }

    pub fn path_mtu(self) -> u32 {
        const SEVERAL_PACKETS: u32 = 1 << 20;
        SEVERAL_PACKETS / self.stamp.packets_in(SEVERAL_PACKETS)
    }

    /// Of its headers, and of its payload.
    fn lengths(self) -> (usize, usize) {
        match self.content {
            channel::Frame::Packets(headers, length) => (headers.bth.opcode.headers_len(), length),
            channel::Frame::Closed(_) => (BTH_LEN, 0),
        }
    }

    /// What all frames to one queue pair share, and what changes.
    fn identity(self) -> Option<((u32, Stamp), Psn)> {
        let channel::Frame::Packets(headers, _) = self.content else { return None };
        Some(((headers.bth.dest_qp, self.stamp), headers.bth.psn))
    }
}

/// It takes the stream in pieces of any size, and keeps no payload.
#[derive(Default)]
pub struct Deframer {
    /// Times that it lost its place, so that frames went unseen.
    pub lapses: u32,
    is_lost: bool,
    /// The headers under way.
    head: Vec<u8>,
    /// Payload bytes still to pass over.
    payload_left: usize,
    /// A frame that a search found. It may be payload that only looks like one, until another follows it.
    doubtful: Option<Frame>,
    /// The first frames seen to a few queue pairs, doubtful ones included. The newest is last.
    recent: Vec<((u32, Stamp), Psn)>,
}

impl Deframer {
    /// For a stream that began before the capture.
    pub fn midway() -> Self {
        Self { is_lost: true, ..Self::default() }
    }

    /// Takes the next piece, which is the payload of one datagram or stands for missing ones. `visit` gets each
    /// frame, with the lapses so far.
    pub fn feed(&mut self, mut bytes: Bytes<'_>, mut visit: impl FnMut(Frame, u32)) {
        while bytes.length > 0 {
            let used = if self.payload_left > 0 {
                let used = self.payload_left.min(bytes.length);
                self.payload_left -= used;
                used
            } else if bytes.captured.is_empty() {
                return self.lose_place();
            } else if self.is_lost {
                self.search(bytes)
            } else {
                self.read_headers(bytes.captured, &mut visit)
            };
            bytes = bytes.skip(used).unwrap_or(bytes.take(0));
        }
    }

    fn lose_place(&mut self) {
        self.lapses = self.lapses.saturating_add(u32::from(!self.is_lost));
        (self.is_lost, self.doubtful) = (true, None);
        self.head.clear();
    }

    /// Returns the bytes to pass over.
    fn search(&mut self, bytes: Bytes<'_>) -> usize {
        let span = bytes.captured.len().min(SEARCH_SPAN);
        let guesses = || (0..span).filter_map(|at| Some((at, Frame::guess(&bytes.captured[at..])?)));
        let fills_datagram = |(headers_len, payload_len)| headers_len + payload_len == bytes.length;
        if let Some((at, _)) =
            guesses().find(|&(at, frame)| self.knows(frame) || at == 0 && fills_datagram(frame.lengths()))
        {
            self.is_lost = false;
            return at;
        }
        let Some((at, frame)) = guesses().next() else { return span };
        self.remember(frame);
        let (headers_len, payload_len) = frame.lengths();
        (self.is_lost, self.doubtful, self.payload_left) = (false, Some(frame), payload_len);
        at + headers_len
    }

    /// Payload that is sent again and again would repeat the PSN too.
    fn knows(&self, frame: Frame) -> bool {
        frame.identity().is_some_and(|(name, psn)| {
            self.recent.iter().any(|&(known, first)| known == name && first != psn)
        })
    }

    fn remember(&mut self, frame: Frame) {
        if let Some(identity) =
            frame.identity().filter(|(name, _)| self.recent.iter().all(|(known, _)| known != name))
        {
            self.recent.drain(..(self.recent.len() + 1).saturating_sub(REMEMBERED));
            self.recent.push(identity);
        }
    }

    fn read_headers(&mut self, bytes: &[u8], visit: &mut impl FnMut(Frame, u32)) -> usize {
        let opcode = *self.head.first().unwrap_or(&bytes[0]);
        let needed = channel::Frame::headers_len(opcode).unwrap_or(MAX_HEADERS_LEN);
        let used = (needed - self.head.len()).min(bytes.len());
        self.head.extend_from_slice(&bytes[..used]);
        if self.head.len() < needed {
            return used;
        }
        let parse = if self.doubtful.is_some() { Frame::guess } else { Frame::parse };
        let Some(frame) = parse(&self.head) else {
            self.lose_place();
            return 1;
        };
        self.remember(frame);
        self.doubtful.take().into_iter().chain([frame]).for_each(|frame| visit(frame, self.lapses));
        self.payload_left = frame.lengths().1;
        self.head.clear();
        used
    }
}
