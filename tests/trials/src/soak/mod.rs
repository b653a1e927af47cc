//! Rounds of verified traffic between this process, whose device stays open throughout, and a peer process.

mod line;
mod managed;
mod round;
mod usage;

use std::collections::BTreeMap;
use std::io;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use adverb::Capabilities;
use adverb::raw::ProtectionDomain;
use anyhow::{Context, Result, ensure};

use crate::traffic::Terms;
use crate::verbs;
use line::Line;
use round::{Fault, Plan, Round};
use usage::Usage;

/// Connections that one round of connect and close cycles has open at once.
const CYCLES_AT_ONCE: u64 = 50;

#[derive(clap::Args)]
pub struct Args {
    device: String,
    /// The command that runs `trials soak-peer`.
    #[arg(last = true, required = true)]
    peer: Vec<String>,
    #[arg(long)]
    seconds: u64,
    /// Connect and close cycles, spread over that time.
    #[arg(long)]
    cycles: u64,
    /// A shell command that takes the link down. Without it the link stays up.
    #[arg(long, requires = "up")]
    down: Option<String>,
    /// A shell command that returns once the link works again.
    #[arg(long)]
    up: Option<String>,
    /// Repeats an earlier run's choice of operations.
    #[arg(long)]
    seed: Option<u64>,
}

struct Soak<'a> {
    args: &'a Args,
    pd: ProtectionDomain,
    peer: (Child, Line),
    random: fastrand::Rng,
    rounds: BTreeMap<Fault, u64>,
    cycles: u64,
    /// Those of them that the connection manager made.
    managed: u64,
    requests: u64,
    bytes: u64,
}

/// The peer process: it plays the rounds that it is told to.
pub fn serve(device: &str) -> Result<()> {
    let pd = verbs::open(device)?;
    let mut line = Line::new(io::stdin(), io::stdout());
    while let Some(plan) = line.next::<Plan>()? {
        Round::play(&pd, &mut line, plan, 1, || Ok(()))
            .with_context(|| format!("the peer on {device}, in {plan:?}"))?;
    }
    Ok(())
}

pub fn run(args: &Args) -> Result<()> {
    let seed = args.seed.unwrap_or_else(|| fastrand::u64(..));
    let mut soak = Soak {
        args,
        pd: verbs::open(&args.device)?,
        peer: start_peer(&args.peer)?,
        random: fastrand::Rng::with_seed(seed),
        rounds: BTreeMap::new(),
        cycles: 0,
        managed: 0,
        requests: 0,
        bytes: 0,
    };
    let outcome = soak.run().with_context(|| format!("{}, seed {seed}", args.device));
    soak.peer.0.kill()?;
    soak.peer.0.wait()?;
    outcome
}

fn start_peer(command: &[String]) -> Result<(Child, Line)> {
    let mut child =
        Command::new(&command[0]).args(&command[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let line = Line::new(child.stdout.take().context("no pipe")?, child.stdin.take().context("no pipe")?);
    Ok((child, line))
}

fn shell(command: &Option<String>) -> Result<()> {
    let command = command.as_deref().unwrap_or_default();
    ensure!(Command::new("sh").args(["-ec", command]).status()?.success(), "`{command}` failed");
    Ok(())
}

impl Soak<'_> {
    fn run(&mut self) -> Result<()> {
        let Args { device, seconds, cycles, .. } = self.args;
        let (started, duration) = (Instant::now(), Duration::from_secs(*seconds));
        let (mut baseline, mut laps, mut reported) = (Usage::default(), 0, started);
        let (mut rested, mut unchecked) = (None, 0);
        loop {
            let share = started.elapsed().div_duration_f64(duration).min(1.0);
            self.lap((*cycles as f64 * share) as u64)?;
            let usage = Usage::now()?;
            laps += 1;
            let warm_up = duration / 4;
            if laps == 1 || started.elapsed() < warm_up {
                (baseline, unchecked) = (baseline.max(usage), self.cycles);
                continue;
            }
            let held = usage.check_against(baseline, self.managed.min(usage::REMEMBERED))?;
            if rested.is_none() && warm_up > usage::FORGETTING_TIME {
                rested = Some(Usage::at_rest()?);
            }
            // A leak shows only in the cycles after the warm-up.
            let finished =
                self.cycles >= (*cycles).max(unchecked + cycles / 2) && started.elapsed() >= duration;
            if finished || reported.elapsed() >= Duration::from_secs(60) {
                reported = Instant::now();
                let Self { requests, bytes, cycles, rounds, .. } = self;
                println!(
                    "{device} after {} s: {requests} requests and {} MiB from this side, {cycles} connect and close \
                     cycles, rounds by fault {rounds:?}; {held}",
                    started.elapsed().as_secs(),
                    *bytes >> 20
                );
            }
            if finished {
                break;
            }
        }
        if let Some(rested) = rested {
            println!("{device} at rest: {}", Usage::at_rest()?.check_against(rested, 0)?);
        }
        Ok(())
    }

    /// Every fault once, and connect and close cycles until there have been `cycles`.
    fn lap(&mut self, cycles: u64) -> Result<()> {
        let mut faults = vec![(Fault::Kill, 0), (Fault::None, 0), (Fault::None, 1)];
        faults
            .extend([0, 1].into_iter().flat_map(|side| [(Fault::Deregister, side), (Fault::Destroy, side)]));
        if self.args.down.is_some() {
            faults.extend([(Fault::Flap, 0), (Fault::Outage, 0)]);
        }
        for (fault, culprit) in faults {
            // 17 ms where the round ends in a timeout, and 1 s where it must not.
            let timeout = if fault.is_fatal() { 12 } else { 18 };
            let terms = Terms { seed: self.random.u64(..), largest: 1 << self.random.u32(12..=18), timeout };
            let (connections, requests) = (self.random.u64(1..=4), self.random.u64(20..400));
            self.play(Plan { terms, connections, requests, fault, culprit, listener: None })?;
        }
        let can_listen = self.pd.device().info().capabilities.contains(Capabilities::CONNECTION_MANAGER);
        loop {
            for listener in [None, Some(0), None, Some(1)] {
                self.play_cycles(listener.filter(|_| can_listen))?;
            }
            if self.cycles >= cycles {
                return Ok(());
            }
        }
    }

    fn play_cycles(&mut self, listener: Option<u64>) -> Result<()> {
        let terms = Terms { seed: self.random.u64(..), largest: 64, timeout: 18 };
        let (connections, culprit) = (CYCLES_AT_ONCE, self.random.u64(..2));
        self.cycles += connections;
        self.managed += listener.map_or(0, |_| connections);
        self.play(Plan { terms, connections, requests: 1, fault: Fault::None, culprit, listener })
    }

    fn play(&mut self, plan: Plan) -> Result<()> {
        let (args, (child, line)) = (self.args, &mut self.peer);
        line.send(&plan)?;
        let cause = || match plan.fault {
            Fault::Flap => shell(&args.down).and_then(|()| shell(&args.up)),
            Fault::Outage => shell(&args.down),
            Fault::Kill => Ok(child.kill()?),
            _ => Ok(()),
        };
        for totals in Round::play(&self.pd, line, plan, 0, cause).with_context(|| format!("in {plan:?}"))? {
            self.requests += totals.requests;
            self.bytes += totals.bytes;
        }
        match plan.fault {
            Fault::Outage => shell(&args.up)?,
            Fault::Kill => {
                child.wait()?;
                self.peer = start_peer(&args.peer)?;
            }
            _ => {}
        }
        *self.rounds.entry(plan.fault).or_default() += 1;
        Ok(())
    }
}
