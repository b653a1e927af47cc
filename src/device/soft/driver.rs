//! Who runs the engine, and when.
//!
//! Whoever gets its lock runs it: normally the program's own thread, inside a post or a poll. The data path never
//! waits for that lock.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use super::links::AnyLink;
use super::watchdog::Watchdog;
use crate::clock;
use crate::engine::{self, Acks, Flush, Host, Post, PostHistory, Posting, numbering};
use crate::error::Result;
use crate::link::Link;
use crate::queue::{Handover, Locked, Watch};
use crate::threads::Alarm;
use crate::time::Instant;

/// A poller that loses this often in a row probably shares its core with the holder, and lets it run.
const LOSSES_BEFORE_YIELDING: u32 = 64;
/// How long a closing device leaves the core to others between rounds.
const CLOSING_PAUSE: Duration = Duration::from_micros(50);
/// A process that is ending tries for the lock this many times. It may be ending in a signal handler that holds it.
const CLOSING_ATTEMPTS: usize = 1000;

/// A round takes 32 KiB of a ring's 1 MiB.
const CATCH_UP_ROUNDS: usize = 32;

/// The kernel's clock and randomness.
pub struct System;

impl Host for System {
    #[inline]
    fn now(&self) -> Instant {
        clock::instant()
    }

    fn random(&mut self) -> u64 {
        crate::random::u64()
    }
}

pub type Engine = engine::Engine<AnyLink, System>;

pub struct Driver {
    handover: Handover<Engine>,
    history: PostHistory,
    /// Polls in a row that found the lock taken.
    losses: AtomicU32,
    /// The progress thread's, if there is one. Only then may work be left for later.
    watchdog: Option<Arc<Watchdog>>,
    /// On `shm` a poll must make no system call.
    pollers_wind_it: bool,
    /// Wakes the progress thread.
    pub alarm: Arc<Alarm>,
}

impl Driver {
    pub fn new(engine: Engine, watchdog: Option<Arc<Watchdog>>) -> Result<Self> {
        Ok(Self {
            pollers_wind_it: !matches!(&engine.link, AnyLink::Shm(shm) if !shm.has_network()),
            handover: Handover::new(engine, numbering::TABLE_LEN),
            history: PostHistory::default(),
            losses: AtomicU32::new(0),
            watchdog,
            alarm: Alarm::new()?,
        })
    }

    /// Sees to a post to the queue pair at `index`. `backlog` tells how many requests its queue of `depth` holds.
    #[inline]
    pub fn posted(&self, index: u32, post: Post, depth: u32, backlog: impl FnOnce() -> u32) {
        let posting = self.watchdog.as_ref().map(|_| self.history.on_post(post, depth, backlog));
        match posting.unwrap_or(Posting::Send(Flush::All)) {
            Posting::Send(flush) => self.send(index, flush),
            Posting::Wait => self.wake_if(self.handover.hold_back(index)),
        }
    }

    /// Gives the queue pair at `index` a turn, on this thread or on the one that holds the lock.
    pub fn send(&self, index: u32, flush: Flush) {
        let taken = self.handover.lock.try_take();
        if let Some(mut engine) = taken.or_else(|| self.handover.mark_and_take(index)) {
            engine.post(&self.handover.ready, index, flush);
            self.leave(engine);
        }
    }

    /// One round of sending, receiving and timers on the program's thread, unless another thread is at it.
    pub fn poll(&self) {
        let Some(mut engine) = self.handover.lock.try_take() else { return self.lose() };
        self.losses.store(0, Relaxed);
        self.history.on_poll();
        let acks = match &self.watchdog {
            None => Acks::AtOnce,
            Some(_) if self.handover.is_link_watched() => Acks::MayWaitForCore,
            Some(_) => Acks::MayWait,
        };
        let received = engine.run(&self.handover.ready, acks);
        let now = engine.ran_at.as_nanos();
        self.leave(engine);
        let Some(watchdog) = &self.watchdog else { return };
        watchdog.note_poll(now);
        if received {
            watchdog.note_packets();
        } else if watchdog.is_about_to_fire(now) && self.pollers_wind_it {
            // A poll that found nothing has time to spare.
            watchdog.postpone(now);
        }
    }

