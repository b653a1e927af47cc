//! The state that the program's calls and the service's thread share.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use super::bindings::Bindings;
use super::relay::{Relay, Reservation};
use crate::clock;
use crate::device::closing::Closing;
use crate::device::soft;
use crate::engine::Notice;
use crate::error::{Error, Result};
use crate::options::DeviceName;
use crate::threads::{Alarm, Worker};
use crate::time::{Instant, Interval};
use crate::transport::cm::{ListenerId, Manager, requester_port};
use crate::types::{DeviceKind, ListenConfig};
use crate::wire::ROCE_PORT;
use crate::wire::cm::{IpHeader, Mad, Message};

/// Datagrams handled in one hold of the lock.
const BURST: usize = 64;
/// How often a listener without port 4791 looks whether its owner has gone.
const TAKEOVER_INTERVAL: Interval = Interval::millis(200);
/// How often a device without a progress thread is polled.
const POLL_INTERVAL: Interval = Interval::millis(2);
const LONGEST_SLEEP: Interval = Interval::millis(3_600_000);

/// A running connection manager. Dropping it stops its thread.
pub struct Service {
    thread: Mutex<Option<Worker>>,
    shared: Arc<Shared>,
    closing: Closing,
}

struct Shared {
    /// Where the device receives.
    local: SocketAddr,
    device: soft::Device,
    state: Mutex<State>,
    epoll: OwnedFd,
    wake: Arc<Alarm>,
}

pub struct State {
    pub manager: Manager,
    device: soft::Device,
    relay: Relay,
    pub bindings: Bindings,
    listeners: BTreeMap<ListenerId, Vec<Reservation>>,
    /// A second device, which holds port 4791 for the address's listeners after its owner has gone.
    stand_in: Option<Service>,
    next_takeover: Instant,
    sleeping_until: Instant,
}

impl Service {
    pub fn open(device: &soft::Device) -> Result<Self> {
        let failed = |e| Error::os("start the connection manager", e);
        let (info, is_shm) = (device.info(), device.info().kind == DeviceKind::Shm);
        let local = SocketAddr::new(info.gid.ip(), if is_shm { ROCE_PORT } else { info.udp_port });
        let wake = Alarm::new()?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        epoll::add(&epoll, &wake, epoll::EventData::new_u64(0), epoll::EventFlags::IN).map_err(failed)?;
        device.open_management(wake.clone());
        let mut relay = Relay::new(local.ip(), is_shm.then(|| info.name.clone()));
        if local.port() != ROCE_PORT {
            // Without it, a connection to another stack still fails, but only at its timeout.
            let _ = relay.reserve(Reservation::Device(local.port()), epoll.as_fd());
        }
        let mut manager = Manager::new(local, Box::new(|| crate::random::u64() as u32));
        manager.ignores_addresses = is_shm;
        let state = Mutex::new(State {
            manager,
            device: device.clone(),
            relay,
            bindings: Bindings::default(),
            listeners: BTreeMap::new(),
            stand_in: None,
            next_takeover: Instant::ZERO,
            sleeping_until: Instant::ZERO,
        });
        let shared = Arc::new(Shared { local, device: device.clone(), state, epoll, wake });
        let service = Self { shared, thread: Mutex::default(), closing: Closing::default() };
        if device.has_progress_thread() && !is_shm {
            service.start()?;
        }
        Ok(service)
    }

