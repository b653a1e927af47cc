//! The thread that admits senders and notices when peers have gone, so that polling needs no system call.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use slab::Slab;

use super::POPULATED_PEERS;
use super::handshake::{self, Listener, Pairing, Scope, Stream};
use super::updates::{MAX_PEERS, RingUpdate, Ticket, UpdateSender};
use crate::error::Result;
use crate::fork::CloseOnFork;
use crate::threads::{Alarm, Worker};

/// How long to wait when the process is out of descriptors or memory.
const RESPITE: Duration = Duration::from_millis(10);

/// A peer that has been offered a ring of ours.
#[derive(Clone)]
pub struct Receiver {
    pub pairing: Pairing,
    pub stream: Arc<Stream>,
    pub ticket: Ticket,
    pub takes_frames: bool,
    pub has_welcomed: bool,
}

/// What the thread shares with those who look for routes.
pub struct Directory {
    pub scope: Scope,
    pub takes_frames: bool,
    pub updates: UpdateSender,
    pub receivers: Mutex<Slab<Receiver>>,
    pub departures: AtomicU64,
}

impl Directory {
    pub fn receivers(&self) -> MutexGuard<'_, Slab<Receiver>> {
        self.receivers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn forget(&self, ticket: Ticket) {
        let mut receivers = self.receivers();
        if receivers.get(ticket.slot()).is_some_and(|receiver| receiver.ticket == ticket) {
            receivers.remove(ticket.slot());
            self.departures.fetch_add(1, Ordering::Relaxed);
            self.updates.send(RingUpdate::ReceiverGone(ticket));
        }
    }
}

pub struct Acceptor {
    alarm: Arc<Alarm>,
    _worker: Worker,
}

impl Acceptor {
    /// Each listener comes with the address that it stands for, unless that is the main one.
    pub fn start(listeners: Vec<(Option<IpAddr>, Listener)>, directory: Arc<Directory>) -> Result<Self> {
        let (alarm, mut state) =
            (Alarm::new()?, State { listeners, directory, callers: Vec::new(), serial: 0 });
        let _worker = Worker::spawn("adverb-shm", alarm.clone(), move |alarm| while state.attend(alarm) {})?;
        Ok(Self { alarm, _worker })
    }

    /// Has the thread look at the directory again.
    pub fn wake(&self) {
        self.alarm.ring();
    }
}

struct Caller {
    stream: Stream,
    ours: Option<IpAddr>,
    /// Its ring's serial number, once that is with the link.
    admitted: Option<u64>,
}

struct State {
    listeners: Vec<(Option<IpAddr>, Listener)>,
    directory: Arc<Directory>,
    callers: Vec<Caller>,
    serial: u64,
}

impl State {
    /// Waits for something to happen, and sees to it. Returns false once the device closes.
    fn attend(&mut self, alarm: &Alarm) -> bool {
        let receivers: Vec<_> =
            self.directory.receivers().iter().map(|(_, receiver)| receiver.clone()).collect();
        let descriptors = [alarm.as_fd()]
            .into_iter()
            .chain(self.listeners.iter().map(|(_, listener)| listener.as_fd()))
            .chain(self.callers.iter().map(|caller| caller.stream.as_fd()))
            .chain(receivers.iter().map(|receiver| receiver.stream.as_fd()));
        let mut watched: Vec<_> = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        if poll(&mut watched, None).is_err() {
            thread::sleep(RESPITE);
        }
        let ready: Vec<bool> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();
        let (called, rest) = ready[1..].split_at(self.listeners.len());
        let (said, answered) = rest.split_at(self.callers.len());

        for index in (0..self.callers.len()).rev().filter(|&index| said[index]) {
            // An admitted caller says nothing more, so anything from it means that it has gone.
            if (self.callers[index].admitted.is_some() || self.admit(index).is_err())
                && let Some(serial) = self.callers.swap_remove(index).admitted
            {
                self.directory.updates.send(RingUpdate::SenderGone(serial));
            }
        }
        let mut has_accepted = false;
        for index in (0..self.listeners.len()).filter(|&index| called[index]) {
            match self.accept(index) {
                Ok(()) => has_accepted = true,
                Err(_) => thread::sleep(RESPITE),
            }
        }
        // A peer that has gone may have left a ring among the new callers, and the link must have that first.
        if !has_accepted {
            receivers
                .iter()
                .zip(answered)
                .filter(|(_, answered)| **answered)
                .for_each(|(it, _)| self.hear(it));
        }
        alarm.clear();
        !alarm.must_stop()
    }

    fn accept(&mut self, index: usize) -> io::Result<()> {
        let (ours, listener) = &self.listeners[index];
        let (stream, _) = listener.accept()?;
        if handshake::check_user(&stream).is_ok() && self.callers.len() < MAX_PEERS {
            stream.set_nonblocking(true)?;
            self.callers.push(Caller { stream: CloseOnFork::new(stream), ours: *ours, admitted: None });
        }
        Ok(())
    }

    fn admit(&mut self, index: usize) -> io::Result<()> {
        let Directory { scope, takes_frames, updates, .. } = &*self.directory;
        let (populate, caller) = (self.callers.len() <= POPULATED_PEERS, &mut self.callers[index]);
        let (peer, ring) = scope.take_offer(&caller.stream, populate)?;
        self.serial += 1;
        caller.admitted = Some(self.serial);
        updates.send(RingUpdate::Sender(Pairing { ours: caller.ours, peer }, ring, self.serial));
        handshake::welcome(&caller.stream, updates.doorbell(), *takes_frames)
    }

    /// A receiver says one thing, its welcome. Anything else means that it has gone.
    fn hear(&self, receiver: &Receiver) {
        match (!receiver.has_welcomed).then(|| handshake::take_welcome(&receiver.stream)) {
            Some(Ok((doorbell, _))) => {
                let mut receivers = self.directory.receivers();
                let listed =
                    receivers.get_mut(receiver.ticket.slot()).filter(|it| it.ticket == receiver.ticket);
                listed.into_iter().for_each(|listed| listed.has_welcomed = true);
                self.directory.updates.send(RingUpdate::Doorbell(receiver.ticket, doorbell));
            }
            _ => self.directory.forget(receiver.ticket),
        }
    }
}
