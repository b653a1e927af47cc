//! The process's one adapter, which all its contexts share.
//!
//! They share it because only the first device on an address has port 4791, the one that NICs send to. Contexts and
//! protection domains hold no part of the open device, so a program that has only looked around can `fork`: the
//! device is closed first, and whichever process needs it next opens it again.

pub mod counters;
pub mod events;
pub mod port;
mod session;

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once};

use adverb::threads::Worker;
use adverb::{DeviceKind, Result};
pub use session::{Session, report_before_exit};

use crate::call;
use crate::latch::lock;

static STATE: Mutex<State> = Mutex::new(State { users: 0, session: None, monitor: None });
static FORKS: AtomicU32 = AtomicU32::new(0);

struct State {
    /// Contexts and device lists.
    users: usize,
    session: Option<Arc<Session>>,
    monitor: Option<Worker>,
}

/// Tells this process from its ancestors, without a system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    #[inline]
    pub fn now() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether it is that of a process from which this one was forked.
    #[inline]
    pub fn is_past(self) -> bool {
        self != Self::now()
    }
}

/// Keeps the adapter from closing.
pub struct Use(());

impl Use {
    /// Opens the device if need be, so that a wrong name or option is reported at once.
    pub fn new() -> Result<Self> {
        handle_forks();
        lock(&STATE).users += 1;
        let held = Self(());
        session().map(|_| held)
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut state = lock(&STATE);
        state.users -= 1;
        if state.users == 0 {
            (state.monitor, state.session) = (None, None);
        }
    }
}

/// The open device. The caller has a [`Use`].
pub fn session() -> Result<Arc<Session>> {
    // A program would only say that it found no device, so this cause is always shown.
    lock(&STATE).session().inspect_err(|error| call::say(error))
}

/// Calls `work` on the open device, if there is one. Returns false if another thread may be opening or closing it.
pub fn with_open_session(work: impl FnOnce(&Session)) -> bool {
    STATE.try_lock().map(|state| state.session.as_deref().map(work)).is_ok()
}

/// Makes sure that changes of the port are watched, as a child of `fork` has yet to do.
pub fn watch_port() -> Result<()> {
    lock(&STATE).watch_port()
}

impl State {
    fn watch_port(&mut self) -> Result<()> {
        if self.monitor.is_none() {
            self.monitor = port::monitor()?;
        }
        Ok(())
    }

    fn session(&mut self) -> Result<Arc<Session>> {
        self.watch_port()?;
        if self.session.as_ref().is_some_and(|session| !port::is_served_by(session.device.info())) {
            self.close_if_idle();
        }
        if let Some(session) = &self.session {
            return Ok(session.clone());
        }
        Ok(self.session.insert(Arc::new(Session::open()?)).clone())
    }

    /// An `shm` device stays, because it would come back with another GID.
    fn close_if_idle(&mut self) {
        self.session.take_if(|session| {
            Arc::strong_count(session) == 1 && session.device.info().kind != DeviceKind::Shm
        });
    }
}

/// Every lock that a thread of ours takes, in their order, so that a child finds none of them held.
type HeldAcrossFork = (MutexGuard<'static, State>, port::Locked, events::Locked);

thread_local! {
    static HELD: Cell<Option<HeldAcrossFork>> = const { Cell::new(None) };
}

/// Handlers that are registered later prepare earlier, so those whose lock comes before ours call this first.
pub fn handle_forks() {
    extern "C" fn prepare() {
        let _ = call::guarded(|| {
            let mut state = lock(&STATE);
            state.close_if_idle();
            HELD.set(Some((state, port::lock_for_fork(), events::lock_for_fork())));
            Ok(())
        });
    }
    extern "C" fn in_parent() {
        HELD.take();
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
        if let Some((mut state, _, listeners)) = HELD.take() {
            // Dropping them would wait for threads that exist only in the parent.
            std::mem::forget((state.session.take(), state.monitor.take()));
            events::part_from_parent(&listeners);
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: a preloaded library stays loaded.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) });
}
