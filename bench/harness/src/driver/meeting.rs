//! The two ways in which queue pairs are joined to the other side's: by their endpoints, or by address and port.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use adverb::raw::{Connection, Device, QueuePair};
use adverb::{ConnectConfig, DeviceInfo, DeviceKind, Endpoint, ListenConfig};
use anyhow::{Result, ensure};

use crate::control::{Channel, NAP, Role, await_readable};

/// Returns this side's endpoints and the other's.
pub fn swap_endpoints(
    info: &DeviceInfo,
    qps: &[QueuePair],
    channel: &mut Channel,
    peer: IpAddr,
) -> Result<[Vec<Endpoint>; 2]> {
    let endpoint = |qp: &QueuePair| match info.kind {
        DeviceKind::Shm => qp.endpoint(),
        // The control connection may run over a management network that the NIC is not on.
        DeviceKind::Verbs => qp.endpoint_toward(peer).or_else(|_| qp.endpoint()),
        _ => qp.endpoint_toward(peer),
    };
    let mine = qps.iter().map(endpoint).collect::<Result<Vec<_>, _>>()?;
    let bytes: Vec<Vec<u8>> = mine.iter().map(|one| one.to_bytes().into()).collect();
    let bytes: Vec<Vec<u8>> = channel.exchange(&bytes)?;
    let theirs: Vec<_> =
        bytes.iter().filter_map(|bytes| Some(Endpoint::from_bytes(bytes[..].try_into().ok()?))).collect();
    ensure!(theirs.len() == mine.len(), "{} sent the wrong number of endpoints", channel.role().peer());
    Ok([mine, theirs])
}

/// Connects the queue pairs through the connection manager, one after another.
pub fn connect_by_address(
    device: &Device,
    qps: &[QueuePair],
    channel: &mut Channel,
    peer: IpAddr,
) -> Result<Vec<Connection>> {
    if channel.role() == Role::Client {
        let (mut address, ticket): (SocketAddr, [u8; 8]) = channel.receive()?;
        if address.ip().is_unspecified() {
            address.set_ip(peer);
        }
        return qps
            .iter()
            .map(|qp| Ok(qp.connect_to(address, &ticket, &ConnectConfig::default())?))
            .collect();
    }
    let listener = device.listen(0, &ListenConfig::default())?;
    // The ticket keeps a stray request from taking a queue pair.
    let ticket = fastrand::u64(..).to_le_bytes();
    channel.send(&(listener.local_addr(), ticket))?;
    let mut connections = Vec::new();
    while let Some(qp) = qps.get(connections.len()) {
        match listener.next_request()? {
            Some(request) if request.private_data().starts_with(&ticket) => {
                connections.push(request.accept(qp, &[])?);
            }
            _ => {
                await_readable([listener.event_fd(), channel.as_fd()], NAP)?;
                channel.check()?;
            }
        }
    }
    Ok(connections)
}
