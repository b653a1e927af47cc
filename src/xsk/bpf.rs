//! The few `bpf` system calls that an XDP program with a socket map needs.
//!
//! Each struct is the start of one member of `union bpf_attr`, without padding. The kernel takes the rest as zero.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::fork::CloseOnFork;

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const LINK_DETACH: u32 = 34;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;
const XDP_HAS_FRAGS: u32 = 1 << 5;
const XDP_DEV_BOUND_ONLY: u32 = 1 << 6;
/// The kernel offers its metadata functions only to programs whose licence it knows to be GPL-compatible.
const LICENCE: &CStr = c"Dual MIT/GPL";

/// `XDP_FLAGS_SKB_MODE`.
pub const GENERIC: u32 = 1 << 1;
/// `XDP_FLAGS_DRV_MODE`.
pub const NATIVE: u32 = 1 << 2;

/// `struct bpf_insn`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Instruction {
    pub code: u8,
    pub registers: u8,
    pub offset: i16,
    pub immediate: i32,
}

/// # Safety
/// `attributes` must be what `command` takes, and every address in it must be valid for that use.
unsafe fn call<T>(command: u32, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the contents, and the size is the struct's own.
    match unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// # Safety
/// As for `call`, with a command that returns a new descriptor.
unsafe fn create<T>(command: u32, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the call, and nobody else has the descriptor.
    unsafe { call(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn address<T: ?Sized>(value: *const T) -> u64 {
    value.cast::<u8>().expose_provenance() as u64
}

fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd() as u32
}

/// A map from queue numbers to AF_XDP sockets.
pub fn create_socket_map(queues: u32) -> io::Result<OwnedFd> {
    let (key_size, value_size) = (4, 4);
    // SAFETY: these are the command's first four words, and none is an address.
    unsafe { create(MAP_CREATE, &mut [MAP_TYPE_XSKMAP, key_size, value_size, queues]) }
}

pub fn insert_socket(map: BorrowedFd<'_>, queue: u32, socket: BorrowedFd<'_>) -> io::Result<()> {
    #[repr(C)]
    struct Update {
        map: u32,
        unused: u32,
        key: u64,
        value: u64,
    }
    let socket = number(socket);
    let mut update = Update { map: number(map), unused: 0, key: address(&queue), value: address(&socket) };
    // SAFETY: key and value are live words, as the map's sizes say.
    unsafe { call(MAP_UPDATE_ELEM, &mut update) }.map(drop)
}

/// Loads an XDP program. It takes multi-buffer frames where the kernel knows of them. One that is bound to the
/// interface with index `device` may call its driver's metadata functions.
pub fn load(program: &[Instruction], device: Option<u32>) -> io::Result<OwnedFd> {
    #[derive(Default)]
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        instructions: u64,
        licence: u64,
        log: [u64; 2],
        kernel_version: u32,
        flags: u32,
        name: [u8; 16],
        device: u32,
        attach_type: u32,
    }
    let with = |flags: u32| {
        let mut load = Load {
            kind: PROG_TYPE_XDP,
            count: program.len() as u32,
            instructions: address(program),
            licence: address(LICENCE),
            flags: flags | device.map_or(0, |_| XDP_DEV_BOUND_ONLY),
            name: *b"adverb_xsk\0\0\0\0\0\0",
            device: device.unwrap_or(0),
            attach_type: ATTACH_TYPE_XDP,
            ..Load::default()
        };
        // SAFETY: the instructions and the licence outlive the call, which only reads them.
        unsafe { create(PROG_LOAD, &mut load) }
    };
    match with(XDP_HAS_FRAGS) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => with(0),
        outcome => outcome,
    }
}

/// An attached program. The kernel detaches it if the process dies, and never lets it replace another.
pub struct Link(CloseOnFork<OwnedFd>);

impl Link {
    /// `mode` is [`NATIVE`] or [`GENERIC`].
    pub fn attach(program: BorrowedFd<'_>, interface: u32, mode: u32) -> io::Result<Self> {
        // SAFETY: these are the command's first four words, and none is an address.
        unsafe { create(LINK_CREATE, &mut [number(program), interface, ATTACH_TYPE_XDP, mode]) }
            .map(CloseOnFork::new)
            .map(Self)
    }
}

impl Drop for Link {
    /// Closing would not be enough while a child, between `vfork` and `exec`, has the descriptor too.
    fn drop(&mut self) {
        // SAFETY: the command takes one word, the descriptor.
        let _ = unsafe { call(LINK_DETACH, &mut self.0.as_raw_fd()) };
    }
}

/// Runs a program on one frame, as if on queue 0, and gives its verdict.
#[cfg(test)]
pub fn test_run(program: BorrowedFd<'_>, frame: &[u8]) -> io::Result<u32> {
    const PROG_TEST_RUN: u32 = 10;
    #[repr(C)]
    struct Run {
        program: u32,
        verdict: u32,
        sizes: [u32; 2],
        data: [u64; 2],
        repeat_and_duration: [u32; 2],
    }
    let (sizes, data) = ([frame.len() as u32, 0], [address(frame), 0]);
    let mut run = Run { program: number(program), verdict: 0, sizes, data, repeat_and_duration: [0; 2] };
    // SAFETY: the frame is readable for its length, and the struct has room for all that the kernel writes back.
    unsafe { call(PROG_TEST_RUN, &mut run) }.map(|_| run.verdict)
}
