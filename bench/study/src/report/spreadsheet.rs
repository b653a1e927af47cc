//! Every result as a row of CSV.

use std::fmt::Display;

use adverb_harness::results::{Document, Measurement};
use adverb_page::printable;
use anyhow::Result;

type Column = (&'static str, fn(&Measurement) -> Option<String>);

/// Columns are only ever added, at the end.
const COLUMNS: &[Column] = &[
    ("name", |result| Some(text(&result.name))),
    ("family", |result| Some(text(&result.family))),
    ("size", |result| shown(result.size)),
    ("streams", |result| shown(result.streams)),
    ("mtu", |result| shown(result.mtu?)),
    ("sweep", |result| shown(result.sweep)),
    ("messages", |result| shown(result.messages)),
    ("seconds", |result| shown(result.seconds)),
    ("rtt_min_ns", |result| shown(result.rtt_ns?.min?)),
    ("rtt_p25_ns", |result| shown(result.rtt_ns?.p25?)),
    ("rtt_p50_ns", |result| shown(result.rtt_ns?.p50)),
    ("rtt_p75_ns", |result| shown(result.rtt_ns?.p75?)),
    ("rtt_p99_ns", |result| shown(result.rtt_ns?.p99?)),
    ("rtt_p999_ns", |result| shown(result.rtt_ns?.p999?)),
    ("rtt_max_ns", |result| shown(result.rtt_ns?.max?)),
    ("rtt_mean_ns", |result| shown(result.rtt_ns?.mean?)),
    ("rtt_stddev_ns", |result| shown(result.rtt_ns?.stddev?)),
    ("gbit_per_s", |result| shown(result.gbit_per_s?)),
    ("messages_per_s", |result| shown(result.messages_per_s?)),
    ("repeats", |result| shown(result.repeats.len())),
    ("repeat_min", |result| shown(result.repeats.iter().copied().reduce(f64::min)?)),
    ("repeat_max", |result| shown(result.repeats.iter().copied().reduce(f64::max)?)),
    ("lost", |result| shown(result.lost?)),
    ("verified_bytes", |result| shown(result.verified_bytes?)),
    ("load_gbit_per_s", |result| shown(result.load_gbit_per_s?)),
    ("client_cpu_percent", |result| shown(result.client.as_ref()?.cpu_percent)),
    ("client_cpu_ns_per_message", |result| shown(result.client.as_ref()?.cpu_ns_per_message)),
    ("client_cpu_s_per_gigabyte", |result| shown(result.client.as_ref()?.cpu_s_per_gigabyte)),
    ("server_cpu_percent", |result| shown(result.server.as_ref()?.cpu_percent)),
    ("server_cpu_ns_per_message", |result| shown(result.server.as_ref()?.cpu_ns_per_message)),
    ("server_cpu_s_per_gigabyte", |result| shown(result.server.as_ref()?.cpu_s_per_gigabyte)),
    ("op", |result| Some(text(&result.op))),
    ("wire", |result| Some(text(&result.wire))),
    ("faults", |result| Some(text(&result.faults))),
    ("size_min", |result| shown(result.size_range?[0])),
    ("size_max", |result| shown(result.size_range?[1])),
];

pub fn csv<'a>(runs: impl IntoIterator<Item = &'a Document>) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(["run"].into_iter().chain(COLUMNS.iter().map(|column| column.0)))?;
    for run in runs {
        for result in &run.results {
            let cells = COLUMNS.iter().map(|(_, cell)| cell(result).unwrap_or_default());
            writer.write_record([text(&run.context.label)].into_iter().chain(cells))?;
        }
    }
    Ok(writer.into_inner()?)
}

fn shown(value: impl Display) -> Option<String> {
    Some(value.to_string())
}

/// Puts an apostrophe before what a spreadsheet would take for a formula. Some split cells at semicolons.
fn text(cell: &str) -> String {
    let guard = |part: &str| match part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']) {
        true => format!("'{part}"),
        false => part.to_owned(),
    };
    printable(cell).split_inclusive(';').map(guard).collect()
}
