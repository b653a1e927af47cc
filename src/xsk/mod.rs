//! Raw AF_XDP rings: Ethernet frames in and out in bursts, with timestamps.
//!
//! A [`Socket`] takes the UDP datagrams for one port of an interface away from the kernel, on every queue, and
//! leaves all other traffic alone. It can send any frame. The `xdp` device and `adverb xskrtt` stand on it.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use adverb::xsk::{Config, Envelope, Socket};
//!
//! let mut socket = Socket::open("eth1", &Config::new(9000))?;
//! let envelope = socket.envelope_to("192.0.2.2:9000".parse().unwrap())?;
//! let frame = socket.reserve(envelope.headers_len() + 5)?;
//! frame[envelope.headers_len()..].copy_from_slice(b"hello");
//! envelope.write(frame);
//! envelope.write_checksum(frame);
//! socket.flush()?;
//!
//! socket.wait(Duration::from_secs(1))?;
//! socket.receive(32, |frame| {
//!     if let Some((envelope, payload)) = Envelope::parse(frame.bytes) {
//!         println!("{}: {:?}", envelope.source, &frame.bytes[payload]);
//!     }
//! });
//! # Ok::<(), adverb::Error>(())
//! ```

mod attachment;
mod bpf;
mod btf;
mod envelope;
mod interface;
mod ioctl;
mod open;
mod program;
mod queue;
mod receiver;
mod ring;
mod router;
mod settings;
mod socket;
mod steering;
mod transmitter;
mod types;

pub use envelope::Envelope;
pub(crate) use envelope::Headers;
pub(crate) use queue::RECEIVE_ROOM;
pub(crate) use router::{Hop, Router, Via};
pub use socket::{Poller, Socket};
pub use types::{Config, Frame, Info, Mode, Statistics, Timestamps, now};
