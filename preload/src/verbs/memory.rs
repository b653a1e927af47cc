//! Protection domains and memory regions.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use adverb::{Access, Error, Result, raw};
use rustix::mm::{Advice, madvise};

use crate::abi::*;
use crate::call;
use crate::context::Context;
use crate::latch::lock;
use crate::object::{Claim, Kind, Object, Serial};

pub type Pd = Object<Domain>;
type Mr = Object<Mutex<Region>>;

pub struct Domain {
    pub raw: raw::ProtectionDomain,
}

impl Kind for Domain {
    type Public = ibv_pd;
    const BUSY: &'static str = "the protection domain still has a region, a queue or an address handle";
}

struct Region {
    raw: raw::MemoryRegion,
    access: Access,
    pd: Claim,
}

impl Kind for Mutex<Region> {
    type Public = ibv_mr;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    call::pointer("ibv_alloc_pd", || {
        // SAFETY: the verbs contract.
        let (owner, serial) = (unsafe { Context::from_c(context) }?, Serial::next());
        let public = ibv_pd { context: context.cast(), handle: serial.handle() };
        Ok(Pd::create(owner, serial, public, Domain { raw: owner.device()?.create_pd()? }).as_c())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the verbs contract.
    call::errno("ibv_dealloc_pd", || unsafe { Pd::destroy(pd, |_| ()) })
}

/// Faults the pages in, as pinning would, and so refuses a range that has a hole or cannot be written as asked.
fn populate(start: *mut c_void, length: usize, access: Access) -> Result<()> {
    let (advice, needed) = match access.contains(Access::LOCAL_WRITE) {
        true => (Advice::LinuxPopulateWrite, "writable"),
        false => (Advice::LinuxPopulateRead, "readable"),
    };
    let offset = start.addr() % rustix::param::page_size();
    // SAFETY: this advice changes no byte.
    let advise = |length| unsafe { madvise(start.wrapping_byte_sub(offset), length, advice) };
    // Before Linux 5.14 even an empty range is refused, and nothing can be checked.
    if length != 0 && advise(length.saturating_add(offset)).is_err() && advise(0).is_ok() {
        return Err(Error::new(
            libc::EFAULT,
            format!("the {length} bytes at {start:p} are not all mapped and {needed}"),
        ));
    }
    Ok(())
}

/// The rights in a region's access flags. The optional flags are only hints.
fn rights(flags: u32) -> Result<Access> {
    Access::from_bits(flags & !(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB)).ok_or_else(|| {
        call::unsupported(format_args!("memory windows or on-demand paging (access flags {flags:#x})"))
    })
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
        let pd = call::required(pd)?;
        let claim = pd.claim(pd.context())?;
        let iova = if flags & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 };
        let access = rights(flags & !IBV_ACCESS_ZERO_BASED)?;
        populate(addr, length, access)?;
        // SAFETY: the verbs contract, and the manual's rule that registered memory stays mapped.
        let region = unsafe { pd.raw.register_at(addr.cast(), length, iova, access) }?;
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
        Ok(Mr::create(pd.context(), serial, public, Mutex::new(Region { raw: region, access, pd: claim }))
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
    const KNOWN: u32 = IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    let has = |bits: u32| changes & bits != 0;
    call::value_or("ibv_rereg_mr", IBV_REREG_MR_ERR_INPUT, || {
        if has(!KNOWN) {
            return Err(call::invalid(format!("the flags {changes:#x} hold an unknown bit")));
        }
        let mr = call::required(mr)?;
        let mut region = lock(mr);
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
        populate(public.addr, public.length, access)?;
        // SAFETY: the verbs contract, and the manual's rule that registered memory stays mapped.
        unsafe {
            let pd = Pd::from_c(public.pd)?;
            let claim = pd.claim(mr.context())?;
            pd.raw.reregister(&mut region.raw, public.addr.cast(), public.length, iova, access)?;
            (region.access, region.pd, *mr.public()) = (access, claim, public);
        }
        Ok(0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the verbs contract.
    call::errno("ibv_dereg_mr", || unsafe { Mr::destroy(mr, |_| ()) })
}
