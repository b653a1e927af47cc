//! Other programs' load on the machine, seen while the study pauses.
//!
//! While it runs, the kernel's work for our packets cannot be told from others' work. A pause also shows what no
//! list of processes would: other containers, and the time that a hypervisor takes.

use std::time::{Duration, Instant};

/// Ten ticks of /proc/stat.
pub const PAUSE: Duration = Duration::from_millis(100);
/// Between pauses, which then add a twentieth to a study.
pub const INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct OtherLoad {
    busy_ticks: u64,
    seconds: f64,
}

impl OtherLoad {
    /// Runs `wait`, which must leave the machine idle. It counts if it lasts about as long as a pause.
    pub fn watch<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let read = || busy_ticks(&std::fs::read_to_string("/proc/stat").ok()?);
        let (before, start) = (read(), Instant::now());
        let outcome = wait();
        let elapsed = start.elapsed();
        if elapsed >= PAUSE / 2
            && let Some((before, after)) = before.zip(read())
        {
            self.busy_ticks += after.saturating_sub(before);
            self.seconds += elapsed.as_secs_f64();
        }
        outcome
    }

    /// The cores that were busy, on average. `None` if nothing was seen.
    pub fn cores(&self) -> Option<f64> {
        let ticks = self.seconds * rustix::param::clock_ticks_per_second() as f64;
        (ticks > 0.0).then(|| self.busy_ticks as f64 / ticks)
    }
}

/// Of all cores together. proc_stat(5) has the columns: user, nice, system, idle, iowait, irq, softirq and steal.
fn busy_ticks(stat: &str) -> Option<u64> {
    let columns = stat.lines().next()?.split_whitespace().skip(1).take(8).enumerate();
    columns.filter(|(at, _)| !matches!(at, 3 | 4)).map(|(_, ticks)| ticks.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn idle_time_is_no_load_and_guests_count_once() {
        assert_eq!(super::busy_ticks("cpu  1 2 4 1000 2000 8 16 32 1 2\ncpu0 9 9 9 9\n"), Some(63));
    }
}