    #[cold]
    fn lose(&self) {
        if let Some(watchdog) = &self.watchdog {
            watchdog.note_poll(clock::now());
        }
        if self.losses.fetch_add(1, Relaxed) % LOSSES_BEFORE_YIELDING == LOSSES_BEFORE_YIELDING - 1 {
            thread::yield_now();
        }
    }

    /// Waits for the lock and applies `change`. What was posted before goes out first.
    pub fn control<R>(&self, change: impl FnOnce(&mut Engine) -> R) -> R {
        let mut pauses = 0;
        let mut engine = self.handover.lock.wait(|| {
            pauses += 1;
            // Yielding alone would never let a holder of lower priority run.
            if pauses < 100 { thread::yield_now() } else { thread::sleep(Duration::from_micros(50)) }
        });
        engine.send(&self.handover.ready, None, Flush::All);
        let result = change(&mut engine);
        engine.settle();
        self.leave(engine);
        result
    }

    /// Takes in what has arrived, up to all that a ring in shared memory holds.
    pub fn catch_up(&self) {
        self.control(|engine| (0..CATCH_UP_ROUNDS).all(|_| engine.run(&self.handover.ready, Acks::AtOnce)));
    }

    /// Sends what peers are owed, waits a moment for it to arrive, and tells them that this end is closing.
    pub fn close(&self) {
        let attempt = |_| {
            self.handover.lock.try_take().or_else(|| {
                thread::sleep(CLOSING_PAUSE);
                None
            })
        };
        let Some(mut engine) = (0..CLOSING_ATTEMPTS).find_map(attempt) else { return };
        engine.send(&self.handover.ready, None, Flush::All);
        let until = engine.begin_closing();
        while !engine.is_drained() && clock::instant() < until {
            if !engine.run(&self.handover.ready, Acks::AtOnce) {
                thread::sleep(CLOSING_PAUSE);
            }
        }
        engine.finish_closing();
        engine.link.drain();
        self.leave(engine);
    }

    #[inline]
    fn leave<'a>(&'a self, engine: Locked<'a, Engine>) {
        self.wake_if(self.handover.leave(engine));
    }

    #[inline]
    fn wake_if(&self, needed: bool) {
        if needed {
            self.alarm.ring();
        }
    }

    /// Wakes the progress thread if it is waiting in this way.
    pub fn wake_from(&self, watch: Watch) {
        self.wake_if(self.handover.rouse(watch));
    }

    pub fn set_watch(&self, watch: Watch) {
        self.handover.set_watch(watch);
    }

    /// One round on the progress thread, which will then wait as `watch` says. `None` if the lock is taken.
    pub fn stand_in(&self, watch: Watch, stays_awake: impl FnOnce(Instant) -> bool) -> Option<Round> {
        self.set_watch(Watch::Link);
        let mut engine = self.handover.lock.try_take()?;
        self.history.on_poll();
        // A program that watches memory replies without having polled. If its peer's next WRITE then comes with the
        // ACK that it polls for, it has no more need of this thread.
        let received = engine.run(&self.handover.ready, Acks::MayWaitForCore);
        let may_sleep = !received && !stays_awake(engine.ran_at) && engine.link.prepare_to_sleep();
        let deadline = if may_sleep { engine.next_deadline() } else { Instant::ZERO };
        let deadline = if self.handover.may_wait(engine, watch) { deadline } else { Instant::ZERO };
        Some(Round { received, deadline })
    }
}

/// What a round on the progress thread found.
pub struct Round {
    pub received: bool,
    /// When the next is due, even if no packet comes.
    pub deadline: Instant,
}
