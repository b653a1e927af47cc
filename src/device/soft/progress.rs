//! The thread that serves peers while the program is away.
//!
//! While the program polls, the thread sleeps on the watchdog: watching the link from the same core would preempt the
//! program at every packet. Once a tick passes with no poll, or while the program sleeps on a completion event, the
//! thread watches the link. After a whole tick with nothing to do, it stops ticking.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::driver::Driver;
use super::linger::Linger;
use super::reporter::Reporter;
use super::starvation::Starvation;
use super::watchdog::Watchdog;
use crate::clock;
use crate::error::{Error, Result};
use crate::link::Control;
use crate::options::Options;
use crate::queue::Watch;
use crate::threads::Worker;
use crate::time::Interval;

/// A program that polls and then spins on memory needs the thread again and again. Each time that it is needed
/// within this many ticks of standing back, it stays twice as long, up to the longest stay.
const RELAPSE_TICKS: u64 = 4;
const LONGEST_STAY_TICKS: u64 = 128;
/// A starved program is waited for this long: a scheduler's round of some dozen processes.
const LONGEST_STARVATION: u64 = 32_000_000;
const NEVER: u64 = u64::MAX;
/// A program that arms a queue polls it once more, and then sleeps. One that still polls after this long does not:
/// UCX keeps a queue armed for its own thread while the main one spins.
const LAST_POLLS: u64 = 200_000;
const DEFAULT_TICK: u64 = 1_000_000;
/// With this, moving the timer on touches under 1% of back-to-back round trips, even of 20 µs.
const DEFAULT_LONGEST_STRIDE: u64 = 4_000_000;
/// How long to keep away after finding the lock taken.
const BACK_OFF: u64 = 50_000;
/// How often to look for `adverb top` while traffic leaves no time to sleep: well within its quarter of a second.
const REPORT_INTERVAL: u64 = 50_000_000;

pub struct Settings {
    pub watchdog: Arc<Watchdog>,
    cpu: Option<usize>,
}

impl Settings {
    /// 20 µs by default: MPI's matching takes a few microseconds, and a send takes three.
    pub fn reply_time(&self) -> Interval {
        Interval::nanos(self.watchdog.tick / 50)
    }

    /// `None` if the thread is switched off.
    pub fn take(options: &mut Options) -> Result<Option<Self>> {
        let enabled = options.switch("progress")?.unwrap_or(true);
        let cpu = options.number("progress_cpu", 0..=1023)?;
        let chosen = options.number("takeover_us", 10..=100_000u64)?.map(|microseconds| microseconds * 1000);
        let (tick, stride) = (chosen.unwrap_or(DEFAULT_TICK), chosen.unwrap_or(DEFAULT_LONGEST_STRIDE));
        enabled.then(|| Ok(Self { watchdog: Arc::new(Watchdog::new(tick, stride)?), cpu })).transpose()
    }
}

#[derive(Default)]
struct Orders {
    /// Completion queues that can be slept on.
    sleepers: AtomicU32,
    /// When one was last armed.
    armed_at: AtomicU64,
}

pub struct ProgressThread {
    driver: Arc<Driver>,
    orders: Arc<Orders>,
    _worker: Worker,
}

impl ProgressThread {
    pub fn start(
        settings: Settings,
        driver: Arc<Driver>,
        control: Arc<dyn Control>,
        reporter: Arc<Reporter>,
    ) -> Result<Self> {
        let orders = Arc::new(Orders::default());
        let stand_in = StandIn {
            tick: settings.watchdog.tick,
            watchdog: settings.watchdog,
            driver: driver.clone(),
            control,
            reporter,
            orders: orders.clone(),
        };
        // Waiting on a channel would leave an allocation in the caller's thread, which valgrind reports as a leak.
        let pinned = Arc::new(OnceLock::new());
        let report = pinned.clone();
        let _worker = Worker::spawn("adverb-progress", driver.alarm.clone(), move |_| {
            let is_pinned =
                settings.cpu.is_none_or(|id| core_affinity::set_for_current(core_affinity::CoreId { id }));
            // The default slack of 50 µs would blur pacing.
            let _ = rustix::thread::set_current_timer_slack(1000.try_into().ok());
            stand_in.run(|| _ = report.set(is_pinned));
        })?;
        let started = Self { driver, orders, _worker };
        match (pinned.wait(), settings.cpu) {
            (false, Some(cpu)) => {
                Err(Error::invalid(format!("progress_cpu={cpu} is no CPU that this process may use")))
            }
            _ => Ok(started),
        }
    }

    /// Says that the program may sleep until an event, on a queue that it may already have slept on.
    pub fn on_armed(&self, was_slept_on: bool) {
        self.orders.armed_at.store(clock::now(), Ordering::SeqCst);
        self.orders.sleepers.fetch_add((!was_slept_on).into(), Ordering::SeqCst);
        self.driver.wake_from(Watch::Clock);
    }

