//! What a run of probes found: the head of `adverb xskrtt --json`, which comparisons and reports keep.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The stamps that a figure rests on, from worst to best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// A stamp is missing, or the stamps give no positive value.
    #[default]
    Unavailable,
    /// Wherever the figure calls for a NIC's stamp, or throughout, a host's clock was read.
    Software,
    /// Every NIC stamp that the figure calls for came from a NIC.
    Hardware,
}

impl fmt::Display for Basis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unavailable => "unavailable",
            Self::Software => "software",
            Self::Hardware => "hardware",
        })
    }
}

/// Nanoseconds, over the probes that gave the figure. `None` where they are too few.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Percentiles {
    pub min: u64,
    pub p50: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p90: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p99: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p999: Option<u64>,
    pub max: u64,
}

/// One part of the round trip.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Figure {
    /// Such as `FABRIC_RTT`.
    pub name: String,
    pub basis: Basis,
    /// Probes that gave it.
    pub samples: u64,
    /// `None` if it is unavailable.
    pub ns: Option<Percentiles>,
}

/// What became of the probes, and what else arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// Probes sent.
    pub sent: u64,
    /// Probes with all three replies in time.
    pub complete: u64,
    /// Probes with one or two replies in time.
    pub partial: u64,
    /// Probes with no reply in time.
    pub lost: u64,
    /// Replies after their probe's timeout.
    pub late: u64,
    /// Replies that had arrived before.
    pub duplicate: u64,
    /// Packets to our port that answer no probe of this run.
    pub foreign: u64,
}

/// A run without its single probes. It deserializes from the whole `--json` document.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub interface: String,
    /// The client's XDP mode: `zero-copy`, `native` or `generic`.
    pub mode: String,
    /// The server's address and port.
    pub peer: String,
    /// Bytes of UDP payload in a request.
    pub size: usize,
    pub counts: Counts,
    /// Always all ten, from `SW_RTT` to `HW_TIME`.
    pub figures: Vec<Figure>,
}

impl Summary {
    /// The median in nanoseconds of the figure with this name, and what it rests on. `None` if it is unavailable.
    pub fn median(&self, name: &str) -> Option<(u64, Basis)> {
        let figure = self.figures.iter().find(|figure| figure.name == name)?;
        Some((figure.ns?.p50, figure.basis))
    }
}
