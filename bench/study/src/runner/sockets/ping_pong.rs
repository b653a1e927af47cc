//! Round trips on a socket. Each message begins with its number.

use std::net::UdpSocket;
use std::os::fd::OwnedFd;

use adverb::clock;
use adverb_harness::control::{Channel, NAP, Role};
use adverb_harness::driver::Extent;
use adverb_harness::host::{CpuMeter, CpuUse};
use adverb_harness::interrupt;
use adverb_harness::results::Measurement;
use adverb_harness::stats::{Distribution, RoundTrips};
use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};

use super::icmp::{self, Echo};
use crate::runner::site::Site;
use crate::runner::trial::{Contender, Length, Trial, Waiting};

/// Empty reads between offers of the core to others. No round trip on an idle host takes so many.
const SPINS: u32 = 256;
/// After this long a datagram counts as lost.
const LOSS_NS: u64 = 500_000_000;
/// Room for the headers that a raw socket returns.
const HEADROOM: usize = 128;

struct Socket {
    fd: OwnedFd,
    is_stream: bool,
    waiting: Waiting,
    icmp: Option<Echo>,
}

impl Socket {
    fn open(trial: &Trial, site: &Site, channel: &mut Channel) -> Result<Self> {
        let socket = match trial.contender {
            Contender::Tcp(waiting) => {
                let meet = if channel.role() == Role::Client { super::connect } else { super::accept };
                let stream = meet(1, site, channel)?.remove(0);
                stream.set_nodelay(true)?;
                Self { fd: stream.into(), is_stream: true, waiting, icmp: None }
            }
            Contender::Udp(waiting) => {
                let socket = UdpSocket::bind((site.local, 0))?;
                socket.connect((site.peer, channel.exchange(&socket.local_addr()?.port())?))?;
                Self { fd: socket.into(), is_stream: false, waiting, icmp: None }
            }
            _ => {
                let (fd, echo) = Echo::open(site.peer)?;
                Self { fd, is_stream: false, waiting: Waiting::Sleeping, icmp: Some(echo) }
            }
        };
        set_socket_timeout(&socket.fd, Timeout::Recv, Some(NAP))?;
        set_socket_timeout(&socket.fd, Timeout::Send, Some(NAP))?;
        Ok(socket)
    }

    fn send(&self, mut message: &[u8], channel: &mut Channel) -> Result<()> {
        while !message.is_empty() {
            match send(&self.fd, message, SendFlags::NOSIGNAL) {
                Ok(count) => message = &message[count..],
                Err(Errno::AGAIN | Errno::INTR) => channel.check()?,
                Err(error) => return Err(error).context("cannot send"),
            }
        }
        Ok(())
    }

    /// Receives a datagram, or `size` bytes of a stream, and returns the length. That is 0 once the other side has
    /// finished, or `deadline` has passed.
    fn receive(&self, buffer: &mut [u8], size: usize, deadline: u64, channel: &mut Channel) -> Result<usize> {
        let spins = self.waiting == Waiting::Spinning;
        let flags = if spins { RecvFlags::DONTWAIT } else { RecvFlags::empty() };
        let (mut filled, mut misses) = (0, 0u32);
        loop {
            match recv(&self.fd, &mut buffer[filled..], flags) {
                Ok((0, _)) => return Ok(0),
                Ok((count, _)) if !self.is_stream || filled + count >= size => return Ok(filled + count),
                Ok((count, _)) => filled += count,
                Err(Errno::AGAIN | Errno::INTR) => {
                    misses = misses.wrapping_add(1);
                    if !spins || misses % SPINS == 0 {
                        if channel.has_spoken()? || clock::now() > deadline {
                            return Ok(0);
                        }
                        std::thread::yield_now();
                    }
                }
                Err(error) => return Err(error).context("cannot receive"),
            }
        }
    }
}

struct Prober<'a> {
    socket: Socket,
    channel: &'a mut Channel,
    request: Vec<u8>,
    reply: Vec<u8>,
    sequence: u64,
    lost: u64,
}

