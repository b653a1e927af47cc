//! The reader of a ring in shared memory, whose writer can change any byte at any time.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use adverb::link::ring::{Kind, Reader, Writer};
use adverb::wire::channel::Frame;

use super::choices::Choices;

const SIZE: usize = 16 * 1024;

/// Writes, scribbles and reads in any order. Returns how many records were read before and after a scribble.
pub fn run(bytes: &[u8]) -> [usize; 2] {
    let mut choices = Choices(bytes);
    let origin = choices.pick(&[7, 1 << 40, u64::MAX - 20_000]);
    let (mut writer, file, shape) = Writer::create(SIZE, origin, false).unwrap();
    let mut reader = Reader::open(file.as_fd(), shape, false).unwrap();
    let (file, mut unread, mut is_spoilt, mut read) = (File::from(file), VecDeque::new(), false, [0; 2]);
    while choices.remain() {
        match choices.below(16) {
            0..8 => {
                let record = vec![choices.byte(); 12 + choices.byte() as usize * choices.pick(&[0, 1, 16])];
                let fill = |room: &mut [u8]| room[..record.len()].copy_from_slice(&record);
                let (kind, is_written) = match choices.pick(&[Kind::Frame, Kind::Packet(2)]) {
                    Kind::Frame => (Kind::Frame, writer.push_frame(record.len(), |size| size, fill)),
                    Kind::Packet(class) => {
                        (Kind::Packet(class), writer.push_packet(class, record.len() + 4, fill))
                    }
                };
                unread.extend(is_written.then_some((kind, record)));
            }
            8 => {
                // A line begins with a stamp and a length.
                let at = choices.word() as usize % SIZE / 64 * 64 + choices.pick(&[0, 8, 8, 12, 48]);
                let (any, stamp) = (choices.word().into(), origin.wrapping_add(at as u64).wrapping_sub(256));
                let word = choices.pick(&[0, 49, any, (any % SIZE as u64) | (1 << 40), u64::MAX, stamp]);
                file.write_all_at(&word.to_ne_bytes(), at as u64).unwrap();
                is_spoilt = true;
            }
            9 => assert!(writer.audit().is_ok() & reader.audit().is_ok() || is_spoilt),
            _ => {
                writer.publish();
                let outcome = reader.drain(choices.pick(&[1, 4096, 1 << 20]), |kind, span| {
                    assert!(span.len() < SIZE);
                    let mut record = vec![0; span.len()];
                    span.copy_to(&mut record);
                    let _ = Frame::parse(&record);
                    record.truncate(span.len() - if kind == Kind::Frame { 0 } else { 4 });
                    assert!(is_spoilt || unread.pop_front() == Some((kind, record)), "a record changed");
                    read[usize::from(is_spoilt)] += 1;
                });
                assert!(outcome.is_ok() || is_spoilt);
            }
        }
    }
    read
}
