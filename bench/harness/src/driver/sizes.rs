//! The size of a measurement's messages: one, or a mix.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The sizes in a mix, before they repeat. A power of two, so that the 32 bits that number a datagram find its size.
pub const MIX_LENGTH: usize = 4096;

/// `1500`, or `64-8K` for sizes that are log-uniform between the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub smallest: u32,
    pub largest: u32,
}

impl From<u32> for Sizes {
    fn from(size: u32) -> Self {
        Self { smallest: size, largest: size }
    }
}

impl FromStr for Sizes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((smallest, largest)) = text.split_once('-') else { return parse_size(text).map(Self::from) };
        let (smallest, largest) = (parse_size(smallest)?, parse_size(largest)?);
        match (1..=largest).contains(&smallest) {
            true => Ok(Self { smallest, largest }),
            false => Err("mixed sizes start at 1 or more, and the smaller comes first, as in 64-8K".into()),
        }
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.range() {
            Some([smallest, largest]) => f.pad(&format!("{smallest}-{largest}")),
            None => self.largest.fmt(f),
        }
    }
}

impl Sizes {
    /// The two ends, if they differ.
    pub fn range(self) -> Option<[u64; 2]> {
        (self.smallest != self.largest).then_some([self.smallest.into(), self.largest.into()])
    }

    /// The size of each message in turn.
    ///
    /// Steps of the golden ratio spread any run of messages evenly over the range, so that a short measurement
    /// has the same mix as a long one.
    pub fn cycle(self) -> Vec<u32> {
        const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
        if self.range().is_none() {
            return vec![self.largest];
        }
        let (smallest, ratio) =
            (f64::from(self.smallest), f64::from(self.largest) / f64::from(self.smallest));
        let size = |index| (smallest * ratio.powf((index as f64 * GOLDEN_RATIO).fract())).round() as u32;
        (0..MIX_LENGTH).map(size).collect()
    }

    pub fn mean(self) -> u64 {
        let cycle = self.cycle();
        (cycle.iter().copied().map(f64::from).sum::<f64>() / cycle.len() as f64).round() as u64
    }

    /// `None` for one size.
    pub fn mix(self) -> Option<Mix> {
        self.range().map(|_| Mix { smallest: self.smallest, cycle: self.cycle() })
    }
}

/// Mixed sizes in a plan. The client sends each one, since two hosts may round a power differently.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mix {
    pub smallest: u32,
    pub cycle: Vec<u32>,
}

/// Bytes, where K, M and G are powers of 1024 as in perftest.
pub fn parse_size(text: &str) -> Result<u32, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim());
    let bytes = bytes.map_err(|_| "write a number of bytes, such as 1500, 64K or 1MiB")?;
    bytes.try_into().map_err(|_| "the limit is 1 GiB".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_octave_gets_an_equal_share_even_of_a_short_run() {
        let sizes: Sizes = "64-8K".parse().unwrap();
        let cycle = sizes.cycle();
        for run in [&cycle[..], &cycle[1000..1070]] {
            for octave in 6..13 {
                let share = run.iter().filter(|size| size.ilog2() == octave).count();
                assert!(share.abs_diff(run.len() / 7) <= 2 + run.len() / 1000, "{share} of {}", run.len());
            }
        }
        // The mean of a log-uniform distribution is (b - a) / ln(b / a).
        assert!(sizes.mean().abs_diff(1675) <= 2);
    }
}
