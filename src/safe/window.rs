//! Memory windows.

use super::region::{Piece, Remote};
use super::request::Request;
use crate::raw;
use crate::types::{Access, Binding, SendRequest};

/// A key that requests open onto part of a region and close again, which costs far less than registering.
///
/// It closes when it or its region is dropped.
///
/// ```
/// use adverb::{Access, QueuePair, Region, Request, Source, Window};
///
/// /// The peer writes its answer there, and closes the window with `Request::send_with_invalidate`.
/// fn ask(qp: &mut QueuePair, window: &mut Window, inbox: &Region) -> adverb::Result<()> {
///     let (bind, place) = window.bind(inbox.piece(..512), Access::REMOTE_WRITE);
///     Ok(qp.post_send(&[bind, Request::send(Source::inline(&place.to_bytes())).signaled()])?)
/// }
/// ```
pub struct Window(pub(super) raw::MemoryWindow);

impl Window {
    /// The request that opens it onto `piece` under a new key, and what a peer needs to reach it then.
    ///
    /// The region needs `WINDOW_BIND`, and `LOCAL_WRITE` if `access` allows writing.
    pub fn bind<'a>(&mut self, piece: Piece<'a>, access: Access) -> (Request<'a>, Remote) {
        let (key, sge) = (self.0.next_key(), piece.sge);
        let to = Binding {
            region: sge.lkey,
            address: sge.address,
            length: sge.length.into(),
            access,
            zero_based: false,
        };
        let SendRequest { op, immediate, operand, compare, .. } = SendRequest::bind(0, key, &to);
        let remote = Remote { address: sge.address, key };
        (Request { immediate, operand, compare, ..Request::without_data(op, remote) }, remote)
    }

    /// The key of its latest binding.
    pub fn key(&self) -> u32 {
        self.0.key()
    }
}

impl std::fmt::Debug for Window {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Window").finish_non_exhaustive()
    }
}
