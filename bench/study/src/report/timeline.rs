//! Where an xskrtt round trip spends its time.

use adverb_harness::results::carries;
use adverb_harness::xskrtt::summary::{Basis, Summary};
use adverb_page::Table;
use adverb_page::units::{count, number, time};
use plotters::style::RGBColor;

use super::chart::{Figure, Look, Mark, Plot, Row, Rows, Scale};

const WHOLE: RGBColor = RGBColor(0x4a, 0x53, 0x61);
const CLIENT: RGBColor = RGBColor(0x1f, 0x62, 0xd0);
const NETWORK: RGBColor = RGBColor(0x2e, 0x8b, 0x4f);
const SERVER: RGBColor = RGBColor(0xe8, 0x71, 0x0a);

/// The medians, each inside the part that holds it. `None` without a round trip.
///
/// Only lengths are measured, so a part is drawn in the middle of its parent, or at the end that it belongs to.
pub fn figure(summary: &Summary, name: String, title: String) -> Option<Figure> {
    let whole = summary.median("SW_RTT")?.0 as f64 / 1000.0;
    let parts = [
        ("SW_RTT", 0, 0.5, WHOLE),
        ("TX_XSK_TO_DEV", 1, 0.0, CLIENT),
        ("HW_RTT", 1, 0.5, NETWORK),
        ("PEER_TIME", 2, 0.5, SERVER),
        ("PEER_XSK_TIME", 3, 0.5, SERVER),
        ("RX_XDP_TO_XSK", 1, 1.0, CLIENT),
    ];
    let rows = parts.into_iter().filter_map(|(name, depth, share_before, colour)| {
        let (ns, basis) = summary.median(name)?;
        let length = ns as f64 / 1000.0;
        let start = (whole - length).max(0.0) * share_before;
        Some(Row {
            // SVG drops leading spaces, but not those that forbid a line break.
            label: format!("{}{name}\u{a0}\u{a0}\u{a0}", "\u{a0}".repeat(2 * depth)),
            look: Look { colour, is_pale: false },
            mark: Mark::Span([start, start + length]),
            value: format!("{} {}", number(length), if basis == Basis::Hardware { "hw" } else { "sw" }),
        })
    });
    let plot = Plot::Rows(Rows { scale: Scale::Linear, groups: vec![(String::new(), rows.collect())] });
    let subtitle = "µs, medians, from hardware (hw) or software (sw) timestamps.".into();
    Some(Figure { name, title, subtitle, plot })
}

pub fn table(summary: &Summary) -> Table {
    let rows = summary.figures.iter().map(|figure| {
        let [p50, p99] = [
            figure.ns.map(|ns| ns.p50),
            figure.ns.and_then(|ns| ns.p99).filter(|_| carries(figure.samples, 99.0)),
        ]
        .map(|ns| ns.map(|ns| time(ns as f64)).unwrap_or_default());
        [figure.name.clone(), figure.basis.to_string(), p50, p99, count(figure.samples)]
    });
    Table::new(["figure", "timestamps", "median", "p99", "probes"], 2, rows)
}
