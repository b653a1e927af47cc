//! What a reader must know to judge the figures.

use adverb_harness::results::{Document, Measurement};
use adverb_page::units;

use super::programme::LARGE;

pub fn on(document: &Document) -> Vec<String> {
    let has = |wanted: fn(&Measurement) -> bool| document.results.iter().any(wanted);
    let batching = format!(
        "adverb sends many messages in one system call, and a TCP write of the same size cannot. The {} column \
         shows TCP at its best, with large writes.",
        units::size(LARGE.into())
    );
    let tools = "Other tools keep their own habits: ping waits 2 ms between probes and prints whole microseconds, \
                 and iperf3 has no warm-up. The latencies of UCX and perftest are doubled, to make round trips.";
    let spinning = "A side that spins uses a whole core, however little it moves. ICMP is answered inside the \
                    kernel, and never reaches a program.";
    let wires = "Between two adverb devices the wire is the channel, which fills each packet. With an RDMA NIC or Soft-RoCE \
                 as its peer, adverb speaks standard RoCEv2, as in the rows with wire=roce.";
    let notes = [
        document.note_on_faults(),
        above_line_rate(document),
        (has(|result| result.wire == "channel") && has(|result| result.wire == "roce")).then(|| wires.into()),
        has(|result| result.gbit_per_s.is_some()).then_some(batching),
        has(|result| result.rtt_ns.is_some()).then(|| spinning.into()),
        has(|result| result.family == "tool").then(|| tools.into()),
    ];
    notes.into_iter().flatten().collect()
}

fn above_line_rate(document: &Document) -> Option<String> {
    let hosts = [&document.context.client, &document.context.server];
    let rates =
        hosts.into_iter().filter_map(|host| Some((host.nic.as_ref()?, host.nic.as_ref()?.gbit_per_s?)));
    let (nic, line_rate) = rates.min_by(|a, b| a.1.total_cmp(&b.1))?;
    let too_fast = |result: &&Measurement| result.mtu.is_some() && result.gbit_per_s > Some(line_rate);
    let mut names: Vec<_> =
        document.results.iter().filter(too_fast).map(|result| result.name.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    (!names.is_empty()).then(|| {
        format!(
            "{} exceeded the line rate of {}, {}. That traffic did not cross this link: it stayed in the host or \
             took another NIC, and says nothing about this one.",
            names.join(" and "),
            nic.name,
            units::bit_rate(line_rate)
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use adverb_harness::results::Nic;

    #[test]
    fn only_network_traffic_can_exceed_the_slower_nic() {
        let result = |name: &str, mtu, gbit_per_s| Measurement {
            name: name.into(),
            mtu,
            gbit_per_s: Some(gbit_per_s),
            ..Measurement::default()
        };
        let nic =
            |name: &str, rate| Some(Nic { name: name.into(), gbit_per_s: Some(rate), ..Nic::default() });
        let results = vec![result("TCP", Some(1500), 9.4), result("adverb shm", None, 90.0)];
        let mut document = Document { results, ..Document::default() };
        (document.context.client.nic, document.context.server.nic) = (nic("fast", 100.0), nic("slow", 10.0));
        assert_eq!(above_line_rate(&document), None);
        document.results.push(result("adverb udp", Some(1500), 30.0));
        assert!(
            above_line_rate(&document)
                .unwrap()
                .starts_with("adverb udp exceeded the line rate of slow, 10.0")
        );
    }
}
