//! Facts about this machine that results record, and the core and CPU time of this process.

use std::ffi::CStr;
use std::fs::read_to_string;
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::SystemTime;

use adverb::clock;
use anyhow::{Context as _, Result};
use rustix::net::netdevice::index_to_name;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::results::{Clock, Context, Host, Nic, Side};

/// The cores that this thread may run on.
pub fn allowed_cpus() -> Result<Vec<u32>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).map(|cpu| cpu as u32).collect())
}

/// The client's core and the server's: those `named`, and otherwise the second and the first that are allowed.
pub fn two_cpus(named: &[u32]) -> Result<[u32; 2]> {
    let allowed = allowed_cpus()?;
    let client = named.first().or(allowed.get(1)).or(allowed.first()).copied().unwrap_or(0);
    let server = named.get(1).or(allowed.iter().find(|&&cpu| cpu != client)).copied().unwrap_or(client);
    Ok([client, server])
}

/// Confines this thread to one core, with the threads and processes that it starts later.
pub fn pin(cpu: u32) -> Result<()> {
    let mut set = CpuSet::new();
    if (cpu as usize) < CpuSet::MAX_CPU {
        set.set(cpu as usize);
    }
    let allowed = allowed_cpus()?;
    sched_setaffinity(None, &set)
        .ok()
        .with_context(|| format!("cannot run on CPU {cpu}: this process may use {allowed:?}"))
}

/// This machine, and the interface that has the address `local`.
pub fn describe(local: IpAddr, pinned_cpu: Option<u32>) -> Host {
    let system = rustix::system::uname();
    let cpus = read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model =
        cpus.lines().find(|line| line.starts_with("model name")).and_then(|line| line.split_once(':'));
    Host {
        hostname: system.nodename().to_string_lossy().into(),
        kernel: system.release().to_string_lossy().into(),
        cpu: model.map_or(system.machine().to_string_lossy().into(), |(_, name)| name.trim().into()),
        cores: cpus.lines().filter(|line| line.starts_with("processor")).count() as u32,
        pinned_cpu,
        other_load_cores: None,
        page_size: rustix::param::page_size() as u64,
        nic: interface_of(local).and_then(|interface| nic(&interface.name)),
        devices: Vec::new(),
    }
}

/// The same for two processes only if one kernel runs both, or empty.
pub fn boot_id() -> String {
    read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// The context of a run of `command` that starts now.
pub fn context(command: &str, client: Host, server: Host) -> Context {
    Context {
        version: env!("CARGO_PKG_VERSION").into(),
        command: command.into(),
        started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        client,
        server,
        ..Context::default()
    }
}

pub fn interface_of(ip: IpAddr) -> Option<if_addrs::Interface> {
    let owns = |entry: &if_addrs::Interface| entry.ip() == ip || ip.is_loopback() && entry.is_loopback();
    let found = if_addrs::get_if_addrs().ok()?.into_iter().find(owns)?;
    // The name that it comes with is the address's label.
    let name = index_to_name(UdpSocket::bind("0.0.0.0:0").ok()?, found.index?).ok()?;
    Some(if_addrs::Interface { name, ..found })
}

/// Asks through a socket, because /sys may show another network namespace.
fn nic(name: &str) -> Option<Nic> {
    // From linux/ethtool.h: the commands, and offsets in 32-bit words into their structs.
    const GET_SETTINGS: u32 = 1;
    const GET_DRIVER: u32 = 3;
    const DRIVER_NAME: usize = 1;
    const BUS_NAME: usize = 25;
    const SPEED_LOW: usize = 3;
    const SPEED_HIGH: usize = 7;

    let socket = UdpSocket::bind("0.0.0.0:0").ok()?;
    let ask = |code, ifr_ifru| {
        let mut request = libc::ifreq { ifr_name: [0; _], ifr_ifru };
        for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *to = from as libc::c_char;
        }
        // SAFETY: the request is whole, and any buffer that it points to is larger than the kernel's struct.
        (unsafe { libc::ioctl(socket.as_raw_fd(), code as _, &raw mut request) } == 0).then_some(request)
    };
    let ethtool = |command: u32| {
        let mut words = [[0u8; 4]; 64];
        words[0] = command.to_ne_bytes();
        ask(libc::SIOCETHTOOL, libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() })
            .map(|_| words)
    };
    let answer = ask(libc::SIOCGIFMTU, libc::__c_anonymous_ifr_ifru { ifru_mtu: 0 })?;
    let driver = ethtool(GET_DRIVER);
    let text = |at: usize| {
        Some(
            CStr::from_bytes_until_nul(driver.as_ref()?[at..].as_flattened())
                .ok()?
                .to_string_lossy()
                .into_owned(),
        )
    };
    // Virtual interfaces claim a speed too, but sit on no bus.
    let physical = text(BUS_NAME).is_some_and(|bus| bus.contains(':'));
    let megabits = ethtool(GET_SETTINGS).map(|words| {
        let half = |at: usize| u32::from(u16::from_ne_bytes([words[at][0], words[at][1]]));
        half(SPEED_HIGH) << 16 | half(SPEED_LOW)
    });
    Some(Nic {
        name: name.into(),
        driver: text(DRIVER_NAME).unwrap_or_default(),
        // SAFETY: SIOCGIFMTU wrote this member.
        mtu: unsafe { answer.ifr_ifru.ifru_mtu } as u32,
        gbit_per_s: megabits
            .filter(|&rate| physical && (1..u32::MAX).contains(&rate))
            .map(|rate| f64::from(rate) / 1e3),
    })
}

/// The clock behind every sample, with the cost of reading it.
pub fn clock() -> Clock {
    const READS: u32 = 1000;
    let batch = |_| {
        let start = clock::now();
        (0..READS).map(|_| clock::now()).max().unwrap_or(start) - start
    };
    let source = read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    Clock {
        name: "CLOCK_MONOTONIC".into(),
        source: source.unwrap_or_default().trim().into(),
        read_ns: (0..5).map(batch).min().unwrap_or(0) as f64 / f64::from(READS),
    }
}

/// Measures how many cores this process keeps busy.
pub struct CpuMeter {
    wall_ns: u64,
    cpu_ns: u64,
}

/// Cores kept busy, on average.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CpuUse(pub f64);

impl CpuMeter {
    pub fn start() -> Self {
        let cpu = clock_gettime(ClockId::ProcessCPUTime);
        Self { wall_ns: clock::now(), cpu_ns: cpu.tv_sec as u64 * 1_000_000_000 + cpu.tv_nsec as u64 }
    }

    pub fn read(&self) -> CpuUse {
        let now = Self::start();
        CpuUse((now.cpu_ns - self.cpu_ns) as f64 / (now.wall_ns - self.wall_ns).max(1) as f64)
    }
}

impl CpuUse {
    /// What it comes to for messages of `size` bytes at this rate.
    pub fn cost(self, messages_per_s: f64, size: u64) -> Side {
        let per_message = if messages_per_s > 0.0 { self.0 * 1e9 / messages_per_s } else { 0.0 };
        Side {
            cpu_percent: self.0 * 100.0,
            cpu_ns_per_message: per_message,
            cpu_s_per_gigabyte: if size > 0 { per_message / size as f64 } else { 0.0 },
            ..Side::default()
        }
    }
}
