//! The speed targets, against floors and peers in the same run.

mod goals;

use adverb_harness::results::{Context, Document, Measurement, SCHEMA, Skipped};
use adverb_harness::usage::Usage;
use adverb_page::{printable, units};
use anyhow::{Result, bail};

use self::goals::Bound;

pub use self::goals::Goal;
use crate::runner::{Outcome, Pace, Study, Trial};

/// Measures `goals`, and prints their table. `devices` are the names that changed the default settings.
pub fn conduct(mut study: Study, goals: &[Goal], pace: Pace, devices: &[String]) -> Result<Document> {
    if let Some(why) = study.lacks_veth() {
        bail!(why);
    }
    let mut trials: Vec<Trial> = Vec::new();
    for trial in goals.iter().flat_map(|goal| [goal.ours, goal.rival]) {
        if !trials.contains(&trial) {
            trials.push(trial);
        }
    }
    let outcomes = study.run(&trials, pace)?;
    let failure = |(trial, outcome): (&Trial, &Outcome)| {
        Some(Skipped { name: format!("{} ({})", trial.name(), trial.work()), reason: outcome.clone().err()? })
    };
    let skipped = trials.iter().zip(&outcomes).filter_map(failure).collect();
    let context = Context { command: "targets".into(), skipped, ..study.end()? };

    let outcome = |wanted: &Trial| {
        trials.iter().zip(&outcomes).find(|(trial, _)| *trial == wanted).map(|found| found.1)
    };
    let lines: Vec<_> = goals
        .iter()
        .filter_map(|goal| Some(Line::new(goal, outcome(&goal.ours)?, outcome(&goal.rival)?)))
        .collect();
    print(&lines, &context, pace, devices);
    let mut document =
        Document { schema: SCHEMA, results: outcomes.into_iter().flatten().collect(), context };
    document.context.notes.extend(document.note_on_faults());
    Ok(document)
}

/// The goals of the rows with these names, or halves of names. None means all.
pub fn select(names: &[String]) -> Result<Vec<Goal>> {
    let matches = |goal: &Goal, name: &str| goal.row == name || goal.row.split('-').any(|half| half == name);
    let mut goals = goals::all();
    if let Some(name) = names.iter().find(|name| !goals.iter().any(|goal| matches(goal, name))) {
        bail!(Usage(format!("there is no row {name:?}; --help lists them")));
    }
    goals.retain(|goal| names.is_empty() || names.iter().any(|name| matches(goal, name)));
    Ok(goals)
}

/// One line of the table.
struct Line {
    cells: [String; 7],
    /// `None` if there is no target, or no figure.
    met: Option<bool>,
}

impl Line {
    fn new(goal: &Goal, ours: &Outcome, rival: &Outcome) -> Self {
        let (ours, rival) = (ours.as_ref().ok(), rival.as_ref().ok());
        let figures = [ours, rival].map(|result| result.and_then(|result| goal.figure(result)));
        let [our_text, rival_text] =
            [(ours, figures[0]), (rival, figures[1])].map(|(result, figure)| match (result, figure) {
                (Some(result), Some(figure)) => show(goal, result, figure),
                (Some(_), None) => "too few samples".into(),
                (None, _) => "not run".into(),
            });
        let both = figures[0].zip(figures[1]);
        let ratio =
            both.map(|(ours, rival)| format!("{} ×", units::number(ours / rival))).unwrap_or_default();
        let (work, target) = (goal.work(), goal.bound.to_string());
        Self {
            cells: [work, goal.ours.name(), our_text, goal.rival_name(), rival_text, ratio, target],
            met: both.and_then(|(ours, rival)| goal.bound.is_met(ours, rival)),
        }
    }
}

fn show(goal: &Goal, result: &Measurement, figure: f64) -> String {
    let text = match result.messages_per_s {
        _ if goal.bound == Bound::Tail => return format!("{} × the median", units::number(figure)),
        Some(rate) if goal.is_rate() => format!("{} M/s", units::number(rate / 1e6)),
        Some(_) => units::bit_rate(figure),
        None => units::time(figure),
    };
    result.spread().map_or(text.clone(), |spread| format!("{text} ±{:.0}%", spread * 100.0))
}

fn print(lines: &[Line], context: &Context, pace: Pace, devices: &[String]) {
    println!(
        "| work | ours | figure | against | figure | ratio | target | |\n|---|---|--:|---|--:|--:|---|---|"
    );
    for Line { cells, met } in lines {
        println!(
            "| {} | {} |",
            cells.join(" | "),
            met.map_or("", |met| if met { "met" } else { "**missed**" })
        );
    }
    let count = |verdict| lines.iter().filter(|line| line.met == Some(verdict)).count();
    let settings =
        if devices.is_empty() { "default settings".into() } else { printable(&devices.join(" and ")) };
    let Context { client, path, .. } = context;
    println!(
        "\n{} met, {} missed. Medians of {} of {} s, with half their range after ±; {settings}, one core a side, \
         {path}, at MTU 1500 unless a row says otherwise. {}, {} cores, Linux {}.",
        count(true),
        count(false),
        units::counted(pace.repeats.into(), "interleaved repeat"),
        pace.seconds,
        client.cpu,
        client.cores,
        client.kernel
    );
    if let Some(cores) = client.other_load_cores {
        println!("Other load kept {cores:.2} cores busy.");
    }
    if cfg!(debug_assertions) {
        println!("This is a debug build, so the figures mean nothing.");
    }
}
