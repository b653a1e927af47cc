//! What all verbs objects share: a C struct at the front, an owning context, and the rules for destroying them.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use adverb::{Error, Result};

use crate::call;
use crate::context::Context;
use crate::registry::{Member, Unacknowledged};

/// Our side of one kind of object.
pub trait Kind: 'static {
    /// What the program sees.
    type Public;
    /// Why it may not be destroyed while something has a [`Claim`] on it.
    const BUSY: &'static str = "";
}

/// Keeps an object from being destroyed: that fails with `EBUSY`.
pub struct Claim {
    _count: Arc<()>,
}

/// An object's number, which is never 0 and never used again.
#[derive(Clone, Copy)]
pub struct Serial(pub u64);

impl Serial {
    pub fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The value for the C struct's `handle`.
    pub fn handle(self) -> u32 {
        self.0 as u32
    }
}

#[repr(C)]
pub struct Object<T: Kind> {
    public: UnsafeCell<T::Public>,
    body: T,
    context: *const Context,
    serial: Serial,
    claims: Arc<()>,
    unacknowledged: Unacknowledged,
}

// SAFETY: each body locks what it changes. The C struct is the program's, under libibverbs' rules for threads.
unsafe impl<T: Kind> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T: Kind> Sync for Object<T> {}

impl<T: Kind> Member for Object<T> {
    fn unacknowledged(&self) -> &Unacknowledged {
        &self.unacknowledged
    }
}

impl<T: Kind> Deref for Object<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.body
    }
}

impl<T: Kind> Object<T> {
    /// Makes an object that lives until [`Self::destroy`], or until its context closes.
    pub fn create(context: &Context, serial: Serial, public: T::Public, body: T) -> &Self {
        let (claims, unacknowledged) = Default::default();
        let object = Arc::new(Self { public: public.into(), body, context, serial, claims, unacknowledged });
        let address = Arc::as_ptr(&object);
        context.registry.insert(serial.0, object);
        // SAFETY: the registry keeps it, and the program cannot destroy it before learning its address.
        unsafe { &*address }
    }

    /// # Safety
    /// `object` must be null, or point to an object of this kind that lives for `'a`.
    #[inline]
    pub unsafe fn from_c<'a, C>(object: *mut C) -> Result<&'a Self> {
        // SAFETY: the C struct is at the front.
        call::required(unsafe { object.cast::<Self>().as_ref() })
    }

    /// Like [`Self::from_c`], for the object through which the program found the function that it is calling.
    ///
    /// # Safety
    /// As for [`Self::from_c`], and `object` is not null.
    #[inline]
    pub unsafe fn called<'a, C>(object: *mut C) -> &'a Self {
        // SAFETY: the C struct is at the front.
        unsafe { &*object.cast::<Self>() }
    }

    /// The C struct, or the shorter one that it begins with.
    #[inline]
    pub fn as_c<C>(&self) -> *mut C {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    #[inline]
    pub fn public(&self) -> *mut T::Public {
        self.public.get()
    }

    pub fn context(&self) -> &Context {
        // SAFETY: a context destroys its objects before it goes.
        unsafe { &*self.context }
    }

    /// A claim for a child in `context`.
    pub fn claim(&self, context: &Context) -> Result<Claim> {
        context.device()?;
        if !std::ptr::eq(self.context, context) {
            return Err(call::invalid("objects from different contexts cannot be used together"));
        }
        Ok(Claim { _count: self.claims.clone() })
    }

    /// Destroys it, once `silence` has stopped further events and the program has acknowledged those it took.
    ///
    /// # Safety
    /// As for [`Self::from_c`], and after success it is not used again.
    pub unsafe fn destroy<C>(object: *mut C, silence: impl FnOnce(&Self)) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        let object = unsafe { Self::from_c(object) }?;
        if object.context().adapter.is_inherited() {
            // It is the parent's, and the child's exit handlers must not disturb it.
            return Ok(());
        }
        if Arc::strong_count(&object.claims) > 1 {
            return Err(Error::new(libc::EBUSY, T::BUSY));
        }
        let owned = object.context().registry.remove(object.serial.0);
        silence(object);
        object.unacknowledged.wait();
        drop(owned);
        Ok(())
    }
}
