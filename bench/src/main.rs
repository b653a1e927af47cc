//! The `adverb` command. Each subcommand is a module with an `Args` and a `run`.

mod analyze;
mod bw;
mod compare;
mod generate;
mod info;
mod lat;
mod report;
mod run;
mod targets;
mod top;
mod xskrtt;

use std::process::ExitCode;

use adverb_harness::driver::perftest;
use adverb_harness::usage::Usage;
use adverb_study::runner::partner;
use clap::{CommandFactory, Parser, Subcommand};

/// RDMA for any Linux machine: measure it, compare it, and see what was on the wire.
#[derive(Parser)]
#[command(name = "adverb", version, arg_required_else_help = true, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Declares the subcommands, one line each. A subcommand's help is the doc comment of its `Args`.
macro_rules! subcommands {
    ($($(#[$attribute:meta])* $name:ident => $module:ident,)*) => {
        #[derive(Subcommand)]
        enum Command {
            $($(#[$attribute])* $name(Box<$module::Args>),)*
            #[command(hide = true)]
            Generate(generate::Args),
        }

        impl Command {
            fn run(self) -> anyhow::Result<()> {
                match self {
                    $(Self::$name(args) => $module::run(*args),)*
                    Self::Generate(args) => generate::write(&args, &Cli::command()),
                }
            }
        }
    };
}

subcommands! {
    // Measuring
    Lat => lat,
    Bw => bw,
    Compare => compare,
    Xskrtt => xskrtt,

    // Looking at results and captures
    Analyze => analyze,
    Report => report,

    // The host, and other programs
    Info => info,
    Run => run,
    Top => top,

    // For our own scripts and processes
    #[command(hide = true)] Targets => targets,
    #[command(hide = true)] StudyPartner => partner,
}

fn main() -> ExitCode {
    // SAFETY: no other thread runs yet. `adverb ... | head` then ends quietly, as other commands do.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let is_driver = std::env::args_os().nth(1).is_some_and(|command| command == "lat" || command == "bw");
    let cli = Cli::try_parse().map_err(|error| if is_driver { perftest::advise(error) } else { error });
    let Err(error) = cli.unwrap_or_else(|error| error.exit()).command.run() else {
        return ExitCode::SUCCESS;
    };
    eprintln!("adverb: {error:#}");
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}
