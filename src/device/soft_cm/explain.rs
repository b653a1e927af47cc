//! Why a connection failed, and what to do about it.

use crate::device::rejection;
use crate::error::Error;
use crate::transport::cm::{Connection, Failure};
use crate::wire::ROCE_PORT;

const NEEDS_STANDARD_PORT: &str = "other RDMA stacks send only to UDP port 4791, which goes to the first device opened on an address; give this process an IP address of its own";

/// `udp_port` is this device's, or 0 on `shm`.
pub fn failure(connection: &Connection, udp_port: u16) -> Option<Error> {
    let (peer, ip) = (connection.peer_addr, connection.peer_addr.ip());
    Some(match connection.failure? {
        Failure::Rejected(reason) => rejection::explain(peer, reason),
        Failure::NoAnswer if udp_port == 0 => Error::new(
            libc::ETIMEDOUT,
            format!(
                "{peer} did not answer the connection request: its process is stopped, or its backlog is full"
            ),
        ),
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
