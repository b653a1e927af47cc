//! Starts the connection manager when its first packet comes, so that a device which never needs it pays nothing.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

type Start = Box<dyn FnOnce() + Send>;

/// The engine calls, and the progress thread answers: starting allocates, which the engine may not.
#[derive(Default)]
pub struct Summons {
    called: AtomicBool,
    start: Mutex<Option<Start>>,
}

impl Summons {
    pub fn set(&self, start: Start) {
        let _ = self.start.lock().map(|mut slot| slot.replace(start));
    }

    #[cold]
    pub fn call(&self) {
        self.called.store(true, Ordering::Relaxed);
    }

    pub fn is_called(&self) -> bool {
        self.called.load(Ordering::Relaxed)
    }

    pub fn answer(&self) {
        if self.is_called() {
            self.called.store(false, Ordering::Relaxed);
            self.start.lock().ok().and_then(|mut slot| slot.take()).into_iter().for_each(|start| start());
        }
    }
}
