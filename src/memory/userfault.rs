//! A userfaultfd, used only to hear of unmappings. No page is ever protected, so no fault comes to it.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::fork::CloseOnFork;

// From linux/userfaultfd.h. Each request's struct is an array of words here.
const API: u64 = 0xaa;
const REGISTER: Opcode = opcode::read_write::<[u64; 4]>(API as u8, 0);
const UNREGISTER: Opcode = opcode::read::<[u64; 2]>(API as u8, 1);
const WRITE_PROTECT: Opcode = opcode::read_write::<[u64; 3]>(API as u8, 6);
const HANDSHAKE: Opcode = opcode::read_write::<[u64; 3]>(API as u8, 0x3f);
/// It needs no privilege. Linux 5.11.
const USER_MODE_ONLY: u32 = 1;
const FEATURE_EVENT_UNMAP: u64 = 1 << 6;
/// Any mapping can be registered, a file's too. Linux 6.7.
const FEATURE_WP_ASYNC: u64 = 1 << 15;
const MODE_WP: u64 = 2;

pub struct Userfault(CloseOnFork<OwnedFd>);

impl Userfault {
    pub fn open() -> Result<Self> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
        // SAFETY: no page is protected through it, so no access to memory changes.
        let fd = unsafe {
            userfaultfd(flags | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY))
                .or_else(|_| userfaultfd(flags))
        }?;
        let this = Self(CloseOnFork::new(fd));
        this.request::<HANDSHAKE, 3>([API, FEATURE_EVENT_UNMAP | FEATURE_WP_ASYNC, 0])
            .or_else(|_| this.request::<HANDSHAKE, 3>([API, FEATURE_EVENT_UNMAP, 0]))?;
        Ok(this)
    }

    /// From now on a call that unmaps some of `pages` does not return before `take_unmapping` has told of it.
    pub fn watch(&self, pages: &Range<usize>) -> Result<()> {
        self.request::<REGISTER, 4>([pages.start as u64, pages.len() as u64, MODE_WP, 0])
    }

    pub fn unwatch(&self, pages: &Range<usize>) -> Result<()> {
        self.request::<UNREGISTER, 2>([pages.start as u64, pages.len() as u64])
    }

    /// Whether a call that has unmapped watched pages has yet to return. The kernel says so before it refuses a range.
    pub fn is_unmapping(&self) -> bool {
        self.request::<WRITE_PROTECT, 3>([0; 3]) == Err(Errno::AGAIN)
    }

    /// The range of the oldest unmapping, which may reach beyond what is watched.
    pub fn take_unmapping(&self) -> Option<Range<usize>> {
        let mut message = [[0; 8]; 4];
        rustix::io::read(self, message.as_flattened_mut()).ok()?;
        let [_, start, end, _] = message.map(|word| u64::from_ne_bytes(word) as usize);
        Some(start..end)
    }

    fn request<const OPCODE: Opcode, const WORDS: usize>(&self, mut words: [u64; WORDS]) -> Result<()> {
        // SAFETY: each of the requests above takes a struct of that many words, and follows no pointer in it.
        unsafe { ioctl(self, Updater::<OPCODE, _>::new(&mut words)) }
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
