//! What netlink says of an interface.

#![forbid(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_bindings::netdev;
use netlink_bindings::rt_link::{self, Ifinfomsg, LinkinfoDataMsg};
use netlink_socket2::{NetlinkSocket, ReplyError};

use super::bpf;
use crate::error::{Error, Result};
use crate::net::LocalAddress;

const XDP_UPDATE_IF_NOEXIST: u32 = 1;
const XDP_REPLACE: u32 = 1 << 4;
/// From linux/if.h: the room for an alternative name, with its closing zero.
const ALTIFNAMSIZ: usize = 128;
const STANDARD_VLAN: u16 = 0x8100;

#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub mac: [u8; 6],
    pub mtu: u32,
    pub carrier: bool,
    /// The most receive queues that it can have.
    pub max_queues: u32,
    /// It has an XDP program, in any mode.
    pub has_program: bool,
    /// A bond, whose members would run a native program and could not redirect to its sockets.
    pub is_bond: bool,
    pub is_virtio: bool,
    /// It is made in software, as veth, bonds and bridges are, so frames reach it with their VLAN tags set aside.
    pub is_virtual: bool,
    /// For a VLAN interface, its ID and its parent's index.
    pub vlan: Option<(u16, u32)>,
}

/// What a driver offers through XDP metadata.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offloads {
    pub rx_timestamp: bool,
    pub rx_vlan_tag: bool,
    pub tx_timestamp: bool,
    pub tx_checksum: bool,
}

impl Interface {
    /// `name` may also be an alternative name, or the label of one of its addresses.
    pub fn named(netlink: &mut NetlinkSocket, name: &str) -> Result<Self> {
        if let Some(address) = LocalAddress::all()?.iter().find(|address| address.is_named(name)) {
            return Self::with_index(netlink, address.index);
        }
        let missing = || {
            Error::new(libc::ENODEV, format!("there is no interface {name:?}; `ip -br address` lists them"))
        };
        if !(1..ALTIFNAMSIZ).contains(&name.len()) || name.contains('\0') {
            return Err(missing());
        }
        let mut request = rt_link::Request::new().op_getlink_do(&Ifinfomsg::new());
        // Either attribute finds either kind of name, but only kernels from 5.5 on know the longer one.
        match name.len() < libc::IFNAMSIZ {
            true => request.encode().push_ifname_bytes(name.as_bytes()),
            false => request.encode().push_alt_ifname_bytes(name.as_bytes()),
        };
        Self::ask(netlink, &request)
            .map_err(|error| if error.errno() == libc::ENODEV { missing() } else { error })
    }

    pub fn with_index(netlink: &mut NetlinkSocket, index: u32) -> Result<Self> {
        Self::ask(netlink, &rt_link::Request::new().op_getlink_do(&header(index)))
    }

    /// Fails unless it is an Ethernet interface that is up.
    fn ask(netlink: &mut NetlinkSocket, request: &rt_link::OpGetlinkDo<'_>) -> Result<Self> {
        let failed = |cause: io::Error| Error::os("ask the kernel about an interface", cause);
        let mut replies = netlink.request(request).map_err(crate::net::true_cause).map_err(failed)?;
        let (header, attributes) = replies.recv_one().map_err(|e| failed(e.into()))?;
        let name = attributes.get_ifname().unwrap_or_default().to_string_lossy().into_owned();
        let mac = attributes.get_address().ok().and_then(|address| address.try_into().ok());
        let Some(mac) = mac.filter(|_| header.ifi_type == libc::ARPHRD_ETHER) else {
            return Err(Error::unsupported(format!(
                "AF_XDP needs an Ethernet interface, and {name} is none; use udp:{name}"
            )));
        };
        if header.ifi_flags & libc::IFF_UP as u32 == 0 {
            return Err(Error::new(libc::ENETDOWN, format!("{name} is down; run `ip link set {name} up`")));
        }
        let details = attributes.get_linkinfo().ok();
        let vlan = match details.as_ref().and_then(|details| details.get_data().ok()) {
            Some(LinkinfoDataMsg::Vlan(vlan)) => {
                let usable =
                    vlan.get_protocol().ok() == Some(STANDARD_VLAN) && attributes.get_link_netnsid().is_err();
                let found = vlan.get_id().ok().zip(attributes.get_link().ok()).filter(|_| usable);
                Some(found.ok_or_else(|| {
                    Error::unsupported(format!(
                        "AF_XDP on a VLAN needs an 802.1Q tag and the parent in the same network namespace; use udp:{name}"
                    ))
                })?)
            }
            _ => None,
        };
        Ok(Self {
            index: header.ifi_index as u32,
            mac,
            mtu: attributes.get_mtu().unwrap_or(0),
            carrier: attributes.get_carrier().is_ok_and(|carrier| carrier != 0),
            max_queues: attributes.get_num_rx_queues().unwrap_or(1),
            has_program: attributes.get_xdp().and_then(|xdp| xdp.get_attached()).is_ok_and(|mode| mode != 0),
            is_virtio: attributes.get_parent_dev_bus_name().is_ok_and(|bus| bus == c"virtio"),
            is_virtual: details
                .as_ref()
                .is_some_and(|details| details.get_kind().is_ok_and(|kind| kind != c"tun")),
            is_bond: details.is_some_and(|details| details.get_kind().is_ok_and(|kind| kind == c"bond")),
            vlan,
            name,
        })
    }

