//! A trial's repeats as one result.

use adverb_harness::results::{Measurement, Rtt, Side};
use adverb_harness::stats::median;

/// Counts and times are summed. Every other figure is the median over the repeats.
pub fn merge(repeats: &[Measurement]) -> Measurement {
    let middle = |figure: &dyn Fn(&Measurement) -> Option<f64>| median(repeats.iter().filter_map(figure));
    // Slow repeats have the fewest samples, so a percentile from the others alone would flatter.
    let rtt = |figure: fn(Rtt) -> Option<f64>| {
        median(repeats.iter().map(|one| figure(one.rtt_ns?)).collect::<Option<Vec<_>>>()?)
    };
    let rtt_ns = rtt(|rtt| Some(rtt.p50)).map(|p50| Rtt {
        min: rtt(|rtt| rtt.min),
        p25: rtt(|rtt| rtt.p25),
        p50,
        p75: rtt(|rtt| rtt.p75),
        p99: rtt(|rtt| rtt.p99),
        p999: rtt(|rtt| rtt.p999),
        max: rtt(|rtt| rtt.max),
        mean: rtt(|rtt| rtt.mean),
        stddev: rtt(|rtt| rtt.stddev),
    });
    let first = repeats.first().cloned().unwrap_or_default();
    let percentile = |&(wanted, _): &(f64, f64)| {
        let of = |one: &Measurement| Some(one.percentiles.iter().find(|pair| pair.0 == wanted)?.1);
        Some((wanted, median(repeats.iter().map(of).collect::<Option<Vec<_>>>()?)?))
    };
    let mut wires: Vec<_> = repeats.iter().map(|one| one.wire.as_str()).collect();
    wires.sort_unstable();
    wires.dedup();
    Measurement {
        wire: wires.join(" and "),
        messages: repeats.iter().map(|one| one.messages).fold(0, u64::saturating_add),
        seconds: repeats.iter().map(|one| one.seconds).sum(),
        rtt_ns,
        percentiles: first.percentiles.iter().filter_map(percentile).collect(),
        gbit_per_s: middle(&|one| one.gbit_per_s),
        messages_per_s: middle(&|one| one.messages_per_s),
        repeats: repeats.iter().filter_map(Measurement::headline).collect(),
        lost: repeats.iter().filter_map(|one| one.lost).reduce(u64::saturating_add),
        client: merge_sides(repeats.iter().filter_map(|one| one.client.as_ref()).collect()),
        server: merge_sides(repeats.iter().filter_map(|one| one.server.as_ref()).collect()),
        ..first
    }
}

fn merge_sides(sides: Vec<&Side>) -> Option<Side> {
    let middle = |figure: fn(&Side) -> f64| median(sides.iter().copied().map(figure));
    let counters = Side::total_counters(sides.iter().copied());
    Some(Side {
        cpu_percent: middle(|side| side.cpu_percent)?,
        cpu_ns_per_message: middle(|side| side.cpu_ns_per_message)?,
        cpu_s_per_gigabyte: middle(|side| side.cpu_s_per_gigabyte)?,
        counters,
        ..Side::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_shows_in_the_spread_and_not_in_the_median() {
        let repeat = |p50, percentiles: &[(f64, f64)]| Measurement {
            messages: 10,
            rtt_ns: Some(Rtt { p50, p99: percentiles.get(1).map(|pair| pair.1), ..Rtt::default() }),
            percentiles: percentiles.into(),
            ..Measurement::default()
        };
        let merged = merge(&[
            repeat(5.0, &[(50.0, 5.0), (99.0, 9.0)]),
            repeat(900.0, &[(50.0, 900.0)]),
            repeat(4.0, &[(50.0, 4.0), (99.0, 8.0)]),
        ]);
        assert_eq!(merged.rtt_ns, Some(Rtt { p50: 5.0, ..Rtt::default() }));
        assert_eq!((merged.repeats, merged.percentiles), (vec![5.0, 900.0, 4.0], vec![(50.0, 5.0)]));
        assert_eq!((merged.messages, merged.gbit_per_s, merged.client), (30, None, None));
    }
}
