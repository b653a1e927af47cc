//! Why a connection failed, and what to do about it.

use std::net::SocketAddr;

use crate::error::Error;
use crate::transport::cm::{Connection, Failure};
use crate::wire::ROCE_PORT;
use crate::wire::cm::RejectReason;

const NEEDS_STANDARD_PORT: &str = "other RDMA stacks send only to UDP port 4791, which goes to the first device opened on an address; give this process an IP address of its own";

pub fn failure(connection: &Connection, udp_port: u16) -> Option<Error> {
    let (peer, ip) = (connection.peer_addr, connection.peer_addr.ip());
    Some(match connection.failure? {
        Failure::Rejected(reason) => rejection(peer, reason),
        Failure::NoAnswer => {
            let error = Error::new(libc::ETIMEDOUT, format!("{peer} did not answer the connection request")).cure(
                format_args!("check that a program listens there on an RDMA device with the address {ip}, and that firewalls pass UDP port {ROCE_PORT}"),
            );
            match udp_port {
                ROCE_PORT => error,
                _ => error.cure(format_args!(
                    "this device receives on UDP port {udp_port}, which only adverb answers to"
                )),
            }
        }
        Failure::NotAccepted => Error::new(
            libc::ETIMEDOUT,
            format!(
                "{peer} has the connection request, but its program did not accept in time; raise the timeout"
            ),
        ),
        Failure::NotConfirmed => Error::new(
            libc::ETIMEDOUT,
            format!(
                "{peer} did not confirm the connection: it has exited, or a firewall drops packets on their way to it"
            ),
        ),
        Failure::PeerNeedsStandardPort => Error::new(
            libc::EPROTONOSUPPORT,
            format!(
                "{peer} is not an adverb device, and this device has UDP port {udp_port}: {NEEDS_STANDARD_PORT}"
            ),
        ),
    })
}

fn rejection(peer: SocketAddr, reason: RejectReason) -> Error {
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
