//! The figures in what each tool prints.

use adverb_harness::driver::{Operation, Test};
use adverb_harness::host::CpuUse;
use adverb_harness::results::{Measurement, Rtt};
use adverb_harness::stats::{Distribution, RoundTrips};
use anyhow::{Context, Result};
use serde_json::Value;

use super::process::last_words;
use crate::runner::trial::{Length, Tool, Trial};

/// The standard output of a tool's two halves.
pub struct Printed {
    pub client: String,
    pub server: String,
}

pub fn read(tool: Tool, trial: &Trial, length: Length, printed: &Printed) -> Result<Measurement> {
    let text = if printed.server.is_empty() { &printed.client } else { &printed.server };
    let (size, count) = (u64::from(trial.size), length.count);
    let at_rate =
        |rate: f64| Measurement::at_rate(rate, size, (count * u64::from(trial.streams)) as f64 / rate);
    let figures = match (tool, trial.test) {
        (Tool::Ping, _) => ping(text, length.seconds),
        (Tool::Iperf3, _) => iperf3(text, size),
        (Tool::UcxTcp | Tool::UcxShm, Test::Latency) => ucx_latency(text).map(|rtt| round_trips(rtt, count)),
        (Tool::UcxTcp | Tool::UcxShm, Test::Bandwidth) => last_row(text, 8).map(|row| at_rate(row[7])),
        (Tool::Perftest | Tool::DropIn(_), Test::Latency) => {
            perftest_latency(text, trial.op).map(|rtt| round_trips(rtt, count))
        }
        (Tool::Perftest | Tool::DropIn(_), Test::Bandwidth) => {
            last_row(text, 5).map(|row| at_rate(row[4] * 1e6))
        }
        (Tool::Mpi(..), _) => own_latency(text, "steps"),
        (_, Test::Latency) => own_latency(text, "round trips"),
        (Tool::Stream(_), _) => before(text, "messages/s").map(|rate| Measurement {
            gbit_per_s: before(text, "Gbit/s"),
            ..Measurement::at_rate(rate, size, length.seconds)
        }),
        (Tool::Floor(_), _) => {
            before(text, "messages/s").map(|rate| Measurement::at_rate(rate, size, length.seconds))
        }
        (_, Test::Bandwidth) => before(text, "messages/s").map(at_rate),
    };
    let is_sound =
        |figures: &Measurement| figures.headline().is_some_and(|figure| figure.is_finite() && figure > 0.0);
    figures.filter(is_sound).with_context(|| format!("it printed no figure: {}", last_words(text)))
}

fn round_trips(rtt: Rtt, count: u64) -> Measurement {
    let seconds = count as f64 * rtt.mean.unwrap_or(rtt.p50) / 1e9;
    Measurement { messages: count, seconds, rtt_ns: Some(rtt.carried_by(count)), ..Measurement::default() }
}

/// The last line that consists of at least `columns` numbers.
fn last_row(text: &str, columns: usize) -> Option<Vec<f64>> {
    text.lines().rev().find_map(|line| {
        let fields = line.split([',', ' ', '\t']).filter(|field| !field.is_empty());
        fields.map(|field| field.parse().ok()).collect::<Option<Vec<_>>>().filter(|row| row.len() >= columns)
    })
}

/// The number that follows `word`.
fn after(text: &str, word: &str) -> Option<f64> {
    text.split_once(word)?.1.split_whitespace().next()?.parse().ok()
}

/// The number that precedes `word`.
fn before(text: &str, word: &str) -> Option<f64> {
    text.split_once(word)?.0.split_whitespace().last()?.parse().ok()
}

/// It prints milliseconds with three decimals, so each sample is good to a microsecond.
fn ping(text: &str, seconds: f64) -> Option<Measurement> {
    let mut samples = RoundTrips::default();
    text.lines()
        .filter_map(|line| after(line, "time="))
        .for_each(|ms| samples.record((ms * 1e6).round() as u64));
    let Distribution { rtt, percentiles } = samples.distribution()?;
    Some(Measurement { seconds, percentiles, ..round_trips(rtt, samples.count()) })
}

fn iperf3(text: &str, size: u64) -> Option<Measurement> {
    let end = &serde_json::from_str::<Value>(text).ok()?["end"];
    let received = &end["sum_received"];
    let rate = received["bits_per_second"].as_f64()? / 8.0 / size as f64;
    let cost =
        |side: &str| Some(CpuUse(end["cpu_utilization_percent"][side].as_f64()? / 100.0).cost(rate, size));
    let figures = Measurement::at_rate(rate, size, received["seconds"].as_f64()?);
    Some(Measurement { client: cost("host_total"), server: cost("remote_total"), ..figures })
}

