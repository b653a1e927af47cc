//! The state that the program's calls and the service's thread share.

use std::collections::hash_map::RandomState;
use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use super::mailbox::Mailbox;
use super::relay::{Claim, Relay};
use super::ties::{Flag, Ties};
use crate::clock;
use crate::device::soft;
use crate::error::{Error, Result};
use crate::options::DeviceName;
use crate::transport::cm::{Manager, requester_port};
use crate::types::ListenConfig;
use crate::wire::ROCE_PORT;
use crate::wire::cm::{Mad, Message, ServiceId, SidrReq};

/// Datagrams handled in one hold of the lock.
const BURST: usize = 64;
/// How often a listener without port 4791 looks whether its owner has gone.
const TAKEOVER_INTERVAL: u64 = 200_000_000;
/// How often a device without a progress thread is polled.
const POLL_INTERVAL: u64 = 2_000_000;
const LONGEST_SLEEP: u64 = 3_600_000_000_000;
/// How long the owner of port 4791 has to show that it hands requests on.
const PROBE_TIME: u64 = 5_000_000_000;
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// A running connection manager. Dropping it stops its thread.
pub struct Service {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

struct Shared {
    /// Where the device receives.
    local: SocketAddr,
    device: soft::Device,
    state: Mutex<State>,
    probe_returned: Condvar,
    epoll: OwnedFd,
    wake: Arc<Flag>,
}

pub struct State {
    pub manager: Manager,
    pub mailbox: Mailbox,
    relay: Relay,
    pub ties: Ties,
    listeners: usize,
    /// A second device, which holds port 4791 for the address's listeners after its owner has gone.
    stand_in: Option<Service>,
    next_takeover: u64,
    probes_returned: u64,
    sleeping_until: u64,
    stopping: bool,
}

impl Service {
    pub fn start(device: &soft::Device) -> Result<Self> {
        let failed = |e| Error::os("start the connection manager", e);
        let local = SocketAddr::new(device.info().gid.ip(), device.info().udp_port);
        let (mailbox, wake) = (Mailbox::open(device)?, Flag::new()?);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        for fd in [mailbox.event_fd(), wake.as_fd()] {
            epoll::add(&epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN).map_err(failed)?;
        }
        let mut relay = Relay::new(local.ip());
        if local.port() != ROCE_PORT {
            // Without it, a connection to another stack still fails, but only at its timeout.
            let _ = relay.claim(Claim::Device(local.port()), epoll.as_fd());
        }
        // A keyed hash of a counter, which peers cannot predict.
        let (key, mut counter) = (RandomState::new(), 0u64);
        let random = move || {
            counter += 1;
            key.hash_one(counter) as u32
        };
        let state = Mutex::new(State {
            manager: Manager::new(local, Box::new(random)),
            mailbox,
            relay,
            ties: Ties::default(),
            listeners: 0,
            stand_in: None,
            next_takeover: 0,
            probes_returned: 0,
            sleeping_until: 0,
            stopping: false,
        });
        let shared = Arc::new(Shared {
            local,
            device: device.clone(),
            state,
            probe_returned: Condvar::new(),
            epoll,
            wake,
        });
        let for_thread = shared.clone();
        let thread = Some(crate::threads::spawn("adverb-cm", move || for_thread.run())?);
        Ok(Self { shared, thread, process: std::process::id() })
    }

    pub fn device(&self) -> &soft::Device {
        &self.shared.device
    }

    pub fn local(&self) -> SocketAddr {
        self.shared.local
    }

    /// Runs `work` with the time, then sends and signals what it caused.
    pub fn with<T>(&self, work: impl FnOnce(&mut State, u64) -> T) -> T {
        let mut state = self.shared.lock();
        let now = clock::now();
        let result = work(&mut state, now);
        state.flush(now);
        if self.shared.next_deadline(&state) < state.sleeping_until {
            state.sleeping_until = 0;
            self.shared.wake.set(true);
        }
        result
    }

    /// Claims a port on this address, any free one for 0.
    pub fn listen(&self, port: u16, config: &ListenConfig) -> Result<ServiceId> {
        self.with(|state, _| {
            for _ in 0..if port == 0 { 100 } else { 1 } {
                let chosen = if port == 0 { state.manager.random_port() } else { port };
                let service = Manager::service_id(config.qp_type, chosen);
                match state.relay.claim(Claim::Service(service), self.shared.epoll.as_fd()) {
                    Ok(()) if state.manager.listen(service, config) => {
                        state.listeners += 1;
                        return Ok(service);
                    }
                    Ok(()) => state.relay.release(Claim::Service(service)),
                    Err(Errno::ADDRINUSE) => {}
                    Err(e) => return Err(Error::os(format_args!("claim port {chosen}"), e)),
                }
            }
            let address = SocketAddr::new(self.local().ip(), port);
            Err(Error::new(
                libc::EADDRINUSE,
                format!("{address} already has a listener; choose another port, or 0 for any"),
            ))
        })
    }

    pub fn stop_listening(&self, service: ServiceId) {
        self.with(|state, now| {
            state.manager.stop_listening(now, service);
            state.relay.release(Claim::Service(service));
            state.listeners -= 1;
            if state.listeners == 0 {
                state.stand_in = None;
            }
        });
    }

