//! Reads what `adverb lat --samples` wrote, also after a spreadsheet has saved it.

use std::collections::BTreeMap;
use std::io::Read;

use adverb_harness::driver::Sizes;
use adverb_harness::results::Measurement;
use adverb_harness::stats::RoundTrips;
use anyhow::{Context, Result, ensure};

use super::trace::Trace;

/// A gibibyte of memory.
const MAX_SAMPLES: usize = 1 << 26;
const MAX_SIZES: usize = 100;

/// What separates the columns, if `start` begins such a file.
pub fn delimiter(start: &[u8]) -> Option<u8> {
    let start = String::from_utf8_lossy(start);
    let header = start.lines().next().filter(|line| line.contains("start_ns") && !line.contains('{'))?;
    header.bytes().find(|byte| b",;\t".contains(byte))
}

/// A result for each size, and its trace.
pub fn read(file: impl Read, delimiter: u8) -> Result<(Vec<Measurement>, Vec<Trace>)> {
    let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).from_reader(file);
    let header = reader.headers()?.clone();
    let find = |name: &str| header.iter().position(|cell| cell.trim() == name);
    let column = |name: &str| find(name).with_context(|| format!("it has no column {name}"));
    let [start, rtt] = [column("start_ns")?, column("rtt_ns")?];
    let size = find("sizes").map_or_else(|| column("size"), Ok)?;

    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let (mut row, mut total) = (csv::StringRecord::new(), 0);
    while reader.read_record(&mut row)? {
        if row.iter().all(|cell| cell.trim().is_empty()) {
            continue;
        }
        let wrong = |at: usize| {
            let line = row.position().map_or(0, csv::Position::line);
            format!("{} in line {line} is {:?}, which is no number", &header[at], &row[at])
        };
        let number = |at: usize| whole_number(&row[at]).with_context(|| wrong(at));
        let single = whole_number(&row[size]).and_then(|size| u32::try_from(size).ok()).map(Sizes::from);
        let sizes = single.or_else(|| row[size].parse().ok()).with_context(|| wrong(size))?;
        groups.entry((sizes.smallest, sizes.largest)).or_default().push((number(start)?, number(rtt)?));
        total += 1;
        ensure!(
            total <= MAX_SAMPLES && groups.len() <= MAX_SIZES,
            "it has more than {MAX_SAMPLES} samples or {MAX_SIZES} sizes"
        );
    }
    ensure!(total > 0, "it has no samples");

    let (mut results, mut traces) = (Vec::new(), Vec::new());
    for ((smallest, largest), samples) in groups {
        let result = summarise(Sizes { smallest, largest }, &samples);
        traces.extend(Trace::new(format!("{} round trips", result.sizes_in_words()), samples));
        results.push(result);
    }
    Ok((results, traces))
}

/// Spreadsheets write large numbers as `1.2E+12`, and some with a decimal comma.
fn whole_number(cell: &str) -> Option<u64> {
    let rounded =
        || cell.trim().replace(',', ".").parse::<f64>().ok().filter(|value| (0.0..1e19).contains(value));
    cell.parse().ok().or_else(|| rounded().map(|value| value.round() as u64))
}

fn summarise(sizes: Sizes, samples: &[(u64, u64)]) -> Measurement {
    let mut round_trips = RoundTrips::default();
    samples.iter().for_each(|sample| round_trips.record(sample.1));
    let distribution = round_trips.distribution();
    let first = samples.iter().map(|sample| sample.0).min().unwrap_or(0);
    let end = samples.iter().map(|sample| sample.0.saturating_add(sample.1)).max().unwrap_or(first);
    Measurement {
        name: "adverb lat".into(),
        family: "adverb".into(),
        size: sizes.mean(),
        size_range: sizes.range(),
        streams: 1,
        messages: round_trips.count(),
        seconds: (end - first) as f64 / 1e9,
        rtt_ns: distribution.as_ref().map(|distribution| distribution.rtt),
        percentiles: distribution.map(|distribution| distribution.percentiles).unwrap_or_default(),
        ..Measurement::default()
    }
}
