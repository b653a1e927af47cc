//! Socket addresses, to and from C.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use adverb::{Error, Result};
use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use rustix::net::addr::SocketAddrArg;

/// `None` for a null pointer or an empty address.
///
/// # Safety
/// `address` must be null, or as long as its family says.
pub unsafe fn read(address: *const sockaddr) -> Result<Option<SocketAddr>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: each struct is read only if the family names it.
    unsafe {
        match address.cast::<libc::sa_family_t>().read_unaligned().into() {
            libc::AF_UNSPEC => Ok(None),
            libc::AF_INET => {
                let sockaddr_in { sin_addr, sin_port, .. } = address.cast::<sockaddr_in>().read_unaligned();
                Ok(Some((Ipv4Addr::from(sin_addr.s_addr.to_ne_bytes()), u16::from_be(sin_port)).into()))
            }
            libc::AF_INET6 => {
                let given = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (Ipv6Addr::from(given.sin6_addr.s6_addr), u16::from_be(given.sin6_port));
                Ok(Some(SocketAddrV6::new(ip, port, 0, given.sin6_scope_id).into()))
            }
            family => Err(Error::new(
                libc::EAFNOSUPPORT,
                format!("address family {family} is neither IPv4 nor IPv6"),
            )),
        }
    }
}

pub fn stored(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: zeros are an empty address, and the storage holds any that is copied over them.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        address.with_sockaddr(|start, length| {
            (&raw mut storage).cast::<u8>().copy_from(start.cast(), length as usize)
        });
        storage
    }
}
