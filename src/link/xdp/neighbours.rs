//! Does for frames that bypass the kernel what the kernel would: it keeps next hops' MAC addresses up to date, and
//! passes on ICMP's word that a peer's port is closed.
//!
//! A thread follows the kernel's neighbour table and writes each address to a slot, which the data path only loads.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use netlink_bindings::utils::{find_attr, parse_ip};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::framing;
use crate::error::{Error, Result};
use crate::link::{Arrived, NextHop, Origin};
use crate::queue::{Consumer, Producer, ring};
use crate::signal::Signal;
use crate::threads::{Alarm, Worker};
use crate::wire::channel::HELLO_LEN;
use crate::xsk::{Hop, Router};

/// As many as a device has queue pairs. Further hops keep the address that they had at first.
const SLOTS: usize = 1 << 14;
/// Marks a [`NextHop`] that names a slot. No MAC address has this bit.
const IN_SLOT: u64 = 1 << 62;
/// In a slot: a frame has been sent there since the kernel was last prompted.
const USED: u64 = 1 << 63;
/// A live neighbour has answered by then, so that its first packet is not lost. A dead one holds nobody up for longer.
const FIRST_WAIT: Duration = Duration::from_millis(10);
/// How often hops that are in use and unconfirmed are asked for: the kernel's own interval between probes.
const PROMPT_INTERVAL: Duration = Duration::from_secs(1);
const MAX_REFUSALS: u32 = 64;
/// The bytes of `struct nlmsghdr` and `struct ndmsg`.
const ATTRIBUTES_AT: usize = 28;

/// The peer, and the start of the packet that it refused.
type Refusal = (SocketAddr, [u8; HELLO_LEN]);

struct Entry {
    slot: usize,
    hop: Hop,
    is_confirmed: bool,
}

struct Shared {
    router: Arc<Router>,
    /// A MAC address as a [`NextHop`], or 0 while there is none.
    slots: Box<[AtomicU64]>,
    entries: Mutex<HashMap<IpAddr, Entry>>,
    /// Counts the refusals that wait.
    refusals: Signal,
    /// Has the thread look at the entries again.
    alarm: Arc<Alarm>,
}

/// The side for calls that may block. Dropping it ends the thread.
pub struct Neighbours {
    shared: Arc<Shared>,
    _worker: Worker,
}

/// The data path's side.
pub struct Lookup {
    shared: Arc<Shared>,
    refusals: Consumer<Refusal>,
}

pub fn start(router: Arc<Router>) -> Result<(Neighbours, Lookup)> {
    let failed = |errno| Error::os("follow the neighbour table", errno);
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let changes =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None).map_err(failed)?;
    rustix::net::bind(&changes, &SocketAddrNetlink::new(0, libc::RTMGRP_NEIGH as u32)).map_err(failed)?;
    router.report_refusals().map_err(|e| Error::os("ask for ICMP errors", e))?;
    let (producer, refusals) = ring(MAX_REFUSALS, 0).ok_or_else(|| Error::out_of_memory("ICMP errors"))?;
    let shared = Arc::new(Shared {
        router,
        slots: (0..SLOTS).map(|_| AtomicU64::new(0)).collect(),
        entries: Mutex::default(),
        refusals: Signal::new()?,
        alarm: Alarm::new()?,
    });
    let its_own = shared.clone();
    let _worker =
        Worker::spawn("adverb-neigh", shared.alarm.clone(), move |_| its_own.run(&changes, producer))?;
    Ok((Neighbours { shared: shared.clone(), _worker }, Lookup { shared, refusals }))
}

impl Neighbours {
    /// What stands for `hop` in a route, whether or not it has answered.
    pub fn follow(&self, hop: Hop) -> Result<NextHop> {
        let shared = &self.shared;
        let mut entries = shared.entries();
        let (count, is_new) = (entries.len(), !entries.contains_key(&hop.ip));
        if is_new && count == SLOTS {
            drop(entries);
            return shared.router.resolve(hop, Router::RESOLUTION_TIME).map(framing::next_hop);
        }
        let entry = entries.entry(hop.ip).or_insert(Entry { slot: count, hop, is_confirmed: false });
        let slot = entry.slot;
        shared.refresh(entry, true);
        drop(entries);
        shared.alarm.ring();
        if is_new {
            let _ = self.await_answer(hop, FIRST_WAIT);
        }
        Ok(NextHop(IN_SLOT | slot as u64))
    }

