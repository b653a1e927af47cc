//! One report: its charts, and the page and the files that they make.

use anyhow::{Context as _, Result};
use maud::{Markup, PreEscaped, html};
use serde::Deserialize;

use super::chart::{Figure, svg};
use super::figures::Figures;
use super::series::letter;
use super::{context, timeline};
use crate::page::{self, Body};
use crate::results::Document;
use crate::xskrtt;

/// Flows and handshakes of a capture that the page shows.
const TOP: usize = 4;

pub struct Sheet<'a> {
    runs: Vec<Run<'a>>,
    figures: Figures,
}

struct Run<'a> {
    document: &'a Document,
    /// `A: `, or nothing if it is the only run.
    prefix: String,
    xskrtt: Option<xskrtt::summary::Summary>,
    timeline: Option<Figure>,
    capture: Option<adverb_analyze::Summary>,
}

impl<'a> Sheet<'a> {
    pub fn new(documents: &'a [Document]) -> Result<Self> {
        let runs = documents.iter().enumerate().map(|(index, document)| {
            let context = &document.context;
            let damaged = |part| format!("the {part} in run {} is damaged", letter(index));
            let xskrtt = context.xskrtt.as_ref().map(Deserialize::deserialize).transpose();
            let xskrtt = xskrtt.with_context(|| damaged("xskrtt summary"))?;
            let capture = context.capture.as_ref().map(Deserialize::deserialize).transpose();
            let (prefix, name) = match documents.len() {
                1 => (String::new(), "xskrtt".into()),
                _ => {
                    (format!("{}: ", letter(index)), format!("xskrtt-{}", letter(index).to_ascii_lowercase()))
                }
            };
            let title = format!("{prefix}One AF_XDP round trip");
            let timeline = xskrtt.as_ref().and_then(|summary| timeline::figure(summary, name, title));
            Ok(Run {
                document,
                prefix,
                xskrtt,
                timeline,
                capture: capture.with_context(|| damaged("capture summary"))?,
            })
        });
        Ok(Self { runs: runs.collect::<Result<_>>()?, figures: Figures::of(documents) })
    }

    fn provenance(&self) -> Vec<String> {
        self.runs.iter().map(|run| run.prefix.clone() + &context::provenance(&run.document.context)).collect()
    }

    /// Each chart by itself with where it was measured, and the headline's two together. Names and contents.
    pub fn drawings(&self) -> Result<Vec<(String, String)>> {
        let Figures { headline, latency, bandwidth, cpu } = &self.figures;
        let timelines = self.runs.iter().filter_map(|run| run.timeline.as_ref());
        let single = latency.iter().chain(bandwidth).chain(cpu).chain(timelines);
        let all = single
            .map(|figure| (figure.name.as_str(), vec![figure]))
            .chain([("headline", headline.iter().collect())]);
        let footer = self.provenance();
        (all.filter(|(_, figures)| !figures.is_empty()))
            .map(|(name, figures)| Ok((format!("{name}.svg"), svg(&figures, &footer)?)))
            .collect()
    }

    pub fn html(&self) -> Result<String> {
        let sections = [
            ("latency", "Latency", grid(&self.figures.latency)?),
            ("bandwidth", "Bandwidth", grid(&self.figures.bandwidth)?),
            ("cpu", "CPU cost", grid(&self.figures.cpu)?),
            ("xskrtt", "Inside a round trip", self.each(Run::xskrtt)?),
            ("capture", "On the wire", self.each(|run| Ok(run.capture()))?),
            ("skipped", "What could not run", self.each(|run| Ok(run.skipped()))?),
            ("set-up", "Set-up", self.each(|run| Ok(run.set_up()))?),
            ("figures", "All figures", self.each(|run| Ok(run.tables()))?),
        ];
        let sections = sections.iter().filter(|(.., body)| !body.0.is_empty());
        let content = html! {
            @for line in self.provenance() { p.quiet { (line) } }
            nav { @for (id, title, _) in sections.clone() { a href={ "#" (id) } { (title) } } }
            @if self.runs.iter().any(|run| !run.document.context.notes.is_empty()) {
                .notes { @for run in &self.runs { @for note in &run.document.context.notes { p { (run.prefix) (note) } } } }
            }
            @for (id, title, body) in sections { section id=(id) { h2 { (title) } (body) } }
        };
        Ok(page::document("adverb report", &content))
    }

    /// What each run has to show, under its name if there are several.
    fn each(&self, part: impl Fn(&Run<'a>) -> Result<Markup>) -> Result<Markup> {
        Ok(html! {
            @for run in &self.runs {
                @let body = part(run)?;
                @if !body.0.is_empty() && self.runs.len() > 1 { h3 { (run.prefix) (run.document.context.label) } }
                (body)
            }
        })
    }
}

impl Run<'_> {
    fn xskrtt(&self) -> Result<Markup> {
        let Some(summary) = &self.xskrtt else { return Ok(html! {}) };
        let counts = summary.counts;
        Ok(html! {
            p {
                "Bare AF_XDP without RDMA, on " (summary.interface) " in " (summary.mode) " mode. Of " (counts.sent)
                " probes, " (counts.lost) " were lost. The bars' lengths are measured; their places show only what holds what."
            }
            .grid { @if let Some(timeline) = &self.timeline { (figure(timeline)?) } (timeline::table(summary)) }
        })
    }

    fn capture(&self) -> Markup {
        let Some(summary) = &self.capture else { return html! {} };
        html! {
            p.verdict { (summary.verdict) }
            @for remark in summary.findings.iter().chain(&summary.warnings) { p { (remark.text) } }
            details open[self.prefix.is_empty()] {
                summary { "Counts and flows" }
                @for section in adverb_analyze::view::sections(summary, TOP) { h3 { (section.title) } (section.body) }
            }
        }
    }

    fn skipped(&self) -> Markup {
        let skipped = &self.document.context.skipped;
        html! { @if !skipped.is_empty() { ul { @for test in skipped { li { b { (test.name) } ": " (test.reason) } } } } }
    }

    fn set_up(&self) -> Markup {
        html! { (Body::Cards(context::cards(&self.document.context))) }
    }

    fn tables(&self) -> Markup {
        let results = &self.document.results;
        let tables =
            [("Latency", context::latency_table(results)), ("Bandwidth", context::bandwidth_table(results))];
        html! { @for (title, table) in tables { @if !table.is_empty() { details { summary { (title) } (table) } } } }
    }
}

fn grid(figures: &[Figure]) -> Result<Markup> {
    Ok(html! { @if !figures.is_empty() { .grid { @for each in figures { (figure(each)?) } } } })
}

/// plotters has escaped the text in it.
fn figure(figure: &Figure) -> Result<Markup> {
    Ok(html! { figure aria-label=(figure.title) { (PreEscaped(svg(&[figure], &[])?)) } })
}