impl Prober<'_> {
    fn run_for(&mut self, seconds: f64) -> Result<RoundTrips> {
        let mut round_trips = RoundTrips::default();
        let end = Extent::Seconds(seconds).bounds(clock::now()).1;
        loop {
            match self.round_trip()? {
                Some(nanoseconds) => round_trips.record(nanoseconds),
                None => self.lost += 1,
            }
            interrupt::check()?;
            if clock::now() >= end {
                return Ok(round_trips);
            }
        }
    }

    fn round_trip(&mut self) -> Result<Option<u64>> {
        self.sequence += 1;
        let (number, icmp) = (self.sequence.to_le_bytes(), self.socket.icmp);
        self.request[icmp.map_or(0, |_| icmp::HEADER)..][..number.len()].copy_from_slice(&number);
        icmp.inspect(|echo| echo.seal(&mut self.request));

        let start = clock::now();
        let deadline = start + if self.socket.is_stream { 60 * LOSS_NS } else { LOSS_NS };
        self.socket.send(&self.request, self.channel)?;
        loop {
            let length = self.socket.receive(&mut self.reply, self.request.len(), deadline, self.channel)?;
            if length == 0 {
                ensure!(!self.socket.is_stream, "the TCP connection has closed or stalled");
                return Ok(None);
            }
            let reply = &self.reply[..length];
            if icmp
                .map_or(Some(reply), |echo| echo.payload(reply))
                .is_some_and(|got| got.starts_with(&number))
            {
                return Ok(Some(clock::now() - start));
            }
        }
    }
}

/// The client's side.
pub fn probe(trial: &Trial, length: Length, site: &Site, channel: &mut Channel) -> Result<Measurement> {
    let socket = Socket::open(trial, site, channel)?;
    let size = trial.size as usize + socket.icmp.map_or(0, |_| icmp::HEADER);
    channel.receive::<()>()?;
    let (request, reply) = (vec![0x5a; size], vec![0; size + HEADROOM]);
    let mut prober = Prober { socket, channel, request, reply, sequence: 0, lost: 0 };
    prober.run_for(length.warmup_seconds())?;
    prober.lost = 0;
    let (meter, start) = (CpuMeter::start(), clock::now());
    let round_trips = prober.run_for(length.seconds)?;
    let (cpu, seconds) = (meter.read(), (clock::now() - start) as f64 / 1e9);

    let Prober { socket, lost, .. } = prober;
    // An empty read ends the server's loop at once. If this is lost, our next word on the channel does.
    let _ = if socket.is_stream {
        shutdown(&socket.fd, Shutdown::Write)
    } else {
        send(&socket.fd, &[], SendFlags::empty()).map(drop)
    };
    channel.send(&())?;
    let server_cpu: Option<CpuUse> = channel.receive()?;
    let Distribution { rtt, percentiles } =
        round_trips.distribution().context("no probe was answered: a firewall probably drops them")?;
    let cost = |cpu: CpuUse| cpu.cost(round_trips.count() as f64 / seconds, trial.size.into());
    Ok(Measurement {
        messages: round_trips.count(),
        seconds,
        rtt_ns: Some(rtt),
        percentiles,
        lost: (!socket.is_stream).then_some(lost),
        client: Some(cost(cpu)),
        server: server_cpu.map(cost),
        ..Measurement::default()
    })
}

/// The server's side.
pub fn echo(trial: &Trial, site: &Site, channel: &mut Channel) -> Result<()> {
    let socket =
        (trial.contender != Contender::Icmp).then(|| Socket::open(trial, site, channel)).transpose()?;
    let mut buffer = vec![0; trial.size as usize];
    channel.send(&())?;
    let meter = CpuMeter::start();
    if let Some(socket) = &socket {
        while let length @ 1.. = socket.receive(&mut buffer, trial.size as usize, u64::MAX, channel)? {
            socket.send(&buffer[..length], channel)?;
            interrupt::check()?;
        }
    }
    let cpu = socket.is_some().then(|| meter.read());
    channel.receive_within::<()>(std::time::Duration::MAX)?;
    channel.send(&cpu)
}
