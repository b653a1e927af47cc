//! Puts the XDP program on an interface, in the best mode that its driver takes.

#![forbid(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use netlink_socket2::NetlinkSocket;

use super::bpf::{self, Link};
use super::interface::Interface;
use super::program::{self, Filter, Stamping, Tags};
use super::queue::Queue;
use super::types::Mode;
use crate::error::{Error, Result};

pub struct Attachment {
    _link: Link,
    sockets: OwnedFd,
    pub native: bool,
    /// The program asks the driver for timestamps.
    pub hardware_stamps: bool,
    /// What was refused, and why.
    pub notes: Vec<String>,
}

impl Attachment {
    /// If `filter` wants tags from the driver and the kernel refuses that, `otherwise` is asked where they are.
    pub fn new(
        netlink: &mut NetlinkSocket,
        interface: &Interface,
        filter: &Filter,
        mode: Option<Mode>,
        stamping: Stamping,
        otherwise: impl FnOnce() -> Tags,
    ) -> Result<Self> {
        let sockets =
            bpf::create_socket_map(interface.max_queues).map_err(|e| bpf_failure("create a BPF map", e))?;
        let mut notes = Vec::new();
        // Some kernels refuse a program that uses the metadata area.
        let load = |tags, stamping, device| {
            let filter = Filter { tags, ..filter.clone() };
            let with = |stamping| bpf::load(&program::generate(&filter, stamping, sockets.as_fd()), device);
            with(stamping)
                .or_else(|e| if stamping == Stamping::Software { with(Stamping::InHeader) } else { Err(e) })
        };
        let portable_stamping = if stamping == Stamping::Off { Stamping::Off } else { Stamping::Software };
        let is_native = mode != Some(Mode::Generic) && !interface.is_bond;
        let attach_bound = |tags, stamping| {
            let program = load(tags, stamping, Some(interface.index))?;
            Link::attach(program.as_fd(), interface.index, bpf::NATIVE)
        };
        let attach_with_hardware_stamps = |tags, notes: &mut Vec<String>| {
            let attached =
                (is_native && stamping != portable_stamping).then(|| attach_bound(tags, stamping))?;
            attached.map_err(|e| notes.push(format!("no hardware RX timestamps: {e}"))).ok()
        };

        // A program that calls the driver is bound to its device, which generic mode refuses.
        if is_native && let tags @ Tags::FromDriver(_) = filter.tags {
            let stamped = attach_with_hardware_stamps(tags, &mut Vec::new());
            let hardware_stamps = stamped.is_some();
            if let Some(_link) = stamped.or_else(|| attach_bound(tags, portable_stamping).ok()) {
                return Ok(Self { _link, sockets, native: true, hardware_stamps, notes });
            }
        }
        let tags = otherwise();
        if let Some(_link) = attach_with_hardware_stamps(tags, &mut notes) {
            return Ok(Self { _link, sockets, native: true, hardware_stamps: true, notes });
        }
        let portable = load(tags, portable_stamping, None).map_err(|e| match e.raw_os_error() {
            Some(libc::EINVAL) if stamping != Stamping::Off => {
                Error::os("load the XDP program", e).cure("timestamps need Linux 6.1")
            }
            _ => bpf_failure("load the XDP program", e),
        })?;

        if mode != Some(Mode::Generic) {
            let (errno, reason) = if interface.is_bond {
                (libc::EOPNOTSUPP, "a bond's members cannot redirect to its sockets".into())
            } else {
                match Link::attach(portable.as_fd(), interface.index, bpf::NATIVE) {
                    Ok(_link) => {
                        return Ok(Self { _link, sockets, native: true, hardware_stamps: false, notes });
                    }
                    Err(error) if is_occupied(&error) => return Err(occupied(interface)),
                    Err(error) => (
                        error.raw_os_error().unwrap_or(libc::EIO),
                        interface
                            .why_not_native(netlink, portable.as_fd())
                            .unwrap_or_else(|| error.to_string()),
                    ),
                }
            };
            if mode.is_some() {
                let message = format!(
                    "{} refuses native XDP: {reason}; generic mode works with any driver",
                    interface.name
                );
                return Err(Error::new(errno, message));
            }
            notes.push(format!("no native XDP: {reason}"));
        }

        match Link::attach(portable.as_fd(), interface.index, bpf::GENERIC) {
            Ok(_link) => Ok(Self { _link, sockets, native: false, hardware_stamps: false, notes }),
            Err(error) if is_occupied(&error) => Err(occupied(interface)),
            Err(error) => Err(bpf_failure(&format!("attach an XDP program to {}", interface.name), error)),
        }
    }

    /// From now on the program redirects that queue's datagrams.
    pub fn add(&self, queue: &Queue) -> Result<()> {
        bpf::insert_socket(self.sockets.as_fd(), queue.id, queue.as_fd())
            .map_err(|e| Error::os(format_args!("give queue {} to the XDP program", queue.id), e))
    }
}

pub fn occupied(interface: &Interface) -> Error {
    let name = &interface.name;
    let message = format!(
        "{name} already has an XDP program, from another adverb socket or another tool (`ip link show {name}`), and takes only one; use udp:{name}, which any number of processes can share"
    );
    Error::new(libc::EBUSY, message)
}

