//! The TCP connection on which the two sides agree what to run. Each message is a line of JSON.

use std::collections::VecDeque;
use std::fmt;
use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv, sockopt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::interrupt;

/// perftest's port.
pub const DEFAULT_PORT: u16 = 18515;
const PROTOCOL: u32 = 1;
/// Room for the counters of the most queue pairs.
const MAX_UNREAD_BYTES: usize = 8 << 20;
/// Neither side runs more than a few messages ahead of the other.
const MAX_UNREAD_MESSAGES: usize = 16;
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
const ANSWER_PATIENCE: Duration = Duration::from_secs(120);
/// How long a measurement may take to wind down after Ctrl-C, before the peer counts as stuck.
const STOP_PATIENCE: Duration = Duration::from_secs(3);
/// How often a sleeper looks for Ctrl-C.
pub const NAP: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

impl Role {
    /// What to call the other side.
    pub fn peer(self) -> &'static str {
        match self {
            Self::Client => "the server",
            Self::Server => "the client",
        }
    }
}

/// The other side failed or went away, so it need not be told.
#[derive(Debug)]
pub struct PeerFailure(String);

impl fmt::Display for PeerFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for PeerFailure {}

#[derive(Serialize, Deserialize)]
struct Greeting {
    adverb: u32,
    command: String,
}

#[derive(Serialize, Deserialize)]
enum Message<T> {
    Value(T),
    /// Why the sender has given up.
    Failure(String),
    /// The sender has left a [`Channel::step`], whether it failed or not.
    StepEnd,
    /// The sender was interrupted, and wants what has been measured so far.
    Stop,
}

pub struct Channel {
    stream: TcpStream,
    role: Role,
    partial_line: Vec<u8>,
    unread: VecDeque<Message<Value>>,
    closed: bool,
    stops_gently: bool,
    /// When this side noticed its own interrupt.
    interrupted_at: Option<Instant>,
    peer_interrupted: bool,
}

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!(
                "cannot listen on {address}: another server has the port; choose one with -p on both sides"
            )
        }
        _ => anyhow!("cannot listen on {address}: {error}"),
    })
}

