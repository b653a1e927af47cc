//! Opens saved results.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use adverb_harness::results::{Context, Document, SCHEMA};
use adverb_harness::xskrtt::summary::Summary;
use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::samples;
use super::trace::{Probe, Trace};

/// Room for the most probes of xskrtt, laid out by another tool.
const MAX_BYTES: u64 = 512 << 20;
/// Some fifty times a long study's file.
const MAX_RESULTS_BYTES: usize = 16 << 20;
const MAX_RESULTS: usize = 5000;
const SOURCES: &str = "report takes what `adverb compare` saves, the --json of lat, bw and an xskrtt client, and lat's --samples";

/// A run, with its single round trips if the file had them.
pub struct Stored {
    pub document: Document,
    pub traces: Vec<Trace>,
}

#[derive(Deserialize)]
struct Probes {
    #[serde(default)]
    probes: Vec<Probe>,
}

impl From<Document> for Stored {
    fn from(document: Document) -> Self {
        let probes = document.context.xskrtt.as_ref().and_then(|xskrtt| Probes::deserialize(xskrtt).ok());
        Self { traces: probes.and_then(|run| Trace::of_probes(&run.probes)).into_iter().collect(), document }
    }
}

pub fn open(path: &Path) -> Result<Stored> {
    read(path).with_context(|| format!("cannot open {}", path.display()))
}

/// What to call a run that has no label. Every run of `compare` has the same file name, in a folder of its own.
pub fn name(path: &Path) -> String {
    let folder = path.parent().and_then(Path::file_name).filter(|_| path.ends_with("results.json"));
    folder.or(path.file_stem()).unwrap_or_default().to_string_lossy().into()
}

fn read(path: &Path) -> Result<Stored> {
    let path = if path.is_dir() { &path.join("results.json") } else { path };
    let mut file = BufReader::new(File::open(path)?);
    if let Some(delimiter) = samples::delimiter(file.fill_buf()?) {
        let (results, traces) = samples::read(file, delimiter)?;
        let context = Context { command: "lat --samples".into(), ..Context::default() };
        return Ok(Stored { document: Document { schema: SCHEMA, results, context }, traces });
    }
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than {} MiB; {SOURCES}", MAX_BYTES >> 20);
    let text = str::from_utf8(&bytes).with_context(|| format!("it is not UTF-8 text ({SOURCES})"))?;
    parse(&with_plain_integers(text.trim_start_matches('\u{feff}')))
}

fn parse(text: &str) -> Result<Stored> {
    #[derive(Default, Deserialize)]
    struct Head {
        schema: Option<u64>,
        results: Option<IgnoredAny>,
        figures: Option<IgnoredAny>,
    }
    const WRONG_TYPE: &str = "a field has the wrong type";
    let head: Head = match serde_json::from_str(text) {
        Err(error) if error.is_data() => Head::default(),
        head => head.with_context(|| format!("it is not one JSON document ({SOURCES})"))?,
    };
    let schema = head.schema.filter(|_| head.results.is_some() || head.figures.is_some());
    let schema = schema.with_context(|| format!("it has no `schema` and `results`; {SOURCES}"))?;
    ensure!(
        schema <= SCHEMA.into(),
        "it has schema {schema}, and this adverb knows up to {SCHEMA}; use a newer one"
    );

    if head.results.is_none() {
        let summary: Summary = serde_json::from_str(text).context(WRONG_TYPE)?;
        let Probes { probes } = serde_json::from_str(text).context(WRONG_TYPE)?;
        let context = Context {
            command: "xskrtt".into(),
            xskrtt: Some(serde_json::to_value(summary)?),
            ..Context::default()
        };
        let document = Document { schema: SCHEMA, results: Vec::new(), context };
        return Ok(Stored { document, traces: Trace::of_probes(&probes).into_iter().collect() });
    }
    ensure!(text.len() <= MAX_RESULTS_BYTES, "it is larger than {} MiB; {SOURCES}", MAX_RESULTS_BYTES >> 20);
    let mut document: Document = serde_json::from_str(text).context(WRONG_TYPE)?;
    ensure!(document.results.len() <= MAX_RESULTS, "it has more than {MAX_RESULTS} results");
    fill_in_operations(&mut document);
    Ok(document.into())
}

/// A result without `op` has it in the run's settings or at the end of its name, or else is of SENDs.
fn fill_in_operations(Document { results, context, .. }: &mut Document) {
    let shared = context.settings.get("op").and_then(|op| op.as_str());
    for result in results.iter_mut().filter(|result| result.family == "adverb" && result.op.is_empty()) {
        let named = ["write", "read"].into_iter().find(|op| result.name.ends_with(&op.to_uppercase()));
        result.op = shared.or(named).unwrap_or("send").into();
    }
}

/// JSON has one kind of number, so other tools save 1 as `1.0` or `1e0`. Lines stay as they are, for errors to name.
fn with_plain_integers(json: &str) -> String {
    let (mut plain, mut rest) = (String::with_capacity(json.len()), json);
    while let Some(start) = rest.find(|c: char| c == '"' || c == '-' || c.is_ascii_digit()) {
        let (before, from) = rest.split_at(start);
        let (token, after) = from.split_at(token_length(from));
        let number = token.contains(['.', 'e', 'E']).then(|| token.parse::<f64>().ok()).flatten();
        plain.push_str(before);
        match number.filter(|number| number.fract() == 0.0 && (0.0..1e19).contains(number)) {
            Some(whole) => plain.push_str(&(whole as u64).to_string()),
            None => plain.push_str(token),
        }
        rest = after;
    }
    plain + rest
}

/// The length of the string or the number that `json` begins with.
fn token_length(json: &str) -> usize {
    let Some(inside) = json.strip_prefix('"') else {
        return json.find(|c: char| !c.is_ascii_digit() && !"+-.eE".contains(c)).unwrap_or(json.len());
    };
    let mut is_escaped = false;
    let end = inside.bytes().position(|byte| {
        let was_escaped = is_escaped;
        is_escaped = byte == b'\\' && !was_escaped;
        byte == b'"' && !was_escaped
    });
    end.map_or(json.len(), |end| end + 2)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_whole_numbers_outside_strings_change() {
        let plain = super::with_plain_integers(
            r#"{"a\"1.0\\": [1.0, 1.5, -2.0, 1e3, 18014398509481985, "2.0", true]}"#,
        );
        assert_eq!(plain, r#"{"a\"1.0\\": [1, 1.5, -2.0, 1000, 18014398509481985, "2.0", true]}"#);
    }
}
