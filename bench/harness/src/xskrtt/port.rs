//! Messages in and out of an AF_XDP socket, for both roles.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use adverb::xsk::{self, Config, Envelope, Info, Poller, Socket, Timestamps};
use anyhow::{Result, bail};

use super::args::Args;
use super::message::Message;
use crate::host;

/// A spinning side lets others run this often: rarely enough to miss most packets, yet two sides can share a core.
const YIELD_PERIOD: Duration = Duration::from_micros(200);
/// The longest sleep, in case a signal comes just before it.
const NAP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum Checksum {
    Omitted,
    Ours,
    Offloaded,
}

/// A datagram for our port.
pub struct Arrival {
    /// When user space saw it, on the clock of [`xsk::now`].
    pub time: u64,
    pub timestamps: Timestamps,
    /// With its envelope and its payload's length. `None` if it is not of this protocol.
    pub message: Option<(Message, Envelope, usize)>,
}

pub struct Port {
    _polling: Option<PollingThread>,
    socket: Socket,
    checksum: Checksum,
    debug: bool,
    flushed: bool,
    yielded: Instant,
}

impl Port {
    pub fn open(args: &Args, config: &Config) -> Result<Self> {
        let cpus = host::allowed_cpus()?;
        args.cpu.map(host::pin).transpose()?;
        let mut socket = Socket::open(&args.interface, config)?;
        let next_cpu = args.cpu.map(|ours| cpus.iter().copied().find(|&cpu| cpu > ours).unwrap_or(cpus[0]));
        let poller = args.threaded.then(|| socket.split_poller()).transpose()?;
        let checksum = match (args.no_checksum, args.offload_checksum, socket.info().checksum_offload) {
            (true, ..) => Checksum::Omitted,
            (_, true, true) => Checksum::Offloaded,
            (_, true, false) => {
                eprintln!("-C is not in effect: this kernel or driver has no checksum offload for AF_XDP");
                Checksum::Ours
            }
            _ => Checksum::Ours,
        };
        let _polling = poller.map(|poller| PollingThread::start(poller, next_cpu));
        Ok(Self { _polling, socket, checksum, debug: args.debug, flushed: true, yielded: Instant::now() })
    }

    pub fn info(&self) -> &Info {
        self.socket.info()
    }

    pub fn envelope_to(&self, peer: SocketAddr) -> Result<Envelope> {
        Ok(self.socket.envelope_to(peer)?)
    }

    pub fn envelope_back(&self, request: &Envelope) -> Envelope {
        self.socket.envelope_back(request)
    }

    pub fn on_our_vlan(&self, mut envelope: Envelope) -> Envelope {
        envelope.vlan = self.info().vlan;
        envelope
    }

    pub fn max_payload(&self, envelope: &Envelope) -> usize {
        self.info().max_frame.saturating_sub(envelope.headers_len())
    }

    /// Sends `message` in a payload of at least `length` bytes, and with a `tag` asks for its timestamps. Gives
    /// the time at which it was submitted, or `None` if the ring is full.
    pub fn send(
        &mut self,
        to: &Envelope,
        message: &Message,
        length: usize,
        tag: Option<u64>,
    ) -> Result<Option<u64>> {
        let frame = match self.socket.reserve(to.headers_len() + length.max(message.min_len())) {
            Err(error) if error.errno() == libc::ENOMEM => return self.flush().map(|()| None),
            outcome => outcome?,
        };
        message.write(&mut frame[to.headers_len()..]);
        to.write(frame);
        match self.checksum {
            Checksum::Omitted => {}
            Checksum::Ours => to.write_checksum(frame),
            Checksum::Offloaded => self.socket.request_checksum()?,
        }
        if let Some(tag) = tag {
            self.socket.request_timestamps(tag)?;
        }
        let submitted = xsk::now();
        self.flush()?;
        if self.debug {
            eprintln!("{submitted} sent {message:?} to {}", to.destination);
        }
        Ok(Some(submitted))
    }

    /// An interface that is down only loses probes.
    fn flush(&mut self) -> Result<()> {
        match self.socket.flush() {
            Ok(all) => self.flushed = all,
            Err(error) if error.errno() == libc::ENETDOWN => self.flushed = true,
            Err(error) => bail!(error),
        }
        Ok(())
    }

    pub fn collect_timestamps(&mut self) -> Option<(u64, Timestamps)> {
        self.socket.collect_timestamps()
    }

    pub fn receive(&mut self) -> Option<Arrival> {
        let mut arrival = None;
        self.socket.receive(1, |frame| {
            let time = xsk::now();
            let message = Envelope::parse(frame.bytes).and_then(|(envelope, payload)| {
                Some((Message::parse(&frame.bytes[payload.clone()])?, envelope, payload.len()))
            });
            if self.debug {
                let what = message.map(|(message, envelope, _)| (message, envelope.source));
                eprintln!("{time} received {what:?} on queue {}, {:?}", frame.queue, frame.timestamps);
            }
            arrival = Some(Arrival { time, timestamps: frame.timestamps, message });
        });
        arrival
    }

    /// Keeps the driver going and leaves what has arrived in its ring.
    pub fn receive_nothing(&mut self) {
        self.socket.receive(0, |_| {});
    }

    /// One turn of a loop that waits by spinning.
    pub fn spin(&mut self, now: Instant) -> Result<()> {
        if now.saturating_duration_since(self.yielded) > YIELD_PERIOD {
            thread::yield_now();
            self.yielded = Instant::now();
        }
        if self.flushed { Ok(()) } else { self.flush() }
    }

    /// Sleeps until a packet comes, for at most `time`.
    pub fn sleep(&mut self, time: Duration) -> Result<()> {
        self.socket.wait(time.min(NAP))?;
        self.flush()
    }
}

/// Busy-polls the driver until it is dropped.
struct PollingThread {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl PollingThread {
    fn start(poller: Poller, cpu: Option<u32>) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            if let Some(Err(error)) = cpu.map(host::pin) {
                eprintln!("the polling thread is not pinned: {error:#}");
            }
            while !stopped.load(Ordering::Relaxed) {
                poller.poll();
            }
        });
        Self { stop, thread: Some(thread) }
    }
}

impl Drop for PollingThread {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
