//! One look at every device, which is also what `adverb top --json` prints. Fields are only ever added.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};
use std::{fs, thread};

use adverb::status::{self, Found};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// How long a progress thread may take to answer, on a machine with no core to spare.
const PATIENCE: Duration = Duration::from_secs(2);

pub type Counters = BTreeMap<String, u64>;

#[derive(Serialize)]
pub struct Sample {
    schema: u32,
    pub processes: Vec<Process>,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub command: String,
    pub devices: Vec<Device>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    #[serde(skip)]
    id: u64,
    /// On the process's own clock.
    #[serde(skip_serializing)]
    time_ns: u64,
    pub name: String,
    /// Why there is no report.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub silent: Option<String>,
    /// The options that make faults on purpose.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub faults: Option<String>,
    pub counters: Counters,
    pub rates: Option<Rates>,
    pub qps: Vec<QueuePair>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct QueuePair {
    pub qpn: u32,
    #[serde(rename = "type")]
    pub qp_type: String,
    pub state: String,
    pub peer: Option<String>,
    pub peer_qpn: Option<u32>,
    pub wire: Option<String>,
    pub link: Option<String>,
    pub sends_outstanding: u32,
    pub receives_posted: u32,
    pub round_trip_ns: Option<u64>,
    pub last_error: Option<String>,
    /// What it needs in order to go on, if it has not moved since the sample before.
    pub waiting_for: Option<String>,
    /// That is more than a message from its peer.
    pub stuck: bool,
    /// Changes whenever a request is posted or gets further.
    #[serde(skip_serializing)]
    progress: u64,
    pub counters: Counters,
    pub rates: Option<Rates>,
}

/// For each second since the sample before.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Rates {
    pub bytes_sent: f64,
    pub bytes_received: f64,
    pub packets_sent: f64,
    pub packets_received: f64,
}

impl Rates {
    /// `None` if a counter has started again.
    fn between(earlier: &Counters, later: &Counters, seconds: f64) -> Option<Self> {
        let rate = |name| Some((later.get(name)?.checked_sub(*earlier.get(name)?)? as f64 / seconds).round());
        Some(Self {
            bytes_sent: rate("bytes_sent")?,
            bytes_received: rate("bytes_received")?,
            packets_sent: rate("packets_sent")?,
            packets_received: rate("packets_received")?,
        })
    }
}

impl Sample {
    /// Of the processes in `pids`, or of all if that is empty.
    pub fn take(pids: &[u32]) -> Result<Self> {
        let mut found = status::find().context("cannot list the processes in /proc")?;
        found.retain_mut(|device| (pids.is_empty() || pids.contains(&device.pid)) && device.ask().is_ok());
        let deadline = Instant::now() + PATIENCE;
        let mut processes: Vec<Process> = Vec::new();
        for found in &found {
            let Some(device) = await_answer(found, deadline) else { continue };
            let device = Device { id: found.id, name: found.name.clone(), ..device };
            match processes.last_mut().filter(|process| process.pid == found.pid) {
                Some(process) => process.devices.push(device),
                None => processes.push(Process {
                    pid: found.pid,
                    command: command(found.pid),
                    devices: vec![device],
                }),
            }
        }
        Ok(Self { schema: 1, processes })
    }

    /// Works out the rates, and keeps only the waits that have lasted.
    pub fn compare_with(&mut self, earlier: &Self) {
        let earlier: HashMap<_, _> = earlier
            .processes
            .iter()
            .flat_map(|process| &process.devices)
            .map(|device| (device.id, device))
            .collect();
        for device in self.processes.iter_mut().flat_map(|process| &mut process.devices) {
            let before = earlier.get(&device.id).filter(|before| before.time_ns < device.time_ns);
            let seconds = before.map_or(0.0, |before| (device.time_ns - before.time_ns) as f64 / 1e9);
            device.rates =
                before.and_then(|before| Rates::between(&before.counters, &device.counters, seconds));
            let pairs: HashMap<_, _> =
                before.iter().flat_map(|before| &before.qps).map(|qp| (qp.qpn, qp)).collect();
            for qp in &mut device.qps {
                let before = pairs.get(&qp.qpn);
                qp.rates = before.and_then(|before| Rates::between(&before.counters, &qp.counters, seconds));
                let has_lasted = before.is_some_and(|before| before.progress == qp.progress);
                qp.stuck &= has_lasted;
                qp.waiting_for.take_if(|_| !has_lasted);
            }
        }
    }
}

/// `None` if the device has closed.
fn await_answer(found: &Found, deadline: Instant) -> Option<Device> {
    let silent = |reason: &str| Some(Device { silent: Some(reason.into()), ..Device::default() });
    if !found.can_answer() {
        return silent("it has progress=off, and so no thread that could answer");
    }
    loop {
        if let Some(report) = found.answer().ok()? {
            return serde_json::from_slice(&report)
                .ok()
                .or_else(|| silent("its report is of an unknown form"));
        }
        if is_stopped(found.pid) {
            return silent(
                "the process is stopped, by a signal or a debugger, so its peers get no answers either",
            );
        }
        if Instant::now() > deadline {
            return silent("it does not answer: the process may be frozen, swapped out or short of CPU");
        }
        thread::sleep(Duration::from_millis(2));
    }
}

fn is_stopped(pid: u32) -> bool {
    // The state follows the name, which is in brackets and may hold anything.
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    matches!(stat.rsplit(|&byte| byte == b')').next(), Some([b' ', b'T' | b't', ..]))
}

fn command(pid: u32) -> String {
    let arguments = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&arguments).trim_end_matches('\0').replace('\0', " ")
}
