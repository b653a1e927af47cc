//! Memory windows.

use std::ffi::c_int;
use std::mem::offset_of;

use adverb::{Access, Binding, Result, SendFlags, SendRequest, WindowType, raw};

use super::domain::{Parent, Pd};
use super::memory::Mr;
use super::qp::Qp;
use crate::abi::*;
use crate::call;
use crate::object::{Kind, Object, Serial};

type Mw = Object<Window>;

struct Window {
    raw: raw::MemoryWindow,
    kind: WindowType,
    _pd: Parent,
}

impl Kind for Window {
    type Public = ibv_mw;
    const HANDLE: Option<usize> = Some(offset_of!(ibv_mw, handle));
}

pub unsafe extern "C" fn create(pd: *mut ibv_pd, wanted: u32) -> *mut ibv_mw {
    call::pointer("ibv_alloc_mw", || {
        // SAFETY: the verbs contract.
        let (owner, serial) = (unsafe { Pd::from_c(pd) }?, Serial::next());
        let kind = [WindowType::One, WindowType::Two].into_iter().find(|&kind| kind as u32 == wanted);
        let kind = kind.ok_or_else(|| call::invalid(format!("a window's type is 1 or 2, not {wanted}")))?;
        let (domain, context) = (Parent::of(owner)?, owner.context());
        let raw = domain.raw().create_window(kind)?;
        let public = ibv_mw {
            context: context.as_c().cast(),
            pd,
            rkey: raw.key(),
            handle: serial.handle(),
            r#type: wanted,
        };
        Ok(Mw::create(context, None, serial, public, Window { raw, kind, _pd: domain }).as_c())
    })
}

pub unsafe extern "C" fn destroy(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { Mw::destroy_call("ibv_dealloc_mw", mw) }
}

/// The request that binds `mw`, which must be of type `kind`. Only the low byte of `key` counts.
///
/// # Safety
/// The verbs contract.
#[cold]
pub unsafe fn bind_request(
    kind: WindowType,
    mw: *mut ibv_mw,
    key: u32,
    info: &ibv_mw_bind_info,
) -> Result<SendRequest> {
    // SAFETY: the verbs contract.
    let (window, region) =
        unsafe { (Mw::from_c(mw)?, Mr::optional(info.mr)?.map_or(0, |_| (*info.mr).lkey)) };
    if window.kind != kind {
        return Err(call::invalid(
            "a window of type 1 is bound by ibv_bind_mw, and one of type 2 by a request",
        ));
    }
    let (access, zero_based) =
        (Access::from_bits_truncate(info.mw_access_flags), info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0);
    let to = Binding { region, address: info.addr, length: info.length, access, zero_based };
    Ok(SendRequest::bind(0, window.raw.key() & !0xff | key & 0xff, &to))
}

pub unsafe extern "C" fn bind(qp: *mut ibv_qp, mw: *mut ibv_mw, wanted: *mut ibv_mw_bind) -> c_int {
    // SAFETY: the verbs contract. The lock makes this the only poster.
    call::errno("ibv_bind_mw", || unsafe {
        let (qp, wanted) = (Qp::from_c(qp)?, call::required(wanted.as_ref())?);
        let request = bind_request(WindowType::One, mw, (*mw).rkey.wrapping_add(1), &wanted.bind_info)?;
        let flags = SendFlags::from_bits_truncate(wanted.send_flags);
        let _sender = qp.sender.lock();
        qp.raw.post_send(&[SendRequest { id: wanted.wr_id, flags, ..request }])?;
        (*mw).rkey = request.remote_key;
        Ok(())
    })
}
