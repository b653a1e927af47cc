//! What the queue pairs of one device share: regions, completion queues, shared receive queues and events.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use super::slots::PostedReceive;
use crate::clock;
use crate::device::signal::Signal;
use crate::memory::Regions;
use crate::queue::{Consumer, Producer};
use crate::types::{Completion, Event, Status};

const MAX_EVENTS: usize = 4096;

pub struct Resources {
    pub regions: Regions,
    pub completion_queues: Slab<Completions>,
    pub receive_queues: Slab<Receives>,
    pub events: Events,
}

impl Resources {
    pub fn new(signal: Arc<Signal>) -> Self {
        let events = Events { queue: VecDeque::with_capacity(MAX_EVENTS), signal, lost: 0 };
        Self {
            regions: Regions::default(),
            completion_queues: Slab::new(),
            receive_queues: Slab::new(),
            events,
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
    signal: Option<Arc<Signal>>,
    arming: Arming,
    timestamps: bool,
}

impl Completions {
    pub fn new(ring: Producer<Completion>, signal: Option<Arc<Signal>>, timestamps: bool) -> Self {
        Self { ring, signal, arming: Arming::None, timestamps }
    }

    pub fn arm(&mut self, arming: Arming) {
        self.arming = self.arming.max(arming);
    }

    #[inline]
    pub(super) fn has_room(&mut self) -> bool {
        self.ring.has_room()
    }

    /// Returns false if the queue is full.
    #[inline(always)]
    pub(super) fn push(&mut self, completion: &Completion, solicited: bool) -> bool {
        let timestamp = if self.timestamps { clock::now() } else { 0 };
        if !self.ring.push(Completion { timestamp, ..*completion }) {
            return false;
        }
        let needed =
            if solicited || completion.status != Status::SUCCESS { Arming::Solicited } else { Arming::Any };
        if let Some(signal) = self.signal.as_ref().filter(|_| self.arming >= needed) {
            self.arming = Arming::None;
            signal.raise();
        }
        true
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
}

/// Asynchronous events that the program has not read.
pub struct Events {
    queue: VecDeque<Event>,
    signal: Arc<Signal>,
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
