//! How `adverb top` looks into running processes.
//!
//! Each software device keeps a pipe and a memfd. A byte in the pipe makes its progress thread write a report, as
//! JSON, into the memfd. Both are reached through `/proc/PID/fd`, so the kernel lets in only the process's own user,
//! namespaces are no obstacle, and nothing is left behind. The data path has no part in it.

mod client;
mod report;
mod server;

pub use client::{Found, find};
pub(crate) use report::Report;
pub(crate) use server::Server;

/// The memfd's name is this, the pipe's inode or 0, a colon and the device's name.
const PREFIX: &str = "adverb-status:";

/// Comes before each report, so that a reader can tell a whole, new one.
#[derive(Clone, Copy, Default)]
struct Heading {
    serial: u32,
    length: u32,
    crc: u32,
}

impl Heading {
    const LEN: usize = 12;

    fn to_bytes(self) -> Vec<u8> {
        [self.serial, self.length, self.crc].map(u32::to_le_bytes).concat()
    }

    fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        let [serial, length, crc] = [0, 1, 2].map(|index| u32::from_le_bytes(bytes.as_chunks().0[index]));
        Self { serial, length, crc }
    }
}
