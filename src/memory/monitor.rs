//! Notices when the program unmaps memory that is still registered.
//!
//! A NIC pins the old pages, so registration caches may unmap first and deregister later. A software device has only
//! addresses, which would lead to whatever is mapped there next. So a thread hears of each unmapping from the kernel,
//! which holds the caller until then, and marks the hole in each region's guard.
//!
//! The caller may be `free`, holding the allocator's lock. So that thread never allocates, and neither does anyone
//! who holds the lock that it takes.

use std::ops::Range;
use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::yield_now;

use rustix::io::Errno;
use rustix::thread::{MembarrierCommand, membarrier};
use slab::Slab;

use super::coverage::Coverage;
use super::guard::Guard;
use super::headroom;
use super::mappings::{self, round_out};
use super::userfault::Userfault;
use crate::error::{Error, Result};
use crate::fork::PerProcess;
use crate::threads::{Alarm, Worker};

/// Watching part of a mapping splits it, and a process may have 65,530 by default. Past this many steps in the
/// coverage, whole blocks are watched.
const MAX_EXACT_STEPS: usize = 4096;
const BLOCK: usize = 2 << 20;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A process has one while any protection domain has registered memory that the library does not own.
pub struct Monitor {
    /// None where the kernel or a sandbox refuses userfaultfd.
    listener: Option<Listener>,
    #[cfg(target_arch = "x86_64")]
    _fault_handler: Option<super::faults::FaultHandler>,
}

impl Monitor {
    pub fn shared() -> Result<Arc<Self>> {
        static RUNNING: PerProcess<Mutex<Weak<Monitor>>> = PerProcess::new();
        let mut running = lock(RUNNING.get());
        if let Some(monitor) = running.upgrade() {
            return Ok(monitor);
        }
        // valgrind lets no other thread run during `munmap`, and has a `memmove` of its own.
        let native = !std::env::var("LD_PRELOAD").is_ok_and(|preloaded| preloaded.contains("vgpreload"));
        let monitor = Arc::new(Self {
            listener: if native { Listener::start()? } else { None },
            #[cfg(target_arch = "x86_64")]
            _fault_handler: native.then(super::faults::FaultHandler::install),
        });
        *running = Arc::downgrade(&monitor);
        Ok(monitor)
    }

    /// Checks that `range`, which is not empty, can be read and perhaps written, and guards it from now on.
    pub fn watch(self: &Arc<Self>, range: Range<usize>, writing: bool) -> Result<Watch> {
        let mappings = mappings::holding(range.clone(), writing)?;
        let guard = Arc::<Guard>::default();
        let listed = self.listener.as_ref().map(|listener| listener.add(range, &mappings, guard.clone()));
        Ok(Watch { monitor: self.clone(), listed: listed.transpose()?, guard })
    }
}

/// One region's share of the monitor.
pub struct Watch {
    monitor: Arc<Monitor>,
    listed: Option<Listed>,
    guard: Arc<Guard>,
}

impl Watch {
    pub fn guard(&self) -> &Guard {
        &self.guard
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let (Some(listener), Some(listed)) = (&self.monitor.listener, &self.listed) {
            listener.remove(listed);
        }
    }
}

struct Listed {
    key: usize,
    pages: Range<usize>,
    /// The kernel watches all of the pages for us. It refuses those that another userfaultfd has.
    all_ours: bool,
}

type Guards = Slab<(Range<usize>, Arc<Guard>)>;

struct Shared {
    kernel: Userfault,
    guards: Mutex<Guards>,
}

struct Listener {
    /// The thread has the other share, and closes the descriptor by dropping it.
    shared: Weak<Shared>,
    /// Its lock is held for all of an `add` or `remove`, and never by the thread.
    coverage: Mutex<Coverage>,
    _worker: Worker,
}

