//! The program's end of a completion queue.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};
use std::time::Duration;

use rustix::thread::futex;

use super::posting::OneAtATime;
use super::reader::Reader;
use super::shared::Shared;
use crate::engine::{Arming, Completions, Notify};
use crate::error::{Error, Result};
use crate::queue::ring;
use crate::signal::Signal;
use crate::types::{Completion, CqConfig, DeviceInfo};

#[derive(Clone)]
pub struct CompletionQueue(Arc<Inner>);

struct Inner {
    device: Arc<Shared>,
    key: usize,
    depth: AtomicU32,
    completions: OneAtATime<Reader>,
    signal: Option<Arc<Signal>>,
    was_full: Arc<AtomicBool>,
    /// It was armed, and no event has been taken since, so the program may be asleep.
    slept_on: AtomicBool,
    sleeper: Arc<Sleeper>,
}

/// A futex that is 1 while a thread waits for a completion. Unlike an event, it takes no descriptor.
#[derive(Default)]
struct Sleeper(AtomicU32);

impl Notify for Sleeper {
    fn raise(&self) {
        self.0.store(0, Ordering::Release);
        let _ = futex::wake(&self.0, futex::Flags::PRIVATE, 1);
    }
}

impl CompletionQueue {
    pub(super) fn new(device: Arc<Shared>, config: &CqConfig) -> Result<Self> {
        if config.events && device.progress.is_none() {
            return Err(Error::unsupported(
                "completion events need the progress thread; leave out `progress=off`",
            ));
        }
        let signal = config.events.then(Signal::new).transpose()?.map(Arc::new);
        let (producer, consumer) =
            ring(config.depth, 0).ok_or_else(|| Error::out_of_memory("the completion queue"))?;
        let completions = Completions::new(
            producer,
            signal.clone().map(|signal| signal as _),
            config.timestamps.then_some(crate::clock::now),
        );
        let was_full = completions.was_full.clone();
        let key =
            device.driver.control(|engine| engine.scheduler.resources.completion_queues.insert(completions));
        let completions = OneAtATime::new(Reader::new(consumer));
        Ok(Self(Arc::new(Inner {
            device,
            key,
            depth: config.depth.into(),
            completions,
            signal,
            was_full,
            slept_on: AtomicBool::new(false),
            sleeper: Arc::default(),
        })))
    }

    /// Its place in the engine of `device`, if it belongs to that one.
    pub(super) fn key_in(&self, device: &Arc<Shared>) -> Result<usize> {
        match Arc::ptr_eq(&self.0.device, device) {
            true => Ok(self.0.key),
            false => Err(Error::invalid("the completion queue belongs to another device")),
        }
    }

    /// # Safety
    /// No other thread may be polling this queue.
    #[inline]
    pub unsafe fn poll(&self, out: &mut [MaybeUninit<Completion>]) -> usize {
        // SAFETY: the caller is the only poller.
        let completions = unsafe { self.0.completions.get() };
        // Packets are taken in only as fast as the program takes completions, and so reposts its receives.
        if completions.ring.available() == 0 {
            self.0.device.driver.poll();
            if completions.ring.available() == 0 {
                return 0;
            }
        }
        let count = completions.pop_into(out);
        if self.0.signal.is_some() {
            // See `Completions::note_full`. The program may go to sleep now, so what waited for room must complete.
            fence(Ordering::SeqCst);
            if self.0.was_full.load(Ordering::Relaxed) {
                self.0.was_full.store(false, Ordering::Relaxed);
                self.0.device.driver.control(|_| ());
            }
        }
        count
    }

    /// Sleeps until there is a completion, for at most `time`. It may return sooner.
    ///
    /// # Safety
    /// No other thread may be polling this queue.
    pub unsafe fn sleep(&self, time: Duration) {
        let Inner { device, key, sleeper, .. } = &*self.0;
        let Some(progress) = &device.progress else { return device.await_packets(time) };
        sleeper.0.store(1, Ordering::Relaxed);
        device.driver.control(|engine| {
            engine.scheduler.resources.completion_queues[*key].sleeper = Some(sleeper.clone());
        });
        // SAFETY: the caller is the only poller.
        if unsafe { self.0.completions.get() }.ring.available() == 0 {
            progress.on_armed(false);
            let _ = futex::wait(&sleeper.0, futex::Flags::PRIVATE, 1, time.try_into().ok().as_ref());
            progress.on_woken();
        }
    }

    pub fn device_info(&self) -> &DeviceInfo {
        &self.0.device.info
    }

    pub fn depth(&self) -> u32 {
        self.0.depth.load(Ordering::Relaxed)
    }

    /// # Safety
    /// No other thread may be polling or resizing this queue.
    pub unsafe fn resize(&self, depth: u32) -> Result<()> {
        let (mut producer, consumer) =
            ring(depth, 0).ok_or_else(|| Error::out_of_memory("the completion queue"))?;
        // SAFETY: the caller excludes pollers.
        let completions = unsafe { self.0.completions.get() };
        self.0.device.driver.control(|engine| {
            let (kept, ring) =
                (completions.take_all(), &mut engine.scheduler.resources.completion_queues[self.0.key].ring);
            let held = kept.len();
            if held > depth as usize {
                kept.into_iter().for_each(|completion| _ = ring.push(completion));
                let message =
                    format!("the queue holds {held} completions, more than {depth}; poll them first");
                return Err(Error::invalid(message));
            }
            kept.into_iter().for_each(|completion| _ = producer.push(completion));
            *ring = producer;
            Ok(())
        })?;
        *completions = Reader::new(consumer);
        self.0.depth.store(depth, Ordering::Relaxed);
        Ok(())
    }

    /// # Safety
    /// No other thread may be polling or resizing this queue.
    pub unsafe fn discard(&self, qpn: u32) {
        // SAFETY: the caller excludes pollers.
        let completions = unsafe { self.0.completions.get() };
        self.0.device.driver.control(|engine| {
            if completions.discard(qpn) {
                let ring = &mut engine.scheduler.resources.completion_queues[self.0.key].ring;
                completions.take_all().into_iter().for_each(|kept| _ = ring.push(kept));
            }
        });
    }

    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        let (Some(_), Some(progress)) = (&self.0.signal, &self.0.device.progress) else {
            return Err(Error::invalid(
                "this completion queue has no event descriptor; create it with `events`",
            ));
        };
        let arming = if solicited_only { Arming::Solicited } else { Arming::Any };
        self.0
            .device
            .driver
            .control(|engine| engine.scheduler.resources.completion_queues[self.0.key].arm(arming));
        progress.on_armed(self.0.slept_on.swap(true, Ordering::Relaxed));
        Ok(())
    }

    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.signal.as_deref().map(Signal::as_fd)
    }

    pub fn take_event(&self) -> Result<bool> {
        let taken = self.0.signal.as_deref().is_some_and(Signal::take);
        if taken {
            self.0.wake();
        }
        Ok(taken)
    }
}

impl Inner {
    fn wake(&self) {
        if let Some(progress) =
            self.device.progress.as_ref().filter(|_| self.slept_on.swap(false, Ordering::Relaxed))
        {
            progress.on_woken();
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.wake();
        self.device.driver.control(|engine| engine.scheduler.resources.completion_queues.remove(self.key));
    }
}
