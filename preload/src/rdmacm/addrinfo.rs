//! Looking up names. Everything is from `malloc`, because programs replace parts of a result with their own.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use adverb::{Error, QpType, Result};
use libc::{sockaddr, socklen_t};

use super::abi::*;
use crate::call;

/// # Safety
/// Unless it is null, `start` must have `length` readable bytes.
unsafe fn duplicate<T>(start: *const T, length: usize) -> Result<*mut T> {
    if start.is_null() || length == 0 {
        return Ok(null_mut());
    }
    // SAFETY: the copy is made only into an allocation of its length.
    unsafe {
        let copy = libc::malloc(length).cast::<u8>();
        if copy.is_null() {
            return Err(Error::new(libc::ENOMEM, "there is no memory for the result"));
        }
        copy.copy_from(start.cast(), length);
        Ok(copy.cast())
    }
}

/// The result that `hints` ask for, with the address that a look-up has `found` in place of theirs.
///
/// # Safety
/// Each address must be null or have its stated length.
unsafe fn compose(
    mut hints: rdma_addrinfo,
    found: Option<(*mut sockaddr, socklen_t)>,
) -> Result<*mut rdma_addrinfo> {
    match found {
        Some(found) if hints.ai_flags & RAI_PASSIVE != 0 => (hints.ai_src_addr, hints.ai_src_len) = found,
        Some(found) => (hints.ai_dst_addr, hints.ai_dst_len) = found,
        None => {}
    }
    let is_datagram = hints.ai_qp_type == QpType::Ud as u32 || hints.ai_port_space == RDMA_PS_UDP;
    let (qp_type, port_space) =
        if is_datagram { (QpType::Ud, RDMA_PS_UDP) } else { (QpType::Rc, RDMA_PS_TCP) };
    let or = |given: u32, default: u32| if given == 0 { default } else { given };
    // SAFETY: the caller's promise is the same.
    unsafe {
        let result = rdma_addrinfo {
            ai_flags: hints.ai_flags,
            ai_family: found.map_or(hints.ai_family, |(address, _)| (*address).sa_family.into()),
            ai_qp_type: or(hints.ai_qp_type, qp_type as u32),
            ai_port_space: or(hints.ai_port_space, port_space),
            ai_src_len: hints.ai_src_len,
            ai_dst_len: hints.ai_dst_len,
            ai_src_addr: duplicate(hints.ai_src_addr, hints.ai_src_len as usize)?,
            ai_dst_addr: duplicate(hints.ai_dst_addr, hints.ai_dst_len as usize)?,
            ..Default::default()
        };
        duplicate(&raw const result, size_of::<rdma_addrinfo>())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    out: Option<&mut MaybeUninit<*mut rdma_addrinfo>>,
) -> c_int {
    // SAFETY: the verbs contract. Zeros are an empty `addrinfo`, and the list is used before it is freed.
    call::value_or("rdma_getaddrinfo", -1, || unsafe {
        let out = call::required(out)?;
        if node.is_null() && service.is_null() {
            out.write(compose(*call::required(hints)?, None)?);
            return Ok(0);
        }
        let hints = hints.copied().unwrap_or_default();
        let flag = |ours: c_int, theirs: c_int| if hints.ai_flags & ours != 0 { theirs } else { 0 };
        let question = libc::addrinfo {
            ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: hints.ai_family,
            ..std::mem::zeroed()
        };
        let mut list = null_mut();
        let status = libc::getaddrinfo(node, service, &raw const question, &raw mut list);
        if status == 0 {
            let result = compose(hints, Some(((*list).ai_addr, (*list).ai_addrlen)));
            libc::freeaddrinfo(list);
            out.write(result?);
        }
        Ok(status)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
    // SAFETY: the verbs contract: each part is null or from `malloc`.
    unsafe {
        while let Some(&entry) = list.as_ref() {
            let addresses = [entry.ai_src_addr, entry.ai_dst_addr].map(<*mut _>::cast::<c_void>);
            let names = [entry.ai_src_canonname, entry.ai_dst_canonname].map(<*mut _>::cast);
            let others = [entry.ai_route, entry.ai_connect, list.cast()];
            addresses.into_iter().chain(names).chain(others).for_each(|part| libc::free(part));
            list = entry.ai_next;
        }
    }
}
