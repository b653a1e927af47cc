//! Changes to an interface's settings, each undone when the socket closes.

#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;

use libc::hwtstamp_config;

use super::interface::Interface;
use super::ioctl::{Driver, Ethtool};
use super::steering;
use crate::error::{Error, Result};

// From linux/ethtool.h.
const GET_RING_SIZES: u32 = 0x10;
const GET_FLAGS: u32 = 0x25;
const SET_FLAGS: u32 = 0x26;
const STRIP_VLAN_TAGS: u32 = 1 << 8;
const GET_FEATURES: u32 = 0x3a;
const SET_FEATURES: u32 = 0x3b;
const GET_CHANNELS: u32 = 0x3c;
/// More words of feature bits than any kernel has.
const FEATURE_WORDS: usize = 8;

/// What the kernel's Documentation/networking/napi.rst asks for beside preferred busy polling.
const IRQ_DEFERRAL: [(&str, &str); 2] = [("napi_defer_hard_irqs", "2"), ("gro_flush_timeout", "2000000")];

enum Undo {
    Timestamping(hwtstamp_config),
    Rule {
        destination: SocketAddr,
        location: u32,
    },
    File {
        file: File,
        text: String,
    },
    /// An ethtool command.
    Features(Vec<u32>),
}

pub struct Settings {
    driver: Driver,
    undo: Vec<Undo>,
}

impl Settings {
    pub fn of(interface: &Interface) -> Result<Self> {
        let driver = Driver::new(interface.index).map_err(|e| Error::os("create a socket", e))?;
        Ok(Self { driver, undo: Vec::new() })
    }

    /// The receive and send queues in use, if the driver says.
    pub fn queues(&self) -> Option<(u32, u32)> {
        let mut channels = [GET_CHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
        self.driver.ethtool(&mut channels).ok()?;
        let [.., receive_only, send_only, _, combined] = channels;
        Some((receive_only + combined, send_only + combined))
            .filter(|&(receive, send)| receive > 0 && send > 0)
    }

    /// The frames that one of the NIC's own receive rings holds, if the driver says.
    pub fn receive_ring(&self) -> Option<u32> {
        let mut sizes = [GET_RING_SIZES, 0, 0, 0, 0, 0, 0, 0, 0];
        self.driver.ethtool(&mut sizes).ok().map(|()| sizes[5])
    }

    /// Has the NIC leave VLAN tags in the frames, and says whether it does. Call it within `watching_offloads`.
    pub fn keep_vlan_tags(&self) -> bool {
        let flags = || {
            let mut command = [GET_FLAGS, 0];
            self.driver.ethtool(&mut command).map_or(0, |()| command[1])
        };
        if flags() & STRIP_VLAN_TAGS != 0 {
            let _ = self.driver.ethtool(&mut [SET_FLAGS, flags() & !STRIP_VLAN_TAGS]);
        }
        flags() & STRIP_VLAN_TAGS == 0
    }

    /// Has the NIC stamp every received frame, and sent ones on request.
    pub fn enable_timestamping(&mut self) -> io::Result<()> {
        let blank = hwtstamp_config { flags: 0, tx_type: 0, rx_filter: 0 };
        let before = self.driver.timestamping(libc::SIOCGHWTSTAMP, blank)?;
        // A PTP daemon's one-step modes stamp on request too, and must stay.
        let tx_type = before.tx_type.max(libc::HWTSTAMP_TX_ON as i32);
        let rx_filter = libc::HWTSTAMP_FILTER_ALL as i32;
        if (before.tx_type, before.rx_filter) != (tx_type, rx_filter) {
            self.driver
                .timestamping(libc::SIOCSHWTSTAMP, hwtstamp_config { tx_type, rx_filter, ..before })?;
            self.undo.push(Undo::Timestamping(before));
        }
        Ok(())
    }

    pub fn steer(&mut self, interface: &Interface, destination: SocketAddr, queue: u32) -> Result<()> {
        let name = &interface.name;
        let location = steering::add_rule(&self.driver, destination, queue).map_err(|e| {
            Error::os(format_args!("steer datagrams for {destination} to queue {queue} of {name}"), e).cure(format_args!(
                "see `ethtool -n {name}` and `ethtool -K {name} ntuple on`, or do without steering, which receives on every queue"
            ))
        })?;
        self.undo.extend(location.map(|location| Undo::Rule { destination, location }));
        Ok(())
    }

    pub fn defer_irqs(&mut self, interface: &Interface) -> Result<()> {
        let folder = format!("/sys/class/net/{}", interface.name);
        let says = |file, value: String| {
            fs::read_to_string(format!("{folder}/{file}")).is_ok_and(|text| text.trim() == value)
        };
        let mac = interface.mac.map(|byte| format!("{byte:02x}")).join(":");
        if !(says("ifindex", interface.index.to_string()) && says("address", mac)) {
            let message = format!(
                "cannot defer the interrupts of {}: /sys shows another network namespace; enter this one with `ip netns exec`",
                interface.name
            );
            return Err(Error::new(libc::ENOENT, message));
        }
        for (name, value) in IRQ_DEFERRAL {
            let change = || -> io::Result<Undo> {
                let mut file = File::options().read(true).write(true).open(format!("{folder}/{name}"))?;
                let mut text = String::new();
                file.read_to_string(&mut text)?;
                file.write_all_at(value.as_bytes(), 0)?;
                Ok(Undo::File { file, text })
            };
            self.undo.push(change().map_err(|e| Error::os(format_args!("set {folder}/{name}"), e))?);
        }
        Ok(())
    }

    /// Runs `work`, and remembers the offloads that it changed. Attaching a generic XDP program switches LRO and
    /// hardware GRO off, and detaching it does not switch them on again.
    pub fn watching_offloads<T>(&mut self, work: impl FnOnce(&Self) -> T) -> T {
        let before = self.wanted_offloads();
        let outcome = work(self);
        let after = self.wanted_offloads();
        if before != after {
            let blocks = before.iter().zip(&after).flat_map(|(before, after)| [before ^ after, *before]);
            let words = before.len().min(after.len()) as u32;
            self.undo.push(Undo::Features([SET_FEATURES, words].into_iter().chain(blocks).collect()));
        }
        outcome
    }

    fn wanted_offloads(&self) -> Vec<u32> {
        let mut command = [0; 2 + 4 * FEATURE_WORDS];
        command[..2].copy_from_slice(&[GET_FEATURES, FEATURE_WORDS as u32]);
        let words = self.driver.ethtool(&mut command).map_or(0, |()| command[1] as usize);
        command[2..]
            .as_chunks()
            .0
            .iter()
            .take(words)
            .map(|&[_available, wanted, _active, _fixed]| wanted)
            .collect()
    }
}

impl Drop for Settings {
    fn drop(&mut self) {
        for undo in self.undo.drain(..).rev() {
            // These fail if the interface is gone, and then there is nothing to restore.
            let _ = match undo {
                Undo::Timestamping(config) => self.driver.timestamping(libc::SIOCSHWTSTAMP, config).map(drop),
                Undo::Rule { destination, location } => {
                    steering::remove_rule(&self.driver, destination, location)
                }
                Undo::File { file, text } => file.write_all_at(text.as_bytes(), 0),
                Undo::Features(mut command) => self.driver.ethtool(&mut command),
            };
        }
    }
}
