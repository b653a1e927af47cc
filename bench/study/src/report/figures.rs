//! Which charts a report has, and what is in each.

use std::collections::BTreeMap;

use adverb_harness::results::{Document, Measurement};
use adverb_page::join;
use adverb_page::units::number;

use super::chart::{Curve, Curves, Figure, Mark, Plot, Row, Rows, Scale};
use super::series::{Facet, facets};

/// More sizes than this are a sweep, of which bars show only the ends.
const MAX_GROUPS: usize = 6;
const NS_PER_US: f64 = 1000.0;

/// The charts of some runs.
pub struct Figures {
    /// Latency and bandwidth at a glance.
    pub headline: Vec<Figure>,
    pub latency: Vec<Figure>,
    pub bandwidth: Vec<Figure>,
    pub cpu: Vec<Figure>,
}

/// Which of the sizes outside the sweeps get bars.
#[derive(Clone, Copy)]
enum Sizes {
    All,
    /// The smallest, the largest, and each mix.
    Ends,
    Smallest,
}

impl Figures {
    /// Every facet gets its bars, and the first gets the other charts too.
    pub fn of(runs: &[Document]) -> Self {
        let latency = facets(runs, |result| result.rtt_ns.is_some());
        let bandwidth = facets(runs, |result| result.gbit_per_s.is_some());
        let of_first = |facets: &[Facet<'_>], charts: &[fn(&Facet<'_>) -> Option<Figure>]| -> Vec<_> {
            charts.iter().filter_map(|chart| chart(facets.first()?)).collect()
        };
        let mut figures = Self {
            headline: of_first(&latency, &[|facet| latency_bars(&facet.without_variants(), Sizes::Smallest)]),
            latency: latency.iter().filter_map(|facet| latency_bars(facet, Sizes::All)).collect(),
            bandwidth: bandwidth.iter().filter_map(|facet| bandwidth_bars(facet, Sizes::All)).collect(),
            cpu: of_first(&bandwidth, &[cpu_per_gigabyte]),
        };
        figures
            .headline
            .extend(of_first(&bandwidth, &[|facet| bandwidth_bars(&facet.without_variants(), Sizes::Ends)]));
        figures.latency.extend(of_first(&latency, &[latency_boxes, latency_tail, latency_sweep]));
        figures.bandwidth.extend(of_first(&bandwidth, &[bandwidth_sweep, message_rate]));
        figures.cpu.extend(of_first(&latency, &[cpu_per_round_trip]));
        figures.cpu.extend(of_first(&bandwidth, &[cpu_per_message]));
        figures
    }
}

fn latency_bars(facet: &Facet<'_>, sizes: Sizes) -> Option<Figure> {
    let plot = facet.rows(Scale::Linear, sizes, |result| {
        let value = result.rtt_ns?.p50 / NS_PER_US;
        Some((Mark::Bar { value, range: spread(result, NS_PER_US) }, number(value)))
    });
    facet.figure("latency", "Round trip", "µs, median; lower is better. Error bars span the repeats.", plot)
}

fn latency_boxes(facet: &Facet<'_>) -> Option<Figure> {
    let plot = facet.rows(Scale::Logarithmic, Sizes::Smallest, |result| {
        let rtt = result.rtt_ns?;
        let (name, end) = rtt.p99.map(|p99| ("p99", p99)).or(rtt.max.map(|max| ("max", max)))?;
        let [min, p25, median, p75, end] =
            [rtt.min?, rtt.p25?, rtt.p50, rtt.p75?, end].map(|ns| ns / NS_PER_US);
        Some((
            Mark::Box { whiskers: [min, end], quartiles: [p25, p75], median },
            format!("{name} {}", number(end)),
        ))
    });
    facet.figure(
        "latency-spread",
        "Spread of round trips",
        "µs. Boxes are quartiles; whiskers go from the least to p99 or max.",
        plot,
    )
}

