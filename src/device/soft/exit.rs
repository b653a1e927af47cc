//! Closes the devices that a program leaves open when it exits, so that its peers see an orderly end.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, Once, Weak};

use super::driver::Driver;

/// Each with the process that opened it: a forked child must not speak for its parent.
static OPEN: Mutex<Vec<(u32, Weak<Driver>)>> = Mutex::new(Vec::new());

/// Closes a device when it is dropped, or when the process exits.
pub struct Closer(Arc<Driver>);

impl Closer {
    pub fn new(driver: Arc<Driver>) -> Self {
        static REGISTERED: Once = Once::new();
        // SAFETY: the function takes nothing and does not unwind. If this library is unloaded, libc calls it then.
        REGISTERED.call_once(|| _ = unsafe { libc::atexit(close_all) });
        if let Ok(mut open) = OPEN.lock() {
            open.push((std::process::id(), Arc::downgrade(&driver)));
        }
        Self(driver)
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        if let Ok(mut open) = OPEN.lock() {
            open.retain(|(_, driver)| driver.as_ptr() != Arc::as_ptr(&self.0));
            open.shrink_to_fit();
        }
        self.0.close();
    }
}

extern "C" fn close_all() {
    // After a fork, the lock may be held by a thread that no longer exists.
    let Ok(open) = OPEN.try_lock() else { return };
    let ours = open.iter().filter(|(process, _)| *process == std::process::id());
    ours.filter_map(|(_, driver)| driver.upgrade()).for_each(|driver| driver.close());
}
