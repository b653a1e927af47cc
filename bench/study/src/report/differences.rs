//! What differs between the runs of a report, apart from their figures.

use std::collections::BTreeSet;

use adverb_harness::results::{Document, Measurement};
use adverb_page::{Facts, facts, join};

use super::context;
use super::series::{letter, spelled};

/// Each fact that is not the same in all runs, with its values: `A: SEND · B, C: WRITE`.
pub fn between(runs: &[Document]) -> Facts {
    let all: Vec<Facts> = runs.iter().map(circumstances).collect();
    let mut seen = BTreeSet::new();
    let names = all.iter().flatten().map(|(name, _)| name).filter(|name| seen.insert(*name));
    let difference = |name: &String| {
        let mut values: Vec<(&str, Vec<String>)> = Vec::new();
        let of = |run: usize| all[run].iter().find(|fact| fact.0 == *name).map(|fact| fact.1.as_str());
        // Another command records other things, so what it lacks says nothing.
        let records = |run: usize| {
            (0..runs.len())
                .any(|other| runs[other].context.command == runs[run].context.command && of(other).is_some())
        };
        for run in (0..runs.len()).filter(|&run| records(run)) {
            let value = of(run).unwrap_or("none recorded");
            match values.iter_mut().find(|known| known.0 == value) {
                Some((_, letters)) => letters.push(letter(run).into()),
                None => values.push((value, vec![letter(run).into()])),
            }
        }
        let parts: Vec<_> =
            values.into_iter().map(|(value, letters)| format!("{}: {value}", join(letters))).collect();
        (parts.len() > 1).then(|| (name.clone(), parts.join(" · ")))
    };
    names.filter_map(difference).collect()
}

fn circumstances(Document { results, context, .. }: &Document) -> Facts {
    let each = |value: fn(&Measurement) -> String| join(BTreeSet::from_iter(results.iter().map(value)));
    let mut all = facts([
        ("operation", each(|result| spelled(&result.op))),
        ("wire", each(|result| result.wire.clone())),
        ("MTU", each(|result| result.mtu.map(|mtu| mtu.to_string()).unwrap_or_default())),
        ("streams", each(|result| result.streams.max(1).to_string())),
        ("faults on purpose", each(|result| result.faults.clone())),
    ]);
    for (card, facts) in context::cards(context) {
        for (name, value) in facts {
            match (card.as_str(), name.as_str(), name.split_once(':')) {
                // The first two differ in any two runs, and the last stands above.
                ("Run", "started" | "clock" | "op", _) => {}
                ("Run", ..) => all.push((name, value)),
                (_, _, Some((kind, _))) => {
                    all.push((format!("{} {kind} device", card.to_lowercase()), value))
                }
                _ => all.push((format!("{} {name}", card.to_lowercase()), value)),
            }
        }
    }
    all
}
