//! What an `ibv_context` pointer leads to.

use std::cell::UnsafeCell;
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use adverb::Result;

use crate::abi::{ibv_context, verbs_context};
use crate::adapter;
use crate::call;
use crate::registry::Registry;

#[repr(C)]
pub struct Context {
    public: UnsafeCell<verbs_context>,
    pub registry: Arc<Registry>,
    _adapter: adapter::Use,
    /// No command goes to a kernel, but programs duplicate and close `cmd_fd` as the real descriptor that it is there.
    _commands: File,
}

const OFFSET: usize = offset_of!(verbs_context, context);

impl Context {
    /// Opens a context with the device and functions of `public`.
    pub fn open(mut public: verbs_context) -> Result<*mut ibv_context> {
        let (adapter, registry) = (adapter::Use::new()?, Arc::new(Registry::new()?));
        adapter::events::subscribe(&registry);
        public.context.async_fd = registry.fd().as_raw_fd();
        let commands = File::open("/dev/null").map_err(|e| call::os("open /dev/null", e))?;
        public.context.cmd_fd = commands.as_raw_fd();
        let context = Box::into_raw(Box::new(Self {
            public: public.into(),
            registry,
            _adapter: adapter,
            _commands: commands,
        }));
        Ok(context.wrapping_byte_add(OFFSET).cast())
    }

    /// # Safety
    /// `context` must be null, or come from [`Self::open`] and stay open for `'a`.
    pub unsafe fn from_c<'a>(context: *mut ibv_context) -> Result<&'a Self> {
        call::required((!context.is_null()).then(|| {
            // SAFETY: by the caller's promise it lies this far into a `Context`.
            unsafe { &*context.byte_sub(OFFSET).cast::<Self>() }
        }))
    }

    /// Closes it, with all its objects.
    ///
    /// # Safety
    /// As for [`Self::from_c`], and none of them is used again.
    pub unsafe fn close(context: *mut ibv_context) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::from_c(context) }?.registry.clear();
        // SAFETY: `open` made this box, and the caller gives it up.
        drop(unsafe { Box::from_raw(context.byte_sub(OFFSET).cast::<Self>()) });
        Ok(())
    }

    #[inline]
    pub fn as_c(&self) -> *mut ibv_context {
        std::ptr::from_ref(self).cast_mut().wrapping_byte_add(OFFSET).cast()
    }
}
