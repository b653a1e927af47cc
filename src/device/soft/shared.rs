//! What all handles of one software device share. The last of them to go closes it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::driver::{Driver, Engine, System};
use super::exit::Closer;
use super::links;
use super::progress::{self, ProgressThread};
use super::reporter::Reporter;
use crate::clock;
use crate::device::closing::Closing;
use crate::engine::{Path, Resources, Settings, numbering};
use crate::error::{Error, Result};
use crate::link::{Control, Link, Opened, Properties, faults, shm};
use crate::memory::MAX_REGIONS;
use crate::options::DeviceName;
use crate::signal::Signal;
use crate::time::Interval;
use crate::transport::{InFlight, MAX_MESSAGE, MAX_READ_DEPTH};
use crate::types::{Address, Capabilities, DeviceInfo, DeviceKind, Gid, Limits, LinkLayer};
use crate::wire::ROCE_PORT;
use crate::wire::ip::{ECN_CAPABLE, ECN_MASK};

/// Seconds. Long enough to look at a stack in a debugger, or to move a container.
const DEFAULT_PATIENCE: f64 = 120.0;
/// With no progress thread, nothing tells a sleeper that another thread has run the engine, so it looks this often.
const LONGEST_NAP: Duration = Duration::from_millis(1);

const LIMITS: Limits = Limits {
    max_message: MAX_MESSAGE,
    max_qps: numbering::ORDINARY.end - numbering::ORDINARY.start,
    max_queue_depth: 1 << 16,
    max_cq_depth: 1 << 22,
    max_sges: 16,
    max_inline: 1024,
    max_regions: MAX_REGIONS,
    max_read_depth: MAX_READ_DEPTH as u32,
};

pub struct Shared {
    pub info: DeviceInfo,
    /// What a peer is taken to hold.
    pub capacity: InFlight,
    pub driver: Arc<Driver>,
    pub event_signal: Arc<Signal>,
    pub progress: Option<ProgressThread>,
    /// After the progress thread, which would compete with it.
    _closer: Closer,
    _reporter: Arc<Reporter>,
    pub control: Arc<dyn Control>,
    mtu_cap: u32,
    traffic_class: u8,
    serial: AtomicU64,
    closing: Closing,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.closing.begin();
    }
}

impl Shared {
    pub fn open(mut name: DeviceName) -> Result<Self> {
        let traffic_class = name.options.number("dscp", 0..=63u8)?.unwrap_or(0) << 2 | ECN_CAPABLE;
        let is_mtu = |mtu: &u32| *mtu >= 256 && mtu.is_power_of_two();
        let mtu_cap = name
            .options
            .take_with("mtu", "256, 512, 1024, 2048 or 4096", |text| text.parse().ok().filter(is_mtu))?;
        let speaks = |text: &str| ["roce", "auto"].iter().position(|wire| text.eq_ignore_ascii_case(wire));
        let channels = name.options.take_with("wire", "auto or roce", speaks)? != Some(0);
        let patience = name.options.number("patience", 0.1..=1e9)?.unwrap_or(DEFAULT_PATIENCE);
        let patience = Interval::from(Duration::from_secs_f64(patience));
        let settings = progress::Settings::take(&mut name.options)?;
        let is_name = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let capture = name.options.take_with("pcap", "a file name", is_name)?;
        let faults = faults::Settings::take(&mut name.options)?;
        let frames = channels && capture.is_none() && faults.is_none();
        let Opened { link, control, mut properties } = links::open(&mut name, traffic_class, frames)?;
        name.options.finish()?;
        let link = links::with_faults(links::tap(link, properties.local, capture)?, faults);
        properties.description.extend(faults.map(|faults| format!(", with faults on purpose ({faults})")));

        let capacity = InFlight { packets: properties.capacity.packets, bytes: properties.capacity.bytes };
        let (control, event_signal) = (Arc::<dyn Control>::from(control), Arc::new(Signal::new()?));
        let reply_time = settings.as_ref().map_or(Interval::ZERO, progress::Settings::reply_time);
        let engine = Engine::new(
            link,
            System,
            Settings { local: properties.local, capacity, channels, patience, reply_time },
            Resources::new(event_signal.clone()),
        );
        let driver =
            Arc::new(Driver::new(engine, settings.as_ref().map(|settings| settings.watchdog.clone()))?);
        let reporter =
            Arc::new(Reporter::new(&properties, faults.map(|faults| faults.to_string()), settings.is_some()));
        let progress = settings
            .map(|settings| {
                ProgressThread::start(settings, driver.clone(), control.clone(), reporter.clone())
            })
            .transpose()?;
        Ok(Self {
            info: describe(properties, mtu_cap),
            capacity,
            _closer: Closer::new(driver.clone()),
            _reporter: reporter,
            driver,
            event_signal,
            progress,
            control,
            mtu_cap: mtu_cap.unwrap_or(u32::MAX),
            traffic_class,
            serial: AtomicU64::new(0),
            closing: Closing::default(),
        })
    }