/// UCX and perftest print half of a round trip, in microseconds.
fn doubled(microseconds: f64) -> Option<f64> {
    Some(microseconds * 2e3)
}

fn ucx_latency(text: &str) -> Option<Rtt> {
    let row = last_row(text, 8)?;
    Some(Rtt { p50: doubled(row[1])?, mean: doubled(row[3]), ..Rtt::default() })
}

/// It prints a READ's round trip whole.
fn perftest_latency(text: &str, op: Operation) -> Option<Rtt> {
    let (row, parts) = (last_row(text, 9)?, if op == Operation::Read { 2.0 } else { 1.0 });
    let [min, max, p50, mean, stddev, p99, p999] =
        std::array::from_fn(|column| doubled(row[2 + column] / parts));
    Some(Rtt { min, max, p50: p50?, mean, stddev, p99, p999, ..Rtt::default() })
}

/// The line of the programs in bench/programs and c-examples, which count `things`.
fn own_latency(text: &str, things: &str) -> Option<Measurement> {
    let [min, p50, p99, p999, max] = ["min", "p50", "p99", "p99.9", "max"]
        .map(|name| after(text, &format!(" {name} ")).map(|microseconds| microseconds * 1e3));
    Some(round_trips(Rtt { min, p50: p50?, p99, p999, max, ..Rtt::default() }, before(text, things)? as u64))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runner::trial::{Contender, Link};

    fn figures(tool: Tool, test: Test, text: &str) -> Result<Measurement> {
        let trial = Trial { test, ..Trial::latency(Contender::Tool(tool), 1000) };
        let printed = Printed { client: text.into(), server: String::new() };
        read(tool, &trial, Length { seconds: 1.0, count: 500 }, &printed)
    }

    #[test]
    fn latencies_become_whole_round_trips_in_nanoseconds() {
        let cases = [
            (Tool::UcxTcp, "iterations,50.0_percentile_lat\n  50,4.000,4.5,4.5,0.00,0.00,55,54\n"),
            (
                Tool::Perftest,
                " #bytes #iterations\n 64 \t1000 3.00 90.00 4.00 \t 4.50 1.00 7.00 80.00 \n------\n",
            ),
            (
                Tool::Ping,
                "PING\na: ttl=64 time=0.090 ms\nb: time=0.008 ms\nc: time=0.008 ms\n0% packet loss, time 8ms\n",
            ),
            (Tool::Floor(Link::Udp), "70 round trips in us: p50 8.000 p99 14.000\n"),
        ];
        for (tool, text) in cases {
            let p50 = figures(tool, Test::Latency, text).unwrap().rtt_ns.unwrap().p50;
            assert!((p50 - 8000.0).abs() < 8.0, "{tool:?} gave {p50}");
        }
    }

    #[test]
    fn a_read_is_not_doubled() {
        let row = " 64 1000 3.00 90.00 4.00 4.50 1.00 7.00 80.00";
        assert_eq!(perftest_latency(row, Operation::Read).unwrap().p50, 4000.0);
    }

    #[test]
    fn bandwidth_is_payload_in_gigabits() {
        let cases = [
            (Tool::UcxShm, " 500,2.584,4.0,4.0,238.42,238.42,1,250000\n"),
            (Tool::Perftest, " 1000  500  0.00  238.42\t\t 0.250000\n-----\n"),
            (Tool::Iperf3, r#"{"end": {"sum_received": {"bits_per_second": 2e9, "seconds": 0.5}}}"#),
            (
                Tool::C(Link::Udp),
                "send of 1000 bytes on udp:::1, 500 messages: 2.000 Gbit/s, 250000 messages/s\n",
            ),
        ];
        for (tool, text) in cases {
            let gbit_per_s = figures(tool, Test::Bandwidth, text).unwrap().gbit_per_s.unwrap();
            assert!((gbit_per_s - 2.0).abs() < 1e-9, "{tool:?} gave {gbit_per_s}");
        }
    }

    #[test]
    fn a_missing_or_empty_figure_is_an_error_that_quotes_the_tool() {
        let error = figures(Tool::Iperf3, Test::Bandwidth, r#"{"error": "no route"}"#).unwrap_err();
        assert!(error.to_string().contains("no route"));
        assert!(figures(Tool::Floor(Link::Udp), Test::Bandwidth, "0 messages/s").is_err());
    }
}
