//! Finds kernel functions in the kernel's description of itself. Documentation/bpf/btf.rst has the format.

#![forbid(unsafe_code)]

use std::io;

const FUNCTION: u32 = 12;

/// The ID by which a program calls the function `name`.
pub fn find_function(name: &str) -> io::Result<u32> {
    let btf = std::fs::read("/sys/kernel/btf/vmlinux")?;
    find(&btf, name).ok_or_else(|| io::Error::other(format!("it lacks {name}")))
}

/// It only steps over the 100,000 or so other types, since every open of a socket waits for this.
fn find(btf: &[u8], name: &str) -> Option<u32> {
    let word = |at: usize| Some(u32::from_ne_bytes(*btf.get(at..)?.first_chunk()?) as usize);
    let (types, strings) = (word(4)? + word(8)?, word(4)? + word(16)?);
    let (end, terminated) = (types + word(12)?, [name.as_bytes(), &[0]].concat());
    let (mut at, mut id) = (types, 1);
    while at < end {
        let info = word(at + 4)?;
        let (kind, members) = ((info >> 24 & 0x1f) as u32, info & 0xffff);
        if kind == FUNCTION && btf.get(strings + word(at)?..)?.starts_with(&terminated) {
            return Some(id);
        }
        let trailer = match kind {
            // Integers, variables and declaration tags.
            1 | 14 | 17 => 4,
            // Arrays.
            3 => 12,
            // Structs, unions, data sections and wide enums.
            4 | 5 | 15 | 19 => 12 * members,
            // Enums and prototypes.
            6 | 13 => 8 * members,
            2 | 7..=12 | 16 | 18 => 0,
            _ => return None,
        };
        (at, id) = (at + 12 + trailer, id + 1);
    }
    None
}
