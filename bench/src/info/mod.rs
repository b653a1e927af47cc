//! `adverb info`: the devices of this host, and what would stop or slow each.

mod host;

use std::collections::BTreeMap;

use adverb::{DeviceInfo, GidEntry, LinkLayer, raw};
use serde::Serialize;

use host::{Finding, Host};

/// List this host's RDMA devices, with what would stop or slow each and the command that cures it.
#[derive(clap::Args)]
pub struct Args {
    /// Open this device, and show only what that gives.
    #[arg(short, long)]
    device: Option<String>,

    /// Print one JSON document.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Document {
    schema: u32,
    devices: Vec<Device>,
    /// What a program gets that names no device.
    #[serde(skip_serializing_if = "Option::is_none")]
    default: Option<Choice>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Choice {
    Opened { name: String, description: String },
    Failed { error: String },
}

#[derive(Serialize)]
struct Device {
    name: String,
    usable: bool,
    description: String,
    link_layer: &'static str,
    interface: String,
    mtu: u32,
    lid: u16,
    gids: Vec<Gid>,
    capabilities: Vec<String>,
    limits: BTreeMap<&'static str, u32>,
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Gid {
    index: u32,
    gid: String,
    link_layer: &'static str,
    /// The device sends from it unless it is told otherwise.
    chosen: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (host, listed) = (Host::read(), adverb::list_devices()?);
    let document = if let Some(name) = args.device {
        let opened = raw::Device::open(&name)?;
        let info = opened.info();
        let mut alike = listed.into_iter().filter(|device| device.info.kind == info.kind);
        let entry =
            alike.find(|device| device.info.name == info.name || device.info.interface == info.interface);
        let (gids, findings) = entry.map_or_else(Default::default, |mut device| {
            (device.info, device.obstacle) = (info.clone(), None);
            let findings = host.findings(&device);
            (device.gids, findings)
        });
        Document { schema: 1, devices: vec![Device::new(info, &gids, findings)], default: None }
    } else {
        let devices =
            listed.iter().map(|device| Device::new(&device.info, &device.gids, host.findings(device)));
        let default = match raw::Device::open("").map(|device| device.info().clone()) {
            Ok(DeviceInfo { name, description, .. }) => Choice::Opened { name, description },
            Err(error) => Choice::Failed { error: error.to_string() },
        };
        Document { schema: 1, devices: devices.collect(), default: Some(default) }
    };
    if args.json {
        println!("{}", serde_json::to_string_pretty(&document)?);
        return Ok(());
    }
    document.devices.iter().for_each(Device::print);
    match document.default {
        Some(Choice::Opened { name, description }) => {
            println!("A program that names no device gets {name}: {description}.")
        }
        Some(Choice::Failed { error }) => println!("A program that names no device fails: {error}."),
        None => {}
    }
    Ok(())
}

impl Device {
    fn new(info: &DeviceInfo, gids: &[GidEntry], findings: Vec<Finding>) -> Self {
        let gid = |entry: &GidEntry| Gid {
            index: entry.index,
            gid: entry.gid.to_string(),
            link_layer: name_of(entry.link_layer),
            chosen: (entry.gid, entry.link_layer) == (info.gid, info.link_layer),
        };
        macro_rules! limits {
            ($($name:ident),*) => { [$((stringify!($name), info.limits.$name)),*].into() };
        }
        Self {
            name: info.name.clone(),
            usable: findings.iter().all(|finding| finding.effect != "stops"),
            description: info.description.clone(),
            link_layer: name_of(info.link_layer),
            interface: info.interface.clone(),
            mtu: info.mtu,
            lid: info.lid,
            gids: gids.iter().map(gid).collect(),
            capabilities: info.capabilities.iter_names().map(|(name, _)| name.to_lowercase()).collect(),
            limits: limits!(
                max_message,
                max_qps,
                max_queue_depth,
                max_cq_depth,
                max_sges,
                max_inline,
                max_regions,
                max_read_depth
            ),
            findings,
        }
    }

    fn print(&self) {
        let row = |label: &str, text: &str| println!("  {label:<8}{text}");
        println!("{}: {}{}", self.name, self.description, if self.usable { "" } else { " (cannot be used)" });
        let details = [
            Some(self.link_layer.to_owned()),
            (!self.interface.is_empty()).then(|| format!("on {}", self.interface)),
            (self.mtu != 0).then(|| format!("path MTU {}", self.mtu)),
            (self.lid != 0).then(|| format!("LID {}", self.lid)),
        ];
        row("link", &details.into_iter().flatten().collect::<Vec<_>>().join(", "));
        for Gid { index, gid, link_layer, chosen } in &self.gids {
            row(
                &format!("GID {index}"),
                &format!("{gid} ({link_layer}{})", if *chosen { ", chosen" } else { "" }),
            );
        }
        if self.usable {
            row("offers", &self.capabilities.join(", "));
            let limits: Vec<_> = self.limits.iter().map(|(name, value)| format!("{name} {value}")).collect();
            limits.chunks(4).zip(["at most", ""]).for_each(|(line, label)| row(label, &line.join(", ")));
        }
        for Finding { effect, problem, cure } in &self.findings {
            row(&effect.to_uppercase(), problem);
            row("", &format!("$ {cure}"));
        }
        println!();
    }
}

fn name_of(link_layer: LinkLayer) -> &'static str {
    match link_layer {
        LinkLayer::RoceV2 => "RoCE v2",
        LinkLayer::RoceV1 => "RoCE v1",
        LinkLayer::InfiniBand => "InfiniBand",
        LinkLayer::Iwarp => "iWARP",
        LinkLayer::SharedMemory => "shared memory",
        _ => "unknown",
    }
}