    /// A number that this device has not given out before.
    pub fn serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    /// The way to `address`, at `port`. This may block, so it is never called under the engine's lock.
    pub fn path(&self, address: &Address, port: u16) -> Result<Path> {
        let ip = address.gid.ip();
        if ip.is_unspecified() || ip.is_multicast() && self.info.kind != DeviceKind::Udp {
            let error = Error::invalid(format!("the peer's GID is {ip}, which is no host's address"));
            return Err(error.cure("RoCE is addressed by GID, so the peer must send its own"));
        }
        let traffic_class =
            address.traffic_class.map_or(self.traffic_class, |class| class & !ECN_MASK | ECN_CAPABLE);
        let (peer, source) =
            (SocketAddr::new(ip, port), address.source.map(Gid::ip).or_else(|| self.source_toward(ip)));
        let route = match source.filter(|&source| source != self.info.gid.ip()) {
            Some(source) => self.control.route_from(source, peer),
            None => self.control.route(peer),
        };
        Ok(Path { route: route?, traffic_class })
    }

    /// The same for one device that is known to be there, which may be reached through shared memory.
    pub fn path_to_device(&self, address: &Address, port: u16) -> Result<Path> {
        let path = self.path(address, port)?;
        Ok(Path { route: self.control.shortcut(path.route)?, ..path })
    }

    /// The address that the kernel would send to `peer` from, if that is one of the device's further ones.
    fn source_toward(&self, peer: IpAddr) -> Option<IpAddr> {
        let others = Some(self.control.other_addresses()).filter(|others| !others.is_empty())?;
        match crate::net::source_toward(peer) {
            Ok(source) => others.contains(&source).then_some(source),
            // A group or a link-local address has no route, but needs a source of its own family.
            Err(_) => {
                [self.info.gid.ip()].into_iter().chain(others).find(|own| own.is_ipv4() == peer.is_ipv4())
            }
        }
    }

    /// The address that packets to `peer` leave from, and their largest path MTU.
    pub fn route(&self, from: Option<IpAddr>, peer: IpAddr) -> Result<(IpAddr, u32)> {
        if self.info.kind == DeviceKind::Shm {
            return shm::check_address(peer).map(|()| (self.info.gid.ip(), self.info.mtu));
        }
        let route =
            self.path(&Address { source: from.map(Gid::from), ..Gid::from(peer).into() }, ROCE_PORT)?.route;
        Ok(route.source.map_or((self.info.gid.ip(), route.mtu.min(self.info.mtu)), |source| {
            (source, route.mtu.min(self.mtu_cap))
        }))
    }

    /// Waits until packets can leave on `path`. The connection manager, which serves many peers, repeats instead.
    pub fn await_next_hop(&self, path: Path) -> Result<Path> {
        self.control.await_next_hop(&path.route).map(|()| path)
    }

    /// Sleeps until the engine has work, for at most `time`. It is for a device with no progress thread.
    pub fn await_packets(&self, time: Duration) {
        let due =
            self.driver.control(|engine| engine.link.prepare_to_sleep().then(|| engine.next_deadline()));
        let Some(due) = due else { return };
        let time = time.min(LONGEST_NAP).min((due - clock::instant()).into());
        let watch = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let mut watched: Vec<_> = self.control.wakeups().into_iter().map(watch).collect();
        let _ = poll(&mut watched, time.try_into().ok().as_ref());
    }

    /// Fails if this device cannot hear from a peer that sends only to port 4791.
    pub fn check_foreign_peer(&self) -> Result<()> {
        if matches!(self.info.udp_port, 0 | ROCE_PORT) {
            return Ok(());
        }
        let message = format!(
            "the peer is a NIC or Soft-RoCE, which sends only to UDP port {ROCE_PORT}, and this device has port {} \
             because another on {} came first; close that one (see `ss -ulpn`), or use another IP address",
            self.info.udp_port, self.info.gid
        );
        Err(Error::new(libc::EADDRINUSE, message))
    }
}

pub fn describe(properties: Properties, mtu_cap: Option<u32>) -> DeviceInfo {
    let is_local = properties.kind == DeviceKind::Shm;
    DeviceInfo {
        name: properties.name,
        description: properties.description,
        interface: properties.interface,
        kind: properties.kind,
        link_layer: if is_local { LinkLayer::SharedMemory } else { LinkLayer::RoceV2 },
        gid: properties.local.ip().into(),
        udp_port: if is_local { 0 } else { properties.local.port() },
        lid: 0,
        mtu: properties.mtu.min(mtu_cap.unwrap_or(u32::MAX)),
        capabilities: Capabilities::all(),
        limits: LIMITS,
    }
}
