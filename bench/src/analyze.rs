//! `adverb analyze`: the command line of the analyser.

use std::fs;
use std::io::{self, IsTerminal};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use adverb_analyze::{analyze, analyze_file, view};
use adverb_harness::usage::Usage;
use anyhow::{Context, Result, bail};
use maud::html;

/// Say whether a packet capture holds RDMA, and how that traffic fared
#[derive(clap::Args)]
pub struct Args {
    /// A pcap or pcapng file, gzipped or not; - for standard input
    file: PathBuf,
    /// Print one JSON document, with every flow
    #[arg(long)]
    json: bool,
    /// Also write a self-contained web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// How many flows and handshakes the text and the page show
    #[arg(long, value_name = "N", default_value_t = 12)]
    top: usize,
}

pub fn run(args: Args) -> Result<()> {
    let from_input = args.file == Path::new("-");
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let capture = identity(if from_input { Path::new("/dev/stdin") } else { &args.file });
    if capture.is_some() && capture == args.html.as_deref().and_then(identity) {
        bail!(Usage("--html names the capture itself; give the page another name".into()));
    }
    if from_input && io::stdin().is_terminal() {
        bail!(Usage("standard input is a terminal; pipe a capture in, as from `tcpdump -w -`".into()));
    }
    let (name, summary) = if from_input {
        ("standard input".into(), analyze(io::stdin().lock()).context("cannot analyze standard input")?)
    } else {
        (args.file.file_name().unwrap_or_default().to_string_lossy(), analyze_file(&args.file)?)
    };

    let sections: Vec<_> =
        view::findings(&summary).into_iter().chain(view::sections(&summary, args.top)).collect();
    if args.json {
        println!("{}", serde_json::to_string_pretty(&summary)?);
    } else {
        println!("{}", summary.verdict);
        sections.iter().for_each(|section| print!("\n{section}"));
    }
    for warning in &summary.warnings {
        eprintln!("adverb: warning: {}", warning.text);
    }
    if let Some(path) = &args.html {
        let content = html! {
            p.verdict { (summary.verdict) }
            @for warning in &summary.warnings { p.notes { (warning.text) } }
            @for section in &sections { (section) }
        };
        fs::write(path, adverb_page::document(&format!("Capture: {name}"), &content))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
