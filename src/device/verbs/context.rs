//! One of the kernel's RDMA devices, and what it says of itself.

use std::ffi::{CStr, c_int};
use std::mem::zeroed;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use rdma_sys::*;

use super::handle::{Handle, check, name_of};
use super::identifier::Channel;
use crate::device::port::{self, Fabric, Port, PortState};
use crate::error::{Error, Result};
use crate::types::{Capabilities, Gid, GidEntry, Limits, LinkLayer};

/// `IBV_LINK_LAYER_ETHERNET`. A port that states no link layer is InfiniBand.
const ETHERNET: u8 = 2;
/// `IBV_QPF_GRH_REQUIRED`.
const GRH_REQUIRED: u8 = 1;

unsafe extern "C" {
    /// What the inline `ibv_query_gid_table` calls, which rdma-sys leaves out.
    fn _ibv_query_gid_table(
        context: *mut ibv_context,
        entries: *mut ibv_gid_entry,
        max_entries: usize,
        flags: u32,
        entry_size: usize,
    ) -> isize;
}

/// An open device.
pub struct Context {
    pub handle: Handle<ibv_context>,
    pub name: String,
    pub attributes: ibv_device_attr,
    iwarp: bool,
}

impl Context {
    /// # Safety
    /// `device` must be from a list that has not been freed.
    pub unsafe fn open(device: *mut ibv_device) -> Result<Self> {
        // SAFETY: the device is valid, and the query fills a plain struct.
        unsafe {
            let (name, transport) = (name_of(device), (*device).transport_type);
            let iwarp = transport == ibv_transport_type::IBV_TRANSPORT_IWARP;
            if !iwarp && transport != ibv_transport_type::IBV_TRANSPORT_IB {
                return Err(Error::unsupported(format!("{name} is none of InfiniBand, RoCE and iWARP")));
            }
            let handle = Handle::new(ibv_open_device(device), ibv_close_device, format_args!("open {name}"))?;
            let mut attributes = zeroed();
            check(ibv_query_device(handle.as_ptr(), &mut attributes), format_args!("query {name}"))?;
            Ok(Self { handle, name, attributes, iwarp })
        }
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.handle.as_ptr()).async_fd) }
    }

    pub fn ports(&self) -> Result<Vec<Port>> {
        let query = |number| {
            // SAFETY: the context is open, and the query fills a plain struct.
            unsafe {
                let mut port = zeroed();
                let code = ___ibv_query_port(self.handle.as_ptr(), number, &mut port);
                check(code, format_args!("query port {number} of {}", self.name)).map(|()| port)
            }
        };
        let ports: Vec<ibv_port_attr> =
            (1..=self.attributes.phys_port_cnt).map(query).collect::<Result<_>>()?;
        let gids = self.gid_table(ports.iter().map(|port| port.gid_tbl_len as usize).sum())?;
        Ok((1..=u8::MAX).zip(&ports).map(|(number, port)| self.describe(number, port, &gids)).collect())
    }

    fn gid_table(&self, capacity: usize) -> Result<Vec<ibv_gid_entry>> {
        let mut table = Vec::<ibv_gid_entry>::with_capacity(capacity.max(1));
        // SAFETY: the call fills no more than the capacity, and returns how many.
        unsafe {
            let size = size_of::<ibv_gid_entry>();
            let count =
                _ibv_query_gid_table(self.handle.as_ptr(), table.as_mut_ptr(), table.capacity(), 0, size);
            check(count.min(0) as c_int, format_args!("read the GID table of {}", self.name))?;
            table.set_len(count as usize);
        }
        Ok(table)
    }

    fn describe(&self, number: u8, port: &ibv_port_attr, gids: &[ibv_gid_entry]) -> Port {
        let fabric = match port.link_layer {
            _ if self.iwarp => Fabric::Iwarp,
            ETHERNET => Fabric::Roce,
            _ => Fabric::InfiniBand,
        };
        // An address vector has 8 bits for the index.
        let usable = |entry: &&ibv_gid_entry| entry.port_num == u32::from(number) && entry.gid_index <= 255;
        let gids = gids.iter().filter(usable).map(|entry| GidEntry {
            index: entry.gid_index,
            // SAFETY: every view of a GID is plain bytes.
            gid: Gid(unsafe { entry.gid.raw }),
            link_layer: match fabric {
                Fabric::InfiniBand => LinkLayer::InfiniBand,
                Fabric::Iwarp => LinkLayer::Iwarp,
                Fabric::Roce if entry.gid_type == IBV_GID_TYPE_ROCE_V2 => LinkLayer::RoceV2,
                Fabric::Roce => LinkLayer::RoceV1,
            },
            interface: interface_name(entry.ndev_ifindex),
        });
        Port {
            device: self.name.clone(),
            number,
            fabric,
            state: match port.state {
                ibv_port_state::IBV_PORT_ACTIVE | ibv_port_state::IBV_PORT_ACTIVE_DEFER => PortState::Active,
                ibv_port_state::IBV_PORT_INIT | ibv_port_state::IBV_PORT_ARMED => PortState::Unmanaged,
                _ => PortState::Down,
            },
            lid: if fabric == Fabric::InfiniBand { port.lid } else { 0 },
            mtu: 128 << port.active_mtu.clamp(ibv_mtu::IBV_MTU_256, ibv_mtu::IBV_MTU_4096),
            max_message: port.max_msg_sz,
            mbit_per_s: port::mbit_per_s(port.active_width, port.active_speed),
            needs_grh: port.flags & GRH_REQUIRED != 0,
            gids: gids.collect(),
            addresses: Vec::new(),
        }
    }

    /// What `port` offers. No query tells the inline limit or the types of queue pair, so this tries them.
    pub fn probe(&self, port: &Port) -> Result<(Capabilities, Limits)> {
        let (context, device) = (self.handle.as_ptr(), &self.attributes);
        // SAFETY: the context is open, and each object is destroyed before those it was made from.
        let (pd, cq) = unsafe {
            let pd = Handle::new(ibv_alloc_pd(context), ibv_dealloc_pd, "allocate a protection domain")?;
            let cq = ibv_create_cq(context, 2, null_mut(), null_mut(), 0);
            (pd, Handle::new(cq, ibv_destroy_cq, "create a completion queue")?)
        };
        let create = |qp_type, max_inline_data| {
            let cap = ibv_qp_cap {
                max_send_wr: 1,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            };
            // SAFETY: as above.
            unsafe {
                let mut wish =
                    ibv_qp_init_attr { send_cq: cq.as_ptr(), recv_cq: cq.as_ptr(), cap, qp_type, ..zeroed() };
                Handle::new(ibv_create_qp(pd.as_ptr(), &mut wish), ibv_destroy_qp, "create a queue pair")
                    .map(|_| wish.cap.max_inline_data)
            }
        };
        create(ibv_qp_type::IBV_QPT_RC, 0)?;
        // Some drivers accept any size, and grant less.
        let is_granted = |size| create(ibv_qp_type::IBV_QPT_RC, size).is_ok_and(|granted| granted >= size);
        let max_inline = port::largest_inline(is_granted);

        let mut capabilities = Capabilities::empty();
        capabilities.set(Capabilities::ENDPOINTS | Capabilities::IMMEDIATE, !self.iwarp);
        capabilities.set(Capabilities::ATOMICS, device.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE);
        capabilities.set(Capabilities::SRQ, device.max_srq > 0);
        capabilities.set(Capabilities::UC, !self.iwarp && create(ibv_qp_type::IBV_QPT_UC, 0).is_ok());
        capabilities.set(Capabilities::UD, !self.iwarp && create(ibv_qp_type::IBV_QPT_UD, 0).is_ok());
        let addressed = port.ip_addresses().next().is_some();
        capabilities.set(Capabilities::CONNECTION_MANAGER, addressed && Channel::new().is_ok());
        let limits = Limits {
            max_message: port.max_message,
            max_qps: device.max_qp as u32,
            max_queue_depth: device.max_qp_wr as u32,
            max_cq_depth: device.max_cqe as u32,
            max_sges: device.max_sge as u32,
            max_inline,
            max_regions: device.max_mr as u32,
            max_read_depth: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom) as u32,
        };
        Ok((capabilities, limits))
    }
}

fn interface_name(index: u32) -> String {
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call asks for, and stays terminated whether or not it succeeds.
    unsafe {
        libc::if_indextoname(index, name.as_mut_ptr());
        CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned()
    }
}
