//! Protection domains.
//!
//! An empty domain is no different from a new one, so the device's own exists only while something is in it. That
//! lets the device close before a `fork`, and the child use its parent's domains.

use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::{Arc, Mutex, Weak};

use adverb::{Result, raw};

use crate::abi::*;
use crate::adapter::{self, Generation, Session};
use crate::call;
use crate::context::Context;
use crate::latch::lock;
use crate::object::{Allotment, Dependent, Kind, Object, Quota, Serial};

pub static DOMAINS: Quota = Quota::new("max_pd", 1 << 20);

pub type Pd = Object<Domain>;

pub struct Domain {
    occupied: Mutex<Weak<Occupied>>,
    _allotment: Allotment,
}

struct Occupied {
    raw: raw::ProtectionDomain,
    session: Arc<Session>,
    generation: Generation,
}

impl Kind for Domain {
    type Public = ibv_pd;
    const HANDLE: Option<usize> = Some(offset_of!(ibv_pd, handle));
    const BUSY: &'static str = "the protection domain still has a region, a queue or an address handle";
    const IS_HERITABLE: bool = true;
}

/// What an object holds of its domain. It keeps the device open.
pub struct Parent {
    occupied: Arc<Occupied>,
    _pd: Dependent,
}

impl Parent {
    pub fn of(pd: &Pd) -> Result<Self> {
        let mut known = lock(&pd.occupied);
        let occupied = match known.upgrade().filter(|occupied| !occupied.generation.is_past()) {
            Some(occupied) => occupied,
            None => {
                let session = adapter::session()?;
                Arc::new(Occupied {
                    raw: session.device.create_pd()?,
                    session,
                    generation: Generation::now(),
                })
            }
        };
        *known = Arc::downgrade(&occupied);
        Ok(Self { occupied, _pd: pd.dependent(pd.context())? })
    }

    pub fn raw(&self) -> &raw::ProtectionDomain {
        &self.occupied.raw
    }

    pub fn session(&self) -> &Session {
        &self.occupied.session
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    call::pointer("ibv_alloc_pd", || {
        // SAFETY: the verbs contract.
        let (owner, serial) = (unsafe { Context::from_c(context) }?, Serial::next());
        let public = ibv_pd { context: context.cast(), handle: serial.handle() };
        let body = Domain { occupied: Mutex::default(), _allotment: DOMAINS.take()? };
        Ok(Pd::create(owner, None, serial, public, body).as_c())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { Pd::destroy_call("ibv_dealloc_pd", pd) }
}
