//! `adverb compare`: the `programme` of trials, run as a study, with its `notes` and `tables`.

mod notes;
mod programme;
pub mod tables;

use adverb_harness::results::{Context, Document, SCHEMA, Skipped};
use adverb_page::join;
use anyhow::Result;

pub use self::programme::{Part, Programme};
use crate::runner::{Link, Outcome, Pace, Study, Trial};

const XSKRTT_PROBES: u64 = 300;

pub fn conduct(mut study: Study, programme: &Programme<'_>, pace: Pace) -> Result<Document> {
    let trials = programme.trials(study.lacks_veth().is_none());
    eprintln!("Comparing on {}", study.context.path);
    let outcomes = study.run(&trials, pace)?;

    let mut skipped = failures(&trials, &outcomes);
    let mut skip = |name: &str, reason| skipped.push(Skipped { name: name.into(), reason });
    if let Some(why) = study.lacks_veth().filter(|_| study.is_local() && programme.has(Part::Mtu)) {
        skip("MTU 1500 and 9000", why);
    }
    if programme.has(Part::Xskrtt) && programme.links.contains(&Link::Xdp) {
        study.context.xskrtt = study.xskrtt(XSKRTT_PROBES)?.map_err(|why| skip("xskrtt", why)).ok();
    }
    if programme.has(Part::Capture) && programme.links.contains(&Link::Udp) {
        study.context.capture = study.capture(programme::SIZES[2])?.map_err(|why| skip("capture", why)).ok();
    }

    if !programme.skip.is_empty() {
        let parts = join(programme.skip.iter().map(|part| format!("{part:?}").to_lowercase()));
        study.context.settings.insert("skip".into(), parts.into());
    }
    let context = Context { command: "compare".into(), skipped, ..study.end()? };
    let mut document =
        Document { schema: SCHEMA, results: outcomes.into_iter().flatten().collect(), context };
    document.context.notes.extend(notes::on(&document));
    Ok(document)
}

/// One entry for a contender that never ran. One that ran at all gets an entry for each trial that failed.
fn failures(trials: &[Trial], outcomes: &[Outcome]) -> Vec<Skipped> {
    let all = || trials.iter().zip(outcomes);
    let ran =
        |is_alike: &dyn Fn(&Trial) -> bool| all().any(|(trial, outcome)| is_alike(trial) && outcome.is_ok());
    let mut skipped: Vec<Skipped> = Vec::new();
    for (trial, reason) in all().filter_map(|(trial, outcome)| Some((trial, outcome.clone().err()?))) {
        let name = if ran(&|other| other.name() == trial.name()) {
            format!("{} ({})", trial.name(), trial.work())
        } else if ran(&|other| other.contender == trial.contender) {
            trial.name()
        } else {
            trial.for_rival(trial.contender).name()
        };
        if skipped.iter().all(|known| known.name != name) {
            skipped.push(Skipped { name, reason });
        }
    }
    skipped
}
