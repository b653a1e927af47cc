//! Memory regions.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::sync::Mutex;

use adverb::{Access, Error, Result, raw};

use super::domain::{Parent, Pd};
use crate::abi::*;
use crate::call;
use crate::latch::lock;
use crate::object::{Kind, Object, Serial};

pub type Mr = Object<Mutex<Region>>;

pub struct Region {
    raw: raw::MemoryRegion,
    access: Access,
    domain: Parent,
}

impl Region {
    /// The library would close the windows. Verbs has the program do that first.
    fn check_unbound(&self) -> Result<()> {
        match self.access.contains(Access::WINDOW_BIND) && self.raw.has_windows()? {
            true => Err(Error::new(libc::EBUSY, "a window is still bound to the region")),
            false => Ok(()),
        }
    }
}

impl Kind for Mutex<Region> {
    type Public = ibv_mr;
    const HANDLE: Option<usize> = Some(offset_of!(ibv_mr, handle));
}

/// The rights in a region's access flags. The library refuses the bits that neither it nor this knows.
fn rights(flags: u32) -> Result<Access> {
    /// `IBV_ACCESS_FLUSH_GLOBAL` and `IBV_ACCESS_FLUSH_PERSISTENT` allow a request that no peer can send us.
    const FLUSH: u32 = 3 << 8;
    if flags & IBV_ACCESS_ON_DEMAND != 0 {
        return Err(call::unsupported("on-demand paging"));
    }
    Ok(Access::from_bits_retain(flags & !(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB | FLUSH)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: Option<&Pd>,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: u32,
) -> *mut ibv_mr {
    call::pointer("ibv_reg_mr", || {
        let pd = Pd::checked(pd)?;
        let domain = Parent::of(pd)?;
        let iova = if flags & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 };
        let access = rights(flags & !IBV_ACCESS_ZERO_BASED)?;
        // SAFETY: the verbs contract.
        let region = unsafe { domain.raw().register_at(addr.cast(), length, iova, access) }?;
        let serial = Serial::next();
        let public = ibv_mr {
            context: pd.context().as_c().cast(),
            pd: pd.as_c(),
            addr,
            length,
            handle: serial.handle(),
            lkey: region.lkey(),
            rkey: region.rkey(),
        };
        Ok(Mr::create(pd.context(), None, serial, public, Mutex::new(Region { raw: region, access, domain }))
            .as_c())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: Option<&Pd>,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: u32,
) -> *mut ibv_mr {
    // SAFETY: the verbs contract.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, iova, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: Option<&Pd>,
    addr: *mut c_void,
    length: usize,
    flags: u32,
) -> *mut ibv_mr {
    // SAFETY: the verbs contract.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr as u64, flags) }
}

/// The head of `struct ibv_mr_init_attr`, which came with `IBVERBS_1.15`.
#[repr(C)]
struct Wanted {
    length: usize,
    access: u32,
    comp_mask: u64,
    iova: u64,
    addr: *mut c_void,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_ex(pd: Option<&Pd>, wanted: Option<&Wanted>) -> *mut ibv_mr {
    const IOVA: u64 = 1;
    const ADDRESS: u64 = 2;
    match wanted {
        Some(&Wanted { length, access, comp_mask, iova, addr }) if comp_mask & !IOVA == ADDRESS => {
            let iova = if comp_mask & IOVA == 0 { addr as u64 } else { iova };
            // SAFETY: the verbs contract.
            unsafe { ibv_reg_mr_iova2(pd, addr, length, iova, access) }
        }
        _ => call::pointer("ibv_reg_mr_ex", || {
            Err(call::unsupported("memory that is not named by its address"))
        }),
    }
}

/// The region keeps its keys, and after a failure it is as it was.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: Option<&Mr>,
    changes: u32,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    flags: u32,
) -> c_int {
    const NAME: &str = "ibv_rereg_mr";
    const KNOWN: u32 = IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    let has = |bits: u32| changes & bits != 0;
    // What libibverbs finds by itself has one code, and what the device finds has another.
    let complaint = match () {
        _ if has(!KNOWN) => Some("the flags hold an unknown bit"),
        _ if has(IBV_REREG_MR_CHANGE_TRANSLATION) && (addr.is_null() || length == 0) => {
            Some("the new range is empty")
        }
        _ if flags != 0 && !has(IBV_REREG_MR_CHANGE_ACCESS) => {
            Some("access needs IBV_REREG_MR_CHANGE_ACCESS")
        }
        _ => mr.is_none().then_some("the region is null"),
    };
    if let Some(complaint) = complaint {
        call::fail(NAME, &call::invalid(complaint));
        return IBV_REREG_MR_ERR_INPUT;
    }
    call::value_or(NAME, IBV_REREG_MR_ERR_CMD, || {
        let mr = Mr::checked(mr)?;
        let mut region = lock(mr);
        region.check_unbound()?;
        // SAFETY: the C struct is written only under the lock.
        let mut public = unsafe { *mr.public() };
        let mut iova = region.raw.address();
        if has(IBV_REREG_MR_CHANGE_TRANSLATION) {
            (public.addr, public.length, iova) = (addr, length, addr as u64);
        }
        if has(IBV_REREG_MR_CHANGE_PD) {
            public.pd = pd;
        }
        let access = if has(IBV_REREG_MR_CHANGE_ACCESS) { rights(flags)? } else { region.access };
        // SAFETY: the verbs contract.
        unsafe {
            let pd = Pd::from_c(public.pd)?;
            pd.dependent(mr.context())?;
            let domain = Parent::of(pd)?;
            domain.raw().reregister(&mut region.raw, public.addr.cast(), public.length, iova, access)?;
            (region.access, region.domain, *mr.public()) = (access, domain, public);
        }
        Ok(0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the verbs contract.
    call::errno("ibv_dereg_mr", || unsafe {
        Mr::from_c(mr).map_or(Ok(()), |mr| lock(mr).check_unbound())?;
        Mr::destroy(mr, |_| ()).map(drop)
    })
}
