//! The thread that answers librdmacm's events, so that connections advance and end while the program is away.
//!
//! A process has one, and only while it has a listener or a connection.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use super::super::identifier::{Channel, Identifier, Report};
use super::link::Link;
use crate::device::port::Fabric;
use crate::error::Result;
use crate::fork::PerProcess;
use crate::signal::Signal;
use crate::threads::{Alarm, Worker};

/// A port that is listened on.
pub struct Port {
    pub _id: Identifier,
    pub signal: Arc<Signal>,
    pub fabric: Fabric,
    pub backlog: usize,
    /// The keys of the requests that the program has not taken.
    pub waiting: VecDeque<usize>,
}

/// Every identifier, by the key that its events carry. Events are read only while this is locked.
#[derive(Default)]
pub struct Table {
    last_key: usize,
    pub ports: BTreeMap<usize, Port>,
    pub links: BTreeMap<usize, Link>,
    /// When the attempts to connect give up.
    pub deadlines: BTreeMap<usize, Instant>,
}

impl Table {
    pub fn enrol(&mut self, id: &mut Identifier) -> usize {
        self.last_key += 1;
        id.set_key(self.last_key);
        self.last_key
    }

    pub fn link(&mut self, key: usize) -> &mut Link {
        self.links.get_mut(&key).expect("a link stays until its owner removes it")
    }

    pub fn remove(&mut self, key: usize) {
        self.link(key).disconnect();
        self.links.remove(&key);
    }

    fn handle(&mut self, mut report: Report) {
        let Some(mut id) = report.request.take() else {
            return self.links.get_mut(&report.key).map_or((), |link| link.handle(report));
        };
        let key = self.enrol(&mut id);
        if let Some(port) = self.ports.get_mut(&report.key).filter(|port| port.waiting.len() < port.backlog) {
            self.links.insert(key, Link::requested(id, port.fabric, report));
            port.waiting.push_back(key);
            port.signal.raise();
        }
    }

    /// Ends the attempts that are overdue, and returns when the next will be.
    fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.deadlines.retain(|key, deadline| {
            match self.links.get_mut(key).filter(|link| link.is_connecting()) {
                Some(link) if *deadline <= now => {
                    link.give_up();
                    false
                }
                link => link.is_some(),
            }
        });
        self.deadlines.values().copied().min()
    }
}

struct Shared {
    table: Mutex<Table>,
    channel: Arc<Channel>,
    alarm: Arc<Alarm>,
}

impl Shared {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        loop {
            let mut table = self.table();
            while let Ok(Some(report)) = self.channel.next() {
                table.handle(report);
            }
            let now = Instant::now();
            let timeout = table.expire(now).map(|deadline| deadline - now);
            drop(table);
            if !self.alarm.sleep(&self.channel, timeout) {
                return;
            }
        }
    }
}

pub struct Service {
    _worker: Worker,
    shared: Arc<Shared>,
}

impl Service {
    /// The running one, or a new one.
    pub fn shared() -> Result<Arc<Self>> {
        static RUNNING: PerProcess<Mutex<Weak<Service>>> = PerProcess::new();
        let mut running = RUNNING.get().lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(service) = running.upgrade() {
            return Ok(service);
        }
        let shared =
            Arc::new(Shared { table: Mutex::default(), channel: Channel::new()?, alarm: Alarm::new()? });
        let its_own = shared.clone();
        let _worker = Worker::spawn("adverb-rdmacm", shared.alarm.clone(), move |_| its_own.run())?;
        let service = Arc::new(Self { _worker, shared });
        *running = Arc::downgrade(&service);
        Ok(service)
    }

    pub fn channel(&self) -> &Arc<Channel> {
        &self.shared.channel
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.shared.table()
    }

    /// Makes the thread look at the deadlines again.
    pub fn wake(&self) {
        self.shared.alarm.ring();
    }
}