    /// Starts its thread. On `shm`, or with `progress=off`, there is none until the program listens or connects.
    pub fn start(&self) -> Result<()> {
        let mut thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner);
        if thread.is_none() {
            let shared = self.shared.clone();
            *thread = Some(Worker::spawn("adverb-cm", shared.wake.clone(), move |_| shared.run())?);
        }
        Ok(())
    }

    pub fn device(&self) -> &soft::Device {
        &self.shared.device
    }

    pub fn local(&self) -> SocketAddr {
        self.shared.local
    }

    /// Runs `work` with the time, then sends and signals what it caused.
    pub fn with<T>(&self, work: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.shared.lock();
        let now = clock::instant();
        let result = work(&mut state, now);
        state.flush(now);
        if self.shared.next_deadline(&state) < state.sleeping_until {
            state.sleeping_until = Instant::ZERO;
            self.shared.wake.ring();
        }
        result
    }

    /// Reserves a port, any free one for 0, on each address that `config` covers.
    pub fn listen(&self, port: u16, config: &ListenConfig) -> Result<ListenerId> {
        let (mut config, is_shm) = (*config, self.device().info().kind == DeviceKind::Shm);
        if let Some(address) = config.address.take_if(|_| is_shm).filter(|ip| !ip.is_unspecified()) {
            crate::link::shm::check_address(address).map_err(|_| crate::link::not_ours(address))?;
        }
        let covers = |own: &IpAddr| match config.address {
            Some(wildcard) if wildcard.is_unspecified() => wildcard.is_ipv4() == own.is_ipv4(),
            address => address.is_none_or(|address| address == *own),
        };
        let addresses: Vec<_> =
            [self.local().ip()].into_iter().chain(self.device().other_addresses()).filter(covers).collect();
        let named = config.address.unwrap_or(self.local().ip());
        if addresses.is_empty() && !named.is_unspecified() {
            return Err(crate::link::not_ours(named));
        }
        self.with(|state, _| {
            for _ in 0..if port == 0 { 100 } else { 1 } {
                let chosen = if port == 0 { state.manager.random_port() } else { port };
                let id =
                    ListenerId { address: config.address, ..Manager::service_id(config.qp_type, chosen) };
                let mut held = Vec::new();
                let reserved = addresses.iter().map(|&ip| Reservation::Service(id.service, ip)).try_for_each(
                    |reservation| {
                        state
                            .relay
                            .reserve(reservation, self.shared.epoll.as_fd())
                            .map(|()| held.push(reservation))
                    },
                );
                if reserved.is_ok() && state.manager.listen(id, &config) {
                    state.listeners.insert(id, held);
                    if self.local().port() != ROCE_PORT {
                        state.take_over(self.local().ip());
                    }
                    return Ok(id);
                }
                held.into_iter().for_each(|reservation| state.relay.release(reservation));
                if let Some(e) = reserved.err().filter(|&e| e != Errno::ADDRINUSE) {
                    return Err(Error::os(format_args!("reserve port {chosen}"), e));
                }
            }
            let address = match is_shm {
                true => format!("port {port} of {}", self.device().info().name),
                false => SocketAddr::new(named, port).to_string(),
            };
            Err(Error::new(
                libc::EADDRINUSE,
                format!("{address} already has a listener; choose another port, or 0 for any"),
            ))
        })
    }

    pub fn stop_listening(&self, id: ListenerId) {
        self.with(|state, now| {
            state.manager.stop_listening(now, id);
            state
                .listeners
                .remove(&id)
                .into_iter()
                .flatten()
                .for_each(|reservation| state.relay.release(reservation));
            if state.listeners.is_empty() {
                state.stand_in = None;
            }
        });
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.closing.begin();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn waits_for_port(&self, state: &State) -> bool {
        self.local.port() != ROCE_PORT && !state.listeners.is_empty() && state.stand_in.is_none()
    }

    fn next_deadline(&self, state: &State) -> Instant {
        let takeover = self.waits_for_port(state).then_some(state.next_takeover);
        state.manager.next_deadline().into_iter().chain(takeover).min().unwrap_or(Instant::NEVER)
    }

    fn run(&self) {
        while let Some(until) = self.serve() {
            let wait = until - clock::instant();
            let wait =
                wait.min(if self.device.has_progress_thread() { LONGEST_SLEEP } else { POLL_INTERVAL });
            let timeout = Timespec::try_from(Duration::from(wait)).ok();
            let mut events = [std::mem::MaybeUninit::uninit(); 8];
            let _ = epoll::wait(&self.epoll, &mut events, timeout.as_ref());
        }
    }

    /// Does what is due. Returns when to come back, or `None` to stop.
    fn serve(&self) -> Option<Instant> {
        let mut guard = self.lock();
        self.wake.clear();
        let state = Some(&mut *guard).filter(|_| !self.wake.must_stop())?;
        if !self.device.has_progress_thread() {
            self.device.progress();
        }
        let now = clock::instant();

        state.manager.other_addresses = self.device.other_addresses();
        let (notices, mut datagrams) = (self.device.take_notices(BURST), Vec::new());
        let (mut more, mut lost) = (notices.len() == BURST, Vec::new());
        for notice in notices {
            match notice {
                Notice::Datagram(source, mad) if self.hand_on(state, source, &mad) => {}
                Notice::Datagram(source, mad) => datagrams.push((source, mad)),
                Notice::PeerLost(qpn) => lost.push(qpn),
            }
        }
        more |= state.relay.receive(self.epoll.as_fd(), &mut datagrams);
        datagrams.iter().for_each(|(source, mad)| state.manager.handle_datagram(now, *source, mad));
        state.manager.handle_lost_peers(now, &lost);

        state.manager.handle_timeout(now);
        if self.waits_for_port(state) && now >= state.next_takeover {
            state.next_takeover = now + TAKEOVER_INTERVAL;
            state.take_over(self.local.ip());
        }
        state.flush(now);
        state.sleeping_until = if more { Instant::ZERO } else { self.next_deadline(state) };
        Some(state.sleeping_until)
    }

    /// Returns true if the datagram is another process's on this address.
    fn hand_on(&self, state: &State, source: IpAddr, mad: &Mad) -> bool {
        let (service, header) = match &mad.message {
            Message::Req(req) => (Some(req.service), IpHeader::parse(&req.private_data)),
            Message::SidrReq(req) => (Some(req.service), IpHeader::parse(&req.private_data)),
            _ => (None, None),
        };
        let asked = service.zip(header.map(|(header, _)| header.destination.to_canonical()));
        let asked = asked.filter(|&(service, ip)| state.manager.listener_for(service, ip).is_none());
        let service = asked.map(|(service, ip)| Reservation::Service(service, ip));
        let device = requester_port(mad).filter(|&port| port != self.local.port()).map(Reservation::Device);
        service.or(device).is_some_and(|reservation| state.relay.hand_on(reservation, source, mad))
    }
}

