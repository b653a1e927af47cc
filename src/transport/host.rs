//! What the transport asks of whoever runs it. The transport sees lengths and names places; it never holds a pointer.

use crate::types::{Access, Binding, Completion, EventKind, Op, SendFlags};
use crate::wire::{Headers, Reth};

/// A posted send request, without its scatter/gather list.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub id: u64,
    pub op: Op,
    pub flags: SendFlags,
    /// The sum of its list's lengths.
    pub length: u32,
    pub immediate: u32,
    pub remote_address: u64,
    pub remote_key: u32,
    pub remote_qpn: u32,
    pub operand: u64,
    pub compare: u64,
}

/// A posted receive, without its scatter list.
#[derive(Clone, Copy, Debug, Default)]
pub struct Receive {
    pub id: u64,
    /// The sum of its list's lengths.
    pub capacity: u32,
}

/// Where a payload goes.
#[derive(Clone, Copy, Debug)]
pub enum Sink {
    /// Into the buffers of a READ or atomic in the send queue.
    Work { index: u32, offset: u32 },
    /// Into the receive that was taken last.
    Receive { offset: u32 },
    /// Into a region, on a peer's authority. If it `ends` a message, its last byte must land last.
    Region { address: u64, rkey: u32, ends: bool },
}

/// Where a payload comes from.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// The packet has none.
    Nothing,
    /// From the buffers of a request in the send queue.
    Work { index: u32, offset: u32, length: u32 },
    /// From a region, on a peer's authority.
    Region(Reth),
}

/// A key, bounds or rights did not allow an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denied;

/// Why a packet did not go out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsent {
    /// The link has no room yet.
    Busy,
    /// Its payload cannot be read.
    Denied,
}

/// One queue pair's queues.
pub trait Queues {
    /// The send request at `index`, if it has been posted. Indices count up and wrap.
    fn work(&mut self, index: u32) -> Option<Work>;
    /// The same, if none has been posted after it.
    fn last_work(&mut self, index: u32) -> Option<Work>;
    /// Frees the oldest send request's slot, and reports `completion`. With no room for that, it does neither and
    /// returns false.
    fn retire_work(&mut self, completion: &Completion) -> bool;
    /// Frees the oldest slots, up to `end` or to a request that is signalled. Returns the index where it stopped.
    fn retire_unsignaled(&mut self, end: u32) -> u32;
    /// Takes the next receive, whose buffers [`Sink::Receive`] then means.
    fn take_receive(&mut self) -> Option<Receive>;
    /// Reports a receive's end. Returns false if there is no room.
    fn complete_receive(&mut self, completion: &Completion, solicited: bool) -> bool;
    /// Binds the window that `key` belongs to, and makes that its key.
    fn bind_window(&mut self, key: u32, binding: &Binding) -> Result<(), Denied>;
    /// Closes a window of type 2, for this side or `for_peer`.
    fn invalidate(&mut self, key: u32, for_peer: bool) -> Result<(), Denied>;
    /// Reports something that belongs to no request.
    fn raise(&mut self, event: EventKind);
}

/// The host while one packet is being received.
pub trait Inbound: Queues {
    /// Whether a peer may have `access` to the whole range.
    fn allows(&mut self, range: &Reth, access: Access) -> bool;
    /// Copies the packet's payload into the next receive, and takes that. It may decline, and does if anything is
    /// wrong: [`Queues::take_receive`] and [`Self::store_payload`] then tell what.
    fn fill_next_receive(&mut self) -> Option<Receive>;
    /// Copies the packet's payload.
    fn store_payload(&mut self, sink: Sink) -> Result<(), Denied>;
    /// Copies an atomic's result.
    fn store_word(&mut self, sink: Sink, word: u64) -> Result<(), Denied>;
    /// Writes the packet's network header to the first 40 bytes of the receive. Returns what RoCE NICs report in
    /// place of a service level, and UCX reads that header by: 1 for IPv6 and 2 for IPv4.
    fn store_grh(&mut self) -> Result<u8, Denied>;
    /// Changes an aligned word atomically, unless `update` returns `None`, and returns what it held.
    fn update_word(
        &mut self,
        range: &Reth,
        access: Access,
        update: impl Fn(u64) -> Option<u64>,
    ) -> Result<u64, Denied>;
}

/// The host while packets are being sent.
pub trait Outbound: Queues {
    /// Packets go into a channel, which loses none and has its own congestion control.
    const FRAMED: bool = false;
    /// A packet costs little if it goes with another, so a delayed ACK may go with anything.
    const SHARES_DATAGRAMS: bool = false;

    /// The most payload that the next packet may have: a multiple of `mtu`. A frame takes a PSN for each.
    #[inline(always)]
    fn payload_limit(&self, mtu: u32) -> u32 {
        mtu
    }

    /// Sends one packet to the peer: for UD, to that of the request that `source` names.
    fn send(&mut self, headers: &Headers, source: Source) -> Result<(), Unsent>;
}
