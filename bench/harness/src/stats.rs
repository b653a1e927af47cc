//! Round trips summed up, and figures put into words.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::results::{Rtt, carries};

const PERCENTILES: [f64; 15] =
    [0.0, 1.0, 10.0, 25.0, 50.0, 75.0, 90.0, 95.0, 98.0, 99.0, 99.5, 99.9, 99.95, 99.99, 99.999];
const HOUR_NS: u64 = 3_600_000_000_000;

/// Any number of round trips in fixed memory, each kept to three significant digits.
pub struct RoundTrips {
    histogram: Histogram<u64>,
    min: u64,
    max: u64,
}

/// What is reported of some round trips.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Distribution {
    pub rtt: Rtt,
    pub percentiles: Vec<(f64, f64)>,
}

impl Default for RoundTrips {
    fn default() -> Self {
        let histogram = Histogram::new_with_bounds(1, HOUR_NS, 3).expect("the bounds are valid");
        Self { histogram, min: u64::MAX, max: 0 }
    }
}

impl RoundTrips {
    #[inline]
    pub fn record(&mut self, nanoseconds: u64) {
        self.histogram.saturating_record(nanoseconds);
        self.min = self.min.min(nanoseconds);
        self.max = self.max.max(nanoseconds);
    }

    pub fn count(&self) -> u64 {
        self.histogram.len()
    }

    /// `None` if there are none.
    pub fn distribution(&self) -> Option<Distribution> {
        if self.count() == 0 {
            return None;
        }
        let (min, max) = (self.min as f64, self.max as f64);
        let at = |percentile| (self.histogram.value_at_percentile(percentile) as f64).clamp(min, max);
        let rtt = Rtt {
            min: Some(min),
            p25: Some(at(25.0)),
            p50: at(50.0),
            p75: Some(at(75.0)),
            p99: Some(at(99.0)),
            p999: Some(at(99.9)),
            max: Some(max),
            mean: Some(self.histogram.mean().clamp(min, max)),
            stddev: Some(self.histogram.stdev()),
        };
        let carried = PERCENTILES.into_iter().filter(|&percentile| carries(self.count(), percentile));
        let percentiles = carried.map(|percentile| (percentile, at(percentile))).collect();
        Some(Distribution { rtt: rtt.carried_by(self.count()), percentiles })
    }

    /// A histogram for a terminal.
    pub fn draw(&self) -> String {
        const WIDTH: u64 = 50;
        let bins = self.bins(24);
        let tallest = bins.iter().map(|bin| bin.1).max().unwrap_or(0).max(1);
        let line = |&(edge, count): &(f64, u64)| {
            let bar = "█".repeat((count * WIDTH).div_ceil(tallest) as usize);
            format!("{:>21} {count:>10} {bar}\n", microseconds(edge))
        };
        format!(
            "\n{:>21} {:>10}\n{}",
            "round trip up to, µs",
            "samples",
            bins.iter().map(line).collect::<String>()
        )
    }

    /// The upper edge and the count of `bins` bins, each wider than the last by the same factor.
    fn bins(&self, bins: u32) -> Vec<(f64, u64)> {
        let min = self.min.max(1) as f64;
        let step = (self.max as f64 / min).ln() / f64::from(bins);
        let mut counts: Vec<_> = (1..=bins).map(|bin| (min * (step * f64::from(bin)).exp(), 0)).collect();
        for entry in self.histogram.iter_recorded() {
            let bin = (entry.value_iterated_to() as f64 / min).ln() / step;
            counts[(bin as usize).min(bins as usize - 1)].1 += entry.count_at_value();
        }
        counts
    }
}

/// `None` if there are no values.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let upper = *values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

/// At least three significant digits, and no exponent.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

/// Nanoseconds as a figure in microseconds, or a dash.
pub fn microseconds(nanoseconds: impl Into<Option<f64>>) -> String {
    nanoseconds.into().map_or("-".into(), |ns| figure(ns / 1e3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_those_of_the_samples() {
        let mut trips = RoundTrips::default();
        assert!(trips.distribution().is_none());
        (1..=1000).rev().for_each(|ns| trips.record(ns));
        let Distribution { rtt, percentiles } = trips.distribution().unwrap();
        assert_eq!((rtt.min, rtt.p50, rtt.p99, rtt.max), (Some(1.0), 500.0, Some(990.0), Some(1000.0)));
        assert!((rtt.mean.unwrap() - 500.5).abs() < 0.01 && (rtt.stddev.unwrap() - 288.67).abs() < 0.01);
        assert_eq!(percentiles.last().unwrap().0, 99.9);
        assert_eq!(trips.bins(12).iter().map(|bin| bin.1).sum::<u64>(), 1000);
    }

    #[test]
    fn a_percentile_needs_a_sample_beyond_it() {
        for (samples, highest) in [(3, 50.0), (95, 98.0), (100, 99.0), (999, 99.5), (1000, 99.9)] {
            let mut trips = RoundTrips::default();
            (1..=samples).for_each(|ns| trips.record(ns));
            let Distribution { rtt, percentiles } = trips.distribution().unwrap();
            assert_eq!(percentiles.last().unwrap().0, highest);
            assert_eq!(
                [rtt.p75, rtt.p99, rtt.p999].map(|p| p.is_some()),
                [75.0, 99.0, 99.9].map(|p| p <= highest)
            );
        }
    }

    #[test]
    fn one_sample_is_the_median() {
        let mut trips = RoundTrips::default();
        trips.record(1_234_567);
        let rtt = trips.distribution().unwrap().rtt;
        assert_eq!([rtt.min, Some(rtt.p50), rtt.mean, rtt.max], [Some(1_234_567.0); 4]);
        assert_eq!(trips.bins(4).iter().map(|bin| bin.1).sum::<u64>(), 1);
    }

    #[test]
    fn medians_and_figures() {
        assert_eq!([median([]), median([3.0, 1.0, 2.0]), median([4.0, 1.0])], [None, Some(2.0), Some(2.5)]);
        assert_eq!([0.0, 0.012345, 4.5678, 1234.5].map(figure), ["0", "0.0123", "4.57", "1234"]);
    }
}