    /// The interface that has the queues: a VLAN's parent, or else this one.
    pub fn physical(&self, netlink: &mut NetlinkSocket) -> Result<Self> {
        let Some((_, parent)) = self.vlan else { return Ok(self.clone()) };
        let parent = Self::with_index(netlink, parent)?;
        match parent.vlan {
            None => Ok(parent),
            Some(_) => {
                Err(Error::unsupported(format!("AF_XDP takes one VLAN tag, not two; use udp:{}", self.name)))
            }
        }
    }

    /// Nothing, before Linux 6.7.
    pub fn offloads(&self, netlink: &mut NetlinkSocket) -> Offloads {
        let mut request = netdev::Request::new().op_dev_get_do();
        request.encode().push_ifindex(self.index);
        let Ok(mut replies) = netlink.request(&request) else { return Offloads::default() };
        let Ok(device) = replies.recv_one() else { return Offloads::default() };
        let (receive, send) =
            (device.get_xdp_rx_metadata_features().unwrap_or(0), device.get_xsk_features().unwrap_or(0));
        Offloads {
            rx_timestamp: receive & netdev::XdpRxMetadata::Timestamp as u64 != 0,
            rx_vlan_tag: receive & netdev::XdpRxMetadata::VlanTag as u64 != 0,
            tx_timestamp: send & netdev::XskFlags::TxTimestamp as u64 != 0,
            tx_checksum: send & netdev::XskFlags::TxChecksum as u64 != 0,
        }
    }

    /// The driver's own words for refusing `program` in native mode. A BPF link reports only an errno, so this
    /// repeats the attempt over netlink, and takes it back in the unlikely case that it works.
    pub fn why_not_native(&self, netlink: &mut NetlinkSocket, program: BorrowedFd<'_>) -> Option<String> {
        let mut set = |new: i32, old: Option<i32>| -> std::result::Result<(), ReplyError> {
            let mut request = rt_link::Request::new().op_setlink_do(&header(self.index));
            let xdp = request.encode().nested_xdp().push_fd(new);
            match old {
                Some(old) => xdp.push_flags(bpf::NATIVE | XDP_REPLACE).push_expected_fd(old),
                None => xdp.push_flags(bpf::NATIVE | XDP_UPDATE_IF_NOEXIST),
            }
            .end_nested();
            netlink.request(&request)?.recv_ack()
        };
        match set(program.as_raw_fd(), None) {
            Ok(()) => set(-1, Some(program.as_raw_fd())).err().map(|error| error.to_string()),
            Err(error) => Some(error.ext_ack()?.get_msg().ok()?.to_string_lossy().into_owned()),
        }
    }
}

fn header(index: u32) -> Ifinfomsg {
    Ifinfomsg { ifi_index: index as i32, ..Ifinfomsg::new() }
}
