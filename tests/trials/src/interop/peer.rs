//! One end of a trial: a buffer and one queue pair at a time, on any RDMA stack.
//!
//! tests/interop/peer.c takes these commands as lines of decimal numbers:
//!
//! | command | answer |
//! |---|---|
//! | `open GID` | buffer address, rkey, an rkey without remote rights |
//! | `create TYPE` | QPN, PSN, both halves of the GID |
//! | `connect QPN PSN GID GID MTU RNR_RETRY` | an empty line |
//! | `put OFFSET LENGTH`, then the bytes | none |
//! | `get OFFSET LENGTH` | the bytes, then an empty line |
//! | `recv ID OFFSET LENGTH` | none |
//! | `send ID OFFSET LENGTH OPCODE IMMEDIATE ADDRESS RKEY OPERAND COMPARE` | none |
//! | `poll MILLISECONDS` | an empty line, or ID, status, opcode, length, flags, immediate, source QPN |

use std::ops::Range;

use adverb::{Completion, Endpoint, QpType, SendRequest};
use anyhow::{Context, Result};

/// As in peer.c.
pub const BUFFER_BYTES: usize = 8 << 20;
pub const DEPTH: u32 = 256;
pub const READ_DEPTH: u8 = 4;
pub const QKEY: u32 = 0x1111_1111;

/// Long enough for an emulated guest on a busy machine.
const PATIENCE_MS: u64 = 60_000;

/// How the other end names a peer's buffer.
#[derive(Clone, Copy)]
pub struct Keys {
    pub address: u64,
    pub rkey: u32,
    /// Covers the first page, with no remote right.
    pub private_rkey: u32,
}

pub trait Peer {
    fn keys(&self) -> Keys;
    /// Replaces the queue pair and its completion queue.
    fn create(&mut self, qp_type: QpType) -> Result<Endpoint>;
    fn connect(&mut self, peer: &Endpoint, rnr_retry: u8) -> Result<()>;
    fn put(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;
    fn get(&mut self, range: Range<usize>) -> Result<Vec<u8>>;
    fn receive(&mut self, id: u64, range: Range<usize>) -> Result<()>;
    /// Posts a signalled request on `range`.
    fn send(&mut self, request: &SendRequest, range: Range<usize>) -> Result<()>;
    fn poll(&mut self, milliseconds: u64) -> Result<Option<Completion>>;

    /// Returns once all earlier commands have been carried out.
    fn settle(&mut self) -> Result<()> {
        self.get(0..0).map(drop)
    }

    fn wait(&mut self) -> Result<Completion> {
        self.poll(PATIENCE_MS)?.context("a completion never came")
    }
}

/// Two peers in their roles.
pub struct Pair<'a> {
    pub requester: &'a mut dyn Peer,
    pub responder: &'a mut dyn Peer,
    pub mtu: u32,
}

impl Pair<'_> {
    /// Connects fresh queue pairs, and returns the requester's and the responder's endpoints.
    pub fn connect(&mut self, qp_type: QpType, rnr_retry: u8) -> Result<[Endpoint; 2]> {
        let ends = [self.requester.create(qp_type)?, self.responder.create(qp_type)?];
        let ends = ends.map(|end| Endpoint { mtu: self.mtu, ..end });
        self.requester.connect(&ends[1], rnr_retry)?;
        self.responder.connect(&ends[0], rnr_retry)?;
        Ok(ends)
    }
}
