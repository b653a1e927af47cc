//! The `adverb` command. Each subcommand is a module with an `Args` and a `run`.

use clap::Parser;

/// RDMA for any Linux machine: measure it, compare it, and see what was on the wire.
#[derive(Parser)]
#[command(name = "adverb", version, arg_required_else_help = true)]
struct Cli {}

fn main() {
    Cli::parse();
}
