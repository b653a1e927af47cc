//! The thread that admits senders and notices when they have gone, so that polling needs no system call.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::handshake;
use super::news::{Change, Incoming, MAX_PEERS, Newsdesk};
use crate::error::{Error, Result};

/// How long to wait when the process is out of descriptors or memory.
const RESPITE: Duration = Duration::from_millis(10);

pub struct Porter {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Porter {
    pub fn start(listener: UnixListener, news: Newsdesk) -> Result<Self> {
        let (stop, stopped) = UnixStream::pair().map_err(|e| Error::os("create a socket pair", e))?;
        let mut door = Door { listener, stopped, news, callers: Vec::new(), serial: 0 };
        let thread = crate::threads::spawn("adverb-shm", move || while door.attend() {})?;
        Ok(Self { stop, thread: Some(thread), process: std::process::id() })
    }
}

impl Drop for Porter {
    fn drop(&mut self) {
        // A forked child has the handle but not the thread, and shares the socket with its parent.
        if std::process::id() != self.process {
            return std::mem::forget(self.thread.take());
        }
        let _ = self.stop.shutdown(Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Caller {
    stream: UnixStream,
    /// Its ring's serial number, once that is with the link.
    admitted: Option<u64>,
}

struct Door {
    listener: UnixListener,
    stopped: UnixStream,
    news: Newsdesk,
    callers: Vec<Caller>,
    serial: u64,
}

impl Door {
    /// Waits for something to happen, and sees to it. Returns false once the device closes.
    fn attend(&mut self) -> bool {
        let own = [self.stopped.as_fd(), self.listener.as_fd()];
        let descriptors = own.into_iter().chain(self.callers.iter().map(|caller| caller.stream.as_fd()));
        let mut watched: Vec<_> = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        if poll(&mut watched, None).is_err() {
            thread::sleep(RESPITE);
        }
        let ready: Vec<bool> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();
        for index in (0..self.callers.len()).rev().filter(|index| ready[2 + index]) {
            // An admitted caller says nothing more, so anything from it means that it has gone.
            if (self.callers[index].admitted.is_some() || self.admit(index).is_err())
                && let Some(serial) = self.callers.swap_remove(index).admitted
            {
                self.news.tell(Change::SenderGone(serial));
            }
        }
        if ready[1] && self.accept().is_err() {
            thread::sleep(RESPITE);
        }
        !ready[0]
    }

    fn accept(&mut self) -> io::Result<()> {
        let (stream, _) = self.listener.accept()?;
        if handshake::check_user(&stream).is_ok() && self.callers.len() < MAX_PEERS {
            stream.set_nonblocking(true)?;
            self.callers.push(Caller { stream, admitted: None });
        }
        Ok(())
    }

    fn admit(&mut self, index: usize) -> io::Result<()> {
        let caller = &mut self.callers[index];
        let (sender, ring) = handshake::take_offer(&caller.stream)?;
        self.serial += 1;
        caller.admitted = Some(self.serial);
        self.news.tell(Change::Sender(Incoming {
            ring,
            source: sender.address(),
            serial: self.serial,
            gone: false,
        }));
        handshake::welcome(&caller.stream, self.news.doorbell())
    }
}
