//! A run as a diagram and a table, as plain lines, or as JSON.

use std::io::{self, BufWriter, Write};
use std::net::SocketAddr;

use adverb::xsk::Info;
use anyhow::Result;
use serde::Serialize;

use super::args::Args;
use super::figures::{self, NAMES, Probe, Value};
use super::summary::{Counts, Figure, Summary};

/// The diagram's rows from the outside in, each with the stretches that it covers. Those run between ten moments:
/// submitted, at the driver, on the wire, at the server's NIC, in its user space, and so on back.
const ROWS: [(&str, &[(usize, usize)]); 10] = [
    ("SW_RTT", &[(0, 9)]),
    ("SW_TIME", &[(0, 2), (7, 9)]),
    ("TX_XSK_TO_DEV", &[(0, 1)]),
    ("RX_XDP_TO_XSK", &[(8, 9)]),
    ("HW_TIME", &[(1, 2), (7, 8)]),
    ("HW_RTT", &[(2, 7)]),
    ("FABRIC_RTT", &[(2, 3), (6, 7)]),
    ("PEER_TIME", &[(3, 6)]),
    ("PEER_DRV_TIME", &[(3, 4), (5, 6)]),
    ("PEER_XSK_TIME", &[(4, 5)]),
];
const HEADING: &str = "                client         server              client
               user drv  NIC  NIC  user user NIC  NIC  XDP  user";
/// Columns from one moment to the next.
const STEP: usize = 5;

pub fn print_probe(args: &Args, index: u32, probe: &Probe) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    writeln!(out, "probe {}", index + 1)?;
    (if args.plain { write_lines } else { write_diagram })(&mut out, &probe.figures())?;
    writeln!(out)?;
    Ok(out.flush()?)
}

pub fn print_run(args: &Args, info: &Info, peer: SocketAddr, counts: Counts, probes: &[Probe]) -> Result<()> {
    #[derive(Serialize)]
    struct Document<'a> {
        schema: u32,
        #[serde(flatten)]
        summary: &'a Summary,
        description: &'a str,
        probes: &'a [Probe],
    }
    let summary = Summary {
        interface: args.interface.clone(),
        mode: info.mode.to_string(),
        peer: peer.to_string(),
        size: args.request_len(),
        counts,
        figures: figures::summarise(probes),
    };
    let mut out = BufWriter::new(io::stdout().lock());
    if args.json {
        let document = Document { schema: 1, summary: &summary, description: &info.description, probes };
        serde_json::to_writer(&mut out, &document)?;
        writeln!(out)?;
    } else {
        write_summary(&mut out, &summary, args.plain)?;
    }
    Ok(out.flush()?)
}

fn write_summary(out: &mut dyn Write, summary: &Summary, plain: bool) -> io::Result<()> {
    let Counts { sent, complete, partial, lost, late, duplicate, foreign } = summary.counts;
    if lost < sent {
        let medians = NAMES.map(|name| summary.median(name));
        writeln!(out, "medians, {} bytes to {}", summary.size, summary.peer)?;
        if plain {
            write_lines(out, &medians)?;
        } else {
            write_diagram(out, &medians)?;
            write_table(out, &summary.figures)?;
        }
        writeln!(out)?;
    }
    writeln!(
        out,
        "{sent} probes: {complete} complete, {partial} partial, {lost} lost; \
         packets: {late} late, {duplicate} duplicate, {foreign} foreign"
    )
}

fn write_lines(out: &mut dyn Write, values: &[Value; 10]) -> io::Result<()> {
    NAMES.iter().zip(values).try_for_each(|(name, value)| match value {
        Some((ns, basis)) => writeln!(out, "{name} {ns}ns {basis}"),
        None => writeln!(out, "{name} unavailable"),
    })
}

fn write_diagram(out: &mut dyn Write, values: &[Value; 10]) -> io::Result<()> {
    writeln!(out, "{HEADING}")?;
    for (name, stretches) in ROWS {
        let mut bar = [' '; 9 * STEP + 1];
        for &(from, to) in stretches {
            bar[from * STEP..to * STEP].fill('-');
            (bar[from * STEP], bar[to * STEP]) = ('|', '|');
        }
        write!(out, "{name:<16}{}", String::from_iter(bar))?;
        let note = if name == "HW_TIME" { ", an upper bound" } else { "" };
        match NAMES.iter().zip(values).find_map(|(&known, value)| value.filter(|_| known == name)) {
            Some((ns, basis)) => writeln!(out, " {ns:>9} ns  {basis}{note}")?,
            None => writeln!(out, "{:15}unavailable", "")?,
        }
    }
    Ok(())
}

fn write_table(out: &mut dyn Write, figures: &[Figure]) -> io::Result<()> {
    let row = |cells: [String; 7]| cells.map(|cell| format!(" {cell:>9}")).concat();
    let heading = ["min", "p50", "p90", "p99", "p99.9", "max", "probes"].map(String::from);
    writeln!(out, "\n{:<14}{}  stamps", "ns", row(heading))?;
    for Figure { name, basis, samples, ns } in figures {
        let cells =
            ns.map(|ns| [Some(ns.min), Some(ns.p50), ns.p90, ns.p99, ns.p999, Some(ns.max), Some(*samples)]);
        let cells =
            cells.unwrap_or_default().map(|cell| cell.map_or("-".into(), |number| number.to_string()));
        writeln!(out, "{name:<14}{}  {basis}", row(cells))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_diagram_nests_the_example() {
        let probe = Probe { peer_xsk: None, ..figures::tests::example([1, 2, 3]) };
        let mut text = Vec::new();
        write_diagram(&mut text, &probe.figures()).unwrap();
        let expected = "
SW_RTT          |--------------------------------------------|     16645 ns  software
SW_TIME         |---------|                        |---------|      7108 ns  hardware
TX_XSK_TO_DEV   |----|                                              1502 ns  software
RX_XDP_TO_XSK                                           |----|      1973 ns  software
HW_TIME              |----|                        |----|           3633 ns  hardware, an upper bound
HW_RTT                    |------------------------|                9537 ns  hardware
FABRIC_RTT                |----|              |----|                1982 ns  hardware
PEER_TIME                      |--------------|                     7555 ns  hardware
PEER_DRV_TIME                  |----|    |----|                              unavailable
PEER_XSK_TIME                       |----|                                   unavailable
";
        assert_eq!(String::from_utf8(text).unwrap(), HEADING.to_owned() + expected);
    }
}
