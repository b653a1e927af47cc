//! An axis that takes any number: a stored result may hold zero, or nonsense.

use std::ops::Range;

use adverb_page::units::size;
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;

/// Values outside are drawn at the axis's end.
const SHOWN: (f64, f64) = (1e-3, 1e15);

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// From zero.
    Linear,
    Logarithmic,
    /// Bytes, marked at powers of two.
    Sizes,
    /// Percentiles, as `100 / (100 - percentile)`, so that each further nine takes the same room.
    Nines,
}

#[derive(Clone, Copy)]
pub struct Axis {
    scale: Scale,
    low: f64,
    high: f64,
}

impl Axis {
    /// An axis that holds `values`.
    pub fn new(scale: Scale, values: impl IntoIterator<Item = f64>) -> Self {
        let positive =
            values.into_iter().filter(|&value| value > 0.0).map(|value| value.clamp(SHOWN.0, SHOWN.1));
        let range = positive.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let (least, most) = range.unwrap_or((1.0, 1.0));
        let (low, high) = match scale {
            Scale::Linear => (0.0, most * 1.04),
            Scale::Logarithmic => (least / 1.3, most * 1.3),
            Scale::Sizes => (least / 1.2, most * 1.2),
            Scale::Nines => (2.0, most.max(100.0) * 1.2),
        };
        Self { scale, low, high }
    }

    fn stretch(&self, value: f64) -> f64 {
        let value = value.max(self.low).min(self.high);
        if self.scale == Scale::Linear { value } else { value.ln() }
    }

    /// The `steps` times each power of `base` that lie on the axis.
    fn marks(&self, base: f64, steps: &[f64]) -> Vec<f64> {
        let all = (-10..51).flat_map(|power| steps.iter().map(move |step| step * base.powi(power)));
        all.filter(|mark| (self.low..=self.high).contains(mark)).collect()
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, pixels: (i32, i32)) -> i32 {
        RangedCoordf64::from(self.stretch(self.low)..self.stretch(self.high))
            .map(&self.stretch(*value), pixels)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let most = hint.max_num_points();
        let choices = match self.scale {
            Scale::Linear => return RangedCoordf64::from(self.range()).key_points(hint),
            Scale::Logarithmic => vec![
                self.marks(10.0, &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0]),
                self.marks(10.0, &[1.0, 2.0, 5.0]),
                self.marks(10.0, &[1.0, 3.0]),
                self.marks(10.0, &[1.0]),
                self.marks(1000.0, &[1.0]),
            ],
            Scale::Sizes => [2.0, 4.0, 32.0, 1024.0].map(|base| self.marks(base, &[1.0])).into(),
            Scale::Nines => vec![[vec![2.0], self.marks(10.0, &[1.0])].concat(), self.marks(100.0, &[1.0])],
        };
        choices.into_iter().find(|marks| marks.len() <= most).unwrap_or_default()
    }

    fn range(&self) -> Range<f64> {
        self.low..self.high
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, &mark: &f64) -> String {
        let plain = |value: f64| format!("{value:.6}").trim_end_matches('0').trim_end_matches('.').to_owned();
        match self.scale {
            Scale::Linear | Scale::Logarithmic => plain(mark),
            Scale::Sizes => size(mark as u64),
            Scale::Nines => format!("p{}", plain(100.0 - 100.0 / mark)),
        }
    }
}
