//! Sorts the results of all runs into the sets that belong in one chart.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use plotters::style::RGBColor;

use super::chart::Look;
use crate::page::join;
use crate::results::{Document, Measurement};

/// Blues for adverb, warm colours for sockets, greens for other programs, and greys for the rest.
const PALETTES: [(&str, &[u32]); 4] = [
    ("adverb", &[0x1f62d0, 0x00a5c4, 0x7a3fd1, 0x0b2f73, 0x7aa7f0, 0xb58cf0]),
    ("socket", &[0xe8710a, 0xc62f3e, 0xe5b400, 0x8a4b1f, 0xf08fa8, 0xd9480f, 0xf5b377]),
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
    /// Those conditions, if there are others.
    pub conditions: String,
    pub series: Vec<Series<'a>>,
}

/// What charts call a run when there are several.
pub fn letter(run: usize) -> char {
    char::from(b'A' + run as u8)
}

/// The streams, and the MTU if it matters.
type Conditions = (u32, Option<u32>);

/// Splits the `wanted` results by whatever varies within a run: streams and MTU. The fullest facet comes first.
///
/// What differs only between runs is what the reader wants to compare, so that stays in one facet.
pub fn facets(runs: &[Document], wanted: fn(&Measurement) -> bool) -> Vec<Facet<'_>> {
    let results = |run: usize| runs[run].results.iter().filter(move |result| wanted(result));
    let varies = |run, value: fn(&Measurement) -> Option<u32>| {
        results(run).filter_map(value).collect::<BTreeSet<_>>().len() > 1
    };
    let streams_vary = (0..runs.len()).any(|run| varies(run, |result| Some(result.streams.max(1))));
    let mut all = Vec::new();
    for run in 0..runs.len() {
        let mtu_varies = varies(run, |result| result.mtu);
        all.extend(results(run).map(|result| {
            let streams = if streams_vary { result.streams.max(1) } else { 1 };
            ((streams, result.mtu.filter(|_| mtu_varies)), run, result)
        }));
    }
    let keys: BTreeSet<Conditions> = all.iter().map(|&(key, ..)| key).collect();
    let has_mtu = |streams| keys.iter().any(|key| key.0 == streams && key.1.is_some());
    let mut keys =
        Vec::from_iter(keys.iter().copied().filter(|&(streams, mtu)| mtu.is_some() || !has_mtu(streams)));
    keys.sort_by_cached_key(|&key| (key.0, Reverse(all.iter().filter(|entry| entry.0 == key).count())));

    let contenders = contenders(runs);
    let facets = keys.into_iter().map(|(streams, mtu)| {
        let mut members = BTreeMap::<_, Vec<_>>::new();
        // A result without an MTU, as on shared memory, stands beside those of every MTU.
        for &(_, run, result) in
            all.iter().filter(|(key, ..)| [(streams, mtu), (streams, None)].contains(key))
        {
            members.entry((contenders[result.name.as_str()].0, run)).or_default().push(result);
        }
        let series = members.into_iter().map(|((_, run), mut results)| {
            results.sort_by_key(|result| result.size);
            let first = results[0];
            let own_streams = if streams_vary { 1 } else { first.streams };
            let own_mtu = first.mtu.filter(|_| mtu.is_some() && first.mtu != mtu);
            let which = if runs.len() > 1 { letter(run).into() } else { String::new() };
            let which = join([which, in_words((own_streams, own_mtu))]);
            let label =
                if which.is_empty() { first.name.clone() } else { format!("{} ({which})", first.name) };
            Series { label, look: Look { colour: contenders[first.name.as_str()].1, run }, results }
        });
        Facet { conditions: in_words((streams, mtu)), series: series.collect() }
    });
    facets.collect()
}

/// `MTU 9000, 4 streams`.
pub fn in_words((streams, mtu): Conditions) -> String {
    let parts = [mtu.map(|mtu| format!("MTU {mtu}")), (streams > 1).then(|| format!("{streams} streams"))];
    join(parts.map(Option::unwrap_or_default))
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
