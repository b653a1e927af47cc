//! Reads the stored captures, and writes frames in each form of capture file.

use std::path::{Path, PathBuf};

pub const ETHERNET: u16 = 1;
pub const SECOND: u64 = 1_000_000_000;

#[derive(Clone)]
pub struct Frame {
    pub time_ns: u64,
    pub bytes: Vec<u8>,
}

pub fn stored_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/captures").join(name)
}

pub fn stored(name: &str) -> Vec<Frame> {
    let file = std::fs::read(stored_path(name)).unwrap();
    let (mut records, mut frames) = (&file[24..], Vec::new());
    while let Some((header, rest)) = records.split_first_chunk::<16>() {
        let field = |index: usize| u64::from(u32::from_le_bytes(header.as_chunks().0[index]));
        let bytes;
        (bytes, records) = rest.split_at(field(2) as usize);
        frames.push(Frame { time_ns: field(0) * SECOND + field(1) * 1000, bytes: bytes.to_vec() });
    }
    frames
}

/// Frames that follow each other by a microsecond.
pub fn timed(frames: impl IntoIterator<Item = Vec<u8>>) -> Vec<Frame> {
    (0..).zip(frames).map(|(index, bytes)| Frame { time_ns: SECOND + index * 1000, bytes }).collect()
}

pub fn pcap(frames: &[Frame]) -> Vec<u8> {
    PLAIN.pcap(frames)
}

#[derive(Clone, Copy, Debug)]
pub struct Form {
    pub big_endian: bool,
    pub nanoseconds: bool,
    pub link_type: u16,
    pub snap_length: usize,
}

pub const PLAIN: Form =
    Form { big_endian: false, nanoseconds: false, link_type: ETHERNET, snap_length: 1 << 18 };

impl Form {
    fn words(self, words: &[u32]) -> Vec<u8> {
        words
            .iter()
            .flat_map(|word| if self.big_endian { word.to_be_bytes() } else { word.to_le_bytes() })
            .collect()
    }

    /// Two 16-bit fields as one word.
    fn halves(self, first: u32, second: u32) -> u32 {
        if self.big_endian { first << 16 | second } else { second << 16 | first }
    }

    fn tick_ns(self) -> u64 {
        if self.nanoseconds { 1 } else { 1000 }
    }

    fn captured(self, frame: &Frame) -> &[u8] {
        &frame.bytes[..frame.bytes.len().min(self.snap_length)]
    }

    pub fn pcap(self, frames: &[Frame]) -> Vec<u8> {
        let magic = if self.nanoseconds { 0xa1b2_3c4d } else { 0xa1b2_c3d4 };
        let mut file =
            self.words(&[magic, self.halves(2, 4), 0, 0, self.snap_length as u32, self.link_type.into()]);
        for frame in frames {
            let (seconds, ticks) = (frame.time_ns / SECOND, frame.time_ns % SECOND / self.tick_ns());
            let captured = self.captured(frame);
            file.extend(self.words(&[
                seconds as u32,
                ticks as u32,
                captured.len() as u32,
                frame.bytes.len() as u32,
            ]));
            file.extend(captured);
        }
        file
    }

    pub fn pcapng(self, frames: &[Frame]) -> Vec<u8> {
        let block = |kind, mut body: Vec<u8>| {
            body.resize(body.len().next_multiple_of(4), 0);
            let length = body.len() as u32 + 12;
            [self.words(&[kind, length]), body, self.words(&[length])].concat()
        };
        let mut file = block(0x0a0d_0d0a, self.words(&[0x1a2b_3c4d, self.halves(1, 0), !0, !0]));
        let interface =
            self.words(&[self.halves(self.link_type.into(), 0), self.snap_length as u32, self.halves(9, 1)]);
        file.extend(block(
            1,
            [interface, vec![if self.nanoseconds { 9 } else { 6 }, 0, 0, 0, 0, 0, 0, 0]].concat(),
        ));
        for frame in frames {
            let (ticks, captured) = (frame.time_ns / self.tick_ns(), self.captured(frame));
            let fields =
                [0, (ticks >> 32) as u32, ticks as u32, captured.len() as u32, frame.bytes.len() as u32];
            file.extend(block(6, [&self.words(&fields), captured].concat()));
        }
        file
    }
}
