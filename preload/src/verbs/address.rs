//! Address vectors and address handles.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::net::IpAddr;
use std::sync::Arc;

use adverb::{Address, CompletionFlags, Gid, Result, raw};

use super::domain::{Parent, Pd};
use super::query;
use crate::abi::*;
use crate::adapter::port::{self, Port};
use crate::call;
use crate::object::{Allotment, Kind, Object, Quota, Serial};

pub static HANDLES: Quota = Quota::new("max_ah", 1 << 16);

pub type Ah = Object<Handle>;

pub struct Handle {
    pub raw: raw::AddressHandle,
    _pd: Parent,
    _allotment: Allotment,
}

impl Kind for Handle {
    type Public = ibv_ah;
    const HANDLE: Option<usize> = Some(offset_of!(ibv_ah, handle));
}

/// Where an address vector leads.
pub fn resolve(vector: &ibv_ah_attr) -> Result<Address> {
    query::check_port(vector.port_num)?;
    let (port, route) = (port::known()?, &vector.grh);
    if vector.is_global == 0 {
        let mut address = Address::from(gid_of_lid(&port, vector.dlid)?);
        address.source = Some(port.info.gid);
        return Ok(address);
    }
    let Some(source) = port.gid(route.sgid_index.into()) else {
        return Err(call::invalid(format!("the GID at index {} is empty; use 0", route.sgid_index)));
    };
    let mut address = Address::from(Gid(route.dgid.raw));
    address.source = Some(source.gid);
    address.traffic_class = Some(route.traffic_class).filter(|&class| class != 0);
    Ok(address)
}

/// The host whose address is ours with those last 16 bits. In a wider subnet that may be another than the one meant.
fn gid_of_lid(port: &Port, lid: u16) -> Result<Gid> {
    const CURE: &str = "give the program GID index 0";
    let (mut gid, own) = (port.info.gid, port.info.gid.ip());
    if lid == 0 {
        return Err(call::invalid(format!("the address has no GID, which RoCE needs; {CURE}")));
    }
    let is_wide = |entry: &if_addrs::Interface| match &entry.addr {
        if_addrs::IfAddr::V4(address) => address.prefixlen < 32 - 16,
        if_addrs::IfAddr::V6(address) => address.prefixlen < 128 - 16,
    };
    if lid != port.lid()
        && !own.is_loopback()
        && if_addrs::get_if_addrs().iter().flatten().any(|entry| entry.ip() == own && is_wide(entry))
    {
        return Err(call::invalid(format!(
            "the LID {lid:#x} fits several hosts in the subnet of {own}; {CURE}"
        )));
    }
    gid.0[14..].copy_from_slice(&lid.to_be_bytes());
    Ok(gid)
}

/// The address vector for a peer's GID. It leaves from `source`, or else from any address of the peer's family.
pub fn vector(source: Gid, gid: Gid, traffic_class: u8) -> ibv_ah_attr {
    let index_in = |port: Arc<Port>| {
        let alike = || {
            port.gids()
                .find(|(_, own)| own.gid.ip().is_ipv4() == gid.ip().is_ipv4())
                .map(|(index, _)| index as u8)
        };
        port.index_of(source.ip()).or_else(alike)
    };
    let (dgid, sgid_index) = (ibv_gid { raw: gid.0 }, port::known().ok().and_then(index_in).unwrap_or(0));
    let grh = ibv_global_route { dgid, sgid_index, hop_limit: 64, traffic_class, ..Default::default() };
    ibv_ah_attr { grh, is_global: 1, port_num: query::PORT, ..Default::default() }
}

/// The way back to a datagram's sender. The 40 bytes are an IPv6 header, or end in an IPv4 header.
fn reply_vector(port: u8, wc: Option<&ibv_wc>, header: Option<&[u8; 40]>) -> Result<ibv_ah_attr> {
    const ECN: u8 = 3;
    query::check_port(port)?;
    if call::required(wc)?.wc_flags & CompletionFlags::GRH.bits() == 0 {
        return Err(call::invalid("the completion is not that of a UD receive"));
    }
    let header = call::required(header)?;
    let ipv6 = |at: usize| Gid(std::array::from_fn(|i| header[at + i]));
    let ipv4 = |at: usize| Gid::from(IpAddr::from(std::array::from_fn::<_, 4, _>(|i| header[at + i])));
    let (sender, own, class) = match (header[0] >> 4, header[20] >> 4) {
        (6, _) => (ipv6(8), ipv6(24), header[0] << 4 | header[1] >> 4),
        (_, 4) => (ipv4(32), ipv4(36), header[21]),
        _ => return Err(call::invalid("the 40 bytes are not the start of a UD receive buffer")),
    };
    Ok(vector(own, sender, class & !ECN))
}

fn create(pd: &Pd, vector: &ibv_ah_attr) -> Result<*mut ibv_ah> {
    let (context, serial) = (pd.context(), Serial::next());
    let (domain, allotment) = (Parent::of(pd)?, HANDLES.take()?);
    let raw = domain.raw().create_address_handle(&resolve(vector)?)?;
    let public = ibv_ah { context: context.as_c().cast(), pd: pd.as_c(), handle: serial.handle() };
    Ok(Ah::create(context, None, serial, public, Handle { raw, _pd: domain, _allotment: allotment }).as_c())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Option<&Pd>, vector: Option<&ibv_ah_attr>) -> *mut ibv_ah {
    call::pointer("ibv_create_ah", || create(Pd::checked(pd)?, call::required(vector)?))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_init_ah_from_wc(
    _: *mut ibv_context,
    port: u8,
    wc: Option<&ibv_wc>,
    header: Option<&[u8; 40]>,
    out: Option<&mut MaybeUninit<ibv_ah_attr>>,
) -> c_int {
    call::minus_one("ibv_init_ah_from_wc", || {
        call::required(out)?.write(reply_vector(port, wc, header)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: Option<&Pd>,
    wc: Option<&ibv_wc>,
    header: Option<&[u8; 40]>,
    port: u8,
) -> *mut ibv_ah {
    call::pointer("ibv_create_ah_from_wc", || create(Pd::checked(pd)?, &reply_vector(port, wc, header)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { Ah::destroy_call("ibv_destroy_ah", ah) }
}
