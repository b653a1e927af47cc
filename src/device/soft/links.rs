//! The choice of link. It is made at open, so its branch is always predicted.

use std::net::SocketAddr;

use crate::error::{Error, Result};
use crate::link::faults::{self, Faults};
use crate::link::tap::Tap;
use crate::link::{Arrived, Batch, Lane, Link, Opened, Origin, Route, shm, udp, xdp};
use crate::options::DeviceName;
use crate::types::Counters;

#[expect(clippy::large_enum_variant, reason = "a device has one, and a box would lengthen the data path")]
#[repr(u8)] // A tag of its own is read in one instruction.
pub enum AnyLink {
    Faults(Faults),
    Tap(Tap),
    Udp(udp::Udp),
    Shm(shm::Shm),
    Xdp(xdp::Xdp),
}

/// Evaluates `$body` with `$link` bound to the concrete link.
macro_rules! with_link {
    ($any:expr, |$link:ident| $body:expr) => {
        match $any {
            AnyLink::Faults($link) => $body,
            AnyLink::Tap($link) => $body,
            AnyLink::Udp($link) => $body,
            AnyLink::Shm($link) => $body,
            AnyLink::Xdp($link) => $body,
        }
    };
}

impl AnyLink {
    /// Before closing, waits for the packets that are being delayed on purpose.
    pub fn drain(&mut self) {
        if let Self::Faults(link) = self {
            link.drain();
        }
    }
}

impl Link for AnyLink {
    #[inline(always)]
    fn send(&mut self, route: &Route, class: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        with_link!(self, |link| link.send(route, class, length, fill))
    }

    #[inline]
    fn send_batch(&mut self, batch: &Batch<'_>, fill: impl FnMut(usize, &mut [u8])) -> usize {
        with_link!(self, |link| link.send_batch(batch, fill))
    }

    #[inline(always)]
    fn send_frame(&mut self, route: &Route, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        with_link!(self, |link| link.send_frame(route, length, fill))
    }

    fn hears(&mut self, route: &Route) -> bool {
        with_link!(self, |link| link.hears(route))
    }

    fn audit(&mut self, patience: u32, lost: &mut dyn FnMut(&Origin)) {
        with_link!(self, |link| link.audit(patience, lost));
    }

    fn announce_closing(&mut self) {
        with_link!(self, |link| link.announce_closing());
    }

    #[inline]
    fn flush(&mut self) -> bool {
        with_link!(self, |link| link.flush())
    }

    #[inline]
    fn receive(&mut self, deliver: impl FnMut(&Origin, Arrived<'_>)) -> bool {
        with_link!(self, |link| link.receive(deliver))
    }

    #[inline(always)]
    fn peek(&self) -> Option<bool> {
        with_link!(self, |link| link.peek())
    }

    fn prepare_to_sleep(&mut self) -> bool {
        with_link!(self, |link| link.prepare_to_sleep())
    }

    fn report_hop_limits(&mut self) {
        with_link!(self, |link| link.report_hop_limits());
    }

    fn open_lane(&mut self, route: &Route, held: usize) -> Option<Lane> {
        with_link!(self, |link| link.open_lane(route, held))
    }

    fn close_lane(&mut self, lane: Lane) {
        with_link!(self, |link| link.close_lane(lane));
    }

    fn counters(&self) -> Counters {
        with_link!(self, |link| link.counters())
    }
}

/// With `frames`, RC may go into rings as frames, which neither a tap nor faults can take.
pub fn open(name: &mut DeviceName, traffic_class: u8, frames: bool) -> Result<Opened<AnyLink>> {
    fn wrap<L>(opened: Opened<L>, variant: fn(L) -> AnyLink) -> Opened<AnyLink> {
        Opened { link: variant(opened.link), control: opened.control, properties: opened.properties }
    }
    let (target, options) = (name.target.as_str(), &mut name.options);
    let shares = |text: &str| ["off", "shm"].iter().position(|local| text.eq_ignore_ascii_case(local));
    let is_local =
        options.take_with("local", "shm or off", shares)? == Some(1) && frames && shm::is_allowed();
    match name.kind.as_str() {
        "udp" if is_local => {
            Ok(wrap(shm::open_beside(udp::open(target, options, traffic_class)?)?, AnyLink::Shm))
        }
        "xdp" if is_local => Ok(wrap(shm::open_beside(xdp::open(target, options)?)?, AnyLink::Shm)),
        "udp" => Ok(wrap(udp::open(target, options, traffic_class)?, AnyLink::Udp)),
        "shm" => Ok(wrap(shm::open(target, options, frames)?, AnyLink::Shm)),
        "xdp" => Ok(wrap(xdp::open(target, options)?, AnyLink::Xdp)),
        kind => Err(Error::new(
            libc::ENODEV,
            format!("{kind:?} is no kind of device; use udp:IP, xdp:IFNAME, shm:NAME, verbs:DEVICE or auto"),
        )),
    }
}

/// Puts a tap around the link, if there is a file for one to write.
pub fn tap(mut link: AnyLink, local: SocketAddr, path: Option<String>) -> Result<AnyLink> {
    let Some(path) = path else { return Ok(link) };
    link.report_hop_limits();
    with_link!(link, |link| Tap::open(link, local, &path)).map(AnyLink::Tap)
}

/// Puts faults in front of the link, if any are asked for. A tap within records what really leaves.
pub fn with_faults(link: AnyLink, settings: Option<faults::Settings>) -> AnyLink {
    let Some(settings) = settings else { return link };
    AnyLink::Faults(Faults::new(link, settings))
}
