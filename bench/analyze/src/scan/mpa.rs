//! One direction of an iWARP connection: MPA framing (RFC 5044), and the DDP and RDMAP headers in it
//! (RFC 5041, RFC 5040, RFC 7306).
//!
//! It takes the TCP stream in pieces of any size and keeps no payload.

use super::layers::Bytes;
use super::tally::{Check, Tally};

const REQUEST_KEY: &[u8; 16] = b"MPA ID Req Frame";
const REPLY_KEY: &[u8; 16] = b"MPA ID Rep Frame";
const GREETING_LEN: usize = 20;
const MARKER_INTERVAL: u64 = 512;
const MARKER_LEN: u64 = 4;
const CRC_LEN: usize = 4;
/// The length field, and DDP's and RDMAP's control bytes.
const CONTROL_LEN: usize = 4;
/// Where the body of an untagged frame starts.
const UNTAGGED_BODY: usize = 20;
/// Enough for the size in a READ request.
const HEAD_LEN: usize = UNTAGGED_BODY + 16;

/// An MPA request or reply.
#[derive(Clone, Copy)]
pub struct Greeting {
    pub is_reply: bool,
    pub wants_markers: bool,
    pub wants_crc: bool,
    pub rejects: bool,
}

/// What the two greetings settled for one direction.
#[derive(Clone, Copy, Default)]
pub struct Framing {
    pub markers: bool,
    pub crc: bool,
}

/// Whether a segment could be the start of a greeting.
pub fn starts_greeting(bytes: &[u8]) -> bool {
    let start = &bytes[..bytes.len().min(REQUEST_KEY.len())];
    !start.is_empty() && (REQUEST_KEY.starts_with(start) || REPLY_KEY.starts_with(start))
}

/// Whether a segment starts with a whole frame that has a right CRC, which is proof enough without a greeting.
pub fn starts_checked_frame(bytes: &[u8]) -> bool {
    let frame = Control::parse(bytes).and_then(|control| bytes.get(..control.frame_len()));
    (frame.and_then(<[u8]>::split_last_chunk))
        .is_some_and(|(covered, crc)| crc32c::crc32c(covered) == u32::from_le_bytes(*crc))
}

/// The first four bytes of a frame.
#[derive(Clone, Copy)]
struct Control {
    /// Of DDP's header and payload.
    length: usize,
    payload_len: usize,
    ends_message: bool,
    opcode: u8,
}

impl Control {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let &[high, low, ddp, rdmap] = bytes.first_chunk()?;
        let (length, tagged, opcode) =
            (u16::from_be_bytes([high, low]).into(), ddp & 0x80 != 0, rdmap & 0x0f);
        // Both versions are 1, or 0 from before the standard; only WRITEs and READ responses are tagged.
        let sound = ddp & 0x3e == 0 && rdmap & 0xb0 == 0 && opcode <= 11 && tagged == matches!(opcode, 0 | 2);
        let payload_len = usize::checked_sub(length, if tagged { 14 } else { 18 }).filter(|_| sound)?;
        Some(Self { length, payload_len, ends_message: ddp & 0x40 != 0, opcode })
    }

    fn frame_len(self) -> usize {
        (2 + self.length).next_multiple_of(4) + CRC_LEN
    }

    fn name(self) -> &'static str {
        match self.opcode {
            0 => "write",
            1 => "read",
            2 => "read_response",
            3 | 5 => "send",
            4 | 6 => "send_with_invalidate",
            7 => "terminate",
            8 | 9 => "immediate",
            10 => "atomic",
            _ => "atomic_response",
        }
    }
}

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    Greeting,
    PrivateData(usize),
    Frames,
    /// The place of the next frame is unknown.
    Lost,
}

#[derive(Default)]
pub struct Deframer {
    pub greeting: Option<Greeting>,
    pub messages: u64,
    pub terminated: Option<&'static str>,
    phase: Phase,
    /// Bytes since the private data, markers included.
    offset: u64,
    frame: Frame,
    /// Payload so far of the tagged and the untagged message under way.
    message_len: [u64; 2],
}

/// The frame under way.
#[derive(Default)]
struct Frame {
    head: Vec<u8>,
    control: Option<Control>,
    /// Bytes so far, without markers.
    position: usize,
    crc: u32,
    stated_crc: [u8; CRC_LEN],
    /// The capture lacks some of it.
    incomplete: bool,
}

impl Deframer {
    /// For a connection whose greetings came before the capture.
    pub fn midway() -> Self {
        Self { phase: Phase::Lost, ..Self::default() }
    }

    /// Takes the next piece of the stream, which starts a TCP segment or stands for missing ones.
    pub fn feed(&mut self, mut bytes: Bytes<'_>, framing: Framing, tally: &mut Tally) {
        // Senders align frames with segments when they can, which is the way back after a hole.
        if matches!(self.phase, Phase::Lost) && Control::parse(bytes.captured).is_some() {
            let sure = !framing.crc || framing.markers || bytes.whole().is_none();
            if sure || starts_checked_frame(bytes.captured) {
                self.phase = Phase::Frames;
            }
        }
        while bytes.length > 0 {
            // Captured and missing bytes never share a step.
            let piece = if bytes.captured.is_empty() { bytes } else { bytes.take(bytes.captured.len()) };
            let used = match self.phase {
                Phase::Greeting => self.read_greeting(piece),
                Phase::PrivateData(left) => {
                    let used = left.min(piece.length);
                    self.phase = if used == left { Phase::Frames } else { Phase::PrivateData(left - used) };
                    used
                }
                Phase::Frames => self.read_frames(piece, framing, tally),
                Phase::Lost => {
                    self.offset += piece.length as u64;
                    piece.length
                }
            };
            let Some(rest) = bytes.skip(used) else { return };
            bytes = rest;
        }
    }

