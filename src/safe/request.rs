//! Requests that borrow what they point to.

use std::slice;

use super::address_handle::AddressHandle;
use super::region::{Piece, Region, Remote};
use crate::types::{Op, SendFlags};

/// A scatter/gather list: made from a whole `&Region`, one [`Piece`], or a slice or array of them.
#[derive(Clone, Copy, Debug)]
pub struct Pieces<'a>(List<'a>);

#[derive(Clone, Copy, Debug)]
enum List<'a> {
    One(Piece<'a>),
    Many(&'a [Piece<'a>]),
}

impl<'a> Pieces<'a> {
    /// No memory at all, as for a receive that only takes a WRITE's immediate data.
    pub const NONE: Self = Self(List::Many(&[]));

    #[inline]
    pub(super) fn as_slice(&self) -> &[Piece<'a>] {
        match &self.0 {
            List::One(piece) => slice::from_ref(piece),
            List::Many(pieces) => pieces,
        }
    }
}

impl<'a> From<Piece<'a>> for Pieces<'a> {
    #[inline]
    fn from(piece: Piece<'a>) -> Self {
        Self(List::One(piece))
    }
}

impl<'a> From<&'a Region> for Pieces<'a> {
    #[inline]
    fn from(region: &'a Region) -> Self {
        region.piece(..).into()
    }
}

impl<'a> From<&'a [Piece<'a>]> for Pieces<'a> {
    #[inline]
    fn from(pieces: &'a [Piece<'a>]) -> Self {
        Self(List::Many(pieces))
    }
}

impl<'a, const N: usize> From<&'a [Piece<'a>; N]> for Pieces<'a> {
    #[inline]
    fn from(pieces: &'a [Piece<'a>; N]) -> Self {
        Self(List::Many(pieces))
    }
}

/// What a SEND or WRITE carries: anything that makes [`Pieces`], or inline bytes.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a>(pub(super) Data<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Data<'a> {
    Registered(Pieces<'a>),
    Inline(&'a [u8]),
    InlineList(&'a [&'a [u8]]),
}

impl<'a> Source<'a> {
    /// Bytes that are copied while posting, so they need no region. The queue pair's `max_inline` limits them.
    #[inline]
    pub fn inline(bytes: &'a [u8]) -> Self {
        Self(Data::Inline(bytes))
    }

    /// Like [`Self::inline`], gathered from at most `max_send_sges` slices.
    #[inline]
    pub fn inline_list(slices: &'a [&'a [u8]]) -> Self {
        Self(Data::InlineList(slices))
    }
}

impl<'a, T: Into<Pieces<'a>>> From<T> for Source<'a> {
    #[inline]
    fn from(pieces: T) -> Self {
        Self(Data::Registered(pieces.into()))
    }
}

