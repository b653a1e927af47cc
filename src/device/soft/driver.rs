//! Who runs the engine, and when.
//!
//! Whoever wins the claim runs it: normally the program's own thread, inside a post or a poll. A post goes out at
//! once unless the program is posting many in a row; those are held back for a batch.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread;
use std::time::Duration;

use super::engine::{Acks, Engine, Flush};
use super::numbering;
use super::summons::Summons;
use super::watchdog::Watchdog;
use crate::clock;
use crate::device::signal::Signal;
use crate::error::Result;
use crate::queue::{Claimed, Handover, Watch};

/// After a poll, this many posts go out at once: enough for the usual data, flag and doorbell.
const EAGER_POSTS: u32 = 4;
/// A program that posted this many requests between its last two polls is streaming, and gets only one.
const STREAMING_POSTS: u32 = 8;
/// And not even that one behind this many requests: it has to poll for those before it can go on for long.
const DEEP_BACKLOG: u32 = 128;
/// Held posts are turned into packets when they weigh this much. A request weighs its bytes, plus `REQUEST_WEIGHT`.
const BATCH_WEIGHT: u32 = 64 * 1024;
const REQUEST_WEIGHT: u32 = 2048;
/// A poller that loses this often in a row probably shares its core with the holder, and lets it run.
const LOSSES_BEFORE_YIELDING: u32 = 64;

/// Hints about the program's habits. Races between threads only blur them.
#[derive(Default)]
struct Habits {
    posts: AtomicU32,
    streaming: AtomicBool,
    held_weight: AtomicU32,
    losses: AtomicU32,
}

pub struct Driver {
    handover: Handover<Engine>,
    habits: Habits,
    /// The progress thread's, if there is one. Only then may work be left for later.
    watchdog: Option<Arc<Watchdog>>,
    pollers_wind_it: bool,
    /// Wakes the progress thread.
    pub alarm: Signal,
    pub summons: Arc<Summons>,
}

impl Driver {
    pub fn new(engine: Engine, watchdog: Option<Arc<Watchdog>>) -> Result<Self> {
        Ok(Self {
            summons: engine.core.summons.clone(),
            pollers_wind_it: !engine.shuns_system_calls(),
            handover: Handover::new(engine, numbering::TABLE_LEN),
            habits: Habits::default(),
            watchdog,
            alarm: Signal::new()?,
        })
    }

    /// Sees to `requests` new requests, with `bytes` in all, in the send queue of the queue pair at `index`.
    /// `backlog` tells how many that queue holds in all.
    #[inline]
    pub fn posted(&self, index: u32, requests: u32, bytes: u32, backlog: impl FnOnce() -> u32) {
        if self.watchdog.is_none() {
            return self.send(index, Flush::All);
        }
        let habits = &self.habits;
        let earlier = habits.posts.load(Relaxed);
        habits.posts.store(earlier.saturating_add(requests), Relaxed);
        let is_eager = match habits.streaming.load(Relaxed) {
            true => earlier == 0 && backlog() < requests + DEEP_BACKLOG,
            false => earlier < EAGER_POSTS,
        };
        if is_eager {
            return self.send(index, Flush::All);
        }
        let weight =
            habits.held_weight.load(Relaxed).saturating_add(bytes).saturating_add(requests * REQUEST_WEIGHT);
        habits.held_weight.store(if weight < BATCH_WEIGHT { weight } else { 0 }, Relaxed);
        if weight < BATCH_WEIGHT {
            self.wake_if(self.handover.hold_back(index));
        } else {
            self.send(index, Flush::FullBatches);
        }
    }

    /// Gives the queue pair at `index` a turn, on this thread or on the one that holds the claim.
    #[inline]
    pub fn send(&self, index: u32, flush: Flush) {
        let claimed = self.handover.claim.try_take().map(|mut engine| {
            engine.core.activate(index);
            engine
        });
        if let Some(mut engine) = claimed.or_else(|| self.handover.mark_and_take(index)) {
            engine.send(&self.handover.ready, flush);
            self.leave(engine);
        }
    }

    /// One round of sending, receiving and timers on the program's thread, unless another thread is at it.
    #[inline]
    pub fn poll(&self) {
        let Some(mut engine) = self.handover.claim.try_take() else { return self.lose() };
        self.habits.losses.store(0, Relaxed);
        self.end_burst();
        let received = engine
            .run(&self.handover.ready, if self.watchdog.is_some() { Acks::MayWait } else { Acks::AtOnce });
        let now = engine.ran_at;
        self.leave(engine);
        let Some(watchdog) = &self.watchdog else { return };
        watchdog.note_poll(now);
        if received {
            watchdog.note_packets();
        } else if watchdog.is_about_to_fire(now) && self.pollers_wind_it && !self.summons.is_called() {
            // A poll that found nothing has time to spare. A summons is answered when the timer fires.
            watchdog.postpone(now);
        }
    }

    #[cold]
    fn lose(&self) {
        if let Some(watchdog) = &self.watchdog {
            watchdog.note_poll(clock::now());
        }
        if self.habits.losses.fetch_add(1, Relaxed) % LOSSES_BEFORE_YIELDING == LOSSES_BEFORE_YIELDING - 1 {
            thread::yield_now();
        }
    }

    #[inline]
    fn end_burst(&self) {
        let (habits, posts) = (&self.habits, self.habits.posts.load(Relaxed));
        if posts != 0 {
            habits.streaming.store(posts >= STREAMING_POSTS, Relaxed);
            habits.posts.store(0, Relaxed);
            habits.held_weight.store(0, Relaxed);
        }
    }

    /// Waits for the claim and applies `change`. What was posted before goes out first.
    pub fn control<R>(&self, change: impl FnOnce(&mut Engine) -> R) -> R {
        let mut pauses = 0;
        let mut engine = self.handover.claim.wait(|| {
            pauses += 1;
            // Yielding alone would never let a holder of lower priority run.
            if pauses < 100 { thread::yield_now() } else { thread::sleep(Duration::from_micros(50)) }
        });
        engine.send(&self.handover.ready, Flush::All);
        let result = change(&mut engine);
        engine.send(&self.handover.ready, Flush::All);
        self.leave(engine);
        result
    }

    #[inline]
    fn leave<'a>(&'a self, engine: Claimed<'a, Engine>) {
        self.wake_if(self.handover.leave(engine));
    }

    #[inline]
    fn wake_if(&self, needed: bool) {
        if needed {
            self.alarm.raise();
        }
    }

    /// Wakes the progress thread if it is waiting in this way.
    pub fn wake_from(&self, watch: Watch) {
        self.wake_if(self.handover.rouse(watch));
    }

    pub fn set_watch(&self, watch: Watch) {
        self.handover.set_watch(watch);
    }

    /// One round on the progress thread, which will then wait as `watch` says. `None` if the claim is taken.
    pub fn stand_in(&self, watch: Watch) -> Option<Round> {
        self.set_watch(Watch::Link);
        let mut engine = self.handover.claim.try_take()?;
        self.end_burst();
        let received = engine.run(&self.handover.ready, Acks::Overdue);
        let deadline = if received || !engine.prepare_to_sleep() { 0 } else { engine.next_deadline() };
        let deadline = if self.handover.may_wait(engine, watch) { deadline } else { 0 };
        Some(Round { received, deadline })
    }
}

/// What a round on the progress thread found.
pub struct Round {
    pub received: bool,
    /// When the next is due, even if no packet comes.
    pub deadline: u64,
}