/// Sleeps until one of `descriptors` is readable, a signal arrives or `timeout` passes.
pub fn await_readable<const N: usize>(descriptors: [BorrowedFd<'_>; N], timeout: Duration) -> Result<bool> {
    let mut watched = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    match poll(&mut watched, Some(&timeout.try_into()?)) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

/// Text from another host, with nothing in it that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars().take(2000).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// A server's addresses, those of IPv4 first. There is at least one.
pub fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let bare = host.trim().trim_start_matches('[').trim_end_matches(']');
    let mut addresses: Vec<_> = (bare, port)
        .to_socket_addrs()
        .with_context(|| format!("cannot resolve the server {host:?} (a port goes after -p)"))?
        .collect();
    ensure!(!addresses.is_empty(), "the server {host:?} has no address");
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

/// Listens on IPv6 and IPv4 together, or on IPv4 where the host has no IPv6.
pub fn listen_everywhere(port: u16) -> Result<TcpListener> {
    listen((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|_| listen((Ipv4Addr::UNSPECIFIED, port).into()))
}

impl Channel {
    /// Connects to a server of `command`, and keeps trying for a few seconds while it starts.
    pub fn connect(addresses: &[SocketAddr], command: &str) -> Result<Self> {
        let deadline = Instant::now() + CONNECT_PATIENCE;
        let mut tries = addresses.iter().cycle();
        let stream = loop {
            let address = tries.next().context("the server has no address")?;
            match TcpStream::connect_timeout(address, CONNECT_PATIENCE / 2) {
                Ok(stream) => break stream,
                Err(error) if Instant::now() > deadline => bail!(
                    "cannot reach a server at {address}: {error}; start `adverb {command}` there first, and name \
                     the address that it says it listens on"
                ),
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
            interrupt::check()?;
        };
        let mut channel = Self::new(stream, Role::Client)?;
        channel.send(&Greeting { adverb: PROTOCOL, command: command.into() })?;
        channel.receive::<()>()?;
        Ok(channel)
    }

    /// Waits for a client of `command`. Whatever else connects is turned away.
    pub fn accept(listener: &TcpListener, command: &str) -> Result<Self> {
        loop {
            interrupt::check()?;
            if !await_readable([listener.as_fd()], NAP)? {
                continue;
            }
            let (stream, from) = listener.accept()?;
            let greeted = Self::new(stream, Role::Server).and_then(|mut channel| {
                channel.reporting(|channel| channel.answer_greeting(command))?;
                Ok(channel)
            });
            match greeted {
                Ok(channel) => return Ok(channel),
                Err(error) => eprintln!("Turned away {from}: {error:#}"),
            }
        }
    }

    fn answer_greeting(&mut self, command: &str) -> Result<()> {
        let greeting: Greeting = self.receive_within(CONNECT_PATIENCE)?;
        ensure!(greeting.adverb == PROTOCOL, "the two sides' versions of adverb do not work together");
        let asked = printable(&greeting.command);
        ensure!(asked == command, "it runs `adverb {command}`, and the client `adverb {asked}`");
        self.send(&())
    }

    /// Takes over a connection whose ends need no introduction.
    pub fn new(stream: TcpStream, role: Role) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(ANSWER_PATIENCE))?;
        // A host that vanishes is noticed within half a minute.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(10))?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(2))?;
        Ok(Self {
            stream,
            role,
            partial_line: Vec::new(),
            unread: VecDeque::new(),
            closed: false,
            stops_gently: false,
            interrupted_at: None,
            peer_interrupted: false,
        })
    }

    /// From now on Ctrl-C asks both sides to stop measuring, and is an error only if they take too long.
    pub fn stop_gently(&mut self) {
        self.stops_gently = true;
    }

    /// Whether either side is known to have been interrupted.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.interrupted_at.is_some() || self.peer_interrupted
    }

    fn heed_interrupt(&mut self) -> Result<()> {
        if !(self.stops_gently && interrupt::is_raised()) {
            return interrupt::check();
        }
        if self.interrupted_at.is_none() {
            self.interrupted_at = Some(Instant::now());
            // If the other side has gone, the next read says so.
            let _ = self.write_line(&Message::<()>::Stop);
        }
        let is_overdue = self.interrupted_at.is_some_and(|at| at.elapsed() > STOP_PATIENCE);
        ensure!(!is_overdue, "interrupted, and the measurement did not end within {STOP_PATIENCE:?}");
        Ok(())
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        Ok(canonical(self.stream.local_addr()?))
    }

    pub fn peer_address(&self) -> Result<SocketAddr> {
        Ok(canonical(self.stream.peer_addr()?))
    }

    pub fn send(&mut self, value: &impl Serialize) -> Result<()> {
        self.write_line(&Message::Value(value)).or_else(|error| self.check().and(Err(error)))
    }

    fn write_line(&mut self, message: &Message<impl Serialize>) -> Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.stream.write_all(&line).with_context(|| format!("cannot write to {}", self.role.peer()))
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive_within(ANSWER_PATIENCE)
    }

    pub fn receive_within<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T> {
        let start = Instant::now();
        loop {
            if let Some(value) = self.try_receive()? {
                return Ok(value);
            }
            ensure!(start.elapsed() < patience, "{} has said nothing for {patience:?}", self.role.peer());
            await_readable([self.as_fd()], NAP)?;
        }
    }

    /// Sends `mine`, and returns what the other side sent at the same point.
    pub fn exchange<T: DeserializeOwned>(&mut self, mine: &impl Serialize) -> Result<T> {
        self.send(mine)?;
        self.receive()
    }

    pub fn try_receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.read_on()?;
        match self.unread.pop_front() {
            None => Ok(None),
            Some(Message::Value(value)) => T::deserialize(value).map(Some).map_err(|e| self.garbled(e)),
            Some(other) => {
                self.unread.push_front(other);
                self.check()?;
                bail!("{} is a step ahead; it is probably another version of adverb", self.role.peer())
            }
        }
    }

    /// Whether the other side has sent something that has not been received yet.
    pub fn has_spoken(&mut self) -> Result<bool> {
        self.check().map(|()| !self.unread.is_empty())
    }

    /// Fails if the other side has failed or gone, or this one was interrupted. It never blocks.
    pub fn check(&mut self) -> Result<()> {
        self.read_on()?;
        match self.unread.iter().find(|message| !matches!(message, Message::Value(_))) {
            Some(Message::Failure(reason)) => Err(self.failure(reason)),
            _ => Ok(()),
        }
    }

    fn failure(&self, reason: &str) -> anyhow::Error {
        anyhow!(PeerFailure(format!("{} failed: {}", self.role.peer(), printable(reason))))
    }

    fn read_on(&mut self) -> Result<()> {
        self.heed_interrupt()?;
        let peer = self.role.peer();
        let mut bytes = [0; 4096];
        while !self.closed {
            match recv(&self.stream, &mut bytes, RecvFlags::DONTWAIT) {
                Ok((0, _)) | Err(Errno::CONNRESET) => self.closed = true,
                Ok((count, _)) => self.take_in(&bytes[..count])?,
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(error) => {
                    bail!(PeerFailure(format!("lost {peer}: {error}; its host or the network is down")))
                }
            }
        }
        if self.closed && self.unread.is_empty() {
            bail!(PeerFailure(format!("{peer} hung up without a word: it was probably killed, or crashed")));
        }
        Ok(())
    }

    fn take_in(&mut self, bytes: &[u8]) -> Result<()> {
        let peer = self.role.peer();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.partial_line.extend_from_slice(piece);
            ensure!(
                self.partial_line.len() <= MAX_UNREAD_BYTES && self.unread.len() <= MAX_UNREAD_MESSAGES,
                "{peer} sent more than the limit of {MAX_UNREAD_MESSAGES} messages of {MAX_UNREAD_BYTES} bytes"
            );
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.partial_line);
                match serde_json::from_slice(&line).map_err(|e| self.garbled(e))? {
                    Message::Stop => self.peer_interrupted = true,
                    message => self.unread.push_back(message),
                }
            }
        }
        Ok(())
    }

    fn garbled(&self, error: serde_json::Error) -> anyhow::Error {
        let detail = printable(&error.to_string());
        anyhow!("{} is not adverb, or is another version of it ({detail})", self.role.peer())
    }

    /// Runs `work`. If it fails the other side is told why, or else the error gains that side's own story.
    pub fn reporting<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        work(self).map_err(|error| {
            if error.is::<PeerFailure>() {
                return error;
            }
            let story = self.check().err().filter(anyhow::Error::is::<PeerFailure>);
            let _ = self.write_line(&Message::<()>::Failure(format!("{error:#}")));
            // Both sides often meet the same error.
            match story.filter(|story| !story.to_string().ends_with(&format!("{error:#}"))) {
                Some(story) => error.context(story.to_string()),
                None => error,
            }
        })
    }

    /// Runs `work` as one step of many: even if it fails, on either side, both are in step again afterwards.
    ///
    /// The outer error means that the conversation is over.
    pub fn step<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<Result<T>> {
        let mut outcome = self.reporting(work);
        self.read_on()?;
        self.write_line(&Message::<()>::StepEnd)?;
        let start = Instant::now();
        loop {
            match self.unread.pop_front() {
                Some(Message::StepEnd) => return Ok(outcome),
                Some(Message::Failure(reason)) => outcome = outcome.and_then(|_| Err(self.failure(&reason))),
                Some(Message::Value(_) | Message::Stop) => {}
                None => {
                    ensure!(start.elapsed() < ANSWER_PATIENCE, "{} has stopped answering", self.role.peer());
                    await_readable([self.as_fd()], NAP)?;
                    self.read_on()?;
                }
            }
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// A dual-stack listener sees IPv4 peers as mapped IPv6 addresses.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
