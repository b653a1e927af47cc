//! What this process holds.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::verbs;

/// Each measure, and how far it may rise after the warm-up. Rings and tables become resident as they are first used.
const SLACK: [(&str, u64); 4] =
    [("heap KiB", 256), ("resident KiB", 16 << 10), ("mappings", 8), ("descriptors", 0)];
/// The connection manager remembers up to 4096 closed connections for 70 s, in under 1 KiB each.
pub const REMEMBERED: u64 = 4096;
pub const FORGETTING_TIME: Duration = Duration::from_secs(75);

#[derive(Clone, Copy, Default)]
pub struct Usage([u64; SLACK.len()]);

impl Usage {
    pub fn now() -> Result<Self> {
        let heap = verbs::heap_in_use() >> 10;
        let status = fs::read_to_string("/proc/self/status")?;
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
        let mappings = fs::read_to_string("/proc/self/maps")?.lines().count();
        let descriptors = fs::read_dir("/proc/self/fd")?.count();
        Ok(Self([heap, resident.context("no VmRSS")?.parse()?, mappings as u64, descriptors as u64]))
    }

    pub fn at_rest() -> Result<Self> {
        std::thread::sleep(FORGETTING_TIME);
        Self::now()
    }

    pub fn max(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].max(other.0[index])))
    }

    /// Fails if it has grown beyond `baseline`, and otherwise describes both.
    pub fn check_against(self, baseline: Self, excused_kib: u64) -> Result<String> {
        let mut text = Vec::new();
        for (((name, slack), before), after) in SLACK.into_iter().zip(baseline.0).zip(self.0) {
            let excused = if name.ends_with("KiB") { excused_kib } else { 0 };
            ensure!(after <= before + slack + excused, "a leak: {name} rose from {before} to {after}");
            text.push(format!("{name} {before} -> {after}"));
        }
        Ok(text.join(", "))
    }
}
