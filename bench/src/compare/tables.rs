//! The headline figures, for a terminal.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::programme::{SIZES, SMALL};
use crate::page::{Body, Section, Table, join, units};
use crate::results::{Document, Measurement};
use crate::stats::microseconds;

pub fn of(document: &Document) -> String {
    let Document { results, context, .. } = document;
    let skipped = context.skipped.iter().map(|skipped| format!("{}: {}", skipped.name, skipped.reason));
    let lists = [("Notes", context.notes.clone()), ("Not run", skipped.collect())];
    let lists = lists.into_iter().filter_map(|(title, items)| Section::new(title, Body::List(items)));
    let mut parts: Vec<_> = latency(results).into_iter().chain(bandwidth(results)).collect();
    parts.extend(lists.map(|section| section.to_string()));
    parts.iter().map(|part| format!("\n{part}")).collect()
}

fn titled(title: &str, table: Table) -> Option<String> {
    let table = table.without_empty_columns();
    (!table.is_empty()).then(|| format!("{title}\n{}", textwrap::indent(&table.to_string(), "  ")))
}

/// Half the range of the repeats, as a share of their median.
fn spread(result: &Measurement) -> String {
    result.spread().map(|spread| format!("{:>5}", format!("±{:.0}%", spread * 100.0))).unwrap_or_default()
}

fn latency(results: &[Measurement]) -> Option<String> {
    let rows = results.iter().filter(|result| !result.sweep).filter_map(|result| {
        let rtt = result.rtt_ns?;
        Some([
            result.name.clone(),
            microseconds(rtt.p50),
            spread(result),
            microseconds(rtt.p99),
            microseconds(rtt.p999),
        ])
    });
    let table = Table::new(["", "median", "repeats", "p99", "p99.9"], 1, rows);
    titled(&format!("Round trip of {SMALL} bytes, in µs"), table)
}

/// One table for each number of streams and MTU. Shared memory has no MTU, and stands in the first.
fn bandwidth(results: &[Measurement]) -> Vec<String> {
    let results: Vec<_> = results.iter().filter(|result| result.gbit_per_s.is_some()).collect();
    let largest_mtu = results.iter().filter_map(|result| result.mtu).max();
    let conditions = |result: &Measurement| (result.streams, Reverse(result.mtu.or(largest_mtu)));
    let all_conditions: BTreeSet<_> = results.iter().map(|result| conditions(result)).collect();
    let table = |wanted @ (streams, Reverse(mtu)): (u32, Reverse<Option<u32>>)| {
        let members: Vec<_> = results.iter().copied().filter(|result| conditions(result) == wanted).collect();
        let mut seen = BTreeSet::new();
        let names = members.iter().map(|result| &result.name).filter(|name| seen.insert(*name));
        let [a, b, c, d] = SIZES.map(|size| format!("{}      ", units::size(size.into())));
        let header = ["", &a, &b, &c, &d, "64 B, M/s", "CPU s/GB"];
        let title = join([
            "Bandwidth in Gbit/s".into(),
            mtu.map(|mtu| format!("MTU {mtu}")).unwrap_or_default(),
            if streams > 1 { format!("{streams} queue pairs or TCP connections") } else { String::new() },
        ]);
        let title = format!("{title} (CPU: client + server, at {} B)", SIZES[0]);
        titled(&title, Table::new(header, 1, names.map(|name| bandwidth_row(name, &members))))
    };
    all_conditions.into_iter().filter_map(table).collect()
}

fn bandwidth_row(name: &str, results: &[&Measurement]) -> [String; 7] {
    let cell = |size: u32, text: fn(&Measurement) -> Option<String>| {
        let result = results.iter().find(|result| result.name == name && result.size == u64::from(size));
        result.and_then(|result| text(result)).unwrap_or_default()
    };
    let [a, b, c, d] = SIZES.map(|size| {
        cell(size, |result| Some(format!("{} {:5}", units::number(result.gbit_per_s?), spread(result))))
    });
    let rate = cell(SMALL, |result| Some(units::number(result.messages_per_s? / 1e6)));
    let cpu = cell(SIZES[0], |result| {
        let [client, server] =
            [result.client.as_ref()?, result.server.as_ref()?].map(|side| side.cpu_s_per_gigabyte);
        Some(format!("{} + {}", units::number(client), units::number(server)))
    });
    [name.into(), a, b, c, d, rate, cpu]
}