impl Listener {
    fn start() -> Result<Option<Self>> {
        let failed = |errno| Error::os("watch registered memory", errno);
        let kernel = match Userfault::open() {
            Ok(kernel) => kernel,
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => return Err(failed(errno)),
            Err(_) => return Ok(None),
        };
        let shared = Arc::new(Shared { kernel, guards: Mutex::default() });
        let (weak, started) = (Arc::downgrade(&shared), Arc::new(Barrier::new(2)));
        let its_own = started.clone();
        let _worker = Worker::spawn("adverb-memory", Alarm::new()?, move |alarm| {
            its_own.wait();
            while alarm.sleep(&shared.kernel, None) {
                shared.mark_holes();
            }
        })?;
        // A thread allocates while it starts.
        started.wait();
        Ok(Some(Self { shared: weak, coverage: Mutex::default(), _worker }))
    }

    fn shared(&self) -> Arc<Shared> {
        self.shared.upgrade().expect("the thread runs until the listener is dropped")
    }

    fn add(&self, range: Range<usize>, mappings: &[Range<usize>], guard: Arc<Guard>) -> Result<Listed> {
        let (shared, mut coverage) = (self.shared(), lock(&self.coverage));
        shared.make_room()?;
        // The address may have come free by an unmapping that the thread has yet to hear of, which is not this region's.
        while shared.kernel.is_unmapping() {
            yield_now();
        }
        let unit = if coverage.steps() < MAX_EXACT_STEPS { rustix::param::page_size() } else { BLOCK };
        let wanted = round_out(&range, unit);
        let key = lock(&shared.guards).insert((range, guard));
        let mut listed = Listed { key, pages: wanted.end..wanted.start, all_ours: true };
        for mapping in mappings {
            let mut part = mapping.start.max(wanted.start)..mapping.end.min(wanted.end);
            let mut outcome = shared.kernel.watch(&part);
            // A mapping of hugetlb pages cannot be split at a small page.
            if outcome == Err(Errno::INVAL) {
                part = mapping.clone();
                outcome = shared.kernel.watch(&part);
            }
            listed.pages = listed.pages.start.min(part.start)..part.end;
            listed.all_ours &= outcome.is_ok();
        }
        coverage.add(&listed.pages);
        Ok(listed)
    }

    fn remove(&self, listed: &Listed) {
        let (shared, mut coverage) = (self.shared(), lock(&self.coverage));
        let (_, guard) = lock(&shared.guards).remove(listed.key);
        // Older kernels would let us end another userfaultfd's watch, which a new mapping in a hole may have.
        let all_ours = listed.all_ours && !guard.has_holes();
        coverage.remove(&listed.pages, |part| _ = all_ours.then(|| shared.kernel.unwatch(&part)));
    }
}

impl Shared {
    /// Grows the table if it is full, and allocates and frees outside its lock.
    fn make_room(&self) -> Result<()> {
        let (length, capacity) = {
            let guards = lock(&self.guards);
            (guards.len(), guards.capacity())
        };
        if length == capacity {
            headroom::check(2 * capacity * size_of::<(Range<usize>, Arc<Guard>)>())?;
            let mut larger = Guards::with_capacity((2 * capacity).max(16));
            let mut guards = lock(&self.guards);
            // A full slab's keys are 0, 1, 2 and so on, which inserting in order gives again.
            guards.drain().for_each(|entry| _ = larger.insert(entry));
            std::mem::swap(&mut *guards, &mut larger);
            drop(guards);
        }
        Ok(())
    }

    /// Reading an event lets its caller go on, and only then tells the range. So all regions are paused first.
    fn mark_holes(&self) {
        let guards = lock(&self.guards);
        let all = || guards.iter().map(|(_, (range, guard))| (range, guard));
        all().for_each(|(_, guard)| guard.pause());
        if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            let _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
            let _ = membarrier(MembarrierCommand::PrivateExpedited);
        }
        for (_, guard) in all() {
            while guard.is_entered() {
                yield_now();
            }
        }
        while let Some(gone) = self.kernel.take_unmapping() {
            let touched = all().filter(|(range, _)| range.start < gone.end && gone.start < range.end);
            touched.for_each(|(_, guard)| guard.add_hole(gone.clone()));
        }
        all().for_each(|(_, guard)| guard.resume());
    }
}
