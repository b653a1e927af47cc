//! Sections, tables and lists that show alike in a terminal and on a web page.

mod html;
mod text;
pub mod units;

pub use html::document;

/// Names and their values.
pub type Facts = Vec<(String, String)>;

/// A heading and what stands under it.
pub struct Section {
    pub title: &'static str,
    pub body: Body,
}

pub enum Body {
    Facts(Facts),
    /// Facts about each of several things.
    Cards(Vec<(String, Facts)>),
    /// Sentences.
    List(Vec<String>),
    Table(Table),
}

impl Section {
    /// `None` if it would be empty.
    pub fn new(title: &'static str, body: Body) -> Option<Self> {
        let entries = match &body {
            Body::Facts(facts) => facts.len(),
            Body::Cards(cards) => cards.len(),
            Body::List(items) => items.len(),
            Body::Table(table) => table.rows.len(),
        };
        (entries > 0).then_some(Self { title, body })
    }
}

/// Columns of words, aligned left, and then columns of numbers, aligned right.
pub struct Table {
    header: Vec<String>,
    text_columns: usize,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(
        header: [&str; N],
        text_columns: usize,
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        let rows = rows.into_iter().map(Vec::from).collect();
        Self { header: header.map(Into::into).into(), text_columns, rows }
    }

    /// Drops the columns of numbers in which every cell is empty.
    pub fn without_empty_columns(mut self) -> Self {
        for column in (self.text_columns..self.header.len()).rev() {
            if self.rows.iter().all(|cells| cells[column].is_empty()) {
                self.rows.iter_mut().chain([&mut self.header]).for_each(|cells| drop(cells.remove(column)));
            }
        }
        self
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }
}

/// Keeps the facts that have a value.
pub fn facts<'a>(all: impl IntoIterator<Item = (&'a str, String)>) -> Facts {
    all.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| (name.into(), value)).collect()
}

/// Joins the parts that are not empty with commas.
pub fn join(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}

/// Replaces the characters that steer a terminal, or that XML forbids.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}
