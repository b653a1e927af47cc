//! Why a peer refused a connection, in words.

use std::net::SocketAddr;

use crate::error::Error;
use crate::wire::cm::RejectReason;

pub fn explain(peer: SocketAddr, reason: RejectReason) -> Error {
    let why = match reason {
        RejectReason::INVALID_SERVICE => {
            "nothing listens on that port; start the listener first, and check its port and queue pair type"
        }
        RejectReason::CONSUMER => "its program said no; the private data may say why",
        RejectReason::TIMEOUT => "it gave up waiting",
        RejectReason::INVALID_TRANSPORT => "its listener serves another type of queue pair",
        RejectReason::INVALID_MTU => {
            "its path MTU is smaller; give both network interfaces the same MTU, or lower the queue pair's"
        }
        RejectReason::UNSUPPORTED => {
            "it does not support the request; an adverb device without UDP port 4791 can connect only to other adverb devices"
        }
        RejectReason::STALE | RejectReason::INVALID_ID => {
            "it has already ended or forgotten this attempt; try again"
        }
        RejectReason::NO_RESOURCES => "it is out of resources",
        _ => "see the InfiniBand specification's table of reject reasons",
    };
    Error::new(libc::ECONNREFUSED, format!("{peer} refused the connection (reason {}): {why}", reason.0))
}