impl State {
    /// Queue pairs move before messages go, so that their last ACK is ahead of a DREQ.
    pub fn flush(&mut self, now: Instant) {
        self.bindings.update(&mut self.manager, now);
        while let Some((from, to, mad)) = self.manager.poll_transmit() {
            match self.manager.ignores_addresses {
                false => self.device.send_management(from, to, &mad),
                true if to.port() == ROCE_PORT => self.send_on_shm(now, to, &mad),
                true => {}
            }
        }
    }

    /// A request goes to whoever has reserved its port, or else to this device, which refuses it. Everything else
    /// goes through the ring, behind the queue pairs' last ACKs.
    fn send_on_shm(&mut self, now: Instant, to: SocketAddr, mad: &Mad) {
        let own = self.device.info().gid.ip();
        match self.manager.service_of(mad) {
            Some(service) if self.relay.hand_on(Reservation::Service(service, own), own, mad) => {}
            None if to.ip() != own => self.device.send_management(None, to, mad),
            _ => {
                self.manager.handle_datagram(now, own, mad);
                self.bindings.update(&mut self.manager, now);
            }
        }
    }

    /// Takes port 4791 if it is free.
    fn take_over(&mut self, ip: IpAddr) {
        // Opening a device costs far more than this look.
        let taken =
            || UdpSocket::bind((ip, ROCE_PORT)).is_err_and(|e| e.raw_os_error() == Some(libc::EADDRINUSE));
        if self.stand_in.is_none() && !taken() {
            let addresses = if self.device.other_addresses().is_empty() { "one" } else { "all" };
            let device = DeviceName::parse(&format!("udp:{ip},port={ROCE_PORT},addresses={addresses}"))
                .and_then(|name| soft::Device::open(name, ""));
            self.stand_in = device.and_then(|device| Service::open(&device)).ok();
        }
    }
}
