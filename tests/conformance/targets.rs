//! The pairs of devices that the suite runs on.

use std::net::UdpSocket;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use adverb::DeviceKind;
use adverb::raw::Device;
use test_support::{Namespace, skip};

/// A device's name, and where to open it.
pub struct Place {
    pub device: String,
    namespace: Option<Namespace>,
}

impl Place {
    /// `DEVICE` or `DEVICE@NAMESPACE`.
    fn parse(text: &str) -> Self {
        let (device, namespace) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        Self { device: device.into(), namespace: namespace.map(Namespace::named) }
    }

    /// Runs `work` in the device's network namespace, as anything that looks up a route must.
    pub fn inside<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.namespace {
            Some(namespace) => namespace.run(work),
            None => work(),
        }
    }
}

/// Two devices that can reach each other.
pub struct Target {
    pub name: String,
    pub places: [Place; 2],
    turn: Mutex<()>,
    kept: OnceLock<[Device; 2]>,
}

impl Target {
    pub fn all() -> Vec<Self> {
        if let Ok(pairs) = std::env::var("ADVERB_CONFORMANCE") {
            return pairs.split_whitespace().map(|pair| Self::parse(pair, pair)).collect();
        }
        let mut all = vec![Self::parse("udp-ipv4", "udp:127.0.0.1")];
        match UdpSocket::bind("[::1]:0") {
            Ok(_) => all.push(Self::parse("udp-ipv6", "udp:::1")),
            Err(_) => all.extend(Self::on_veth("udp-ipv6", 9000, ["udp:2001:db8::1", "udp:2001:db8::2"])),
        }
        all.extend(Self::on_veth("udp-veth", 1500, ["udp:v0", "udp:v0,gso=off"]));
        all.extend(Self::on_veth("xdp", 9000, ["xdp:v0"; 2]));
        all.push(Self::parse("udp-roce", "udp:127.0.0.1,wire=roce"));
        all.extend(Self::on_veth("udp-veth-roce", 1500, ["udp:v0,wire=roce", "udp:v0,gso=off"]));
        all.extend(Self::on_veth("xdp-roce", 9000, ["xdp:v0,wire=roce"; 2]));
        all.push(Self::parse("shm", &format!("shm:conformance-{}", std::process::id())));
        all.push(Self::parse("shm-roce", &format!("shm:conformance-{},wire=roce", std::process::id())));
        all.push(Self::parse("local", "udp:127.0.0.1,local=shm"));
        all
    }

    fn parse(name: &str, pair: &str) -> Self {
        let devices = pair.split_once('+').unwrap_or((pair, pair));
        Self {
            name: name.into(),
            places: <[_; 2]>::from(devices).map(Place::parse),
            turn: Mutex::default(),
            kept: OnceLock::new(),
        }
    }

    fn on_veth(name: &str, mtu: u32, devices: [&str; 2]) -> Option<Self> {
        let Some([a, b]) = Namespace::pair(mtu) else {
            skip(&format!("the conformance cases on {name} need a veth pair"));
            return None;
        };
        let places = [(devices[0], a), (devices[1], b)]
            .map(|(device, namespace)| Place { device: device.into(), namespace: Some(namespace) });
        Some(Self { name: name.into(), places, turn: Mutex::default(), kept: OnceLock::new() })
    }

    /// Software devices are opened anew for each case. Kernel devices keep nothing of one, and are slow to open.
    pub fn open(&self) -> [Device; 2] {
        let open =
            || self.places.each_ref().map(|place| place.inside(|| Device::open(&place.device)).unwrap());
        let devices = self.kept.get().cloned().unwrap_or_else(open);
        if devices.iter().all(|device| device.info().kind == DeviceKind::Verbs) {
            self.kept.get_or_init(|| devices.clone());
        }
        devices
    }

    /// Waits until no other case has the devices open: an interface takes only one `xdp` device.
    pub fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
