//! Address vectors and address handles.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::net::IpAddr;

use adverb::{Address, CompletionFlags, DeviceInfo, Gid, Result, raw};

use super::memory::Pd;
use super::query;
use crate::abi::*;
use crate::call;
use crate::object::{Claim, Kind, Object, Serial};

pub type Ah = Object<Handle>;

pub struct Handle {
    pub raw: raw::AddressHandle,
    _pd: Claim,
}

impl Kind for Handle {
    type Public = ibv_ah;
}

/// Where an address vector leads. One with only a LID names the host whose address is ours with those last 16 bits.
pub fn resolve(info: &DeviceInfo, vector: &ibv_ah_attr) -> Result<Address> {
    query::check_port(vector.port_num)?;
    if vector.is_global == 0 {
        if vector.dlid == 0 {
            return Err(call::invalid(
                "the address has no GID, which RoCE needs; give the program GID index 0",
            ));
        }
        let mut gid = info.gid;
        gid.0[14..].copy_from_slice(&vector.dlid.to_be_bytes());
        return Ok(gid.into());
    }
    let route = &vector.grh;
    if !query::has_gid(route.sgid_index.into())? {
        return Err(call::invalid(format!("the GID at index {} is empty; use 0", route.sgid_index)));
    }
    let mut address = Address::from(Gid(route.dgid.raw));
    if address.gid.ip().is_multicast() {
        return Err(call::unsupported("multicast"));
    }
    address.traffic_class = Some(route.traffic_class).filter(|&class| class != 0);
    Ok(address)
}

/// The address vector for a peer's GID.
pub fn vector(gid: Gid, traffic_class: u8) -> ibv_ah_attr {
    let grh =
        ibv_global_route { dgid: ibv_gid { raw: gid.0 }, hop_limit: 64, traffic_class, ..Default::default() };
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
    let (gid, class) = match (header[0] >> 4, header[20] >> 4) {
        (6, _) => (Gid(std::array::from_fn(|i| header[8 + i])), header[0] << 4 | header[1] >> 4),
        (_, 4) => (IpAddr::from([header[32], header[33], header[34], header[35]]).into(), header[21]),
        _ => return Err(call::invalid("the 40 bytes are not the start of a UD receive buffer")),
    };
    Ok(vector(gid, class & !ECN))
}

fn create(pd: &Pd, vector: &ibv_ah_attr) -> Result<*mut ibv_ah> {
    let (context, serial) = (pd.context(), Serial::next());
    let raw = pd.raw.create_address_handle(&resolve(context.device()?.info(), vector)?)?;
    let public = ibv_ah { context: context.as_c().cast(), pd: pd.as_c(), handle: serial.handle() };
    Ok(Ah::create(context, serial, public, Handle { raw, _pd: pd.claim(context)? }).as_c())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Option<&Pd>, vector: Option<&ibv_ah_attr>) -> *mut ibv_ah {
    call::pointer("ibv_create_ah", || create(call::required(pd)?, call::required(vector)?))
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
    call::pointer("ibv_create_ah_from_wc", || create(call::required(pd)?, &reply_vector(port, wc, header)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the verbs contract.
    call::errno("ibv_destroy_ah", || unsafe { Ah::destroy(ah, |_| ()) })
}
