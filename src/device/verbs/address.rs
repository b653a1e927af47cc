//! Address vectors, for connections and for datagrams.

use std::ffi::c_void;

use rdma_sys::*;

use super::device::Device;
use super::handle::Handle;
use super::protection_domain::ProtectionDomain;
use crate::error::{Error, Result};
use crate::types::{Address, GidEntry};

/// How packets from `source` reach `peer`.
pub fn vector(device: &Device, source: &GidEntry, peer: &Address) -> Result<ibv_ah_attr> {
    let path = device.port.path(source, peer, device.settings.router_lid)?;
    Ok(ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid { raw: peer.gid.0 },
            flow_label: 0,
            sgid_index: source.index as u8,
            hop_limit: path.hop_limit.unwrap_or(0),
            traffic_class: peer.traffic_class.unwrap_or(device.settings.traffic_class),
        },
        dlid: path.lid,
        sl: device.settings.service_level,
        src_path_bits: 0,
        static_rate: 0,
        is_global: path.hop_limit.is_some().into(),
        port_num: device.port.number,
    })
}

/// Adds the cure for a failure to use a vector. On Ethernet, that is when the kernel looks for the peer's MAC address.
pub fn blame_route(error: Error, source: &GidEntry, peer: &Address) -> Error {
    if ![libc::ETIMEDOUT, libc::ENETUNREACH, libc::EHOSTUNREACH, libc::ENODEV].contains(&error.errno()) {
        return error;
    }
    error.cure(format_args!(
        "check that `ping -I {} {}` is answered, or choose another GID with the option peer= or gid_index=",
        source.gid, peer.gid
    ))
}

/// The way to a peer, for UD sends.
pub struct AddressHandle {
    handle: Handle<ibv_ah>,
    _pd: ProtectionDomain,
}

impl ProtectionDomain {
    pub fn create_address_handle(&self, peer: &Address) -> Result<AddressHandle> {
        AddressHandle::new(self, peer)
    }
}

impl AddressHandle {
    fn new(pd: &ProtectionDomain, peer: &Address) -> Result<Self> {
        let source = pd.device().gid_toward(peer.gid.ip());
        let mut vector = vector(pd.device(), source, peer)?;
        // SAFETY: the domain is alive, and is kept so.
        let handle = unsafe {
            Handle::new(ibv_create_ah(pd.as_ptr(), &mut vector), ibv_destroy_ah, "create an address handle")
        };
        Ok(Self { handle: handle.map_err(|error| blame_route(error, source, peer))?, _pd: pd.clone() })
    }

    #[inline]
    pub fn as_ptr(&self) -> *const c_void {
        self.handle.as_ptr().cast()
    }
}
