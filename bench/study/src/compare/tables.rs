//! The headline figures, for a terminal.

use std::collections::BTreeSet;

use adverb_harness::driver::Sizes;
use adverb_harness::results::{Document, Measurement, Skipped};
use adverb_harness::stats::microseconds;
use adverb_page::{Body, Section, Table, join, units};

use super::programme::{MIXED, SIZES, SMALL};

pub fn of(document: &Document) -> String {
    let Document { results, context, .. } = document;
    let lists = [("Notes", context.notes.clone()), ("Not run", Skipped::lines(&context.skipped))];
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

fn wire(result: &Measurement) -> String {
    join([result.wire.clone(), result.faults.clone()])
}

fn latency(results: &[Measurement]) -> Option<String> {
    let rows = results.iter().filter(|result| !result.sweep).filter_map(|result| {
        let rtt = result.rtt_ns?;
        Some([
            result.name.clone(),
            wire(result),
            microseconds(rtt.p50),
            spread(result),
            microseconds(rtt.p99),
            microseconds(rtt.p999),
            units::count(result.messages),
        ])
    });
    let table = Table::new(["", "wire", "median", "repeats", "p99", "p99.9", "samples"], 2, rows);
    let mtu = results.iter().find_map(|result| result.rtt_ns.and(result.mtu));
    titled(
        &join([
            format!("Round trip of {SMALL} bytes in µs"),
            mtu.map(|mtu| format!("MTU {mtu}")).unwrap_or_default(),
        ]),
        table,
    )
}

/// One table for each number of streams and MTU. Shared memory has no MTU, and stands in the first.
fn bandwidth(results: &[Measurement]) -> Vec<String> {
    let results: Vec<_> = results.iter().filter(|result| result.gbit_per_s.is_some()).collect();
    let first_mtu = results.iter().filter_map(|result| result.mtu).min();
    let conditions = |result: &Measurement| (result.streams, result.mtu.or(first_mtu));
    let all_conditions: BTreeSet<_> = results.iter().map(|result| conditions(result)).collect();
    let table = |wanted @ (streams, mtu): (u32, Option<u32>)| {
        let members: Vec<_> = results.iter().copied().filter(|result| conditions(result) == wanted).collect();
        let mut seen = BTreeSet::new();
        let names = members.iter().map(|result| &result.name).filter(|name| seen.insert(*name));
        let [a, b, c, d] = SIZES.map(|size| format!("{}      ", units::size(size.into())));
        let header = ["", "wire", "mixed      ", &a, &b, &c, &d, "64 B, M/s", "CPU s/GB"];
        let title = join([
            "Bandwidth in Gbit/s".into(),
            mtu.map(|mtu| format!("MTU {mtu}")).unwrap_or_default(),
            if streams > 1 { format!("{streams} queue pairs or TCP connections") } else { String::new() },
        ]);
        let has_mix = members.iter().any(|result| result.size_range.is_some());
        let mix = if has_mix { format!("mixed: {MIXED} B; ") } else { String::new() };
        let title = format!("{title} ({mix}CPU: client + server, at {} B)", SIZES[0]);
        titled(&title, Table::new(header, 2, names.map(|name| bandwidth_row(name, &members))))
    };
    all_conditions.into_iter().filter_map(table).collect()
}

fn bandwidth_row(name: &str, results: &[&Measurement]) -> [String; 9] {
    let own = || results.iter().filter(|result| result.name == name);
    let cell = |sizes: Sizes, text: fn(&Measurement) -> Option<String>| {
        let result = own().find(|result| (result.size, result.size_range) == (sizes.mean(), sizes.range()));
        result.and_then(|result| text(result)).unwrap_or_default()
    };
    let bandwidth = |sizes| {
        cell(sizes, |result| Some(format!("{} {:5}", units::number(result.gbit_per_s?), spread(result))))
    };
    let [a, b, c, d] = SIZES.map(Sizes::from).map(bandwidth);
    let rate = cell(SMALL.into(), |result| Some(units::number(result.messages_per_s? / 1e6)));
    let cpu = cell(SIZES[0].into(), |result| {
        let [client, server] =
            [result.client.as_ref()?, result.server.as_ref()?].map(|side| side.cpu_s_per_gigabyte);
        Some(format!("{} + {}", units::number(client), units::number(server)))
    });
    let wires = BTreeSet::from_iter(own().map(|result| wire(result)));
    [name.into(), join(wires), bandwidth(MIXED), a, b, c, d, rate, cpu]
}
