//! Sections for a web page. maud escapes all text.

use maud::{DOCTYPE, Markup, PreEscaped, Render, html};

use super::{Body, Facts, Section, Table};

/// A page that needs no other file, and that may neither load one nor run a script.
pub fn document(title: &str, content: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { main { h1 { (title) } (content) } }
        }
    };
    page.into_string()
}

impl Render for Section {
    fn render(&self) -> Markup {
        html! { section { h2 { (self.title) } (self.body) } }
    }
}

impl Render for Body {
    fn render(&self) -> Markup {
        let list =
            |facts: &Facts| html! { dl { @for (name, value) in facts { dt { (name) } dd { (value) } } } };
        html! {
            @match self {
                Self::Facts(facts) => (list(facts)),
                Self::Cards(cards) => .grid { @for (title, facts) in cards { .card { h4 { (title) } (list(facts)) } } },
                Self::List(items) => ul { @for item in items { li { (item) } } },
                Self::Table(table) => (table),
            }
        }
    }
}

impl Render for Table {
    fn render(&self) -> Markup {
        let is_number = |column| column >= self.text_columns;
        html! {
            .scrolls { table {
                thead { tr { @for (at, cell) in self.header.iter().enumerate() { th.number[is_number(at)] { (cell) } } } }
                tbody { @for row in &self.rows {
                    tr { @for (at, cell) in row.iter().enumerate() { td.number[is_number(at)] { (cell) } } }
                } }
            } }
        }
    }
}
