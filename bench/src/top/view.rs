//! Lays a sample out for a terminal.

use std::cmp::Reverse;

use adverb_page::units::{bit_rate, count, counted, time};
use adverb_page::{Table, join, printable};

use super::sample::{Counters, Device, QueuePair, Rates, Sample};

const NOTHING: &str = "None of your processes has a software device open.\n";

/// Every device, each with at most `limit` of its queue pairs: the failed and the stuck first, and then the busiest.
pub fn text(sample: &Sample, limit: usize) -> String {
    if sample.processes.is_empty() {
        return NOTHING.into();
    }
    let processes = sample.processes.iter().map(|process| {
        let devices: String = process.devices.iter().map(|device| describe(device, limit)).collect();
        format!("{} {}\n{}", process.pid, printable(&process.command), textwrap::indent(&devices, "  "))
    });
    processes.collect::<Vec<_>>().join("\n")
}

/// As many queue pairs as fit.
pub fn screen(sample: &Sample, rows: usize, columns: usize) -> String {
    let height =
        |text: &str| text.lines().map(|line| line.chars().count().div_ceil(columns).max(1)).sum::<usize>();
    let limits: Vec<_> = (1..=rows).collect();
    let limit = limits.partition_point(|&limit| height(&text(sample, limit)) < rows);
    let (all, mut used) = (text(sample, limit.max(1)), 0);
    if height(&all) < rows {
        return all;
    }
    let shown = all.split_inclusive('\n').take_while(|line| {
        used += height(line);
        used + 1 < rows
    });
    shown.chain(["There is more: use --pid or --once.\n"]).collect()
}

fn describe(device: &Device, limit: usize) -> String {
    let name = printable(&device.name);
    if let Some(reason) = &device.silent {
        return format!("{name}: {}\n", printable(reason));
    }
    let traffic = device.rates.map(|Rates { bytes_sent, bytes_received, .. }| {
        format!("{} out, {} in", rate(bytes_sent), rate(bytes_received))
    });
    let faults = device.faults.as_ref().map(|faults| format!("faults on purpose: {}", printable(faults)));
    let drops = device.counters.iter().filter(|&(name, &value)| value > 0 && name.starts_with("dropped_"));
    let drops = drops.map(|(name, &value)| format!("{} {}", printable(name), count(value)));
    let parts = [counted(device.qps.len() as u64, "queue pair")]
        .into_iter()
        .chain(traffic)
        .chain(faults)
        .chain(drops);
    let mut text = format!("{name}: {}\n", join(parts));

    let mut shown: Vec<_> = device.qps.iter().collect();
    let volume =
        |qp: &QueuePair| qp.rates.map_or(0, |rates| (rates.bytes_sent + rates.bytes_received) as u64);
    shown.sort_by_key(|qp| (!qp.stuck, qp.last_error.is_none(), Reverse(volume(qp))));
    shown.truncate(limit);
    if !shown.is_empty() {
        text += &textwrap::indent(&table(&shown).to_string(), "  ");
    }
    if shown.len() < device.qps.len() {
        text += &format!("  and {} more\n", count((device.qps.len() - shown.len()) as u64));
    }
    text + &remarks(&shown)
}

fn table(qps: &[&QueuePair]) -> Table {
    let counter = |counters: &Counters, name| count(counters.get(name).copied().unwrap_or(0));
    let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
    let rows = qps.iter().map(|qp| {
        let peer_qpn = qp.peer_qpn.map(|qpn| format!(" {qpn:#x}")).unwrap_or_default();
        [
            format!("{:#x}", qp.qpn),
            qp.qp_type.clone(),
            qp.state.clone(),
            or_dash(qp.peer.as_ref().map(|peer| format!("{peer}{peer_qpn}"))),
            or_dash(qp.wire.clone()),
            or_dash(qp.link.clone()),
            or_dash(qp.rates.map(|rates| rate(rates.bytes_sent))),
            or_dash(qp.rates.map(|rates| rate(rates.bytes_received))),
            count(qp.sends_outstanding.into()),
            count(qp.receives_posted.into()),
            or_dash(qp.round_trip_ns.map(|ns| time(ns as f64))),
            counter(&qp.counters, "retransmissions"),
            counter(&qp.counters, "rnr_naks_received"),
        ]
    });
    let header = [
        "QP", "type", "state", "peer", "wire", "link", "out", "in", "sends", "recvs", "RTT", "resent", "RNR",
    ];
    Table::new(header, 6, rows)
}

/// Errors and waits in words. Queue pairs with the same words share a line.
fn remarks(qps: &[&QueuePair]) -> String {
    let mut lines: Vec<(String, u32, u64)> = Vec::new();
    for qp in qps {
        let error = qp.last_error.as_ref().map(|error| format!("last error: {error}"));
        let mood = if qp.stuck { "stuck" } else { "idle" };
        let wait = qp.waiting_for.as_ref().map(|what| format!("{mood}, waiting for {what}"));
        for words in error.into_iter().chain(wait) {
            match lines.iter_mut().find(|(known, ..)| *known == words) {
                Some((.., others)) => *others += 1,
                None => lines.push((words, qp.qpn, 0)),
            }
        }
    }
    let lines = lines.iter().map(|(words, qpn, others)| {
        let others = if *others > 0 { format!(" and {} more", count(*others)) } else { String::new() };
        format!("  {qpn:#x}{others}: {}.\n", printable(words))
    });
    lines.collect()
}

fn rate(bytes_per_s: f64) -> String {
    bit_rate(bytes_per_s * 8.0 / 1e9)
}
