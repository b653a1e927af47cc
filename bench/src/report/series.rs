//! Sorts the results of all runs into the sets that belong in one chart.

use std::collections::{BTreeMap, BTreeSet};

use plotters::style::RGBColor;

use super::chart::Look;
use crate::page::join;
use crate::results::{Document, Measurement};

/// Blues for adverb, warm colours for sockets, greens for other programs, and greys for the rest.
const PALETTES: [(&str, &[u32]); 4] = [
    ("adverb", &[0x1f62d0, 0x00a5c4, 0x7a3fd1, 0x0b2f73, 0x7aa7f0, 0xb58cf0]),
    ("socket", &[0xe8710a, 0xc62f3e, 0xe5b400, 0x8a4b1f, 0xf08fa8, 0xa8327d, 0xf5b377]),
    ("tool", &[0x2e8b4f, 0x8cb33a, 0x14532d, 0x6cc9a0, 0x6b7a1f]),
    ("", &[0x8791a0, 0x4a5361, 0xb9c0ca]),
];

/// One contender's results in one run, by ascending size.
pub struct Series<'a> {
    pub label: String,
    pub look: Look,
    pub results: Vec<&'a Measurement>,
}

/// The series that were measured under the same conditions.
pub struct Facet<'a> {
    /// Those conditions, if there are others: `MTU 9000, 4 streams`.
    pub conditions: String,
    pub series: Vec<Series<'a>>,
}

/// What charts call a run when there are several.
pub fn letter(run: usize) -> char {
    char::from(b'A' + run as u8)
}

/// Splits the `wanted` results by their streams, and by their MTU where one run has several.
pub fn facets(runs: &[Document], wanted: fn(&Measurement) -> bool) -> Vec<Facet<'_>> {
    let results = |run: usize| runs[run].results.iter().filter(move |result| wanted(result));
    let all = || (0..runs.len()).flat_map(|run| results(run).map(move |result| (run, result)));
    let has_several_mtus: Vec<_> = (0..runs.len())
        .map(|run| results(run).filter_map(|result| result.mtu).collect::<BTreeSet<_>>().len() > 1)
        .collect();
    // A result without such an MTU, as on shared memory, stands beside those of every MTU.
    let key = |run: usize, result: &Measurement| {
        (result.streams.max(1), result.mtu.filter(|_| has_several_mtus[run]))
    };
    let keys: BTreeSet<_> = all().map(|(run, result)| key(run, result)).collect();
    let has_mtu = |streams| keys.iter().any(|key| key.0 == streams && key.1.is_some());
    let contenders = contenders(runs);

    let facets =
        keys.iter().filter(|&&(streams, mtu)| mtu.is_some() || !has_mtu(streams)).map(|&(streams, mtu)| {
            let mut members = BTreeMap::<_, Vec<_>>::new();
            for (run, result) in
                all().filter(|&(run, result)| [(streams, mtu), (streams, None)].contains(&key(run, result)))
            {
                members.entry((contenders[result.name.as_str()].0, run)).or_default().push(result);
            }
            let series = members.into_iter().map(|((_, run), mut results)| {
                results.sort_by_key(|result| result.size);
                let first = results[0];
                let other_mtu =
                    first.mtu.filter(|_| mtu.is_some() && first.mtu != mtu).map(|mtu| format!("MTU {mtu}"));
                let which = join(
                    [(runs.len() > 1).then(|| letter(run).into()), other_mtu].map(Option::unwrap_or_default),
                );
                let label =
                    if which.is_empty() { first.name.clone() } else { format!("{} ({which})", first.name) };
                Series { label, look: Look { colour: contenders[first.name.as_str()].1, run }, results }
            });
            let conditions =
                [mtu.map(|mtu| format!("MTU {mtu}")), (streams > 1).then(|| format!("{streams} streams"))];
            Facet { conditions: join(conditions.map(Option::unwrap_or_default)), series: series.collect() }
        });
    facets.collect()
}

/// Each name's place in a chart, by family and then by first appearance, and its colour.
fn contenders(runs: &[Document]) -> BTreeMap<&str, ((usize, usize), RGBColor)> {
    let (mut known, mut members) = (BTreeMap::new(), [0; PALETTES.len()]);
    for result in runs.iter().flat_map(|run| &run.results) {
        known.entry(result.name.as_str()).or_insert_with(|| {
            let family =
                PALETTES.iter().position(|(name, _)| *name == result.family).unwrap_or(PALETTES.len() - 1);
            let (member, palette) = (members[family], PALETTES[family].1);
            members[family] += 1;
            let [_, red, green, blue] = palette[member % palette.len()].to_be_bytes();
            ((family, member), RGBColor(red, green, blue))
        });
    }
    known
}
