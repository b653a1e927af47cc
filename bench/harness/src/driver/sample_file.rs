//! Every round trip as a row of CSV.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::latency::Sample;
use super::sizes::Sizes;

pub struct SampleFile {
    path: PathBuf,
    file: File,
    /// A fourth column says which mix a sample belongs to.
    has_mixes: bool,
    started: bool,
}

impl SampleFile {
    /// Finds out before the run whether it can be written, and leaves its contents until there are new ones.
    pub fn open(path: PathBuf, has_mixes: bool) -> Result<Self> {
        let file = File::options().create(true).write(true).truncate(false).open(&path);
        Ok(Self {
            file: file.with_context(|| format!("cannot write {}", path.display()))?,
            path,
            has_mixes,
            started: false,
        })
    }

    pub fn append(&mut self, sizes: Sizes, samples: &[Sample]) -> Result<()> {
        self.write(sizes, samples).with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn write(&mut self, sizes: Sizes, samples: &[Sample]) -> std::io::Result<()> {
        let mut out = BufWriter::new(&self.file);
        if !std::mem::replace(&mut self.started, true) {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            writeln!(out, "size,start_ns,rtt_ns{}", if self.has_mixes { ",sizes" } else { "" })?;
        }
        let mix = if self.has_mixes { format!(",{sizes}") } else { String::new() };
        for Sample { size, start_ns, rtt_ns } in samples {
            writeln!(out, "{size},{start_ns},{rtt_ns}{mix}")?;
        }
        out.flush()
    }
}
