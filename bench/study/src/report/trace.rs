//! Single round trips over time, which show the stalls and the drift that percentiles hide.

use adverb_harness::stats::median;
use adverb_page::units::count;
use plotters::style::RGBColor;
use serde::Deserialize;

use super::chart::{Curve, Curves, Figure, Look, Plot, Scale};

/// About one for each pixel.
const SLICES: usize = 300;
const MEDIAN: RGBColor = RGBColor(0x1f, 0x62, 0xd0);
const SLOWEST: RGBColor = RGBColor(0xe8, 0x71, 0x0a);

#[derive(Clone)]
pub struct Trace {
    /// What the round trips were of.
    what: String,
    samples: u64,
    /// For each slice of time that has samples: nanoseconds from the first start, the median and the slowest.
    slices: Vec<[f64; 3]>,
}

/// The two stamps of an xskrtt probe that make its whole round trip.
#[derive(Deserialize)]
pub struct Probe {
    tx_user: Option<u64>,
    rx_user: Option<u64>,
}

impl Trace {
    /// From each round trip's start and length, in nanoseconds. `None` if there are fewer than two.
    pub fn new(what: String, mut samples: Vec<(u64, u64)>) -> Option<Self> {
        samples.sort_unstable();
        let [(first, _), .., (last, _)] = samples[..] else { return None };
        let width = if samples.len() <= SLICES { 1 } else { (last - first) / SLICES as u64 + 1 };
        let slices = samples.chunk_by(|a, b| (a.0 - first) / width == (b.0 - first) / width).map(|slice| {
            let lengths = || slice.iter().map(|sample| sample.1 as f64);
            [(slice[0].0 - first) as f64, median(lengths()).unwrap_or(0.0), lengths().fold(0.0, f64::max)]
        });
        Some(Self { what, samples: samples.len() as u64, slices: slices.collect() })
    }

    pub fn of_probes(probes: &[Probe]) -> Option<Self> {
        let sample = |probe: &Probe| Some((probe.tx_user?, probe.rx_user?.checked_sub(probe.tx_user?)?));
        Self::new("xskrtt's SW_RTT".into(), probes.iter().filter_map(sample).collect())
    }

    pub fn figure(&self, name: String, prefix: &str) -> Figure {
        let is_long = self.slices.last().is_some_and(|last| last[0] >= 2e9);
        let (unit, unit_ns) = if is_long { ("seconds", 1e9) } else { ("milliseconds", 1e6) };
        let curve = |label: &str, colour, column: usize| Curve {
            label: label.into(),
            look: Look { colour, is_pale: false },
            points: self.slices.iter().map(|slice| (slice[0] / unit_ns, slice[column] / 1e3)).collect(),
        };
        let curves = match self.slices.len() as u64 == self.samples {
            true => vec![curve("each round trip", MEDIAN, 1)],
            false => {
                vec![curve("median of the moment", MEDIAN, 1), curve("slowest of the moment", SLOWEST, 2)]
            }
        };
        Figure {
            name,
            title: format!("{prefix}{} over time", self.what),
            subtitle: format!("µs, against {unit} from the start; {} round trips.", count(self.samples)),
            plot: Plot::Curves(Curves { x: Scale::Linear, y: Scale::Logarithmic, curves }),
        }
    }
}
