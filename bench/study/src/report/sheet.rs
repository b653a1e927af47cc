//! One report: its charts, and the page and the files that they make.

use adverb_harness::results::{Document, Skipped};
use adverb_harness::xskrtt;
use adverb_page::{self as page, Body};
use anyhow::{Context as _, Result};
use maud::{Markup, PreEscaped, html};
use serde::Deserialize;

use super::chart::{Figure, svg};
use super::figures::Figures;
use super::series::letter;
use super::stored::Stored;
use super::{context, differences, timeline};

/// Flows and handshakes of a capture that the page shows.
const TOP: usize = 4;

pub struct Sheet {
    runs: Vec<Run>,
    figures: Figures,
    differences: page::Facts,
}

struct Run {
    document: Document,
    /// `A: `, or nothing if it is the only run.
    prefix: String,
    xskrtt: Option<xskrtt::summary::Summary>,
    timeline: Option<Figure>,
    traces: Vec<Figure>,
    capture: Option<adverb_analyze::Summary>,
}

impl Sheet {
    pub fn new(stored: &[Stored]) -> Result<Self> {
        let documents: Vec<_> =
            stored.iter().map(|run| without_unfounded_percentiles(&run.document)).collect();
        let (figures, differences) = (Figures::of(&documents), differences::between(&documents));
        let runs = documents.into_iter().zip(stored).enumerate().map(
            |(index, (document, Stored { traces, .. }))| {
                let context = &document.context;
                let damaged = |part| format!("the {part} in run {} is damaged", letter(index));
                let xskrtt = context.xskrtt.as_ref().map(Deserialize::deserialize).transpose();
                let xskrtt = xskrtt.with_context(|| damaged("xskrtt summary"))?;
                let capture = context.capture.as_ref().map(Deserialize::deserialize).transpose();
                let capture = capture.with_context(|| damaged("capture summary"))?;
                let (prefix, suffix) = match stored.len() {
                    1 => (String::new(), String::new()),
                    _ => (format!("{}: ", letter(index)), format!("-{}", letter(index).to_ascii_lowercase())),
                };
                let title = format!("{prefix}One AF_XDP round trip");
                let timeline = xskrtt
                    .as_ref()
                    .and_then(|summary| timeline::figure(summary, format!("xskrtt{suffix}"), title));
                let traces = (1..)
                    .zip(traces)
                    .map(|(at, trace)| trace.figure(format!("over-time{suffix}-{at}"), &prefix));
                Ok(Run { traces: traces.collect(), document, prefix, xskrtt, timeline, capture })
            },
        );
        Ok(Self { runs: runs.collect::<Result<_>>()?, figures, differences })
    }

    fn traces(&self) -> impl Iterator<Item = &Figure> {
        self.runs.iter().flat_map(|run| &run.traces)
    }

    fn provenance(&self) -> Vec<String> {
        self.runs.iter().map(|run| run.prefix.clone() + &context::provenance(&run.document.context)).collect()
    }

    /// Each chart by itself with where it was measured, and the headline's two together. Names and contents.
    pub fn drawings(&self) -> Result<Vec<(String, String)>> {
        let Figures { headline, latency, bandwidth, cpu } = &self.figures;
        let timelines = self.runs.iter().filter_map(|run| run.timeline.as_ref());
        let single = latency.iter().chain(bandwidth).chain(cpu).chain(timelines).chain(self.traces());
        let all = single
            .map(|figure| (figure.name.as_str(), vec![figure]))
            .chain([("headline", headline.iter().collect())]);
        let mut footer = self.provenance();
        if !self.differences.is_empty() {
            footer.push(format!(
                "They differ in: {}",
                page::join(self.differences.iter().map(|fact| fact.0.clone()))
            ));
        }
        (all.filter(|(_, figures)| !figures.is_empty()))
            .map(|(name, figures)| Ok((format!("{name}.svg"), svg(&figures, &footer)?)))
            .collect()
    }

    pub fn html(&self) -> Result<String> {
        let sections = [
            ("differences", "What differs", self.differences()),
            ("latency", "Latency", grid(&self.figures.latency)?),
            ("over-time", "Over time", grid(self.traces())?),
            ("bandwidth", "Bandwidth", grid(&self.figures.bandwidth)?),
            ("cpu", "CPU cost", grid(&self.figures.cpu)?),
            ("xskrtt", "Inside a round trip", self.each(Run::xskrtt)?),
            ("capture", "On the wire", self.each(|run| Ok(run.capture()))?),
            ("skipped", "What could not run", self.each(|run| Ok(run.skipped()))?),
            ("set-up", "Set-up", self.each(|run| Ok(run.set_up()))?),
            ("figures", "All figures", self.each(|run| Ok(run.tables()))?),
        ];
        let sections = sections.iter().filter(|(.., body)| !body.0.is_empty());
        let notes = self.notes();
        let content = html! {
            @for line in self.provenance() { p.quiet { (line) } }
            nav { @for (id, title, _) in sections.clone() { a href={ "#" (id) } { (title) } } }
            @if !notes.is_empty() { .notes { @for note in &notes { p { (note) } } } }
            @for (id, title, body) in sections { section id=(id) { h2 { (title) } (body) } }
        };
        Ok(page::document("adverb report", &content))
    }

    /// Those of single runs first, and then those that all runs share, once.
    fn notes(&self) -> Vec<String> {
        let is_shared = |note: &String| self.runs.iter().all(|run| run.document.context.notes.contains(note));
        let own = self.runs.iter().flat_map(|run| {
            run.document
                .context
                .notes
                .iter()
                .filter(|note| !is_shared(note))
                .map(|note| run.prefix.clone() + note)
        });
        let first = self.runs.iter().take(1).flat_map(|run| &run.document.context.notes);
        own.chain(first.filter(|note| is_shared(note)).cloned()).collect()
    }

    fn differences(&self) -> Markup {
        html! {
            @if !self.differences.is_empty() {
                .card { (Body::Facts(self.differences.clone())) }
            } @else if self.runs.len() > 1 {
                p { "The runs agree in all that was recorded of their set-up." }
            }
        }
    }

    /// What each run has to show, under its name if there are several.
    fn each(&self, part: impl Fn(&Run) -> Result<Markup>) -> Result<Markup> {
        Ok(html! {
            @for run in &self.runs {
                @let body = part(run)?;
                @if !body.0.is_empty() && self.runs.len() > 1 { h3 { (run.prefix) (run.document.context.label) } }
                (body)
            }
        })
    }
}

impl Run {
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
        let lines = Skipped::lines(&self.document.context.skipped);
        html! { @if !lines.is_empty() { (Body::List(lines)) } }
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

/// A stored result may hold percentiles that the samples of its repeats cannot carry.
fn without_unfounded_percentiles(document: &Document) -> Document {
    let mut document = document.clone();
    for result in document.results.iter_mut().filter(|result| result.messages > 0) {
        let samples = result.messages / result.repeats.len().max(1) as u64;
        result.rtt_ns = result.rtt_ns.map(|rtt| rtt.carried_by(samples));
    }
    document
}

fn grid<'a>(figures: impl IntoIterator<Item = &'a Figure>) -> Result<Markup> {
    let figures = Vec::from_iter(figures);
    Ok(html! { @if !figures.is_empty() { .grid { @for each in figures { (figure(each)?) } } } })
}

/// plotters has escaped the text in it.
fn figure(figure: &Figure) -> Result<Markup> {
    Ok(html! { figure aria-label=(figure.title) { (PreEscaped(svg(&[figure], &[])?)) } })
}
