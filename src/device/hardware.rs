//! The RDMA devices that the kernel has, including those that this build or this host cannot use.

use std::fs;
use std::path::Path;

#[cfg(feature = "verbs")]
use super::verbs::Inventory;
use crate::types::{LinkLayer, ListedDevice, Obstacle};

const SYSFS: &str = "/sys/class/infiniband";

/// Every port that libibverbs offers, then the devices that it does not.
pub fn list() -> Vec<ListedDevice> {
    #[cfg(feature = "verbs")]
    {
        let inventory = Inventory::take();
        [inventory.list(), out_of_reach(|name| inventory.knows(name))].concat()
    }
    #[cfg(not(feature = "verbs"))]
    out_of_reach(|_| false)
}

/// The kernel's devices that libibverbs does not reach.
pub fn out_of_reach(is_reached: impl Fn(&str) -> bool) -> Vec<ListedDevice> {
    let folders = fs::read_dir(SYSFS).into_iter().flatten().flatten();
    let mut names: Vec<_> = folders.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| !is_reached(name));
    names.sort();
    names
        .into_iter()
        .map(|name| ListedDevice::unusable(format!("verbs:{name}"), link_layer(&name), why_out_of_reach()))
        .collect()
}

/// Why a device that the kernel has would be missing from libibverbs' list.
pub fn why_out_of_reach() -> Obstacle {
    if !cfg!(feature = "verbs") {
        Obstacle::new(
            "this build of adverb lacks the `verbs` feature (with Cargo, add `--features verbs`)",
            "sudo apt-get install libibverbs-dev librdmacm-dev libclang-dev pkg-config && make VERBS=yes",
        )
    } else if Path::new("/dev/infiniband").exists() {
        Obstacle::new(
            "libibverbs has no provider for it, or may not open it",
            "sudo apt-get install ibverbs-providers",
        )
    } else {
        Obstacle::new(
            "/dev/infiniband is missing (a container needs `--device /dev/infiniband`)",
            "sudo modprobe ib_uverbs",
        )
    }
}

/// What sysfs tells of a device's first port.
fn link_layer(device: &str) -> LinkLayer {
    let says = |file, word| {
        fs::read_to_string(format!("{SYSFS}/{device}/{file}")).is_ok_and(|text| text.contains(word))
    };
    if says("node_type", "RNIC") {
        LinkLayer::Iwarp
    } else if says("ports/1/link_layer", "InfiniBand") {
        LinkLayer::InfiniBand
    } else {
        LinkLayer::RoceV2
    }
}
