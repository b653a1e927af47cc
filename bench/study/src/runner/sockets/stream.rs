//! TCP bandwidth. The client makes one `write` for each message, and the server counts what arrives.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use adverb::clock;
use adverb_harness::control::{Channel, NAP};
use adverb_harness::host::{CpuMeter, CpuUse};
use adverb_harness::interrupt;
use adverb_harness::results::Measurement;
use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::sockopt::set_socket_linger;
use serde::{Deserialize, Serialize};

use crate::runner::site::Site;
use crate::runner::trial::{Length, Trial};

/// TCP keeps no message boundaries, so the reader takes much at once, whatever the size of the writes.
const READ_SIZE: usize = 256 << 10;
/// Calls on one connection before the next has its turn and the clock is read.
const BURST: usize = 16;

#[derive(Serialize, Deserialize)]
struct Moved {
    bytes: u64,
    seconds: f64,
    cpu: CpuUse,
}

/// Connections that one thread serves in turn, as it does queue pairs.
struct Streams<'a, F> {
    streams: Vec<TcpStream>,
    wanted: PollFlags,
    transfer: F,
    channel: &'a mut Channel,
}

impl<'a, F: FnMut(&TcpStream) -> std::io::Result<usize>> Streams<'a, F> {
    fn new(
        streams: Vec<TcpStream>,
        wanted: PollFlags,
        transfer: F,
        channel: &'a mut Channel,
    ) -> Result<Self> {
        for stream in &streams {
            stream.set_nonblocking(true)?;
            // What is left unsent at the end must not run into the next trial.
            set_socket_linger(stream, Some(std::time::Duration::ZERO))?;
        }
        Ok(Self { streams, wanted, transfer, channel })
    }

    /// Gives each connection a turn, sleeps if none was ready, and returns the bytes moved.
    fn turn(&mut self) -> Result<u64> {
        interrupt::check()?;
        let mut bytes = 0;
        for stream in &self.streams {
            for _ in 0..BURST {
                match (self.transfer)(stream) {
                    Ok(0) => anyhow::bail!("the TCP connection closed early"),
                    Ok(count) => bytes += count as u64,
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                        break;
                    }
                    Err(error) => return Err(error).context("the TCP connection failed"),
                }
            }
        }
        if bytes == 0 {
            let mut watched: Vec<_> =
                self.streams.iter().map(|stream| PollFd::new(stream, self.wanted)).collect();
            watched.push(PollFd::new(&*self.channel, PollFlags::IN));
            match poll(&mut watched, Some(&NAP.try_into()?)) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(bytes)
    }

    /// Goes on for `seconds`, and then until something has moved or the other side has spoken.
    fn run_for(&mut self, seconds: f64) -> Result<Moved> {
        let (meter, start, mut bytes) = (CpuMeter::start(), clock::now(), 0);
        loop {
            bytes += self.turn()?;
            let elapsed = (clock::now() - start) as f64 / 1e9;
            if elapsed >= seconds && (bytes > 0 || self.channel.has_spoken()?) {
                return Ok(Moved { bytes, seconds: elapsed, cpu: meter.read() });
            }
            ensure!(elapsed < seconds + 30.0, "the TCP connection has stalled");
        }
    }
}

/// The client's side. It writes until the server has seen enough.
pub fn pour(trial: &Trial, length: Length, site: &Site, channel: &mut Channel) -> Result<Measurement> {
    const LOOK_SECONDS: f64 = 0.002;
    let message = vec![0x5a; trial.size as usize];
    let streams = super::connect(trial.streams, site, channel)?;
    channel.receive::<()>()?;
    let cycle = trial.sizes().cycle();
    let mut sizes = cycle.iter().cycle();
    let write = |mut to: &TcpStream| to.write(&message[..*sizes.next().unwrap_or(&trial.size) as usize]);
    let mut streams = Streams::new(streams, PollFlags::OUT, write, channel)?;
    streams.run_for(length.warmup_seconds())?;
    let meter = CpuMeter::start();
    while !streams.channel.has_spoken()? {
        streams.run_for(LOOK_SECONDS)?;
    }
    let cpu = meter.read();
    let arrived: Moved = streams.channel.exchange(&())?;
    let size = trial.sizes().mean();
    let rate = arrived.bytes as f64 / size as f64 / arrived.seconds;
    Ok(Measurement {
        client: Some(cpu.cost(rate, size)),
        server: Some(arrived.cpu.cost(rate, size)),
        ..Measurement::at_rate(rate, size, arrived.seconds)
    })
}

/// The server's side.
pub fn drain(trial: &Trial, length: Length, site: &Site, channel: &mut Channel) -> Result<()> {
    let mut buffer = vec![0; READ_SIZE];
    let streams = super::accept(trial.streams, site, channel)?;
    channel.send(&())?;
    let mut streams =
        Streams::new(streams, PollFlags::IN, |mut from: &TcpStream| from.read(&mut buffer), channel)?;
    streams.run_for(length.warmup_seconds())?;
    let arrived = streams.run_for(length.seconds)?;
    // The connections stay open until the client has stopped writing.
    streams.channel.exchange(&arrived)
}