    /// Makes sure that requests for `service` get here, by sending one to port 4791 and waiting for it.
    pub fn check_reachable(&self, service: ServiceId) -> Result<()> {
        let Shared { local, probe_returned, .. } = &*self.shared;
        let owner = SocketAddr::new(local.ip(), ROCE_PORT);
        let probe = Mad {
            transaction: 0,
            udp_port: local.port(),
            message: SidrReq { service, ..SidrReq::default() }.into(),
        };
        let mut state = self.shared.lock();
        let (returned, deadline) = (state.probes_returned, clock::now() + PROBE_TIME);
        while *local != owner && state.probes_returned == returned && !state.take_over(local.ip()) {
            if clock::now() > deadline {
                let cause = format!(
                    "connection requests arrive at UDP {owner}, and the program that has that port does not hand them on"
                );
                return Err(Error::new(libc::EADDRINUSE, cause).cure(
                    "it is another user's, the kernel's Soft-RoCE, or an adverb device of kind xdp or with progress=off: listen on another IP address",
                ));
            }
            state.mailbox.send([(owner, probe)]);
            state =
                probe_returned.wait_timeout(state, PROBE_INTERVAL).unwrap_or_else(PoisonError::into_inner).0;
        }
        Ok(())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // A forked child has the handle but not the thread.
        if std::process::id() != self.process {
            return std::mem::forget(self.thread.take());
        }
        let mut state = self.shared.lock();
        state.stopping = true;
        self.shared.wake.set(true);
        drop(state);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn waits_for_port(&self, state: &State) -> bool {
        self.local.port() != ROCE_PORT && state.listeners > 0 && state.stand_in.is_none()
    }

    fn next_deadline(&self, state: &State) -> u64 {
        let takeover = self.waits_for_port(state).then_some(state.next_takeover);
        state.manager.next_deadline().into_iter().chain(takeover).min().unwrap_or(u64::MAX)
    }

    fn run(&self) {
        while let Some(until) = self.serve() {
            let wait = until.saturating_sub(clock::now());
            let wait =
                wait.min(if self.device.has_progress_thread() { LONGEST_SLEEP } else { POLL_INTERVAL });
            let timeout = Timespec::try_from(Duration::from_nanos(wait)).ok();
            let mut events = [std::mem::MaybeUninit::uninit(); 8];
            let _ = epoll::wait(&self.epoll, &mut events, timeout.as_ref());
        }
    }

    /// Does what is due. Returns when to come back, or `None` to stop.
    fn serve(&self) -> Option<u64> {
        let mut guard = self.lock();
        let state = Some(&mut *guard).filter(|state| !state.stopping)?;
        self.wake.set(false);
        if !self.device.has_progress_thread() {
            self.device.progress();
        }
        let now = clock::now();

        state.mailbox.arm();
        let mut received = 0;
        while received < BURST
            && let Some((source, mad)) = state.mailbox.receive()
        {
            received += 1;
            match mad {
                None => self.device.count_malformed(),
                Some(mad) if self.hand_on(state, source, &mad) => {}
                Some(mad) => state.manager.handle_datagram(now, source, &mad),
            }
        }

        let mut handed_on = Vec::new();
        let more = state.relay.receive(self.epoll.as_fd(), &mut handed_on) || received == BURST;
        for (source, mad) in handed_on {
            if let Message::SidrReq(SidrReq { request_id: 0, .. }) = mad.message {
                state.probes_returned += 1;
                self.probe_returned.notify_all();
            } else {
                state.manager.handle_datagram(now, source, &mad);
            }
        }

        state.manager.handle_timeout(now);
        if self.waits_for_port(state) && now >= state.next_takeover {
            state.next_takeover = now + TAKEOVER_INTERVAL;
            state.take_over(self.local.ip());
        }
        state.flush(now);
        state.sleeping_until = if more { 0 } else { self.next_deadline(state) };
        Some(state.sleeping_until)
    }

    /// Returns true if the datagram is another process's on this address.
    fn hand_on(&self, state: &State, source: IpAddr, mad: &Mad) -> bool {
        let service = match mad.message {
            Message::Req(req) => Some(req.service),
            Message::SidrReq(req) => Some(req.service),
            _ => None,
        };
        let service = service.filter(|&service| !state.manager.is_listening(service)).map(Claim::Service);
        let device = requester_port(mad).filter(|&port| port != ROCE_PORT).map(Claim::Device);
        self.local.port() == ROCE_PORT
            && service.or(device).is_some_and(|claim| state.relay.hand_on(claim, source, mad))
    }
}

impl State {
    /// Queue pairs move before messages go, so that their last ACK is ahead of a DREQ.
    pub fn flush(&mut self, now: u64) {
        self.ties.update(&mut self.manager, now);
        self.mailbox.send(std::iter::from_fn(|| self.manager.poll_transmit()));
    }

    /// Takes port 4791 if it is free. Returns whether this service holds it.
    fn take_over(&mut self, ip: IpAddr) -> bool {
        // Opening a device costs far more than this look.
        let taken =
            || UdpSocket::bind((ip, ROCE_PORT)).is_err_and(|e| e.raw_os_error() == Some(libc::EADDRINUSE));
        if self.stand_in.is_none() && !taken() {
            let device = DeviceName::parse(&format!("udp:{ip},port={ROCE_PORT}"))
                .and_then(|name| soft::Device::open(name, ""));
            self.stand_in = device.and_then(|device| Service::start(&device)).ok();
        }
        self.stand_in.is_some()
    }
}
