//! What the queue pairs of one device share: regions, completion queues, shared receive queues and events.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use core::mem::{replace, take};
use core::sync::atomic::{AtomicBool, Ordering, fence};

use slab::Slab;

use super::slots::PostedReceive;
use crate::memory::Regions;
use crate::queue::{Consumer, Producer};
use crate::types::{Completion, Event, EventKind, Status};

const MAX_EVENTS: usize = 4096;

/// Wakes whoever waits. It must not block.
pub trait Notify: Send + Sync {
    fn raise(&self);
}

pub struct Resources {
    pub regions: Regions,
    pub completion_queues: Slab<Completions>,
    pub receive_queues: Slab<Receives>,
    pub events: Events,
    /// Starts a list of the completion queues with entries that the program cannot see yet.
    first_staged: Option<usize>,
}

impl Resources {
    pub fn new(signal: Arc<dyn Notify>) -> Self {
        let events = Events { queue: VecDeque::with_capacity(MAX_EVENTS), signal, lost: 0 };
        Self {
            regions: Regions::default(),
            completion_queues: Slab::new(),
            receive_queues: Slab::new(),
            events,
            first_staged: None,
        }
    }

    /// Adds a completion, which [`Self::publish`] will show. Returns false if the queue is full.
    #[inline(always)]
    pub(super) fn complete(&mut self, key: usize, completion: &Completion, solicited: bool) -> bool {
        let queue = &mut self.completion_queues[key];
        let timestamp = queue.clock.map_or(0, |clock| clock());
        if !(queue.has_room() && queue.ring.stage_with(Completion { timestamp, ..*completion }, |_| ())) {
            return false;
        }
        let needed =
            if solicited || completion.status != Status::SUCCESS { Arming::Solicited } else { Arming::Any };
        queue.must_signal |= queue.arming >= needed;
        if !replace(&mut queue.is_staged, true) {
            queue.next_staged = self.first_staged.replace(key);
        }
        true
    }

    #[inline(always)]
    pub(super) fn publish(&mut self) {
        while let Some(key) = self.first_staged {
            let queue = &mut self.completion_queues[key];
            (self.first_staged, queue.is_staged) = (queue.next_staged, false);
            queue.ring.publish();
            if queue.must_signal || queue.sleeper.is_some() {
                queue.wake();
            }
        }
    }
}

/// Which completion raises the next event.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arming {
    None,
    Solicited,
    Any,
}

/// The engine's end of a completion queue.
pub struct Completions {
    pub ring: Producer<Completion>,
    /// A completion has found no room. Whoever makes some and then sleeps must have the engine try again first.
    pub was_full: Arc<AtomicBool>,
    /// A thread that waits for the next completion. It leaves the program's events alone.
    pub sleeper: Option<Arc<dyn Notify>>,
    signal: Option<Arc<dyn Notify>>,
    arming: Arming,
    /// It has entries that are not published, and one of them is what it is armed for.
    is_staged: bool,
    must_signal: bool,
    next_staged: Option<usize>,
    /// For timestamps, if it has them.
    clock: Option<fn() -> u64>,
}

impl Completions {
    pub fn new(
        ring: Producer<Completion>,
        signal: Option<Arc<dyn Notify>>,
        clock: Option<fn() -> u64>,
    ) -> Self {
        Self {
            ring,
            was_full: Arc::default(),
            sleeper: None,
            signal,
            arming: Arming::None,
            is_staged: false,
            must_signal: false,
            next_staged: None,
            clock,
        }
    }

    pub fn arm(&mut self, arming: Arming) {
        self.arming = self.arming.max(arming);
    }

    #[inline(never)]
    fn wake(&mut self) {
        if let Some(sleeper) = self.sleeper.take() {
            sleeper.raise();
        }
        if take(&mut self.must_signal) {
            self.arming = Arming::None;
            self.signal.iter().for_each(|signal| signal.raise());
        }
    }

    #[inline(always)]
    pub(super) fn has_room(&mut self) -> bool {
        self.ring.has_room() || self.note_full()
    }

    /// The program pops and then looks at the flag, with a fence between: it sees the flag, or this sees the room.
    #[cold]
    fn note_full(&mut self) -> bool {
        self.was_full.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.ring.has_room()
    }
}

/// The engine's end of a receive queue.
pub struct Receives {
    pub(super) ring: Consumer<PostedReceive>,
    pub(super) domain: u64,
    pub(super) context: u64,
    /// Raise an event, once, when fewer than this remain.
    pub limit: u32,
}

impl Receives {
    pub fn new(ring: Consumer<PostedReceive>, domain: u64, context: u64) -> Self {
        Self { ring, domain, context, limit: 0 }
    }

    /// Raises the limit's event, if taking a receive has called for it.
    #[inline(always)]
    pub(super) fn check_limit(&mut self, events: &mut Events) {
        if self.limit != 0 && self.ring.available() < self.limit {
            self.limit = 0;
            events.push(Event { kind: EventKind::SRQ_LIMIT, qpn: 0, context: self.context });
        }
    }
}

/// Asynchronous events that the program has not read.
pub struct Events {
    queue: VecDeque<Event>,
    signal: Arc<dyn Notify>,
    pub(super) lost: u64,
}

impl Events {
    #[cold]
    pub(super) fn push(&mut self, event: Event) {
        if self.queue.len() == MAX_EVENTS {
            self.lost += 1;
        } else {
            self.queue.push_back(event);
            self.signal.raise();
        }
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.queue.pop_front()
    }
}
