//! What each side saw, and the result that the two accounts make together.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::plan::{Plan, Test};
use crate::host::CpuUse;
use crate::results::{Measurement, Side};
use crate::stats::Distribution;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    /// Messages that completed here, or probes that were answered.
    pub sent: u64,
    pub sent_bytes: u64,
    /// From the first post to the last completion.
    pub send_seconds: f64,
    pub received: u64,
    pub received_bytes: u64,
    /// From the first arrival to the last.
    pub receive_seconds: f64,
    /// Probes that were never answered.
    pub unanswered: u64,
    pub distribution: Option<Distribution>,
    pub load_gbit_per_s: Option<f64>,
    pub verified_bytes: u64,
    pub cpu: CpuUse,
    pub counters: BTreeMap<String, u64>,
    pub qp_counters: Vec<BTreeMap<String, u64>>,
}

/// Messages that got from one side to the other, the seconds that they took, and their bytes.
fn delivered(plan: &Plan, from: &Tally, to: &Tally) -> (u64, f64, u64) {
    if plan.is_reliable() || plan.test == Test::Latency {
        return (from.sent, from.send_seconds, from.sent_bytes);
    }
    // A UC or UD completion says only that the message left.
    (
        to.received.min(from.sent),
        from.send_seconds.max(to.receive_seconds),
        to.received_bytes.min(from.sent_bytes),
    )
}

pub fn measurement(name: String, plan: &Plan, client: &Tally, server: &Tally) -> Measurement {
    let directions = [delivered(plan, client, server), delivered(plan, server, client)];
    let messages = directions[0].0.saturating_add(directions[1].0);
    let seconds = directions[0].1.max(directions[1].1);
    let rate = if seconds > 0.0 { messages as f64 / seconds } else { 0.0 };
    let size = plan.sizes().mean();
    let bytes_per_message = match plan.mix {
        Some(_) => directions[0].2.saturating_add(directions[1].2) as f64 / messages.max(1) as f64,
        None => size as f64,
    };
    let side = |tally: &Tally| {
        Some(Side {
            counters: tally.counters.clone(),
            qp_counters: tally.qp_counters.clone(),
            ..tally.cpu.cost(rate, size)
        })
    };
    let lost = client.sent.saturating_add(server.sent).saturating_add(client.unanswered) - messages;
    let is_bandwidth = plan.test == Test::Bandwidth;
    Measurement {
        name,
        family: "adverb".into(),
        op: plan.op.keyword(),
        size,
        size_range: plan.sizes().range(),
        streams: plan.qps,
        messages,
        seconds,
        rtt_ns: client.distribution.as_ref().map(|distribution| distribution.rtt),
        percentiles: client
            .distribution
            .clone()
            .map(|distribution| distribution.percentiles)
            .unwrap_or_default(),
        gbit_per_s: is_bandwidth.then_some(rate * bytes_per_message * 8e-9),
        messages_per_s: is_bandwidth.then_some(rate),
        lost: (!plan.is_reliable()).then_some(lost),
        verified_bytes: plan.verify.then_some(client.verified_bytes.saturating_add(server.verified_bytes)),
        load_gbit_per_s: client.load_gbit_per_s,
        client: side(client),
        server: side(server),
        ..Measurement::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::plan::{Extent, Operation, Transport};

    #[test]
    fn only_datagrams_that_arrived_count() {
        let rc = Plan::new(Test::Bandwidth, Operation::Send, 1000, Extent::Seconds(1.0));
        let client = Tally { sent: 4_000_000, send_seconds: 1.0, cpu: CpuUse(0.5), ..Tally::default() };
        let server = Tally { received: 1_000_000, receive_seconds: 2.0, ..Tally::default() };
        let reliable = measurement(String::new(), &rc, &client, &server);
        assert_eq!((reliable.gbit_per_s, reliable.lost), (Some(32.0), None));
        assert_eq!(reliable.client.unwrap().cpu_ns_per_message, 125.0);
        let lossy = measurement(String::new(), &Plan { transport: Transport::Ud, ..rc }, &client, &server);
        assert_eq!((lossy.gbit_per_s, lossy.lost), (Some(4.0), Some(3_000_000)));
    }
}
