//! The settings of this host and process that bear on RDMA, and what they mean for each device.

use std::fs;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use adverb::{Arena, DeviceKind, LinkLayer, ListedDevice, Pages};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;

/// What a `udp` device asks for as its socket buffers.
const SOCKET_BUFFER: u64 = 4 << 20;
/// Below this, a benchmark's buffers or an XDP device's frames may not fit.
const AMPLE_MEMLOCK: u64 = 1 << 30;

/// Something that stops or slows a device.
#[derive(Debug, Serialize)]
pub struct Finding {
    /// `stops`, `limits` or `slows`.
    pub effect: &'static str,
    pub problem: String,
    /// A shell command.
    pub cure: String,
}

#[derive(Clone, Copy)]
pub struct Host {
    /// Bytes that this process may lock, if there is a limit that applies to it.
    memlock: Option<u64>,
    /// The largest socket buffer that this process can get, if there is a cap that applies to it.
    socket_buffer: Option<u64>,
    pages: Pages,
    udp_offloads: bool,
    standard_port_taken: bool,
}

impl Host {
    pub fn read() -> Self {
        let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
        let sysctl =
            |name| fs::read_to_string(format!("/proc/sys/net/core/{name}")).ok()?.trim().parse().ok();
        let cap = ["rmem_max", "wmem_max"].into_iter().filter_map(sysctl).min();
        let port = format!(":{:04X}", adverb::wire::ROCE_PORT);
        let is_bound = |table: String| {
            table
                .lines()
                .any(|line| line.split_whitespace().nth(1).is_some_and(|local| local.ends_with(&port)))
        };
        Self {
            memlock: getrlimit(Resource::Memlock).current.filter(|_| !held.contains(CapabilitySet::IPC_LOCK)),
            socket_buffer: cap.filter(|_| !held.contains(CapabilitySet::NET_ADMIN)),
            pages: Arena::new(1).map_or(Pages::Plain, |arena| arena.pages()),
            udp_offloads: has_udp_offloads(),
            standard_port_taken: ["/proc/net/udp", "/proc/net/udp6"]
                .into_iter()
                .flat_map(fs::read_to_string)
                .any(is_bound),
        }
    }

    pub fn findings(&self, device: &ListedDevice) -> Vec<Finding> {
        let mut all = Vec::new();
        let mut find = |effect, problem: &str, cure: &str| {
            all.push(Finding { effect, problem: problem.into(), cure: cure.into() })
        };
        let (info, kind) = (&device.info, device.info.kind);
        if let Some(obstacle) = &device.obstacle {
            find("stops", &obstacle.problem, &obstacle.cure);
        }
        let pins_memory = matches!(kind, DeviceKind::Verbs | DeviceKind::Xdp);
        if let Some(limit) = self.memlock.filter(|&limit| pins_memory && limit < AMPLE_MEMLOCK) {
            find(
                "limits",
                &format!(
                    "it pins memory, and this process may lock only {} KiB; the cure holds from the next login",
                    limit >> 10
                ),
                "echo \"$USER - memlock unlimited\" | sudo tee /etc/security/limits.d/90-rdma.conf",
            );
        }
        if matches!(kind, DeviceKind::Udp | DeviceKind::Xdp) && self.standard_port_taken {
            let problem = "UDP port 4791 is in use on this host, and NICs and Soft-RoCE reach only the device that has it on its address";
            find("limits", problem, "sudo ss -ulpn sport = :4791; rdma link show");
        }
        if let Some(cap) = self.socket_buffer.filter(|&cap| kind == DeviceKind::Udp && cap < SOCKET_BUFFER) {
            find(
                "slows",
                &format!("socket buffers are capped at {} KiB, which keeps little data in flight", cap >> 10),
                &format!(
                    "sudo sysctl -w net.core.rmem_max={SOCKET_BUFFER} net.core.wmem_max={SOCKET_BUFFER}"
                ),
            );
        }
        if kind == DeviceKind::Udp && !self.udp_offloads {
            find(
                "slows",
                "the kernel lacks UDP GSO or GRO, which Linux 5.0 has",
                "sudo apt-get install linux-image-generic",
            );
        }
        if info.link_layer == LinkLayer::RoceV2 && (1..4096).contains(&info.mtu) {
            find(
                "slows",
                &format!(
                    "the path MTU is {}; it can be 4096 if every host and switch on the way takes jumbo frames",
                    info.mtu
                ),
                &format!("sudo ip link set {} mtu 9000", info.interface),
            );
        }
        if self.pages == Pages::Plain {
            find(
                "slows",
                "there are no hugepages, so large buffers miss the TLB",
                "sudo sysctl -w vm.nr_hugepages=256",
            );
        }
        all
    }
}

/// GRO came after GSO, so a kernel with the one has both. A host without IPv4 sockets is given the benefit of the doubt.
fn has_udp_offloads() -> bool {
    UdpSocket::bind("0.0.0.0:0").map_or(true, |socket| {
        let on: libc::c_int = 1;
        // SAFETY: the socket is open, and the value is an `int` of the stated size.
        unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_UDP,
                libc::UDP_GRO,
                (&raw const on).cast(),
                size_of_val(&on) as _,
            ) == 0
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TUNED: Host = Host {
        memlock: None,
        socket_buffer: None,
        pages: Pages::Hugetlb,
        udp_offloads: true,
        standard_port_taken: false,
    };

    #[test]
    fn each_setting_is_held_against_the_kinds_that_it_affects() {
        let mut device = adverb::list_devices().unwrap().pop().unwrap();
        let kinds = [DeviceKind::Udp, DeviceKind::Xdp, DeviceKind::Shm, DeviceKind::Verbs];
        for (host, cure, affected) in [
            (TUNED, "", [false; 4]),
            (Host { memlock: Some(8 << 20), ..TUNED }, "memlock unlimited", [false, true, false, true]),
            (Host { socket_buffer: Some(212_992), ..TUNED }, "rmem_max=4194304", [true, false, false, false]),
            (Host { socket_buffer: Some(SOCKET_BUFFER), ..TUNED }, "", [false; 4]),
            (Host { pages: Pages::Plain, ..TUNED }, "nr_hugepages", [true; 4]),
            (Host { udp_offloads: false, ..TUNED }, "linux-image", [true, false, false, false]),
            (Host { standard_port_taken: true, ..TUNED }, "ss -ulpn", [true, true, false, false]),
        ] {
            let found = kinds.map(|kind| {
                device.info.kind = kind;
                host.findings(&device).iter().any(|finding| finding.cure.contains(cure))
            });
            assert_eq!(found, affected, "{cure}");
        }
    }
}
