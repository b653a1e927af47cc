//! What all verbs objects share: a C struct at the front, an owning context, and the rules for destroying them.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use adverb::{Error, Result};

use crate::adapter::{Generation, Session};
use crate::call;
use crate::context::Context;
use crate::registry::{Member, Unacknowledged};

/// Our side of one kind of object.
pub trait Kind: 'static {
    /// What the program sees. It begins with the pointer to its context.
    type Public;
    /// Where that has its `handle`, if it has one.
    const HANDLE: Option<usize>;
    /// Why it may not be destroyed while something has a [`Dependent`] on it.
    const BUSY: &'static str = "";
    /// Whether a child of `fork` may go on using its parent's.
    const IS_HERITABLE: bool = false;

    /// Whether it is a queue pair that has carried the program's data.
    fn carried_data(&self) -> bool {
        false
    }
}

/// Keeps an object from being destroyed: that fails with `EBUSY`.
pub struct Dependent {
    _count: Arc<()>,
}

/// The most objects of a kind that only memory would limit. `ibv_query_device` must state a number all the same.
pub struct Quota {
    pub most: u32,
    name: &'static str,
    used: AtomicU32,
}

/// One object's part of a [`Quota`].
pub struct Allotment(&'static Quota);

impl Quota {
    pub const fn new(name: &'static str, most: u32) -> Self {
        Self { most, name, used: AtomicU32::new(0) }
    }

    pub fn take(&'static self) -> Result<Allotment> {
        let (before, allotment) = (self.used.fetch_add(1, Ordering::Relaxed), Allotment(self));
        if before >= self.most {
            return Err(Error::new(
                libc::ENOMEM,
                format!("the device's {} is {}, and all are in use", self.name, self.most),
            ));
        }
        Ok(allotment)
    }
}

impl Drop for Allotment {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Ordering::Relaxed);
    }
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
    /// Its own address, which a copy of the C struct would not be followed by.
    this: *const Self,
    body: T,
    context: *const Context,
    serial: Serial,
    generation: Generation,
    dependents: Arc<()>,
    unacknowledged: Unacknowledged,
    /// Keeps the device open, if the body is made of its objects.
    _session: Option<Arc<Session>>,
}

// SAFETY: each body locks what it changes. The C struct is the program's, under libibverbs' rules for threads.
unsafe impl<T: Kind> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T: Kind> Sync for Object<T> {}

impl<T: Kind> Member for Object<T> {
    fn unacknowledged(&self) -> &Unacknowledged {
        &self.unacknowledged
    }

    fn is_inherited(&self) -> bool {
        self.generation.is_past()
    }

    fn carried_data(&self) -> bool {
        !self.is_inherited() && self.body.carried_data()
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
    pub fn create(
        context: &Context,
        session: Option<Arc<Session>>,
        serial: Serial,
        public: T::Public,
        body: T,
    ) -> &Self {
        let object = Arc::new_cyclic(|this| Self {
            public: public.into(),
            this: this.as_ptr(),
            body,
            context,
            serial,
            generation: Generation::now(),
            dependents: Arc::default(),
            unacknowledged: Unacknowledged::default(),
            _session: session,
        });
        let address = Arc::as_ptr(&object);
        context.registry.insert(serial.0, object);
        // SAFETY: the registry keeps it, and the program cannot destroy it before learning its address.
        unsafe { &*address }
    }

    /// The object that an argument names, if this process may use it.
    #[inline]
    pub fn checked(object: Option<&Self>) -> Result<&Self> {
        let object = Self::intact(object)?;
        if !T::IS_HERITABLE && object.is_inherited() {
            return Err(Error::new(
                libc::ENODEV,
                "this object was created before fork; create another in the child",
            ));
        }
        Ok(object)
    }

    /// The kernel finds an object by its context and handle, and refuses it if either is wrong.
    #[inline]
    fn intact(object: Option<&Self>) -> Result<&Self> {
        let object = call::required(object)?;
        // SAFETY: both fields are in the C struct.
        let (context, handle) = unsafe {
            let public = object.public();
            (
                public.cast::<*mut c_void>().read(),
                T::HANDLE.map(|offset| public.byte_add(offset).cast::<u32>().read()),
            )
        };
        let is_intact = std::ptr::eq(object.this, object)
            && context == object.context().as_c().cast()
            && handle.is_none_or(|handle| handle == object.serial.handle());
        is_intact
            .then_some(object)
            .ok_or_else(|| Error::new(libc::ENOENT, "an object's handle or context has been overwritten"))
    }

    /// Like [`Self::checked`].
    ///
    /// # Safety
    /// `object` must be null, or point to an object of this kind that lives for `'a`.
    #[inline]
    pub unsafe fn from_c<'a, C>(object: *mut C) -> Result<&'a Self> {
        // SAFETY: the C struct is at the front.
        Self::checked(unsafe { object.cast::<Self>().as_ref() })
    }

    /// Like [`Self::from_c`], for an argument that may be null.
    ///
    /// # Safety
    /// As for [`Self::from_c`].
    pub unsafe fn optional<'a, C>(object: *mut C) -> Result<Option<&'a Self>> {
        // SAFETY: the caller's promise is the same.
        (!object.is_null()).then(|| unsafe { Self::from_c(object) }).transpose()
    }

    /// The object through which the program found the function that it is calling.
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

    #[inline]
    pub fn context(&self) -> &Context {
        // SAFETY: a context destroys its objects before it goes.
        unsafe { &*self.context }
    }

    /// For a child in `context`.
    pub fn dependent(&self, context: &Context) -> Result<Dependent> {
        if !std::ptr::eq(self.context, context) {
            return Err(call::invalid("objects from different contexts cannot be used together"));
        }
        Ok(Dependent { _count: self.dependents.clone() })
    }

    /// Destroys it, once `silence` has stopped further events and the program has acknowledged those it took.
    /// Returns false if it is the parent process's, which a child's exit handlers must not disturb.
    ///
    /// # Safety
    /// As for [`Self::from_c`], and after success it is not used again.
    pub unsafe fn destroy<C>(object: *mut C, silence: impl FnOnce(&Self)) -> Result<bool> {
        // SAFETY: the C struct is at the front.
        let object = Self::intact(unsafe { object.cast::<Self>().as_ref() })?;
        if object.is_inherited() {
            return Ok(false);
        }
        if Arc::strong_count(&object.dependents) > 1 {
            return Err(Error::new(libc::EBUSY, T::BUSY));
        }
        let owned = object.context().registry.remove(object.serial.0);
        silence(object);
        object.unacknowledged.wait();
        drop(owned);
        Ok(true)
    }

    /// The whole of a call that destroys an object with no events.
    ///
    /// # Safety
    /// As for [`Self::destroy`].
    pub unsafe fn destroy_call<C>(name: &str, object: *mut C) -> std::ffi::c_int {
        // SAFETY: the caller's promise is the same.
        call::errno(name, || unsafe { Self::destroy(object, |_| ()) }.map(drop))
    }
}
