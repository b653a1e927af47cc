//! Finding the kernel's RDMA devices, and opening the one that a name stands for.

use std::net::IpAddr;

use rdma_sys::{ibv_free_device_list, ibv_get_device_list};

use super::context::Context;
use super::device::{Device, Settings, describe};
use super::handle::name_of;
use super::identifier::{Channel, Identifier};
use crate::device::port::{self, Fabric, Port, Wish};
use crate::error::{Error, Result};
use crate::net::{self, LocalAddress};
use crate::options::DeviceName;
use crate::types::{LinkLayer, ListedDevice, Obstacle, QpType};

/// Every device that libibverbs finds.
#[derive(Default)]
pub struct Inventory {
    contexts: Vec<Context>,
    ports: Vec<Port>,
    /// The devices that cannot be used, by name.
    failures: Vec<(String, Error)>,
}

impl Inventory {
    pub fn take() -> Self {
        let mut inventory = Self::default();
        let mut count = 0;
        // SAFETY: the list holds `count` devices until it is freed, and those that were opened stay valid.
        unsafe {
            let list = ibv_get_device_list(&mut count);
            if list.is_null() {
                return inventory;
            }
            for &device in std::slice::from_raw_parts(list, count as usize) {
                match Context::open(device).and_then(|context| Ok((context.ports()?, context))) {
                    Ok((ports, context)) => {
                        inventory.ports.extend(ports);
                        inventory.contexts.push(context);
                    }
                    Err(error) => inventory.failures.push((name_of(device), error)),
                }
            }
            ibv_free_device_list(list);
        }
        inventory.ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
        inventory.find_addresses();
        inventory
    }

    pub fn knows(&self, device: &str) -> bool {
        self.contexts.iter().any(|context| context.name == device)
            || self.failures.iter().any(|(name, _)| name == device)
    }

    pub fn has_usable_port(&self) -> bool {
        self.ports.iter().any(|port| port.obstacle().is_none())
    }

    pub fn list(&self) -> Vec<ListedDevice> {
        let failed = self.failures.iter().map(|(name, error)| {
            let obstacle = Obstacle::new(error.message(), format!("ibv_devinfo -d {name}"));
            ListedDevice::unusable(format!("verbs:{name}"), LinkLayer::RoceV2, obstacle)
        });
        self.ports.iter().map(|port| self.describe(port)).chain(failed).collect()
    }

    fn describe(&self, port: &Port) -> ListedDevice {
        let info = port.obstacle().map_or(Ok(()), Err).and_then(|()| {
            let described = describe(&self.contexts[self.position_of(port)], port, port.best_gid(None), None);
            described.map_err(|error| Obstacle::new(error.message(), "ulimit -l unlimited"))
        });
        let (gids, link_layer) = (port.gids.clone(), port.link_layer());
        match info {
            Ok((info, _)) => ListedDevice { info, gids, obstacle: None },
            Err(obstacle) => {
                ListedDevice { gids, ..ListedDevice::unusable(port.name(), link_layer, obstacle) }
            }
        }
    }

    fn position_of(&self, port: &Port) -> usize {
        self.contexts
            .iter()
            .position(|context| context.name == port.device)
            .expect("every port has its context")
    }

    /// Opens the port that `name` gives: by device, `DEVICE:PORT`, interface, address or subnet, or else the best.
    ///
    /// `remark` ends the description.
    pub fn open(mut self, mut name: DeviceName, peer: Option<IpAddr>, remark: &str) -> Result<Device> {
        let (settings, target) = (Settings::take(&mut name.options)?, name.target.as_str());
        // On InfiniBand the peer need not have an IP route at all.
        let routed = peer.and_then(|peer| net::source_toward(peer).ok());
        let mut wish = Wish { port: settings.port, gid_index: settings.gid_index, routed, ..Wish::default() };
        let (device, number) = target.split_once(':').unwrap_or((target, ""));
        if let Some((_, error)) = self.failures.iter().find(|(failed, _)| failed == device) {
            return Err(error.clone());
        } else if self.knows(device) && (number.is_empty() || number.parse::<u8>().is_ok()) {
            (wish.device, wish.port) = (Some(device), wish.port.or(number.parse().ok()));
        } else if !target.is_empty() {
            match LocalAddress::find(target) {
                Ok(address) => wish.address = Some(address.ip),
                Err(_) => wish.device = Some(target),
            }
        }
        let (port, gid) = port::choose(&self.ports, &wish).map_err(|error| match error.errno() {
            libc::ENODEV => {
                Error::new(libc::ENODEV, format!("cannot open verbs:{target}: {error}; see `adverb info`"))
            }
            _ => error,
        })?;
        let context = self.contexts.swap_remove(self.position_of(port));
        Device::open(context, port, gid, &wish, settings, remark)
    }

    /// Only the connection manager knows which IP addresses lead to an InfiniBand or iWARP port.
    fn find_addresses(&mut self) {
        if self.ports.iter().all(|port| port.fabric == Fabric::Roce) {
            return;
        }
        for address in LocalAddress::all().unwrap_or_default() {
            let bound = Channel::new()
                .and_then(|channel| Identifier::new(&channel, QpType::Rc, address.scoped(address.ip, 0)));
            let Some((device, number)) = bound.ok().and_then(|identifier| identifier.port()) else {
                continue;
            };
            let leads_here = |port: &&mut Port| {
                port.fabric != Fabric::Roce && port.device == device && port.number == number
            };
            if let Some(port) = self.ports.iter_mut().find(leads_here) {
                port.addresses.push(address.ip);
                port.gids
                    .iter_mut()
                    .filter(|entry| entry.interface.is_empty())
                    .for_each(|entry| entry.interface.clone_from(&address.interface));
            }
        }
    }
}
