//! The data path's view of a device's further stations, and when it reads them.
//!
//! Most programs use one address. So the socket that last had something is read directly, and the rest are looked
//! at through one epoll set: seldom, unless traffic is seen to come by several.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::event::{Timespec, epoll};

use super::BUSY_ROUNDS;
use super::directory::{Directory, Stations};
use super::intake::Intake;
use super::socket::Socket;
use super::station::Station;
use crate::link::{Arrived, NextHop, Origin};
use crate::types::Counters;

/// A look costs a system call, as a round does, so this takes less than 2% from a device's main address.
const ROUNDS_BETWEEN_LOOKS: u64 = 64;
/// Sockets that one look reads. The set hands out the others first next time.
const READY: usize = 8;

pub struct Further {
    pub directory: Arc<Directory>,
    stations: Box<Stations>,
    version: u32,
    round: u64,
    /// The socket that is read directly, as the epoll set names it, and until which round.
    favourite: (u64, u64),
    /// Every round before this one looks.
    is_mixed_until: u64,
}

impl Further {
    pub fn new(directory: Arc<Directory>) -> Self {
        Self {
            directory,
            stations: Box::new([const { None }; _]),
            version: 0,
            round: 0,
            favourite: (0, 0),
            is_mixed_until: 0,
        }
    }

    #[inline]
    pub fn exist(&self) -> bool {
        self.directory.version.load(Ordering::Relaxed) != 0
    }

    #[inline]
    fn catch_up(&mut self) {
        if self.directory.version.load(Ordering::Acquire) != self.version {
            self.version = self.directory.copy_to(&mut self.stations).unwrap_or(self.version);
        }
    }

    /// The station to send from. Its answers are expected next. `None` for the moment that another thread is adding one.
    pub fn sender(&mut self, NextHop(number): NextHop) -> Option<Arc<Station>> {
        self.catch_up();
        self.expect(2 * (number - 1));
        self.stations[number as usize - 1].clone()
    }

    fn expect(&mut self, socket: u64) {
        let until = self.round + BUSY_ROUNDS;
        if self.favourite.0 != socket && self.round < self.favourite.1 {
            self.is_mixed_until = until;
        }
        self.favourite = (socket, until);
    }

    fn socket(&self, data: u64) -> Option<&Socket> {
        self.stations[data as usize / 2].as_ref()?.sockets().nth(data as usize % 2)
    }

    /// Returns whether a look or a read is due in this round.
    #[inline]
    pub fn begin_round(&mut self, has_slept: bool) -> bool {
        self.round += 1;
        if has_slept {
            self.is_mixed_until = self.is_mixed_until.max(self.round + 1);
        }
        self.round < self.favourite.1.max(self.is_mixed_until)
            || self.round.is_multiple_of(ROUNDS_BETWEEN_LOOKS)
    }

    #[inline(never)]
    pub fn receive(
        &mut self,
        intake: &mut Intake,
        counters: &mut Counters,
        mut deliver: &mut dyn FnMut(&Origin, Arrived<'_>),
    ) -> bool {
        self.catch_up();
        let mut read = |this: &mut Self, data| {
            let found =
                this.socket(data).is_some_and(|socket| intake.receive(socket, counters, &mut deliver));
            found.then(|| this.expect(data)).is_some()
        };
        if self.round >= self.is_mixed_until && !self.round.is_multiple_of(ROUNDS_BETWEEN_LOOKS) {
            return read(self, self.favourite.0);
        }
        let mut room = [MaybeUninit::uninit(); READY];
        let Ok((ready, _)) = epoll::wait(&self.directory.epoll, &mut room, Some(&Timespec::default())) else {
            return false;
        };
        ready.iter().fold(false, |received, event| received | read(self, event.data.u64()))
    }

    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.stations.iter().flatten().flat_map(|station| station.sockets())
    }
}
