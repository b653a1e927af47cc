//! What a forked child inherits and must leave alone.
//!
//! It has copies of its parent's descriptors and shared rings, and none of its threads. Using an object there would
//! take the parent's packets, and dropping it would end the parent's connections or wait for a thread for ever.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use crate::error::{Error, Result};

/// The forks that lie between the first process to use the library and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// One bit for each descriptor that a child closes, up to the default of `fs.nr_open`.
static TO_CLOSE: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; _];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

fn generation() -> u32 {
    static HANDLER_INSTALLED: AtomicBool = AtomicBool::new(false);
    if !HANDLER_INSTALLED.swap(true, Relaxed) {
        // SAFETY: the handler makes only async-signal-safe calls.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    GENERATION.load(Relaxed)
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for (index, word) in TO_CLOSE[..WORDS_IN_USE.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: its owner is a `CloseOnFork`, which in a child neither lends nor closes it.
            unsafe { rustix::io::close((index * 64 + bit) as _) };
        }
    }
}

/// A value that belongs to the process that made it. A child is refused it, and never drops it.
///
/// A pointer to it is also one to the value, which C handles rely on.
#[derive(Clone)]
#[repr(C)]
pub struct Local<T> {
    value: ManuallyDrop<T>,
    generation: u32,
}

impl<T> Local<T> {
    pub fn new(value: impl Into<T>) -> Self {
        Self { value: ManuallyDrop::new(value.into()), generation: generation() }
    }

    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Relaxed)
    }

    #[inline(always)]
    pub fn get(&self) -> Result<&T> {
        if self.is_inherited() { Err(inherited()) } else { Ok(&self.value) }
    }

    #[inline(always)]
    pub fn get_mut(&mut self) -> Result<&mut T> {
        if self.is_inherited() { Err(inherited()) } else { Ok(&mut self.value) }
    }

    /// The value in any process, for reading what never changes.
    #[inline(always)]
    pub fn peek(&self) -> &T {
        &self.value
    }

    pub fn into_inner(self) -> Result<T> {
        self.get()?;
        // SAFETY: `self` is never dropped, so the value is taken only once.
        Ok(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).value) })
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: nothing uses the value after this.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

#[cold]
fn inherited() -> Error {
    Error::new(
        libc::EBADF,
        "this handle was made before fork and is the parent's; open a device in the child",
    )
}

/// A flag that is set only in the process that set it. One comparison tells both.
#[cfg(all(feature = "capi", feature = "verbs"))]
#[derive(Clone, Copy)]
pub struct LocalFlag(u32);

#[cfg(all(feature = "capi", feature = "verbs"))]
impl LocalFlag {
    pub fn new(is_set: bool) -> Self {
        Self(if is_set { generation() } else { u32::MAX })
    }

    #[inline(always)]
    pub fn is_set(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }
}

/// A descriptor that a forked child closes at once, so that its port or queue is free when the parent lets go or dies.
///
/// Keep it inside a [`Local`]: using it in a child panics.
pub struct CloseOnFork<T: AsFd>(Local<T>);

impl<T: AsFd> CloseOnFork<T> {
    pub fn new(owner: T) -> Self {
        let this = Self(Local::new(owner));
        let (index, bit) = this.position();
        if let Some(word) = TO_CLOSE.get(index) {
            WORDS_IN_USE.fetch_max(index + 1, Relaxed);
            word.fetch_or(bit, Relaxed);
        }
        this
    }

    fn position(&self) -> (usize, u64) {
        let number = self.as_fd().as_raw_fd() as usize;
        (number / 64, 1 << (number % 64))
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        assert!(!self.0.is_inherited(), "a forked child used its parent's descriptor");
        self.0.peek()
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        T::as_fd(self)
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            let (index, bit) = self.position();
            TO_CLOSE.get(index).map(|word| word.fetch_and(!bit, Relaxed));
        }
    }
}

/// A static that starts afresh in each child, where the parent's may be locked by a thread that is gone.
pub struct PerProcess<T>(AtomicPtr<Local<T>>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: it is null, or a box that is never freed.
            if let Some(local) = unsafe { current.as_ref() }.filter(|local| !local.is_inherited()) {
                return local.peek();
            }
            let fresh = Box::into_raw(Box::new(Local::new(T::default())));
            if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
