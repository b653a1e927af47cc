//! Sections for a terminal.

use std::fmt::{self, Display, Formatter};

use super::{Body, Facts, Section, Table, printable};

const LINE_WIDTH: usize = 100;

impl Display for Section {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title)?;
        match &self.body {
            Body::Facts(facts) => write_facts(f, facts, "  "),
            Body::Cards(cards) => cards.iter().try_for_each(|(title, facts)| {
                writeln!(f, "  {}", printable(title))?;
                write_facts(f, facts, "    ")
            }),
            Body::List(items) => items.iter().try_for_each(|item| {
                let layout =
                    textwrap::Options::new(LINE_WIDTH).initial_indent("  - ").subsequent_indent("    ");
                writeln!(f, "{}", textwrap::fill(&printable(item), layout))
            }),
            Body::Table(table) => f.write_str(&textwrap::indent(&table.to_string(), "  ")),
        }
    }
}

fn write_facts(f: &mut Formatter<'_>, facts: &Facts, indent: &str) -> fmt::Result {
    let width = facts.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    facts
        .iter()
        .try_for_each(|(name, value)| writeln!(f, "{indent}{:width$}  {}", printable(name), printable(value)))
}

impl Display for Table {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let lines = || [&self.header].into_iter().chain(&self.rows);
        let widths: Vec<_> = (0..self.header.len())
            .map(|column| lines().map(|cells| cells[column].chars().count()).max().unwrap_or(0))
            .collect();
        lines().try_for_each(|cells| {
            let padded = cells.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
                let cell = printable(cell);
                if column < self.text_columns { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
            });
            writeln!(f, "{}", padded.collect::<Vec<_>>().join("  ").trim_end())
        })
    }
}
