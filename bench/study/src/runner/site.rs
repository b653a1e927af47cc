//! Where one side of a study stands: its core, its addresses and its devices.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use adverb::raw::Device;
use adverb_harness::host;
use adverb_harness::usage::Usage;
use anyhow::{Context, Result};
use clap::ValueEnum;

use super::trial::Link;

/// What a side's own command line says. None of it comes from the other side.
#[derive(Clone, Default)]
pub struct Setup {
    /// Device names, in which the part after the kind may be left out.
    pub devices: Vec<String>,
    /// The folder with the programs that bench/targets builds.
    pub programs: Option<PathBuf>,
}

/// A device name's kind, what follows the colon, and the options with their leading comma.
fn split(name: &str) -> Result<(Link, &str, &str)> {
    let (base, options) = name.split_at(name.find(',').unwrap_or(name.len()));
    let (kind, target) = base.split_once(':').unwrap_or((base, ""));
    let wrong = || Usage(format!("the device {name:?} must begin with udp, xdp, shm or verbs"));
    Ok((Link::from_str(kind.trim(), true).map_err(|_| wrong())?, target.trim(), options))
}

impl Setup {
    /// The kinds of device that were named, or else all.
    pub fn links(&self) -> Result<Vec<Link>> {
        let mut links = Vec::new();
        for name in &self.devices {
            let link = split(name)?.0;
            anyhow::ensure!(!links.contains(&link), Usage(format!("-d names two {link} devices; name one")));
            links.push(link);
        }
        Ok(if links.is_empty() { Link::value_variants().into() } else { links })
    }

    /// The options that `-d` gives this kind of device, with their leading comma.
    pub fn options(&self, link: Link) -> &str {
        self.named(link).1
    }

    /// What follows the colon, and the options.
    fn named(&self, link: Link) -> (&str, &str) {
        let named = self.devices.iter().flat_map(|name| split(name)).find(|name| name.0 == link);
        named.map_or(("", ""), |(_, target, options)| (target, options))
    }

    pub fn program(&self, name: &str) -> Result<PathBuf> {
        Ok(self.programs.as_ref().context("only bench/targets builds this program")?.join(name))
    }

    /// Whether a device was named that namespaces of our own would not have.
    pub fn needs_host_network(&self) -> bool {
        let mut named = self.devices.iter().flat_map(|name| split(name));
        named.any(|(link, target, _)| link == Link::Verbs || link != Link::Shm && !target.is_empty())
    }
}

#[derive(Clone)]
pub struct Site {
    pub setup: Setup,
    pub local: IpAddr,
    pub peer: IpAddr,
    /// The core that the server is pinned to.
    pub server_cpu: u32,
    /// Tells this study's shared memory from that of others.
    pub id: u32,
    /// It is in a network namespace of our own, which /sys does not show.
    pub isolated: bool,
    /// Where a client finds the namespace that it made for the server.
    pub server_namespace: Option<PathBuf>,
}

impl Site {
    /// The same site, for a contender whose two sides share a network namespace.
    pub fn on_loopback(&self) -> Self {
        Self { local: Ipv4Addr::LOCALHOST.into(), peer: Ipv4Addr::LOCALHOST.into(), ..self.clone() }
    }

    pub fn interface(&self) -> Result<String> {
        Ok(host::interface_of(self.local).with_context(|| format!("no interface has {}", self.local))?.name)
    }

    pub fn device_name(&self, link: Link) -> String {
        let (target, options) = self.setup.named(link);
        match link {
            _ if !target.is_empty() => format!("{link}:{target}{options}"),
            Link::Udp | Link::Xdp => format!("{link}:{}{options}", self.local),
            Link::Shm => format!("shm:compare-{}{options}", self.id),
            Link::Verbs if self.peer.is_loopback() => format!("verbs{options}"),
            Link::Verbs => format!("verbs{options},peer={}", self.peer),
        }
    }

    pub fn open(&self, link: Link) -> Result<Device> {
        Ok(Device::open(&self.device_name(link))?)
    }
}
