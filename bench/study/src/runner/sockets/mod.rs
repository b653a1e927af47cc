//! The kernel's own ICMP, TCP and UDP, measured as adverb is: same clock, cores, warm-up and duration.

mod icmp;
mod ping_pong;
mod stream;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};

pub use ping_pong::{echo, probe};
pub use stream::{drain, pour};

use super::site::Site;
use adverb_harness::control::{Channel, NAP, await_readable};

/// The client's ends of `count` new TCP connections.
fn connect(count: u32, site: &Site, channel: &mut Channel) -> Result<Vec<TcpStream>> {
    let server = SocketAddr::new(site.peer, channel.receive()?);
    let connect = |_| TcpStream::connect_timeout(&server, Duration::from_secs(5));
    let streams = (0..count).map(connect).collect::<Result<_, _>>();
    streams.with_context(|| format!("cannot connect to {server}; a firewall may block that port"))
}

/// The server's ends of them.
fn accept(count: u32, site: &Site, channel: &mut Channel) -> Result<Vec<TcpStream>> {
    let listener = TcpListener::bind((site.local, 0))?;
    channel.send(&listener.local_addr()?.port())?;
    let mut streams = Vec::new();
    while streams.len() < count as usize {
        channel.check()?;
        if await_readable([listener.as_fd()], NAP)? {
            streams.push(listener.accept()?.0);
        }
    }
    Ok(streams)
}