fn latency_tail(facet: &Facet<'_>) -> Option<Figure> {
    let (smallest, words) = facet.main_sizes(Sizes::Smallest).pop_first()?;
    let plot = facet.curves(Scale::Nines, Scale::Logarithmic, |results| {
        let at_size = results.iter().filter(|result| !result.sweep && size_key(result) == smallest).take(1);
        let tail = at_size
            .flat_map(|result| &result.percentiles)
            .filter(|(percent, _)| (50.0..100.0).contains(percent));
        tail.map(|(percent, ns)| (100.0 / (100.0 - percent), ns / NS_PER_US)).collect()
    });
    let title = format!("Tail of round trips at {words}");
    facet.figure("latency-tail", &title, "µs by percentile; lower and flatter is better.", plot)
}

fn latency_sweep(facet: &Facet<'_>) -> Option<Figure> {
    let plot = facet.sweep(Scale::Logarithmic, |result| Some(result.rtt_ns?.p50 / NS_PER_US));
    facet.figure("latency-sweep", "Round trip by size", "µs, median; lower is better.", plot)
}

fn bandwidth_bars(facet: &Facet<'_>, sizes: Sizes) -> Option<Figure> {
    let plot = facet.rows(Scale::Linear, sizes, |result| {
        let value = result.gbit_per_s?;
        Some((Mark::Bar { value, range: spread(result, 1.0) }, number(value)))
    });
    facet.figure(
        "bandwidth",
        "Bandwidth",
        "Gbit/s of payload; higher is better. Error bars span the repeats.",
        plot,
    )
}

fn bandwidth_sweep(facet: &Facet<'_>) -> Option<Figure> {
    let plot = facet.sweep(Scale::Linear, |result| result.gbit_per_s);
    facet.figure("bandwidth-sweep", "Bandwidth by size", "Gbit/s of payload; higher is better.", plot)
}

fn message_rate(facet: &Facet<'_>) -> Option<Figure> {
    let plot = facet.sweep(Scale::Logarithmic, |result| Some(result.messages_per_s? / 1e6));
    facet.figure("message-rate", "Message rate by size", "Million messages a second; higher is better.", plot)
}

fn cpu_per_gigabyte(facet: &Facet<'_>) -> Option<Figure> {
    let plot = facet.rows(Scale::Linear, Sizes::Ends, |result| {
        Some(both_sides(
            [result.client.as_ref()?, result.server.as_ref()?].map(|side| side.cpu_s_per_gigabyte),
        ))
    });
    facet.figure(
        "cpu-per-gigabyte",
        "CPU time per gigabyte",
        "Seconds, client + server; lower is better.",
        plot,
    )
}

fn cpu_per_message(facet: &Facet<'_>) -> Option<Figure> {
    let plot = facet.rows(Scale::Linear, Sizes::Smallest, microseconds_per_message);
    facet.figure("cpu-per-message", "CPU time per message", "µs, client + server; lower is better.", plot)
}

fn cpu_per_round_trip(facet: &Facet<'_>) -> Option<Figure> {
    let plot = facet.rows(Scale::Linear, Sizes::Smallest, microseconds_per_message);
    facet.figure(
        "cpu-per-round-trip",
        "CPU time per round trip",
        "µs, client + server; lower is better.",
        plot,
    )
}

fn microseconds_per_message(result: &Measurement) -> Option<(Mark, String)> {
    let sides = [result.client.as_ref()?, result.server.as_ref()?];
    Some(both_sides(sides.map(|side| side.cpu_ns_per_message / NS_PER_US)))
}

fn both_sides(costs: [f64; 2]) -> (Mark, String) {
    (Mark::Stack(costs), costs.map(number).join(" + "))
}

/// From the least to the greatest of the repeats.
fn spread(result: &Measurement, unit: f64) -> Option<[f64; 2]> {
    let repeats = || result.repeats.iter().map(|value| value / unit);
    (result.repeats.len() > 1).then_some([repeats().reduce(f64::min)?, repeats().reduce(f64::max)?])
}

