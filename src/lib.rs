//! RDMA for any Linux machine.
//!
//! A program posts SEND, WRITE, READ and atomic requests to queue pairs, and polls completion queues. With an RDMA NIC
//! the requests go to the hardware. Without one, adverb speaks RoCEv2 from user space. Only the name given to
//! [`Device::open`] differs.
//!
//! ```
//! use std::time::Duration;
//!
//! use adverb::{Access, Buffer, CqConfig, Device, QpConfig, Request, Source, Status};
//!
//! let device = Device::open("udp:127.0.0.1")?;
//! let pd = device.create_pd()?;
//! let mut cq = device.create_cq(&CqConfig::default())?;
//! let mut qp = pd.create_qp(&QpConfig::default(), &cq)?;
//! let inbox = pd.register(&Buffer::new(4096)?, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
//!
//! // Two processes would swap these by any means. This one talks to itself.
//! let (peer, target) = (qp.endpoint()?, inbox.remote());
//! qp.connect(&peer)?;
//!
//! qp.post_send(&[Request::write(Source::inline(b"hello"), target).signaled()])?;
//! assert_eq!(cq.wait(Duration::from_secs(60))?.status, Status::SUCCESS);
//! assert_eq!(inbox.to_vec(..5), b"hello");
//! # Ok::<(), adverb::Error>(())
//! ```
//!
//! # The way round
//!
//! | to | start at |
//! |---|---|
//! | find and open a device | [`list_devices`], [`Device`] |
//! | register memory | [`Buffer`], [`ProtectionDomain::register`], [`Region`] |
//! | connect by swapping endpoints | [`QueuePair::endpoint`], [`QueuePair::connect`] |
//! | connect by IP address and port | [`Device::listen`], [`QueuePair::connect_to`] |
//! | move data | [`Request`], [`Receive`], [`QueuePair::post_send`] |
//! | learn that it has moved | [`CompletionQueue`], [`Region::wait_for_byte`] |
//! | use several threads | [`QueuePair::split`], [`CompletionQueue::handle`] |
//! | register memory that no [`Buffer`] can own | [`raw`] |
//! | parse or build packets | [`wire`] |
//!
//! Configuration structs can grow, so start from `default()` and set fields. Objects keep what they were created from
//! alive, and may be dropped in any order. Posting and polling take no lock and allocate nothing.
//!
//! Safe code cannot free or borrow memory that a request or a peer may still touch: registered memory offers copies
//! and atomic loads, and gives a slice only once nothing shares it.
//!
//! # Features
//!
//! - `std` (default): devices, links and memory. Without it the crate is `no_std`, and offers [`wire`].
//! - `verbs`: RDMA hardware, through libibverbs. `docs/install.md` has the lines that a dependent crate needs.
//! - `capi`: the C ABI, which `make` builds as `libadverb`.

#![cfg_attr(not(feature = "std"), no_std)]
#![deny(unsafe_code)]
#![warn(missing_docs)]

extern crate alloc;

mod channel;
#[doc(hidden)]
pub mod engine;
mod error;
#[doc(hidden)]
pub mod link;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod queue;
#[doc(hidden)]
pub mod time;
#[doc(hidden)]
pub mod transport;
mod types;
pub mod wire;

#[cfg(feature = "std")]
pub mod clock;
#[cfg(feature = "std")]
mod device;
#[cfg(feature = "capi")]
mod ffi;
#[cfg(feature = "std")]
mod fork;
#[cfg(feature = "std")]
mod net;
#[cfg(feature = "std")]
mod options;
#[cfg(feature = "std")]
mod random;
#[cfg(feature = "std")]
pub mod raw;
#[cfg(feature = "std")]
mod safe;
#[cfg(feature = "std")]
#[doc(hidden)]
pub mod signal;
#[cfg(feature = "std")]
mod spin;
#[cfg(feature = "std")]
#[doc(hidden)]
pub mod status;
#[cfg(feature = "std")]
#[doc(hidden)]
pub mod threads;
#[cfg(feature = "std")]
pub mod xsk;

#[cfg(feature = "std")]
pub use device::listing::{find_device, list_devices};
pub use error::{Error, PostError, Result};
#[cfg(feature = "std")]
pub use memory::{Arena, Pages};
#[cfg(feature = "std")]
pub use safe::*;
pub use types::*;
