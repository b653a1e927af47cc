//! A device's further stations: those at the host's other addresses, and those of the groups that it has joined.
//!
//! Any thread may add one here. The data path works on a copy of the list: see [`super::further`].

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustix::event::epoll;

use super::station::{self, Bound, Station, Tuning};
use crate::error::{Error, Result};
use crate::link::{GroupMembership, NextHop, not_ours};
use crate::net::{LocalAddress, MAX_OTHER_ADDRESSES};
use crate::types::MAX_MULTICAST_GROUPS;

/// An address keeps its place after the host has lost it, since routes name that place. Hence the spare ones.
const ADDRESS_PLACES: usize = 2 * MAX_OTHER_ADDRESSES;
pub const PLACES: usize = ADDRESS_PLACES + MAX_MULTICAST_GROUPS as usize;

pub type Stations = [Option<Arc<Station>>; PLACES];

pub struct Directory {
    /// All further sockets. An entry's data is twice its station's place, plus 1 for an alternate port.
    pub epoll: OwnedFd,
    /// Counts the changes. It stays 0 on a device with one address and no group.
    pub version: AtomicU32,
    state: Mutex<State>,
    main: LocalAddress,
    port: u16,
    tuning: Tuning,
    has_all_addresses: bool,
}

struct State {
    stations: Stations,
    /// At the places of their stations.
    addresses: Vec<LocalAddress>,
    groups: Vec<(IpAddr, Weak<Group>)>,
    reports_hop_limits: bool,
}

/// Leaves the group when it is dropped.
struct Group(Arc<Directory>, usize);

/// What routes and origins call the station at `place`. 0 is the main one.
pub fn next_hop(place: usize) -> NextHop {
    NextHop(place as u64 + 1)
}

impl Directory {
    pub fn new(main: LocalAddress, port: u16, tuning: Tuning, has_all_addresses: bool) -> io::Result<Self> {
        let state = State {
            stations: [const { None }; _],
            addresses: Vec::new(),
            groups: Vec::new(),
            reports_hop_limits: false,
        };
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, version: 0.into(), state: state.into(), main, port, tuning, has_all_addresses })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Brings a copy up to date and returns its version, unless that would mean waiting.
    pub fn copy_to(&self, copy: &mut Stations) -> Option<u32> {
        let state = self.state.try_lock().ok()?;
        copy.clone_from(&state.stations);
        Some(self.version.load(Ordering::Relaxed))
    }

    fn install(&self, state: &mut State, place: usize, bound: Bound, interface: u32) -> io::Result<()> {
        let station = Station::new(bound, interface, self.tuning, Some(next_hop(place)))?;
        if state.reports_hop_limits {
            station.main.report_hop_limits()?;
        }
        for (data, socket) in (2 * place as u64..).zip(station.sockets()) {
            epoll::add(&self.epoll, socket, epoll::EventData::new_u64(data), epoll::EventFlags::IN)?;
        }
        state.stations[place] = Some(station.into());
        self.version.fetch_add(1, Ordering::Release);
        Ok(())
    }

    /// Opens a station at each new address. One that is still tentative, or whose port is taken, waits for a later call.
    pub fn rescan(&self) {
        let found = self.has_all_addresses.then(|| self.main.others().ok()).flatten();
        let mut state = self.lock();
        for address in found.into_iter().flatten() {
            let place = state.addresses.len();
            if place < ADDRESS_PLACES
                && state.addresses.iter().all(|known| known.ip != address.ip)
                && station::bind(&address, self.port)
                    .and_then(|bound| self.install(&mut state, place, bound, address.index))
                    .is_ok()
            {
                state.addresses.push(address);
            }
        }
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        self.lock().addresses.iter().map(|address| address.ip).collect()
    }

    /// The station at `ip`.
    pub fn find(&self, ip: IpAddr) -> Result<(NextHop, LocalAddress)> {
        let look = || {
            let state = self.lock();
            let place = state.addresses.iter().position(|address| address.ip == ip)?;
            Some((next_hop(place), state.addresses[place].clone()))
        };
        let found = look().or_else(|| {
            self.rescan();
            look()
        });
        found.ok_or_else(|| not_ours(ip))
    }

    pub fn join(self: &Arc<Self>, group: IpAddr) -> Result<GroupMembership> {
        let mut state = self.lock();
        state.groups.retain(|(_, members)| members.strong_count() > 0);
        if let Some(joined) =
            state.groups.iter().find(|(ip, _)| *ip == group).and_then(|(_, members)| members.upgrade())
        {
            return Ok(joined);
        }
        let place =
            (ADDRESS_PLACES..PLACES).find(|&place| state.stations[place].is_none()).ok_or_else(|| {
                Error::new(
                    libc::ENOMEM,
                    format!("a device joins at most {MAX_MULTICAST_GROUPS} multicast groups"),
                )
            })?;
        let addresses: Vec<_> = [&self.main].into_iter().chain(&state.addresses).collect();
        station::bind_group(group, &addresses)
            .and_then(|bound| self.install(&mut state, place, bound, self.main.index))
            .map_err(|cause| {
                Error::os(format_args!("join the group {group} from {}", self.main.ip), cause)
            })?;
        let joined = Arc::new(Group(self.clone(), place));
        state.groups.push((group, Arc::downgrade(&joined)));
        Ok(joined)
    }

    pub fn report_hop_limits(&self) {
        let mut state = self.lock();
        if !std::mem::replace(&mut state.reports_hop_limits, true) {
            state.stations.iter().flatten().for_each(|station| _ = station.main.report_hop_limits());
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let Self(directory, place) = self;
        let mut state = directory.lock();
        if let Some(station) = state.stations[*place].take() {
            let _ = epoll::delete(&directory.epoll, &station.main);
            directory.version.fetch_add(1, Ordering::Release);
        }
    }
}
