//! Opens saved results.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::results::{Document, SCHEMA};

/// Some fifty times a long study's file.
const MAX_BYTES: u64 = 16 << 20;
const MAX_RESULTS: usize = 5000;
const SOURCES: &str = "`adverb compare` writes results, and so do `adverb lat --json` and `adverb bw --json`";

pub fn open(path: &Path) -> Result<Document> {
    read(path).with_context(|| format!("cannot open {}", path.display()))
}

/// What to call a run that has no label. Every run of `compare` has the same file name, in a folder of its own.
pub fn name(path: &Path) -> String {
    let folder = path.parent().and_then(Path::file_name).filter(|_| path.ends_with("results.json"));
    folder.or(path.file_stem()).unwrap_or_default().to_string_lossy().into()
}

fn read(path: &Path) -> Result<Document> {
    let path = if path.is_dir() { &path.join("results.json") } else { path };
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than {} MiB; {SOURCES}", MAX_BYTES >> 20);
    parse(str::from_utf8(&bytes).with_context(|| format!("it is not UTF-8 text ({SOURCES})"))?)
}

fn parse(text: &str) -> Result<Document> {
    let text = text.trim_start_matches('\u{feff}');
    let json: serde_json::Value =
        serde_json::from_str(text).with_context(|| format!("it is not one JSON document ({SOURCES})"))?;
    let schema = json["schema"].as_u64().filter(|_| json["results"].is_array());
    let schema = schema.with_context(|| format!("it has no `schema` and `results`; {SOURCES}"))?;
    ensure!(
        schema <= SCHEMA.into(),
        "it has schema {schema}, and this adverb knows up to {SCHEMA}; use a newer one"
    );
    // From the text again, so that an error names its line.
    let document: Document = serde_json::from_str(text).context("a field has the wrong type")?;
    ensure!(document.results.len() <= MAX_RESULTS, "it has more than {MAX_RESULTS} results");
    Ok(document)
}