/// Orders mixes before single sizes: whether it is a single one, the size, and a mix's range.
type SizeKey = (bool, u64, Option<[u64; 2]>);

fn size_key(result: &Measurement) -> SizeKey {
    (result.size_range.is_none(), result.size, result.size_range)
}

impl Facet<'_> {
    fn without_variants(&self) -> Self {
        let series = self.series.iter().filter(|series| !series.is_variant).cloned().collect();
        Self { key: self.key.clone(), conditions: self.conditions.clone(), series }
    }

    fn figure(&self, name: &str, title: &str, subtitle: &str, plot: Option<Plot>) -> Option<Figure> {
        let key = self.key.to_lowercase().replace(',', "");
        Some(Figure {
            name: [name].into_iter().chain(key.split_whitespace()).collect::<Vec<_>>().join("-"),
            title: join([title.into(), self.conditions.clone()]),
            subtitle: subtitle.into(),
            plot: plot?,
        })
    }

    /// The sizes outside the sweeps, each with its heading.
    fn main_sizes(&self, which: Sizes) -> BTreeMap<SizeKey, String> {
        let results = self.series.iter().flat_map(|series| &series.results).filter(|result| !result.sweep);
        let mut sizes =
            BTreeMap::from_iter(results.map(|result| (size_key(result), result.sizes_in_words())));
        let singles: Vec<_> = sizes.keys().copied().filter(|key| key.0).collect();
        let smallest = singles.first().or(sizes.keys().next()).copied();
        sizes.retain(|key, _| match which {
            Sizes::All if singles.len() <= MAX_GROUPS => true,
            Sizes::All | Sizes::Ends => !key.0 || [singles.first(), singles.last()].contains(&Some(key)),
            Sizes::Smallest => smallest == Some(*key),
        });
        sizes
    }

    /// A group of rows for each size.
    fn rows(
        &self,
        scale: Scale,
        which: Sizes,
        mark: impl Fn(&Measurement) -> Option<(Mark, String)>,
    ) -> Option<Plot> {
        let groups = self.main_sizes(which).into_iter().map(|(key, heading)| {
            let rows = self.series.iter().flat_map(|series| {
                let marks = series.results.iter().filter(|result| !result.sweep && size_key(result) == key);
                (marks.filter_map(|result| mark(result))).map(|(mark, value)| Row {
                    label: series.label.clone(),
                    look: series.look,
                    mark,
                    value,
                })
            });
            (heading, rows.collect::<Vec<_>>())
        });
        let groups: Vec<_> = groups.filter(|(_, rows)| !rows.is_empty()).collect();
        (!groups.is_empty()).then_some(Plot::Rows(Rows { scale, groups }))
    }

    fn sweep(&self, y: Scale, value: fn(&Measurement) -> Option<f64>) -> Option<Plot> {
        self.curves(Scale::Sizes, y, |results| {
            let mut points: Vec<_> = results
                .iter()
                .filter(|result| result.size_range.is_none())
                .filter_map(|result| Some((result.size as f64, value(result)?)))
                .collect();
            points.dedup_by_key(|point| point.0);
            points
        })
    }

    /// A curve for each series that has two points or more. Variants would crowd it.
    fn curves(
        &self,
        x: Scale,
        y: Scale,
        points: impl Fn(&[&Measurement]) -> Vec<(f64, f64)>,
    ) -> Option<Plot> {
        let curves = self.series.iter().filter(|series| !series.is_variant).map(|series| Curve {
            label: series.label.clone(),
            look: series.look,
            points: points(&series.results),
        });
        let curves: Vec<_> = curves.filter(|curve| curve.points.len() > 1).collect();
        (!curves.is_empty()).then_some(Plot::Curves(Curves { x, y, curves }))
    }
}
