//! Tells a program that is away from one that only waits for a core.
//!
//! With more ranks than cores every rank misses ticks, and polls again as soon as it runs. Progress threads that woke
//! for each message meanwhile took 60% of both cores in an all-to-all of 32.

use std::fs::File;
use std::io::Read;

use rustix::time::{ClockId, clock_gettime};

/// A process that is runnable, and has had less than one part in this many of a core, is starved.
const SHARE: u64 = 4;
const MOST_TICKS: u64 = 8;

#[derive(Default)]
pub struct Starvation {
    /// The time of the last look, and the processor time that the process had used by then.
    last: (u64, u64),
    ticks: u64,
}

impl Starvation {
    /// If the process has been starved since the last call, the ticks until the next. They start at one, since a
    /// program that has just woken up looks starved too.
    pub fn look(&mut self, now: u64) -> Option<u64> {
        let time = clock_gettime(ClockId::ProcessCPUTime);
        let used = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        let (then, used_then) = std::mem::replace(&mut self.last, (now, used));
        let is_starved = used.saturating_sub(used_then) * SHARE < now - then && main_thread_is_runnable();
        self.ticks = if is_starved { (2 * self.ticks).clamp(1, MOST_TICKS) } else { 0 };
        is_starved.then_some(self.ticks)
    }
}

fn main_thread_is_runnable() -> bool {
    // The state follows the process's number and its name, which is in brackets and has at most 15 bytes.
    let mut start = [0; 32];
    let is_read = File::open("/proc/self/stat").and_then(|mut stat| stat.read_exact(&mut start)).is_ok();
    is_read && start.rsplit(|&byte| byte == b')').next().is_some_and(|rest| rest.starts_with(b" R"))
}