    /// Waits until `hop` has a MAC address, which the data path then knows too.
    pub fn await_answer(&self, hop: Hop, patience: Duration) -> Result<()> {
        self.shared.router.resolve(hop, patience)?;
        self.shared
            .entries()
            .get_mut(&hop.ip)
            .into_iter()
            .for_each(|entry| self.shared.refresh(entry, false));
        Ok(())
    }

    /// Readable while the data path has refusals to take.
    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.shared.refusals.as_fd()
    }
}

impl Lookup {
    /// The MAC address that `hop` has now, unless it has never answered.
    #[inline]
    pub fn resolve(&self, hop: NextHop) -> Option<NextHop> {
        let Some(slot) = self.shared.slots.get((hop.0 ^ IN_SLOT) as usize).filter(|_| hop.0 & IN_SLOT != 0)
        else {
            return Some(hop);
        };
        let held = slot.load(Relaxed);
        if held & USED == 0 {
            slot.fetch_or(USED, Relaxed);
        }
        Some(NextHop(held & !USED)).filter(|mac| mac.0 != 0)
    }

    /// Delivers one refusal. Returns false if none waits.
    #[inline]
    pub fn receive(&mut self, deliver: &mut impl FnMut(&Origin, Arrived<'_>)) -> bool {
        let Some((source, quoted)) = self.refusals.pop() else { return false };
        self.shared.refusals.take();
        let origin = Origin {
            source,
            traffic_class: 0,
            hop_limit: 0,
            next_hop: NextHop::default(),
            destination: None,
        };
        deliver(&origin, Arrived::Refused(&quoted));
        true
    }
}

impl Shared {
    fn entries(&self) -> MutexGuard<'_, HashMap<IpAddr, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An address that the kernel has forgotten stays in its slot, since it is the best that is known.
    fn refresh(&self, entry: &mut Entry, prompt: bool) {
        let (mac, is_confirmed) = self.router.look_up(entry.hop, prompt).unwrap_or_default();
        entry.is_confirmed = is_confirmed;
        if let Some(mac) = mac {
            self.slots[entry.slot].store(framing::next_hop(mac).0, Relaxed);
        }
    }

    fn run(&self, changes: &OwnedFd, mut refusals: Producer<Refusal>) {
        let mut sources = vec![PollFd::new(changes, PollFlags::IN), PollFd::new(&self.alarm, PollFlags::IN)];
        sources.extend(self.router.sockets().map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::ERR)));
        let mut prompted_at = Instant::now();
        while !self.alarm.must_stop() {
            let is_in_doubt = self.entries().values().any(|entry| !entry.is_confirmed);
            let timeout = Timespec::try_from(PROMPT_INTERVAL).ok().filter(|_| is_in_doubt);
            let _ = poll(&mut sources, timeout.as_ref());
            self.alarm.clear();
            self.read_change(changes);
            let mut quoted = [0; HELLO_LEN];
            if let Some(peer) = self.router.take_refusal(&mut quoted).filter(|_| refusals.has_room()) {
                self.refusals.raise();
                refusals.push((peer, quoted));
            }
            if prompted_at.elapsed() >= PROMPT_INTERVAL {
                prompted_at = Instant::now();
                let was_used =
                    |entry: &&mut Entry| self.slots[entry.slot].fetch_and(!USED, Relaxed) & USED != 0;
                let mut entries = self.entries();
                let in_doubt = entries.values_mut().filter(|entry| !entry.is_confirmed);
                in_doubt.filter(was_used).for_each(|entry| self.refresh(entry, true));
            }
        }
    }

    fn read_change(&self, changes: &OwnedFd) {
        let mut message = [0; 512];
        match rustix::io::read(changes, &mut message) {
            Ok(length) => {
                let attributes = message.get(ATTRIBUTES_AT..length).unwrap_or_default();
                let ip = find_attr(attributes, libc::NDA_DST).and_then(parse_ip);
                let mut entries = self.entries();
                ip.and_then(|ip| entries.get_mut(&ip))
                    .into_iter()
                    .for_each(|entry| self.refresh(entry, false));
            }
            // Some were lost.
            Err(Errno::NOBUFS) => self.entries().values_mut().for_each(|entry| self.refresh(entry, false)),
            Err(_) => {}
        }
    }
}
