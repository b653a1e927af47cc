//! Lays a summary out for people.

use std::cmp::Reverse;

use adverb::wire::channel::{DATAGRAM, HELLO};

use super::scan::{IWARP, Layout};
use super::summary::{Channel, Counts, Flow, Handshake, Outcome, Rdma, Spread, Summary};
use adverb_page::units::{bit_rate, bytes, count, counted, size, time};
use adverb_page::{Body, Facts, Section, Table, facts, join};

pub fn findings(summary: &Summary) -> Option<Section> {
    let title = if summary.rdma.is_empty() { "Likely reasons" } else { "Findings" };
    Section::new(title, Body::List(summary.findings.iter().map(|finding| finding.text.clone()).collect()))
}

/// The counts, with at most `top` flows and handshakes.
pub fn sections(summary: &Summary, top: usize) -> Vec<Section> {
    let rdma = &summary.rdma;
    let sections = [
        Section::new("Capture", Body::Facts(overview(summary))),
        Section::new("Protocols", Body::Table(protocols(summary))),
        Section::new("Top conversations", Body::Table(conversations(summary))),
        Section::new(
            if rdma.channels.is_empty() { "RoCE and InfiniBand" } else { "RoCE and channels" },
            Body::Facts(totals(rdma)),
        ),
        Section::new("Handshakes", Body::Table(handshakes(&rdma.handshakes, top))),
        Section::new("Channels", Body::Table(channels(&rdma.channels, top))),
        Section::new("Flows", Body::Cards(flows(&rdma.flows, top))),
    ];
    sections.into_iter().flatten().collect()
}

fn overview(summary: &Summary) -> Facts {
    facts([
        ("packets", count(summary.packets)),
        ("size", bytes(summary.bytes)),
        ("duration", time(summary.duration_ns as f64)),
        ("mean packet", format!("{:.1} B", summary.mean_packet_bytes)),
        ("mean gap", time(summary.mean_gap_ns)),
    ])
}

fn protocols(summary: &Summary) -> Table {
    let percent = |part: u64, whole: u64| format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64);
    let rows = summary.protocols.iter().map(|share| {
        let (of_packets, of_bytes) =
            (percent(share.packets, summary.packets), percent(share.bytes, summary.bytes));
        [share.protocol.clone(), count(share.packets), of_packets, bytes(share.bytes), of_bytes]
    });
    Table::new(["protocol", "packets", "share", "bytes", "share"], 1, rows)
}

fn conversations(summary: &Summary) -> Table {
    let rows = summary.conversations.iter().map(|talk| {
        let service = talk.service.clone().unwrap_or_default();
        [talk.ends.join(" ↔ "), talk.protocol.clone(), service, count(talk.packets), bytes(talk.bytes)]
    });
    Table::new(["between", "protocol", "service", "packets", "bytes"], 3, rows)
}

fn totals(rdma: &Rdma) -> Facts {
    if rdma.counts.packets == 0 {
        return Facts::new();
    }
    let opcodes = (0..=u8::MAX).filter_map(|code| {
        Some(format!("{} {}", count(*rdma.opcodes.get(&code.to_string())?), opcode_name(code)))
    });
    let merged = match rdma.merged_datagrams {
        0 => String::new(),
        merged => format!("some from {} that GSO or GRO merged", counted(merged, "datagram")),
    };
    let mut all =
        facts([("packets", join([count(rdma.counts.packets), merged])), ("by opcode", join(opcodes))]);
    all.extend(health(&rdma.counts, "ICRC"));
    all
}

/// `Write First (6)`, `XRC Acknowledge (177)`.
fn opcode_name(code: u8) -> String {
    let Some(Layout { opcode, service, .. }) = Layout::of(code) else {
        let name = match code {
            DATAGRAM => "channel datagram",
            HELLO => "channel hello",
            _ => "other",
        };
        return format!("{name} ({code})");
    };
    let service = if opcode.code() == code { String::new() } else { format!("{service} ") };
    let position = if opcode.has_payload() { format!(" {:?}", opcode.position()) } else { String::new() };
    format!("{service}{:?}{position} ({code})", opcode.operation())
}

/// `3 right, 1 wrong`, without the kinds that have none.
fn kinds<'a>(amounts: impl IntoIterator<Item = (u64, &'a str)>) -> String {
    let present = amounts.into_iter().filter(|&(amount, _)| amount > 0);
    join(present.map(|(amount, kind)| format!("{} {kind}", count(amount))))
}

