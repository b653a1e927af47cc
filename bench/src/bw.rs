//! `adverb bw`.

use adverb_harness::driver::command::{self, Presenter, cpu_columns};
use adverb_harness::driver::options::Options;
use adverb_harness::driver::{Plan, Test};
use adverb_harness::results::Measurement;
use adverb_harness::stats::figure;
use anyhow::Result;

/// Measure bandwidth and message rate between two devices
#[derive(clap::Parser)]
#[command(
    after_help = "Example:\n  adverb bw -d udp:127.0.0.1 &\n  adverb bw -d udp:127.0.0.1 127.0.0.1 -s 64-8K,64K"
)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Queue pairs
    #[arg(short, long, alias = "qp", value_name = "N", default_value_t = 1, help_heading = Options::TEST_HEADING)]
    qps: u32,
    /// Requests in one post [default: -t / 4]
    #[arg(short = 'l', long, alias = "post_list", value_name = "N", help_heading = Options::TEST_HEADING)]
    post_list: Option<u32>,
    /// Send both ways at once, and report the sum
    #[arg(short, long, help_heading = Options::TEST_HEADING)]
    bidirectional: bool,
}

pub fn run(args: Args) -> Result<()> {
    let Args { options, qps, post_list, bidirectional } = args;
    let plan = Plan { qps, post_list, bidirectional, ..options.plan(Test::Bandwidth) };
    command::run(&options, command::plans(&options, &plan)?, &mut Table)
}

struct Table;

impl Presenter for Table {
    const COMMAND: &str = "bw";

    fn heading(&self, plan: &Plan) -> String {
        let pairs = if plan.qps == 1 { String::new() } else { format!(" on {} queue pairs", plan.qps) };
        let ways = if plan.bidirectional { ", both directions together" } else { "" };
        format!(
            "{} {} bandwidth{pairs}{ways}, payload only\n{:>10} {:>12} {:>10} {:>12} {:>11} {:>11}",
            plan.transport, plan.op, "bytes", "messages", "Gbit/s", "messages/s", "client CPU", "server CPU"
        )
    }

    fn row(&self, plan: &Plan, result: &Measurement) -> String {
        let [bandwidth, rate] =
            [result.gbit_per_s, result.messages_per_s].map(|value| figure(value.unwrap_or(0.0)));
        format!(
            "{:>10} {:>12} {bandwidth:>10} {rate:>12} {}",
            plan.sizes(),
            result.messages,
            cpu_columns(result)
        )
    }
}