    fn lose_track(&mut self) {
        (self.phase, self.frame) = (Phase::Lost, Frame::default());
    }

    fn read_greeting(&mut self, piece: Bytes<'_>) -> usize {
        let head = &mut self.frame.head;
        let piece = piece.take(GREETING_LEN - head.len());
        head.extend_from_slice(piece.captured);
        if piece.whole().is_none() || !starts_greeting(head) {
            self.lose_track();
        } else if let [.., flags, _revision, high, low] = head[..]
            && head.len() == GREETING_LEN
        {
            self.greeting = Some(Greeting {
                is_reply: head.starts_with(REPLY_KEY),
                wants_markers: flags & 0x80 != 0,
                wants_crc: flags & 0x40 != 0,
                rejects: flags & 0x20 != 0,
            });
            self.phase = Phase::PrivateData(u16::from_be_bytes([high, low]).into());
            head.clear();
        }
        piece.length
    }

    /// Reads up to the next boundary of a marker or of a part of the frame, and returns how far that was.
    fn read_frames(&mut self, mut piece: Bytes<'_>, framing: Framing, tally: &mut Tally) -> usize {
        let since_marker = self.offset % MARKER_INTERVAL;
        let in_marker = framing.markers && since_marker < MARKER_LEN;
        if framing.markers {
            piece =
                piece.take((if in_marker { MARKER_LEN } else { MARKER_INTERVAL } - since_marker) as usize);
        }
        let frame = &mut self.frame;
        let crc_start = frame.control.map(|control| control.frame_len() - CRC_LEN);
        let in_crc = crc_start.and_then(|start| frame.position.checked_sub(start)).filter(|_| !in_marker);
        if !in_marker {
            let boundary = crc_start.map_or(CONTROL_LEN, |start| start + in_crc.map_or(0, |_| CRC_LEN));
            piece = piece.take(boundary - frame.position);
            if frame.head.len() == frame.position {
                frame.head.extend_from_slice(piece.take(HEAD_LEN - frame.position).captured);
            }
            frame.position += piece.length;
        }
        frame.incomplete |= piece.whole().is_none();
        match in_crc {
            Some(at) => frame.stated_crc[at..][..piece.captured.len()].copy_from_slice(piece.captured),
            None if framing.crc => frame.crc = crc32c::crc32c_append(frame.crc, piece.captured),
            None => {}
        }
        self.offset += piece.length as u64;

        match frame.control {
            Some(control) if frame.position == control.frame_len() => self.end_frame(control, framing, tally),
            None if frame.position == CONTROL_LEN => {
                frame.control = Control::parse(&frame.head);
                if frame.control.is_none() {
                    self.lose_track();
                }
            }
            _ => {}
        }
        piece.length
    }

    fn end_frame(&mut self, control: Control, framing: Framing, tally: &mut Tally) {
        let frame = std::mem::take(&mut self.frame);
        let is_right = frame.crc == u32::from_le_bytes(frame.stated_crc);
        tally.counts.add_packet(if frame.incomplete || !framing.crc {
            Check::NotMade
        } else {
            Check::of(is_right)
        });
        let body = frame.head.get(UNTAGGED_BODY..).unwrap_or_default();
        let so_far = &mut self.message_len[usize::from(matches!(control.opcode, 0 | 2))];
        if matches!(control.opcode, 0 | 2..=6) {
            *so_far += control.payload_len as u64;
            tally.payload_bytes += control.payload_len as u64;
        }
        if !control.ends_message {
            return;
        }
        self.messages += 1;
        tally.add_operation(control.name());
        match (control.opcode, std::mem::take(so_far), body) {
            (0 | 3..=6, size, _) => tally.sizes.add(size),
            (1, _, &[.., a, b, c, d]) if frame.head.len() == HEAD_LEN => {
                tally.sizes.add(u32::from_be_bytes([a, b, c, d]).into());
            }
            (7, _, body) => self.terminated = Some(termination_cause(body)),
            _ => {}
        }
    }
}

/// From the layer, error type and code that start a Terminate message (RFC 5040, section 4.8).
fn termination_cause(body: &[u8]) -> &'static str {
    match body {
        [0x01 | 0x11, ..] => "a key, address or access right was wrong",
        [0x12, 0x02, ..] => "the receiver ran out of buffers",
        [0x12, 0x05, ..] => "a message was longer than its receive buffer",
        [0x02 | 0x12, ..] => "a request was invalid",
        [0x20, 0x02, ..] => "a CRC was wrong",
        [0x20, ..] => "MPA framing or negotiation failed",
        [0x00 | 0x10, ..] => "it failed for a reason of its own",
        _ => "the capture does not show why",
    }
}