fn health(counts: &Counts, checksum: &str) -> Facts {
    let (naks, ecn) = (&counts.naks_by_kind, &counts.ecn);
    let naks = [
        (naks.sequence, "sequence"),
        (naks.receiver_not_ready, "receiver not ready"),
        (naks.invalid_request, "invalid request"),
        (naks.remote_access, "remote access"),
        (naks.remote_operation, "remote operation"),
        (naks.other, "other"),
    ];
    facts([
        (
            checksum,
            kinds([
                (counts.icrc_ok, "right"),
                (counts.icrc_bad, "wrong"),
                (counts.icrc_not_checked, "not checked"),
            ]),
        ),
        (
            "recovery",
            format!("{} retransmitted, {}", count(counts.retransmitted), counted(counts.gaps, "gap")),
        ),
        ("NAKs", kinds(naks)),
        (
            "ECN",
            kinds([(ecn.not_ect, "not ECT"), (ecn.ect0, "ECT(0)"), (ecn.ect1, "ECT(1)"), (ecn.ce, "CE")]),
        ),
        ("CNPs", if counts.cnps > 0 { count(counts.cnps) } else { String::new() }),
    ])
}

fn handshakes(all: &[Handshake], top: usize) -> Table {
    let mut failures_first: Vec<_> = all.iter().collect();
    failures_first
        .sort_by_key(|handshake| matches!(handshake.outcome, Outcome::Established | Outcome::Disconnected));
    let rows = failures_first.into_iter().take(top).map(|handshake| {
        let outcome = join([
            format!("{:?}", handshake.outcome).to_lowercase(),
            handshake.reason.clone().unwrap_or_default(),
        ]);
        let setup = handshake.setup_ns.map(|ns| time(ns as f64)).unwrap_or_default();
        [handshake.name(), handshake.messages.join(", "), outcome, setup]
    });
    let rest = left_out(all.len(), top).map(|rest| [rest, String::new(), String::new(), String::new()]);
    Table::new(["connection", "messages", "outcome", "set-up"], 3, rows.chain(rest))
}

fn channels(all: &[Channel], top: usize) -> Table {
    let mut largest_first: Vec<_> = all.iter().collect();
    largest_first.sort_by_key(|channel| Reverse(channel.stream_bytes));
    let rows = largest_first.into_iter().take(top).map(|channel| {
        let Counts { packets, retransmitted, gaps, .. } = channel.counts;
        let [packets, again, probes, gaps, late] =
            [packets, retransmitted, channel.probes, gaps, channel.reordered].map(count);
        [channel.name(), packets, bytes(channel.stream_bytes), again, probes, gaps, late]
    });
    let rest = left_out(all.len(), top)
        .map(|rest| std::array::from_fn(|at| if at == 0 { rest.clone() } else { String::new() }));
    Table::new(
        ["direction", "datagrams", "stream", "sent again", "as probes", "gaps", "reordered"],
        1,
        rows.chain(rest),
    )
}

fn flows(all: &[Flow], top: usize) -> Vec<(String, Facts)> {
    let mut largest_first: Vec<_> = all.iter().collect();
    largest_first.sort_by_key(|flow| Reverse(flow.counts.packets));
    let cards = largest_first.into_iter().take(top).map(|flow| {
        let kind = format!("{} {}", flow.protocol, flow.service);
        (format!("{} ({})", flow.name(), kind.trim_end()), flow_facts(flow))
    });
    cards.chain(left_out(all.len(), top).map(|rest| (rest, Facts::new()))).collect()
}

fn left_out(all: usize, top: usize) -> Option<String> {
    (all > top).then(|| format!("and {} more; --json lists all", count((all - top) as u64)))
}

fn flow_facts(flow: &Flow) -> Facts {
    let spread = |values: &Option<Spread>, unit: fn(u64) -> String| match values {
        None => String::new(),
        Some(values) if values.min == values.max => unit(values.min),
        Some(Spread { count, min, p50, p99, max, .. }) => {
            // It takes 100 values for one to lie beyond the 99th percentile.
            let p99 = if *count >= 100 { format!("p99 {}", unit(*p99)) } else { String::new() };
            join([format!("median {}", unit(*p50)), p99, format!("from {} to {}", unit(*min), unit(*max))])
        }
    };
    let goodput = flow.goodput_gbit_per_s.map(|rate| {
        format!("{} ({} in {})", bit_rate(rate), bytes(flow.payload_bytes), time(flow.duration_ns as f64))
    });
    let path_mtu = flow.path_mtu.map(|mtu| format!("path MTU {mtu}"));
    let mut all = facts([
        ("packets", join([count(flow.counts.packets), path_mtu.unwrap_or_default()])),
        (
            "operations",
            kinds(flow.operations.iter().map(|(name, &amount)| (amount, name.as_str()))).replace('_', " "),
        ),
        ("message size", spread(&flow.message_bytes, size)),
        ("goodput", goodput.unwrap_or_default()),
        ("ACK latency", spread(&flow.ack_latency_ns, |ns| time(ns as f64))),
    ]);
    all.extend(health(&flow.counts, if flow.protocol == IWARP { "MPA CRC" } else { "ICRC" }));
    all
}
