//! `adverb report`: saved results as a web page, as SVG and as CSV.
//!
//! `stored` opens runs and `series` sorts them. `figures`, `timeline` and `trace` choose the charts, `chart` draws
//! them, and `sheet` puts them on the page with their `context` and `differences`.

mod chart;
mod context;
mod differences;
mod figures;
mod samples;
mod series;
mod sheet;
pub mod spreadsheet;
pub mod stored;
mod timeline;
mod trace;

use adverb_harness::results::Document;
use anyhow::Result;

pub use self::sheet::Sheet;

/// The self-contained page for one run.
pub fn html(run: &Document) -> Result<String> {
    Sheet::new(&[run.clone().into()])?.html()
}
