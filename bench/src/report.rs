//! `adverb report`.

use std::fs;
use std::path::PathBuf;

use adverb_harness::results::Document;
use adverb_harness::usage::Usage;
use adverb_study::report::stored::{self, Stored};
use adverb_study::report::{Sheet, spreadsheet};
use anyhow::{Context, Result, ensure};

/// More cannot be told apart in a chart.
const MAX_RUNS: usize = 8;

/// Draw saved results side by side, as a web page, SVG or CSV
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  adverb report before/results.json after/results.json --svg --csv --out plots"
)]
pub struct Args {
    /// What compare wrote, what lat, bw or xskrtt printed with --json, or the file of lat --samples
    #[arg(required = true, value_name = "RESULTS")]
    files: Vec<PathBuf>,
    /// The folder for report.html and the other files
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// Also write each chart as an SVG file, and the two main ones as headline.svg
    #[arg(long)]
    svg: bool,
    /// Also write every result to results.csv
    #[arg(long)]
    csv: bool,
    /// What to call a run; give one for each file, in order
    #[arg(long = "label", value_name = "TEXT")]
    labels: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let (files, labels) = (args.files.len(), args.labels.len());
    ensure!(files <= MAX_RUNS, Usage(format!("a report shows at most {MAX_RUNS} runs, and this is {files}")));
    ensure!(
        labels == 0 || labels == files,
        Usage(format!("give one --label for each file: {files}, not {labels}"))
    );
    let mut runs = args.files.iter().map(|path| stored::open(path)).collect::<Result<Vec<_>>>()?;
    for (index, Stored { document: Document { context, .. }, .. }) in runs.iter_mut().enumerate() {
        if let Some(label) = args.labels.get(index) {
            context.label.clone_from(label);
        } else if context.label.is_empty() && (files > 1 || context.started.is_empty()) {
            context.label = stored::name(&args.files[index]);
        }
    }

    let sheet = Sheet::new(&runs)?;
    let mut outputs = vec![("report.html".to_owned(), sheet.html()?.into_bytes())];
    if args.svg {
        outputs.extend(sheet.drawings()?.into_iter().map(|(name, svg)| (name, svg.into_bytes())));
    }
    if args.csv {
        outputs.push(("results.csv".into(), spreadsheet::csv(runs.iter().map(|run| &run.document))?));
    }
    fs::create_dir_all(&args.out)
        .with_context(|| format!("cannot create the folder {}", args.out.display()))?;
    for (name, contents) in outputs {
        let path = args.out.join(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("Wrote {}", path.display());
    }
    Ok(())
}
