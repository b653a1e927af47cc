//! What `/sys/class/infiniband` and `/dev/infiniband` hold, written out to a private folder as they are looked at.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use adverb::Result;

use crate::adapter::counters::Totals;
use crate::adapter::port::{self, GID_TABLE_LENGTH, Port};
use crate::{adapter, call, scratch};

pub const CLASS: &str = "/sys/class/infiniband";
pub const VERBS_CLASS: &str = "/sys/class/infiniband_verbs";
pub const NODES: &str = "/dev/infiniband";
/// The device's entry in the last two.
pub const UVERBS: &str = "uverbs0";

/// What both nodes stand for: a character device that anybody may open, and that refuses every command.
const NODE: &str = "/dev/full";

enum Entry {
    File(String),
    Folder,
    Node,
    /// It may have been there before.
    Gone,
}

/// Brings everything at and below `path` up to date. Returns where it really is, and the length of the part of
/// that which stands for `/`.
pub fn materialise(path: &Path) -> Result<(PathBuf, usize)> {
    if path.parent() == Some(NODES.as_ref()) && [UVERBS, "rdma_cm"].iter().any(|node| path.ends_with(node)) {
        return Ok((NODE.into(), 0));
    }
    let (port, name) = (port::refresh()?, port::device_name()?);
    let write = || -> io::Result<_> {
        let root = scratch::folder_for(&port.info)?.join(format!("as-{name}"));
        let within = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        for (place, entry) in entries(&port, &name)?.iter().filter(|(place, _)| place.starts_with(path)) {
            write(&within(place), entry)?;
        }
        Ok((within(path), root.as_os_str().as_bytes().len()))
    };
    write().map_err(|cause| call::os(&format!("make the files of {}", path.display()), cause))
}

fn write(place: &Path, entry: &Entry) -> io::Result<()> {
    let make_parent = || fs::create_dir_all(place.parent().unwrap_or(place));
    match entry {
        Entry::File(text)
            if fs::read_to_string(place).is_ok_and(|old| old.strip_suffix('\n') == Some(text)) =>
        {
            Ok(())
        }
        Entry::File(text) => {
            // Another process may be reading it, and must see one whole value.
            let draft = place.with_file_name(format!(".{}", rustix::thread::gettid().as_raw_nonzero()));
            make_parent()
                .and_then(|()| fs::write(&draft, format!("{text}\n")))
                .and_then(|()| fs::rename(draft, place))
        }
        Entry::Folder => fs::create_dir_all(place),
        Entry::Node => make_parent().map(|()| _ = std::os::unix::fs::symlink(NODE, place)),
        Entry::Gone => {
            let _ = fs::remove_file(place);
            Ok(())
        }
    }
}

/// The kernel's `Documentation/ABI/stable/sysfs-class-infiniband` gives the names and the formats.
fn entries(port: &Port, name: &str) -> io::Result<Vec<(PathBuf, Entry)>> {
    let (device, uverbs) = (Path::new(CLASS).join(name), Path::new(VERBS_CLASS).join(UVERBS));
    let file = |path: &str, text: &str| (path.to_owned(), Entry::File(text.into()));
    let guid = in_groups(&port.guid().to_be_bytes());
    let mut own = vec![
        file("node_type", "1: CA"),
        file("node_guid", &guid),
        file("sys_image_guid", &guid),
        file("node_desc", "adverb"),
        file("fw_ver", env!("CARGO_PKG_VERSION")),
        file("ports/1/state", if port.is_up { "4: ACTIVE" } else { "1: DOWN" }),
        file("ports/1/phys_state", if port.is_up { "5: LinkUp" } else { "3: Disabled" }),
        file("ports/1/rate", "25 Gb/sec (1X EDR)"),
        file("ports/1/link_layer", "Ethernet"),
        file("ports/1/cap_mask", "0x04010000"),
        file("ports/1/lid", &format!("{:#x}", port.lid())),
        file("ports/1/lid_mask_count", "0"),
        file("ports/1/sm_lid", "0x0"),
        file("ports/1/sm_sl", "0"),
        file("ports/1/pkeys/0", "0xffff"),
        file("device/numa_node", &of_interface(port, "numa_node").unwrap_or("-1".into())),
        (format!("device/net/{}", port.info.interface), Entry::Folder),
        (format!("device/infiniband/{name}"), Entry::Folder),
        (format!("device/infiniband_verbs/{UVERBS}"), Entry::Folder),
    ];
    for locality in ["local_cpus", "local_cpulist"] {
        own.extend(of_interface(port, locality).map(|text| file(&format!("device/{locality}"), &text)));
    }
    for index in 0..GID_TABLE_LENGTH {
        let address = port.gid(index);
        let attribute = |kind: &str, text: Option<&str>| {
            (
                format!("ports/1/gid_attrs/{kind}/{index}"),
                text.map_or(Entry::Gone, |text| Entry::File(text.into())),
            )
        };
        own.extend([
            file(
                &format!("ports/1/gids/{index}"),
                &in_groups(&address.map_or([0; 16], |address| address.gid.0)),
            ),
            attribute("types", address.map(|_| "RoCE v2")),
            attribute("ndevs", address.map(|address| address.interface.as_str())),
        ]);
    }
    own.extend(
        counters(port)?.into_iter().map(|(path, value)| file(&format!("ports/1/{path}"), &value.to_string())),
    );

    let others = [
        (uverbs.join("ibdev"), Entry::File(name.into())),
        (uverbs.join("dev"), Entry::File("1:7".into())),
        (uverbs.join("abi_version"), Entry::File("1".into())),
        (Path::new(VERBS_CLASS).join("abi_version"), Entry::File("6".into())),
        (Path::new(NODES).join(UVERBS), Entry::Node),
        (Path::new(NODES).join("rdma_cm"), Entry::Node),
    ];
    Ok(own.into_iter().map(|(path, entry)| (device.join(path), entry)).chain(others).collect())
}

/// InfiniBand's port counters, and all of adverb's as the "hardware" ones.
fn counters(port: &Port) -> io::Result<Vec<(String, u64)>> {
    adapter::with_open_session(|session| session.reporter.publish());
    let mut all = Vec::new();
    for (name, value) in Totals::open(&port.info)?.read() {
        let standard = match name {
            // These two count in units of four bytes.
            "bytes_sent" => Some(("port_xmit_data", value / 4)),
            "bytes_received" => Some(("port_rcv_data", value / 4)),
            "packets_sent" => Some(("port_xmit_packets", value)),
            "packets_received" => Some(("port_rcv_packets", value)),
            "send_errors" => Some(("port_xmit_discards", value)),
            "dropped_bad_icrc" => Some(("port_rcv_errors", value)),
            _ => None,
        };
        all.extend(standard.map(|(name, value)| (format!("counters/{name}"), value)));
        all.push((format!("hw_counters/{name}"), value));
    }
    Ok(all)
}

/// An attribute of the NIC behind the main address.
fn of_interface(port: &Port, attribute: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/sys/class/net/{}/device/{attribute}", port.info.interface));
    text.ok().map(|text| text.trim_end().into())
}

fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}