/// A request for a send queue. It starts unsignalled, with id 0, and can be posted any number of times.
///
/// Its memory is in use until it, or a later request, completes. What is written there before then may go out in
/// place of the message, and what is read may be incomplete.
///
/// ```
/// use adverb::{Region, Remote, Request, Source};
///
/// fn data_then_flag(data: &Region, target: Remote) -> [Request<'_>; 2] {
///     let flag = target.offset(data.size() as u64);
///     [Request::write(data, target), Request::write(Source::inline(&[1]), flag).id(7).signaled()]
/// }
/// ```
///
/// It cannot outlive what it names:
///
/// ```compile_fail,E0505
/// fn send(qp: &mut adverb::QueuePair, bytes: Vec<u8>) {
///     let request = adverb::Request::send(adverb::Source::inline(&bytes));
///     drop(bytes);
///     qp.post_send(&[request]).unwrap();
/// }
/// ```
///
/// And it cannot fetch into memory that is not registered:
///
/// ```compile_fail,E0277
/// fn read(bytes: &[u8], from: adverb::Remote) {
///     adverb::Request::read(adverb::Source::inline(bytes), from);
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a> {
    pub(super) id: u64,
    pub(super) op: Op,
    pub(super) flags: SendFlags,
    pub(super) data: Data<'a>,
    pub(super) immediate: u32,
    pub(super) remote: Remote,
    pub(super) operand: u64,
    pub(super) compare: u64,
    pub(super) destination: Option<Destination<'a>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Destination<'a> {
    pub handle: &'a AddressHandle,
    pub qpn: u32,
    pub qkey: u32,
}

impl<'a> Request<'a> {
    #[inline]
    fn new(op: Op, Source(data): Source<'a>, remote: Remote) -> Self {
        let flags = if matches!(data, Data::Registered(_)) { SendFlags::empty() } else { SendFlags::INLINE };
        Self { id: 0, op, flags, data, immediate: 0, remote, operand: 0, compare: 0, destination: None }
    }

    pub(super) fn without_data(op: Op, remote: Remote) -> Self {
        Self::new(op, Pieces::NONE.into(), remote)
    }

    /// Fills the peer's next receive.
    #[inline]
    pub fn send(from: impl Into<Source<'a>>) -> Self {
        Self::new(Op::SEND, from.into(), Remote::default())
    }

    /// Fills the peer's next receive, whose completion also carries `immediate`.
    #[inline]
    pub fn send_with_immediate(from: impl Into<Source<'a>>, immediate: u32) -> Self {
        Self { op: Op::SEND_WITH_IMMEDIATE, immediate, ..Self::send(from) }
    }

    /// Fills the peer's next receive, and closes its type 2 window that has `key`.
    #[inline]
    pub fn send_with_invalidate(from: impl Into<Source<'a>>, key: u32) -> Self {
        Self::new(Op::SEND_WITH_INVALIDATE, from.into(), Remote { address: 0, key })
    }

    /// Closes this side's type 2 window that has `key`.
    #[inline]
    pub fn invalidate(key: u32) -> Self {
        Self::without_data(Op::LOCAL_INVALIDATE, Remote { address: 0, key })
    }

    /// Stores `value` in the peer's aligned word at once, after all earlier WRITEs. It needs only `REMOTE_WRITE`.
    #[inline]
    pub fn atomic_write(word: Remote, value: u64) -> Self {
        Self { operand: value, ..Self::without_data(Op::ATOMIC_WRITE, word) }
    }

    /// Writes to the peer's memory.
    #[inline]
    pub fn write(from: impl Into<Source<'a>>, to: Remote) -> Self {
        Self::new(Op::WRITE, from.into(), to)
    }

    /// Writes to the peer's memory, and completes one of its receives with `immediate`.
    #[inline]
    pub fn write_with_immediate(from: impl Into<Source<'a>>, to: Remote, immediate: u32) -> Self {
        Self { op: Op::WRITE_WITH_IMMEDIATE, immediate, ..Self::write(from, to) }
    }

    /// Fills `into` from the peer's memory.
    #[inline]
    pub fn read(into: impl Into<Pieces<'a>>, from: Remote) -> Self {
        Self::new(Op::READ, Source::from(into), from)
    }

    /// Adds to the peer's aligned word, and puts what it was into the 8 bytes of `previous`.
    #[inline]
    pub fn fetch_add(previous: Piece<'a>, word: Remote, addend: u64) -> Self {
        Self { operand: addend, ..Self::new(Op::FETCH_ADD, previous.into(), word) }
    }

    /// Stores `new` in the peer's aligned word if it is `expected`, and puts what it was into the 8 bytes of `previous`.
    #[inline]
    pub fn compare_swap(previous: Piece<'a>, word: Remote, expected: u64, new: u64) -> Self {
        Self { operand: new, compare: expected, ..Self::new(Op::COMPARE_SWAP, previous.into(), word) }
    }

    /// Sets the value that comes back in its completion.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Reports success with a completion. Failure is always reported.
    #[inline]
    pub fn signaled(self) -> Self {
        Self { flags: self.flags | SendFlags::SIGNALED, ..self }
    }

    /// Starts only after all earlier READs and atomics have completed.
    #[inline]
    pub fn fenced(self) -> Self {
        Self { flags: self.flags | SendFlags::FENCE, ..self }
    }

    /// Wakes a receiver that waits for solicited completions.
    #[inline]
    pub fn solicited(self) -> Self {
        Self { flags: self.flags | SendFlags::SOLICITED, ..self }
    }

    /// Addresses a SEND on a UD queue pair, with the `qpn` and `qkey` of the peer's endpoint.
    #[inline]
    pub fn to(self, handle: &'a AddressHandle, qpn: u32, qkey: u32) -> Self {
        Self { destination: Some(Destination { handle, qpn, qkey }), ..self }
    }
}

/// A request for a receive queue.
#[derive(Clone, Copy, Debug)]
#[must_use = "a receive does nothing until it is posted"]
pub struct Receive<'a> {
    pub(super) id: u64,
    pub(super) into: Pieces<'a>,
}

impl<'a> Receive<'a> {
    /// A receive with id 0. On a UD queue pair, the first 40 bytes of `into` get the datagram's network header.
    #[inline]
    pub fn new(into: impl Into<Pieces<'a>>) -> Self {
        Self { id: 0, into: into.into() }
    }

    /// Sets the value that comes back in its completion.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }
}