    pub fn on_woken(&self) {
        self.orders.sleepers.fetch_sub(1, Ordering::SeqCst);
    }
}

struct StandIn {
    tick: u64,
    watchdog: Arc<Watchdog>,
    driver: Arc<Driver>,
    control: Arc<dyn Control>,
    reporter: Arc<Reporter>,
    orders: Arc<Orders>,
}

impl StandIn {
    fn run(&self, started: impl FnOnce()) {
        let wakeups = self.control.wakeups();
        started();
        let (mut stay_ticks, mut linger) = (1, Linger::default());
        let mut starvation = Starvation::default();
        while !self.must_stop() {
            self.serve(stay_ticks * self.tick, &wakeups, &mut linger, &mut starvation);
            let ticks = self.stand_back(&mut starvation);
            stay_ticks = if ticks <= RELAPSE_TICKS { (2 * stay_ticks).min(LONGEST_STAY_TICKS) } else { 1 };
        }
    }

    fn must_stop(&self) -> bool {
        self.driver.alarm.must_stop()
    }

    fn has_sleepers(&self) -> bool {
        self.orders.sleepers.load(Ordering::SeqCst) != 0
            && self.watchdog.polled_at() < self.orders.armed_at.load(Ordering::SeqCst) + LAST_POLLS
    }

    fn starved_for(&self, starvation: &mut Starvation, now: u64) -> Option<u64> {
        (now < self.watchdog.polled_at() + LONGEST_STARVATION).then(|| starvation.look(now))?
    }

    /// Does nothing for as long as the program polls in every tick, and returns how many ticks that was.
    fn stand_back(&self, starvation: &mut Starvation) -> u64 {
        self.driver.set_watch(Watch::Clock);
        let start = clock::now();
        while !self.must_stop() && !self.has_sleepers() {
            let (polled_at, now) = (self.watchdog.polled_at(), clock::now());
            if now < polled_at + self.tick {
                self.watchdog.wind(polled_at, self.tick);
            } else if let Some(ticks) = self.starved_for(starvation, now) {
                self.watchdog.wind(now, ticks * self.tick);
            } else {
                break;
            }
            self.sleep(NEVER, &[self.watchdog.as_fd()]);
        }
        (clock::now() - start) / self.tick
    }

    /// Runs the engine until the program turns out to be polling. That is looked at once every `stay`.
    fn serve(&self, stay: u64, wakeups: &[BorrowedFd<'_>], linger: &mut Linger, starvation: &mut Starvation) {
        let mut now = clock::now();
        let (mut review_at, mut busy_at, mut report_at) = (now + stay, now, now + REPORT_INTERVAL);
        while !self.must_stop() {
            if now >= review_at {
                let is_polling = now < self.watchdog.polled_at() + self.tick
                    || self.starved_for(starvation, now).is_some();
                if is_polling && !self.has_sleepers() {
                    return;
                }
                review_at = now + stay;
            }
            let parks = now >= busy_at + self.tick;
            // A program that sleeps on an event is about to need the core.
            let stays_awake = |now| linger.stays_awake(now) && !self.has_sleepers();
            let round = self.driver.stand_in(if parks { Watch::Parked } else { Watch::Link }, stays_awake);
            if round.as_ref().is_some_and(|round| round.received) {
                linger.on_arrival();
            }
            now = clock::now();
            let disturbed = match round {
                None => {
                    self.sleep(BACK_OFF.min(self.tick), &[]);
                    true
                }
                Some(round) if round.deadline.as_nanos() <= now => {
                    if now >= report_at {
                        self.reporter.answer(&self.driver);
                        report_at = now + REPORT_INTERVAL;
                    }
                    round.received
                }
                Some(round) => {
                    let wake_at = round.deadline.as_nanos().min(if parks { NEVER } else { now + self.tick });
                    self.sleep(if wake_at == NEVER { NEVER } else { wake_at - now }, wakeups)
                }
            };
            now = clock::now();
            if disturbed {
                busy_at = now;
            }
        }
    }

    /// Sleeps for `time`, and returns true if the alarm or one of up to four `others` cut that short.
    fn sleep(&self, time: u64, others: &[BorrowedFd<'_>]) -> bool {
        let (alarm, requests) = (self.driver.alarm.as_fd(), self.reporter.requests());
        let mut watched =
            [None, requests.as_ref(), others.first(), others.get(1), others.get(2), others.get(3)]
                .map(|fd| PollFd::from_borrowed_fd(*fd.unwrap_or(&alarm), PollFlags::IN));
        let timeout = Timespec::try_from(Duration::from_nanos(time)).ok().filter(|_| time != NEVER);
        let Ok(ready) = poll(&mut watched[..2 + others.len()], timeout.as_ref()) else {
            thread::sleep(Duration::from_nanos(BACK_OFF));
            return true;
        };
        if !watched[0].revents().is_empty() {
            self.driver.alarm.clear();
        }
        if !watched[1].revents().is_empty() {
            self.reporter.answer(&self.driver);
        }
        ready > 0
    }
}
