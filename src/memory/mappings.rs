//! What the kernel says of this process's address space. Asking touches no page.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

use rustix::io::Errno;
use rustix::ioctl::{Updater, ioctl, opcode};
use rustix::mm::{MsyncFlags, msync};

use crate::error::{Error, Result};

/// One line of /proc/self/maps.
#[derive(Debug, PartialEq, Eq)]
struct Mapping {
    range: Range<usize>,
    readable: bool,
    writable: bool,
}

/// The mappings that hold `range`. Fails if it has a hole, or a part that cannot be read or, if asked, written.
///
/// Without /proc only holes are found, and the pages of `range` count as one mapping.
pub fn holding(range: Range<usize>, writing: bool) -> Result<Vec<Range<usize>>> {
    let refusal = |at: usize, fault: &str| {
        let (length, start) = (range.len(), range.start);
        Error::new(libc::EFAULT, format!("cannot register {length} bytes at {start:#x}: {at:#x} is {fault}"))
    };
    let Ok(found) = list(&range) else {
        let pages = round_out(&range, rustix::param::page_size());
        // SAFETY: with this flag the call does nothing but look for holes.
        return match unsafe { msync(pages.start as _, pages.len(), MsyncFlags::ASYNC) } {
            Err(Errno::NOMEM) => Err(refusal(range.start, "the start of a range that is not all mapped")),
            _ => Ok(vec![pages]),
        };
    };
    let mut at = range.start;
    for mapping in &found {
        match mapping {
            _ if mapping.range.start > at => break,
            Mapping { readable: false, writable: false, .. } => {
                return Err(refusal(at, "mapped with PROT_NONE"));
            }
            Mapping { writable: false, .. } if writing => {
                return Err(refusal(at, "read-only").cure("ask for no right that writes"));
            }
            _ => at = mapping.range.end,
        }
    }
    if at < range.end {
        return Err(refusal(at, "not mapped"));
    }
    Ok(found.into_iter().map(|mapping| mapping.range).collect())
}

/// `range`, widened to multiples of `unit`.
pub fn round_out(range: &Range<usize>, unit: usize) -> Range<usize> {
    range.start / unit * unit..range.end.checked_next_multiple_of(unit).unwrap_or(usize::MAX)
}

/// The mappings that overlap `range`, in order.
fn list(range: &Range<usize>) -> io::Result<Vec<Mapping>> {
    // /proc/self shows no mappings once the main thread has exited.
    let maps = File::open("/proc/thread-self/maps")?;
    query(&maps, range).or_else(|_| parse(BufReader::new(maps), range))
}

/// Asks with `PROCMAP_QUERY` of Linux 6.11, whose time does not grow with the number of mappings.
fn query(maps: &File, range: &Range<usize>) -> io::Result<Vec<Mapping>> {
    /// `struct procmap_query` of linux/fs.h.
    #[derive(Default)]
    #[repr(C)]
    struct Query {
        size: u64,
        query_flags: u64,
        address: u64,
        start: u64,
        end: u64,
        flags: u64,
        unused: [u64; 7],
    }
    const READABLE: u64 = 1;
    const WRITABLE: u64 = 2;

    let (mut found, mut at) = (Vec::new(), range.start);
    while at < range.end {
        let mut query = Query { size: size_of::<Query>() as u64, address: at as u64, ..Query::default() };
        // SAFETY: the request reads and writes one such struct, which names no further buffer.
        match unsafe { ioctl(maps, Updater::<{ opcode::read_write::<Query>(b'f', 17) }, _>::new(&mut query)) }
        {
            Err(Errno::NOENT) => break,
            outcome => outcome?,
        }
        at = query.end as usize;
        let (readable, writable) = (query.flags & READABLE != 0, query.flags & WRITABLE != 0);
        found.push(Mapping { range: query.start as usize..at, readable, writable });
    }
    Ok(found)
}

fn parse(maps: impl BufRead, range: &Range<usize>) -> io::Result<Vec<Mapping>> {
    let mapping_of = |line: &str| {
        let (start, rest) = line.split_once('-')?;
        let (end, rights) = rest.split_once(' ')?;
        let [start, end] = [start, end].map(|text| usize::from_str_radix(text, 16).ok());
        let (readable, writable) = (rights.starts_with('r'), rights.get(1..2) == Some("w"));
        Some(Mapping { range: start?..end?, readable, writable })
    };
    let mut found = Vec::new();
    // A file's name need not be UTF-8.
    for line in maps.split(b'\n') {
        let mapping = mapping_of(&String::from_utf8_lossy(&line?)).ok_or(io::ErrorKind::InvalidData)?;
        if mapping.range.start >= range.end {
            break;
        }
        found.extend(Some(mapping).filter(|mapping| mapping.range.end > range.start));
    }
    Ok(found)
}

#[test]
fn the_text_of_older_kernels_gives_the_mappings_that_overlap() {
    let text = b"1000-2000 rw-p 0 00:00 0\n2000-3000 r--p 0 fe:00 7 /a-b \xff\n5000-6000 ---p 0 00:00 0\n6000-7000 rw-p\n";
    let mapping = |range, readable, writable| Mapping { range, readable, writable };
    assert_eq!(
        parse(&text[..], &(0x2000..0x6000)).unwrap(),
        [mapping(0x2000..0x3000, true, false), mapping(0x5000..0x6000, false, false)]
    );
    assert_eq!(parse(&text[..], &(0x1fff..0x2000)).unwrap(), [mapping(0x1000..0x2000, true, true)]);
}
