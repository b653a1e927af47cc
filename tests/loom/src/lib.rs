//! The library's own `queue` module, compiled on loom's atomics.

#![cfg(test)]

extern crate alloc;

#[path = "../../../src/queue/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the models need only part of it")]
mod queue;

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};
use loom::thread;

use queue::{EngineLock, Handover, ReadySet, Served, Watch, ring};

fn model(check: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(check);
}

#[test]
fn a_ring_hands_each_slot_over_in_order_and_without_a_race() {
    model(|| {
        let (mut producer, mut consumer) = ring::<u8>(2, 1).unwrap();
        let pusher = thread::spawn(move || {
            for value in 0..4 {
                while !producer.push_with(value, |tail| tail[0] = value) {
                    thread::yield_now();
                }
            }
            producer.push(4)
        });
        for value in 0..4 {
            while consumer.available() == 0 {
                thread::yield_now();
            }
            assert_eq!(consumer.get(consumer.head()), Some((&value, &[value][..])));
            assert_eq!(consumer.pop(), Some(value));
        }
        assert_eq!(pusher.join().unwrap(), consumer.pop().is_some());
    });
}

#[test]
fn one_thread_at_a_time_holds_a_lock() {
    model(|| {
        let lock = Arc::new(EngineLock::new(UnsafeCell::new(0)));
        // SAFETY: loom checks that nobody else is at the cell.
        let add = |cell: &UnsafeCell<u32>| cell.with_mut(|count| unsafe { *count += 1 });
        let other = lock.clone();
        let taker = thread::spawn(move || other.try_take().map(|cell| add(&cell)).is_some());
        add(&lock.wait(thread::yield_now));
        let expected = 1 + u32::from(taker.join().unwrap());
        // SAFETY: as above.
        assert_eq!(lock.try_take().unwrap().with(|count| unsafe { *count }), expected);
    });
}

/// Stands for the engine: it notes how many requests of each queue pair it has seen.
#[derive(Default)]
struct Engine {
    posted: Arc<[AtomicU32; 2]>,
    sent: [u32; 2],
}

impl Served for Engine {
    fn serve(&mut self, ready: &ReadySet) {
        ready.drain(|index| self.sent[index as usize] = self.posted[index as usize].load(Relaxed));
    }

    /// What has been sent has a retransmission timer.
    fn has_deadline(&self) -> bool {
        self.sent != [0; 2]
    }
}

struct Device {
    handover: Handover<Engine>,
    posted: Arc<[AtomicU32; 2]>,
}

impl Device {
    fn new() -> Arc<Self> {
        let engine = Engine::default();
        Arc::new(Self { posted: engine.posted.clone(), handover: Handover::new(engine, 2) })
    }

    /// Returns whether it wakes the progress thread.
    fn post(&self, index: u32) -> bool {
        self.posted[index as usize].fetch_add(1, Relaxed);
        self.handover.mark_and_take(index).is_some_and(|mut engine| {
            engine.serve(&self.handover.ready);
            self.handover.leave(engine)
        })
    }

    /// One round of the progress thread. Returns whether it then sleeps with no timer.
    fn park(&self) -> bool {
        self.handover.set_watch(Watch::Link);
        self.handover.lock.try_take().is_some_and(|mut engine| {
            engine.serve(&self.handover.ready);
            let is_idle = !engine.has_deadline();
            self.handover.may_wait(engine, Watch::Parked) && is_idle
        })
    }

    fn sent(&self) -> [u32; 2] {
        self.handover.lock.try_take().unwrap().sent
    }

    fn spawn(self: &Arc<Self>, work: fn(&Self) -> bool) -> thread::JoinHandle<bool> {
        let device = self.clone();
        thread::spawn(move || work(&device))
    }
}

#[test]
fn no_post_is_stranded_by_another_poster() {
    model(|| {
        let device = Device::new();
        let other = device.spawn(|device| device.post(0) | device.post(0));
        device.post(1);
        other.join().unwrap();
        assert_eq!(device.sent(), [2, 1]);
    });
}

#[test]
fn no_post_is_stranded_by_a_control_call() {
    model(|| {
        let device = Device::new();
        let control = device.spawn(|device| {
            let mut engine = device.handover.lock.wait(thread::yield_now);
            engine.serve(&device.handover.ready);
            device.handover.leave(engine)
        });
        device.post(0);
        device.post(1);
        control.join().unwrap();
        assert_eq!(device.sent(), [1, 1]);
    });
}

#[test]
fn the_progress_thread_never_sleeps_through_a_post() {
    model(|| {
        let device = Device::new();
        let progress = device.spawn(Device::park);
        let woke = device.post(0);
        assert!(woke || !progress.join().unwrap());
    });
}

#[test]
fn the_progress_thread_never_sleeps_through_a_post_that_was_held_back() {
    model(|| {
        let device = Device::new();
        let progress = device.spawn(Device::park);
        device.posted[0].fetch_add(1, Relaxed);
        let woke = device.handover.hold_back(0);
        assert!(woke || !progress.join().unwrap());
    });
}
