//! `adverb report`, on results as schema 1 first stored them. That file must never change.

#[expect(dead_code, reason = "only the types are needed here")]
#[path = "../../src/results.rs"]
mod results;

use std::fs;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const STORED: &str = include_str!("schema-1.json");

struct Report {
    folder: TempDir,
    output: Output,
}

impl Report {
    fn try_of(files: &[&[u8]]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_adverb"));
        command.current_dir(&folder).args(["report", "--svg", "--csv", "--out", "out"]);
        for (index, contents) in files.iter().enumerate() {
            fs::write(folder.path().join(format!("run{index}.json")), contents).unwrap();
            command.arg(format!("run{index}.json"));
        }
        Self { output: command.output().unwrap(), folder }
    }

    fn of(runs: &[&Value]) -> Self {
        let files: Vec<_> = runs.iter().map(|run| serde_json::to_vec(run).unwrap()).collect();
        let report = Self::try_of(&files.iter().map(Vec::as_slice).collect::<Vec<_>>());
        assert!(report.output.status.success(), "{}", String::from_utf8_lossy(&report.output.stderr));
        report
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join("out").join(name)).unwrap()
    }

    fn drawings(&self) -> Vec<String> {
        let names =
            self.folder.path().join("out").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let names = names.map(|name| name.into_string().unwrap()).filter(|name| name.ends_with(".svg"));
        names.map(|name| self.file(&name)).collect()
    }

    fn rows(&self) -> Vec<csv::StringRecord> {
        csv::Reader::from_reader(self.file("results.csv").as_bytes()).records().map(Result::unwrap).collect()
    }
}

fn stored() -> Value {
    serde_json::from_str(STORED).unwrap()
}

/// Calls `visit` with the JSON pointer and the value of every number, string and truth in `value`.
fn leaves(value: &mut Value, pointer: &str, visit: &mut impl FnMut(&str, &mut Value)) {
    match value {
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(key, field)| leaves(field, &format!("{pointer}/{key}"), visit))
        }
        Value::Array(items) => {
            (0..).zip(items).for_each(|(at, item)| leaves(item, &format!("{pointer}/{at}"), visit))
        }
        leaf => visit(pointer, leaf),
    }
}

#[test]
fn stored_results_open_whole() {
    let document: results::Document = serde_json::from_str(STORED).unwrap();
    assert!(document.schema <= results::SCHEMA);
    let read = serde_json::to_value(&document).unwrap();
    leaves(&mut stored(), "", &mut |pointer, value| {
        assert_eq!(read.pointer(pointer), Some(&*value), "{pointer}")
    });

    let report = Report::of(&[&stored()]);
    let (page, rows) = (report.file("report.html"), report.rows());
    assert_eq!(rows.len(), document.results.len());
    for (row, result) in rows.iter().zip(&document.results) {
        let figure = result.gbit_per_s.or(result.rtt_ns.map(|rtt| rtt.p50)).unwrap();
        assert!(
            row[1] == result.name
                && row
                    .iter()
                    .any(|cell| cell.parse().is_ok_and(|cell: f64| (cell / figure - 1.0).abs() < 1e-12))
        );
        assert!(page.contains(&format!("\n{}\n</text>", result.name)), "no chart has {}", result.name);
    }
    let charts = [
        "Round trip",
        "Spread of",
        "Tail of",
        "Round trip by size",
        "Bandwidth, MTU 1500",
        "Bandwidth, MTU 9000",
        "Bandwidth by size",
        "Message rate",
        "CPU time per gigabyte",
        "CPU time per message",
        "One AF_XDP",
    ];
    for title in charts {
        assert!(page.contains(&format!("<figure aria-label=\"{title}")), "{title}");
    }
    let context = &document.context;
    for words in [
        &context.client.kernel,
        &context.skipped[0].name,
        "never left",
        "This capture holds RDMA",
        "FABRIC_RTT",
    ] {
        assert!(page.contains(words), "{words}");
    }
    assert!(!["<script", "src=", "<link", "url("].iter().any(|reference| page.contains(reference)));
}

#[test]
fn runs_stand_side_by_side_with_bars_to_scale() {
    let run = |ns: u32| json!({"schema": 1, "from": "a later version", "results": [{"name": "one", "size": 64, "rtt_ns": {"p50": ns}}]});
    let chart = Report::of(&[&run(3000), &run(12_000)]).file("latency.svg");
    for words in ["one (A)", "one (B)", "3.00", "12.0", "A: run0", "B: run1"] {
        assert!(chart.contains(&format!("\n{words}\n")), "{words}");
    }
    let bars = chart.lines().filter(|line| line.starts_with("<rect") && line.contains("height=\"14\""));
    let widths: Vec<i32> = bars.map(|bar| bar.split('"').nth(5).unwrap().parse().unwrap()).collect();
    assert!(widths.len() == 2 && widths[0] > 20 && (4 * widths[0] - widths[1]).abs() <= 4, "{widths:?}");
}

#[test]
fn text_stays_text() {
    let mut run = stored();
    leaves(&mut run, "", &mut |pointer, value| {
        // These two take only fixed words.
        if value.is_string() && !pointer.ends_with("/basis") && !pointer.ends_with("/outcome") {
            *value = json!("=<q>&\"\u{1}\n;@1,");
        }
    });
    let report = Report::of(&[&run, &run]);
    for file in report.drawings().into_iter().chain([report.file("report.html")]) {
        assert!(file.contains("=&lt;q&gt;&amp;&quot;") && !file.contains("<q>"));
    }
    assert!(!report.drawings().concat().contains('\u{1}'));
    for row in report.rows() {
        assert_eq!([&row[0], &row[1], &row[2]], ["'=<q>&\"\u{fffd}\u{fffd};'@1,"; 3]);
    }
}

#[test]
fn any_number_can_be_drawn() {
    for number in [0.0, -1.0, 1e-300, 1e308] {
        let mut run = stored();
        leaves(&mut run["results"], "", &mut |_, value| {
            if value.is_f64() {
                *value = json!(number);
            }
        });
        assert!(!Report::of(&[&run]).drawings().concat().contains("NaN"));
    }
}

#[test]
fn a_file_from_an_editor_opens_and_any_other_is_named() {
    let saved = format!("\u{feff}{}", STORED.replace('\n', "\r\n"));
    assert_eq!(
        Report::try_of(&[saved.as_bytes()]).file("report.html"),
        Report::of(&[&stored()]).file("report.html")
    );
    let cases: [(&[u8], &str); 5] = [
        (&STORED.as_bytes()[..100], "not one JSON document"),
        (b"\xff\xfe{\0}\0", "not UTF-8"),
        (br#"{"schema": 1, "packets": 3}"#, "no `schema` and `results`"),
        (br#"{"schema": 2, "results": []}"#, "use a newer one"),
        (br#"{"schema": 1, "results": [{"size": "big"}]}"#, "\"big\""),
    ];
    for (file, cause) in cases {
        let Report { output, folder } = Report::try_of(&[STORED.as_bytes(), file]);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && message.contains("run1.json") && message.contains(cause),
            "{message}"
        );
        assert!(!folder.path().join("out").exists());
    }
}
