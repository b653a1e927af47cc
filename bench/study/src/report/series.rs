//! Sorts the results of all runs into the sets that belong in one chart.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use adverb_harness::results::{Document, Measurement};
use adverb_page::join;
use plotters::style::RGBColor;

use super::chart::Look;

/// Blues for adverb, warm colours for sockets, greens for other programs, and greys for the rest.
const PALETTES: [(&str, &[u32]); 4] = [
    ("adverb", &[0x1f62d0, 0x00b3c7, 0x9a3fd1, 0x0b2f73, 0x7aa7f0, 0xb58cf0]),
    ("socket", &[0xe8710a, 0xc62f3e, 0xe5b400, 0x8a4b1f, 0xf08fa8, 0xd9480f, 0xf5b377]),
    ("tool", &[0x2e8b4f, 0x8cb33a, 0x14532d, 0x6cc9a0, 0x6b7a1f]),
    ("", &[0x8791a0, 0x4a5361, 0xb9c0ca]),
];
/// For the runs of a single contender: Okabe and Ito's colours, which colour-blind readers can tell apart.
const RUN_COLOURS: [u32; 8] =
    [0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x000000, 0x999999];

/// One contender's results in one run under the same [`Conditions`], by ascending size.
#[derive(Clone)]
pub struct Series<'a> {
    pub label: String,
    pub look: Look,
    /// It is another series' device used in another way, as `adverb udp WRITE` is.
    pub is_variant: bool,
    pub results: Vec<&'a Measurement>,
}

/// The series that share a chart.
pub struct Facet<'a> {
    /// What sets it apart from other facets, if there are any.
    pub key: String,
    /// The MTU and the streams, where all its series agree in them.
    pub conditions: String,
    pub series: Vec<Series<'a>>,
}

/// What one label never mixes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Conditions<'a> {
    op: &'a str,
    wire: &'a str,
    mtu: Option<u32>,
    streams: u32,
    faults: &'a str,
}

impl<'a> Conditions<'a> {
    fn of(result: &'a Measurement) -> Self {
        let Measurement { op, wire, mtu, streams, faults, .. } = result;
        Self { op, wire, mtu: *mtu, streams: *streams.max(&1), faults }
    }
}

/// A result, with the number of its run.
type Entry<'a> = (usize, &'a Measurement);

/// What charts call a run when there are several.
pub fn letter(run: usize) -> char {
    char::from(b'A' + run as u8)
}

/// Splits the `wanted` results by whatever varies within a run: streams and MTU. The fullest facet comes first.
///
/// What differs only between runs is what the reader wants to compare, so that stays in one facet.
pub fn facets(runs: &[Document], wanted: fn(&Measurement) -> bool) -> Vec<Facet<'_>> {
    let results = |run: usize| runs[run].results.iter().filter(move |result| wanted(result));
    let varying = |value: fn(&Measurement) -> Option<u32>| -> BTreeSet<u32> {
        let of_each = (0..runs.len()).map(|run| BTreeSet::from_iter(results(run).filter_map(value)));
        of_each.filter(|values| values.len() > 1).flatten().collect()
    };
    let (mtus, streams_vary) =
        (varying(|result| result.mtu), !varying(|result| Some(result.streams.max(1))).is_empty());
    let key = |result: &Measurement| {
        (if streams_vary { result.streams.max(1) } else { 1 }, result.mtu.filter(|mtu| mtus.contains(mtu)))
    };
    let all: Vec<Entry<'_>> =
        (0..runs.len()).flat_map(|run| results(run).map(move |result| (run, result))).collect();
    let keys = BTreeSet::from_iter(all.iter().map(|entry| key(entry.1)));
    let has_mtu = |streams| keys.iter().any(|key| key.0 == streams && key.1.is_some());
    let mut keys =
        Vec::from_iter(keys.iter().copied().filter(|&(streams, mtu)| mtu.is_some() || !has_mtu(streams)));
    keys.sort_by_cached_key(|&own| (own.0, Reverse(all.iter().filter(|entry| key(entry.1) == own).count())));

    let contenders = contenders(runs);
    let facets = keys.into_iter().map(|(streams, mtu)| {
        // A result without one of these MTUs, as on shared memory, stands beside those of each.
        let members = all.iter().filter(|entry| [(streams, mtu), (streams, None)].contains(&key(entry.1)));
        facet(in_words(streams, mtu), members.copied().collect(), &contenders, runs.len())
    });
    facets.collect()
}