/// EEXIST is for a program in the other mode, or on an interface above or below.
fn is_occupied(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST))
}

fn bpf_failure(action: &str, cause: io::Error) -> Error {
    let cure = match cause.raw_os_error() {
        Some(libc::EPERM) => {
            "it needs CAP_BPF outside any user namespace, a sandbox that allows bpf(), and before Linux 5.11 a high `ulimit -l`"
        }
        Some(libc::EACCES) => "before Linux 6.6 it needs CAP_PERFMON too",
        _ => "it needs Linux 5.9 with CONFIG_BPF_SYSCALL and CONFIG_XDP_SOCKETS",
    };
    Error::os(action, cause).cure(cure).cure("udp: needs none of that")
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use test_support::Namespace;

    use super::super::envelope::Envelope;
    use super::super::queue::Sizes;
    use super::*;

    const PASS: u32 = 2;
    const REDIRECT: u32 = 4;

    fn filter(vlan: u16) -> Filter {
        let addresses = ["192.0.2.1", "203.0.113.200", "2001:db8::1"].map(|ip| ip.parse().unwrap()).into();
        Filter { mac: [4; 6], addresses, port: 50000, second_port: Some(7), vlan, tags: Tags::InFrame }
    }

    fn frame(destination: &str, vlan: Option<u16>) -> Vec<u8> {
        let destination = destination.parse().unwrap();
        let envelope = Envelope { vlan, ..Envelope::new([2; 6], [4; 6], destination, destination) };
        let mut frame = vec![0; envelope.headers_len()];
        envelope.write(&mut frame);
        frame
    }

    #[test]
    fn the_program_takes_our_datagrams_and_nothing_else() {
        let Some(_root) = Namespace::new() else { return };
        let sockets = bpf::create_socket_map(1).unwrap();
        let queue = Arc::new(Queue::create(0, Sizes { receive: 64, send: 0 }, false).unwrap());
        bpf::insert_socket(sockets.as_fd(), 0, queue.as_fd()).unwrap();
        for (vlan, stamping) in [(0, Stamping::Off), (100, Stamping::InHeader)] {
            let program =
                bpf::load(&program::generate(&filter(vlan), stamping, sockets.as_fd()), None).unwrap();
            let verdict = |frame: &[u8]| bpf::test_run(program.as_fd(), frame).unwrap();
            for ours in ["192.0.2.1:50000", "203.0.113.200:7", "[2001:db8::1]:50000", "[2001:db8::1]:7"] {
                assert_eq!(
                    verdict(&frame(ours, None)),
                    if vlan == 0 { REDIRECT } else { PASS },
                    "{ours} untagged"
                );
                assert_eq!(verdict(&frame(ours, Some(0x6000 | vlan))), REDIRECT, "{ours} with a priority");
                assert_eq!(verdict(&frame(ours, Some(101))), PASS, "{ours} on another VLAN");
                let whole = frame(ours, Some(vlan));
                assert_eq!(verdict(&whole[..whole.len() - 1]), PASS, "{ours} cut short");
            }
            for other in ["192.0.2.1:50001", "192.0.2.2:50000", "[2001:db8::1]:53", "[2001:db8::2]:50000"] {
                assert_eq!(verdict(&frame(other, Some(vlan))), PASS, "{other}");
            }
            for (what, ours, at, byte) in [
                ("ARP", "192.0.2.1:50000", 13, 0x06),
                ("IP options", "192.0.2.1:50000", 14, 0x46),
                ("a first fragment", "192.0.2.1:50000", 20, 0x20),
                ("a later fragment", "192.0.2.1:50000", 21, 1),
                ("TCP", "192.0.2.1:50000", 23, 6),
                ("ICMPv6", "[2001:db8::1]:50000", 20, 58),
            ] {
                let mut frame = frame(ours, Some(vlan));
                frame[at + 4] = byte;
                assert_eq!(verdict(&frame), PASS, "{what}");
            }
        }
    }

    /// veth has the function, though it never has a timestamp.
    #[test]
    #[ignore = "some kernels refuse bpf_xdp_adjust_meta, so the xdp-guest suite runs it"]
    fn the_program_for_hardware_timestamps_passes_the_verifier_and_attaches() {
        let Some([here, _there]) = Namespace::pair(1500) else { return };
        let Ok(function) = super::super::btf::find_function("bpf_xdp_metadata_rx_timestamp") else {
            return test_support::skip("this kernel has no BTF for XDP metadata");
        };
        here.run(|| {
            let mut netlink = NetlinkSocket::new();
            let interface = Interface::named(&mut netlink, "v0").unwrap();
            assert!(interface.offloads(&mut netlink).rx_timestamp);
            let attached = Attachment::new(
                &mut netlink,
                &interface,
                &filter(0),
                None,
                Stamping::Hardware(function),
                || Tags::InFrame,
            )
            .unwrap();
            assert!(attached.native && attached.hardware_stamps, "{:?}", attached.notes);
        });
    }
}
