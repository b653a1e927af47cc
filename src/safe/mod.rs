//! The safe API. It takes over the three duties that [`crate::raw`] leaves to its caller:
//!
//! - a [`Region`] owns a share of its [`Buffer`], which is never behind a reference while it is shared;
//! - a [`Request`] borrows what it points to;
//! - each queue has one owner, and posting and polling take `&mut self`.
//!
//! Nothing relies on a destructor running: what is forgotten stays allocated.

mod address_handle;
mod buffer;
mod completion_queue;
mod connection;
mod device;
mod domain;
mod post;
mod queue_pair;
mod region;
mod request;
mod shared_receive_queue;
mod window;

pub use address_handle::AddressHandle;
pub use buffer::Buffer;
pub use completion_queue::{CompletionQueue, CqHandle};
pub use connection::{ConnectionRequest, Listener};
pub use device::{Device, ProtectionDomain};
pub use queue_pair::{QpQueues, QueuePair, RecvQueue, SendQueue};
pub use region::{Piece, Region, Remote};
pub use request::{Pieces, Receive, Request, Source};
pub use shared_receive_queue::{SharedReceiveQueue, SrqHandle};
pub use window::Window;

pub use crate::raw::Connection;