fn facet<'a>(
    key: String,
    members: Vec<Entry<'a>>,
    contenders: &BTreeMap<&str, Contender>,
    runs: usize,
) -> Facet<'a> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (run, result) in members {
        groups
            .entry((contenders[&*result.name].place, run, Conditions::of(result)))
            .or_default()
            .push(result);
    }
    let firsts: Vec<&Measurement> = groups.values().map(|results| results[0]).collect();
    let shared = |value: fn(&Measurement) -> Option<u32>| {
        let values = BTreeSet::from_iter(firsts.iter().copied().filter_map(value));
        values.first().copied().filter(|_| values.len() == 1)
    };
    let (mtu, streams) = (shared(|result| result.mtu), shared(|result| Some(result.streams.max(1))));
    let has_one_name = firsts.iter().all(|result| result.name == firsts[0].name);

    let series = groups.into_iter().enumerate().map(|(index, ((_, run, own), mut results))| {
        let (first, name) = (results[0], &results[0].name);
        let namesakes = || firsts.iter().filter(|other| other.name == *name);
        let shows_op = own.op != "send" || namesakes().any(|other| other.op != own.op);
        let shows_wire = firsts.iter().any(|other| other.name.starts_with(name) && other.wire != own.wire);
        let details = join([
            if runs > 1 { letter(run).into() } else { String::new() },
            if shows_op { operation(first) } else { String::new() },
            if shows_wire && !name.ends_with(own.wire) { own.wire.into() } else { String::new() },
            in_words(if streams.is_some() { 1 } else { own.streams }, own.mtu.filter(|_| mtu.is_none())),
            own.faults.into(),
        ]);
        let Contender { place, colour } = contenders[&**name];
        results.sort_by_key(|result| result.size);
        Series {
            label: if details.is_empty() { name.clone() } else { format!("{name} ({details})") },
            look: match has_one_name && firsts.len() > 1 {
                true => Look { colour: rgb(RUN_COLOURS[index % RUN_COLOURS.len()]), is_pale: false },
                false => Look { colour, is_pale: run % 2 == 1 },
            },
            is_variant: place.2 > 0,
            results,
        }
    });
    Facet { key, conditions: in_words(streams.unwrap_or(1), mtu), series: series.collect() }
}

/// `MTU 9000, 4 streams`.
pub fn in_words(streams: u32, mtu: Option<u32>) -> String {
    let parts = [mtu.map(|mtu| format!("MTU {mtu}")), (streams > 1).then(|| format!("{streams} streams"))];
    join(parts.map(Option::unwrap_or_default))
}

/// A result's operation, unless its name says that already.
pub fn operation(result: &Measurement) -> String {
    let op = spelled(&result.op);
    if result.name.contains(&op) { String::new() } else { op }
}

/// An operation as the specification writes it.
pub fn spelled(op: &str) -> String {
    if ["send", "write", "read"].contains(&op) { op.to_uppercase() } else { op.into() }
}

#[derive(Clone, Copy)]
struct Contender {
    /// Its family, its first appearance in that, and for a variant its own first appearance.
    place: (usize, usize, usize),
    colour: RGBColor,
}

fn contenders(runs: &[Document]) -> BTreeMap<&str, Contender> {
    let (mut known, mut members) = (BTreeMap::<&str, Contender>::new(), [0; PALETTES.len()]);
    for result in runs.iter().flat_map(|run| &run.results) {
        let name = result.name.as_str();
        if known.contains_key(name) {
            continue;
        }
        let base = name.match_indices([' ', ',']).find_map(|(end, _)| known.get(&name[..end]));
        let contender = match base.filter(|_| result.family == "adverb") {
            Some(&Contender { place, colour }) => {
                Contender { place: (place.0, place.1, known.len()), colour }
            }
            None => {
                let family = PALETTES
                    .iter()
                    .position(|(name, _)| *name == result.family)
                    .unwrap_or(PALETTES.len() - 1);
                let (member, palette) = (members[family], PALETTES[family].1);
                members[family] += 1;
                Contender { place: (family, member, 0), colour: rgb(palette[member % palette.len()]) }
            }
        };
        known.insert(name, contender);
    }
    known
}

fn rgb(colour: u32) -> RGBColor {
    let [_, red, green, blue] = colour.to_be_bytes();
    RGBColor(red, green, blue)
}
