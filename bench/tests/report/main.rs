//! `adverb report`, on results as schema 1 first stored them. That file must never change.

use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, Output};

use adverb_harness::results;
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

fn bandwidth_run(settings: Value, results: Value) -> Value {
    let mut run = json!({"schema": 1, "settings": settings, "results": results});
    for result in run["results"].as_array_mut().unwrap() {
        let common = json!({"name": "adverb udp", "family": "adverb", "size": 1500, "gbit_per_s": 1.0});
        result.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
    }
    run
}

/// All the text of a drawing, in which a label of several lines reads as one.
fn words(svg: &str) -> String {
    svg.lines().filter(|line| !line.starts_with('<')).collect::<Vec<_>>().join(" ")
}

#[test]
fn no_label_mixes_conditions_and_what_differs_is_named() {
    let old = bandwidth_run(json!({"op": "write", "tx_depth": 8}), json!([{"mtu": 9000}]));
    let results = json!([
        {"mtu": 1500, "op": "send", "wire": "channel"},
        {"mtu": 1500, "op": "send", "wire": "roce", "faults": "drop=1"},
    ]);
    let report = Report::of(&[&old, &bandwidth_run(json!({"tx_depth": 8}), results)]);
    let chart = words(&report.file("bandwidth.svg"));
    for label in [
        "adverb udp (A, WRITE, MTU 9000)",
        "adverb udp (B, SEND, channel, MTU 1500)",
        "adverb udp (B, SEND, roce, MTU 1500, drop=1)",
        "They differ in: operation, MTU, wire, faults on purpose",
    ] {
        assert!(chart.contains(label), "{label} is not in {chart}");
    }
    let page = report.file("report.html");
    assert!(page.contains("<dt>MTU</dt><dd>A: 9000 · B: 1500</dd>"), "{page}");
}

#[test]
fn each_of_eight_runs_has_a_look_of_its_own_in_a_legend() {
    let results = [64, 128].map(|size| json!({"name": "one", "size": size, "gbit_per_s": 1.0}));
    let chart = Report::of(&[&json!({"schema": 1, "results": results}); 8]).file("bandwidth-sweep.svg");
    let lines =
        chart.lines().filter(|line| line.starts_with("<polyline") && line.contains("stroke-width=\"2\""));
    let colours = BTreeSet::from_iter(lines.map(|line| &line.split_once("stroke=").unwrap().1[..9]));
    assert_eq!(colours.len(), 8);
}

#[test]
fn a_stored_percentile_is_shown_only_if_its_samples_carry_it() {
    let rtt = json!({"p50": 1000, "p99": 7770, "p999": 8880});
    for (messages, shown) in [(95, [false, false]), (500, [true, false]), (1000, [true, true])] {
        let run = json!({"schema": 1, "results": [{"name": "one", "messages": messages, "rtt_ns": rtt}]});
        let page = Report::of(&[&run]).file("report.html");
        assert_eq!(["7.77 µs", "8.88 µs"].map(|figure| page.contains(figure)), shown, "{messages}");
    }
}

#[test]
fn a_file_opens_after_a_tool_has_made_every_number_a_float() {
    let mut run = stored();
    leaves(&mut run, "", &mut |_, value| {
        if let Some(number) = value.as_f64() {
            *value = json!(number);
        }
    });
    assert!(run.to_string().contains(r#""schema":1.0"#));
    assert_eq!(Report::of(&[&run]).file("report.html"), Report::of(&[&stored()]).file("report.html"));
}

#[test]
fn samples_are_drawn_over_time_even_after_a_spreadsheet_has_saved_them() {
    let row = |at: u64| format!("64,{},{}\n", at * 1_000_000, if at == 2500 { 900_000 } else { 2000 });
    let plain = "size,start_ns,rtt_ns\n".to_owned() + &(0..5000).map(row).collect::<String>();
    let saved = format!("\u{feff}{};;\r\n", plain.replace(',', ";").replace(";2000\n", ";2,0E+03\r\n"));
    for file in [&plain, &saved] {
        let report = Report::try_of(&[file.as_bytes()]);
        let row = &report.rows()[0];
        assert_eq!([&row[3], &row[7], &row[11], &row[15]], ["64", "5000", "2000", "900000"]);
        let chart = report.file("over-time-1.svg");
        assert!(words(&chart).contains("64 B round trips over time"));
        // The one slow sample is the only point above the others, and lies half way.
        let slowest = chart.lines().find(|line| line.contains("#E8710A")).unwrap();
        let heights: Vec<_> =
            slowest.split(' ').filter_map(|point| point.split_once(',')?.1.parse::<u32>().ok()).collect();
        let peaks: Vec<_> = (0..heights.len()).filter(|&at| heights[at] < heights[0]).collect();
        assert_eq!(peaks, [heights.len() / 2]);
    }
    let errors = Report::try_of(&[b"size,start_ns,rtt_ns\n64,1,2\n64,3,slow\n"]).output.stderr;
    assert!(String::from_utf8(errors).unwrap().contains("rtt_ns in line 3 is \"slow\""));
}

#[test]
fn the_json_of_xskrtt_opens_by_itself() {
    let mut run = stored()["xskrtt"].clone();
    let start = 1_800_000_000_000_000_000u64;
    let probe = |at: u64| json!({"tx_user": start + at * 1000, "rx_user": (at != 1).then(|| start + at * 1000 + 500)});
    (run["schema"], run["probes"]) = (json!(1), (0..4).map(probe).collect());
    let page = Report::of(&[&run]).file("report.html");
    for words in ["One AF_XDP round trip", "FABRIC_RTT", "SW_RTT over time", "3 round trips"] {
        assert!(page.contains(words), "{words}");
    }
}
