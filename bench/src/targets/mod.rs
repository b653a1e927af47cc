//! `adverb targets`, which bench/targets runs: the speed targets, against floors and peers in the same run.

mod goals;

use std::path::PathBuf;

use anyhow::{Context as _, Result, bail, ensure};

use self::goals::{Bound, Goal};
use crate::page::{printable, units};
use crate::results::{Context, Document, Measurement, SCHEMA};
use crate::study::{Outcome, Pace, Setup, Study, Trial};
use crate::usage::Usage;
use crate::{host, interrupt};

/// Measure the speed targets, with floors and peers, and print them as a Markdown table
#[derive(clap::Args)]
pub struct Args {
    /// Rows, or one half of their names, with commas between [default: all]
    ///
    /// The rows are headline-mixed, headline-mpi, sizes, write, large, lat-udp, lat-xdp, lat-shm, segmented, loss,
    /// relay-long, relay-late, jumbo-udp, jumbo-xdp, bw-shm, c-latency and c-bandwidth. So `headline` is two rows,
    /// and `lat` three. All but the jumbo ones are at MTU 1500.
    #[arg(long, value_delimiter = ',')]
    rows: Vec<String>,
    /// How often everything is run, in turn
    #[arg(long, value_name = "N", default_value_t = 5)]
    repeats: u32,
    /// How long each contender runs in each repeat
    #[arg(short = 'D', long, value_name = "SECONDS", default_value_t = 0.6)]
    duration: f64,
    /// The client's core and the server's [default: 1,0]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    cpu: Vec<u32>,
    /// Options to try on a kind of device, such as udp,gso=off; the targets are for the defaults
    #[arg(short, long = "device", value_name = "DEVICE")]
    devices: Vec<String>,
    /// Also save every figure to this file, for `adverb report`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// The folder with the programs that bench/targets builds
    #[arg(long, value_name = "DIR")]
    programs: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let (goals, pace) = (select(&args.rows)?, Pace::new(args.repeats, args.duration)?);
    let mut trials: Vec<Trial> = Vec::new();
    for trial in goals.iter().flat_map(|goal| [goal.ours, goal.rival]) {
        if !trials.contains(&trial) {
            trials.push(trial);
        }
    }
    let setup = Setup { devices: args.devices.clone(), programs: Some(args.programs) };
    setup.links()?;
    interrupt::catch()?;
    let mut study = Study::local(setup, host::two_cpus(&args.cpu)?)?;
    if let Some(why) = study.lacks_veth() {
        bail!(why);
    }
    let outcomes = study.run(&trials, pace)?;
    let context = Context { command: "targets".into(), ..study.end()? };

    let outcome = |wanted: &Trial| {
        trials.iter().zip(&outcomes).find(|(trial, _)| *trial == wanted).map(|found| found.1)
    };
    let lines: Vec<_> = goals
        .iter()
        .filter_map(|goal| Some(Line::new(goal, outcome(&goal.ours)?, outcome(&goal.rival)?)))
        .collect();
    print(&lines, &context, pace, &args.devices);
    let failures =
        trials.iter().zip(&outcomes).filter_map(|(trial, outcome)| Some((trial, outcome.as_ref().err()?)));
    let failed =
        failures.inspect(|(trial, why)| eprintln!("{}, {}: {why}", trial.name(), trial.work())).count();
    if let Some(path) = &args.save {
        let document =
            Document { schema: SCHEMA, results: outcomes.into_iter().flatten().collect(), context };
        std::fs::write(path, serde_json::to_string_pretty(&document)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(failed == 0, "{} could not be measured", units::counted(failed as u64, "figure"));
    Ok(())
}

fn select(names: &[String]) -> Result<Vec<Goal>> {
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
        let [our_text, rival_text] = [(ours, figures[0]), (rival, figures[1])].map(|(result, figure)| {
            result.zip(figure).map_or("not run".into(), |(result, figure)| show(goal, result, figure))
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
