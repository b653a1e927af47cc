//! Send requests that own their lists.

use adverb::raw::AddressHandle;
use adverb::{Endpoint, Op, SendFlags, SendRequest, Sge};

use crate::buffer::Buffer;

/// A send request, signalled unless it is told otherwise.
#[derive(Clone)]
pub struct Work {
    pub request: SendRequest,
    sges: Vec<Sge>,
}

impl Work {
    pub fn list(op: Op, sges: &[Sge]) -> Self {
        Self { request: SendRequest::new(0, op, &[]), sges: sges.into() }.with(SendFlags::SIGNALED)
    }

    pub fn new(op: Op, sge: Sge) -> Self {
        Self::list(op, &[sge])
    }

    pub fn send(sge: Sge) -> Self {
        Self::new(Op::SEND, sge)
    }

    pub fn id(mut self, id: usize) -> Self {
        self.request.id = id as u64;
        self
    }

    pub fn with(mut self, flags: SendFlags) -> Self {
        self.request.flags |= flags;
        self
    }

    pub fn signaled(mut self, signaled: bool) -> Self {
        self.request.flags.set(SendFlags::SIGNALED, signaled);
        self
    }

    pub fn immediate(mut self, immediate: u32) -> Self {
        self.request.immediate = immediate;
        self
    }

    /// Aims a WRITE, READ or atomic at the peer's `buffer`.
    pub fn at(mut self, buffer: &Buffer, offset: usize) -> Self {
        self.request.remote_address = buffer.region.address() + offset as u64;
        self.request.remote_key = buffer.region.rkey();
        self
    }

    pub fn operands(mut self, operand: u64, compare: u64) -> Self {
        (self.request.operand, self.request.compare) = (operand, compare);
        self
    }

    /// Addresses a datagram.
    pub fn to(mut self, way: &AddressHandle, peer: &Endpoint) -> Self {
        self.request.address_handle = way.as_ptr();
        (self.request.remote_qpn, self.request.remote_key) = (peer.qpn, peer.qkey);
        self
    }

    /// The request, valid while this lives.
    pub fn build(&self) -> SendRequest {
        SendRequest { sges: self.sges.as_ptr(), sge_count: self.sges.len() as u32, ..self.request }
    }
}
