//! What a capture holds, and what that says about its RDMA.
//!
//! `scan` counts, `findings` puts the counts into words, and `view` lays out the resulting `summary`.

#![forbid(unsafe_code)]

mod clues;
mod findings;
mod scan;
pub mod summary;
pub mod view;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

pub use self::summary::Summary;

/// Analyses a pcap or pcapng stream, gzipped or not.
pub fn analyze(capture: impl Read) -> Result<Summary> {
    scan::scan(capture).map(findings::explain)
}

/// As [`analyze`], with the file's name in any error.
pub fn analyze_file(path: &Path) -> Result<Summary> {
    let summary = File::open(path).map_err(Into::into).and_then(analyze);
    summary.with_context(|| format!("cannot analyze {}", path.display()))
}
