//! The choice of link. It is made at open and matched once per run, so no packet pays for it.

use std::net::SocketAddr;

use crate::error::{Error, Result};
use crate::link::tap::Tap;
use crate::link::{Link, Opened, shm, udp, xdp};
use crate::options::DeviceName;

#[expect(clippy::large_enum_variant, reason = "a device has one, and a box would lengthen the data path")]
pub enum AnyLink {
    Tap(Tap),
    Udp(udp::Udp),
    Shm(shm::Shm),
    Xdp(xdp::Xdp),
}

/// Evaluates `$body` with `$link` bound to the concrete link.
macro_rules! with_link {
    ($any:expr, |$link:ident| $body:expr) => {
        match $any {
            $crate::device::soft::links::AnyLink::Tap($link) => $body,
            $crate::device::soft::links::AnyLink::Udp($link) => $body,
            $crate::device::soft::links::AnyLink::Shm($link) => $body,
            $crate::device::soft::links::AnyLink::Xdp($link) => $body,
        }
    };
}
pub(super) use with_link;

pub fn open(name: &mut DeviceName, traffic_class: u8) -> Result<Opened<AnyLink>> {
    fn wrap<L>(opened: Opened<L>, variant: fn(L) -> AnyLink) -> Opened<AnyLink> {
        Opened { link: variant(opened.link), control: opened.control, properties: opened.properties }
    }
    let (target, options) = (name.target.as_str(), &mut name.options);
    match name.kind.as_str() {
        "udp" => Ok(wrap(udp::open(target, options, traffic_class)?, AnyLink::Udp)),
        "shm" => Ok(wrap(shm::open(target, options)?, AnyLink::Shm)),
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
    with_link!(&mut link, |link| link.report_hop_limits());
    with_link!(link, |link| Tap::open(link, local, &path)).map(AnyLink::Tap)
}
