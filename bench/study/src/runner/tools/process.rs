//! A tool's process, which never outlives this one.

use std::fs::{File, read_to_string};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use adverb_harness::control::{Channel, NAP, await_readable, printable};
use anyhow::{Result, anyhow, ensure};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, set_parent_process_death_signal};

use crate::runner::network::remount_sysfs;

/// How to tell that a server has started.
pub enum Ready {
    /// A TCP socket listens on this port.
    Listening(u16),
    /// Its standard error holds this text.
    Says(&'static str),
    /// It gives no sign.
    After(Duration),
}

pub struct Process {
    child: Child,
    name: String,
    output: File,
    errors: File,
}

impl Process {
    pub fn start(mut command: Command, own_sysfs: bool) -> Result<Self> {
        let name = command.get_program().to_string_lossy().into_owned();
        let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(errors.try_clone()?)
            .env("LC_ALL", "C");
        // SAFETY: it makes only system calls.
        unsafe {
            command.pre_exec(move || {
                set_parent_process_death_signal(Some(Signal::KILL))?;
                if own_sysfs { remount_sysfs() } else { Ok(()) }
            })
        };
        let child = command.spawn().map_err(|error| match error.kind() {
            // The search also reports a folder in PATH that this user may not enter.
            ErrorKind::NotFound | ErrorKind::PermissionDenied if !exists(&name) => {
                anyhow!("{name} is not installed")
            }
            _ => anyhow!("cannot start {name}: {error}"),
        })?;
        Ok(Self { child, name, output, errors })
    }

    pub fn await_ready(&mut self, ready: &Ready, patience: Duration, channel: &mut Channel) -> Result<()> {
        let start = Instant::now();
        while !match *ready {
            Ready::Listening(port) => is_listening(port),
            Ready::Says(text) => contents(&self.errors)?.contains(text),
            Ready::After(delay) => start.elapsed() > delay,
        } {
            if let Some(status) = self.child.try_wait()? {
                return Err(self.failure(status));
            }
            ensure!(start.elapsed() < patience, "{} did not start within {patience:?}", self.name);
            channel.check()?;
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Sleeps until it has ended, and returns its standard output.
    pub fn finish(&mut self, patience: Duration, channel: &mut Channel) -> Result<String> {
        let (start, ended) = (Instant::now(), pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?);
        while !await_readable([ended.as_fd()], NAP)? {
            channel.check()?;
            ensure!(start.elapsed() < patience, "{} did not finish within {patience:.0?}", self.name);
        }
        let status = self.child.wait()?;
        if status.success() { contents(&self.output) } else { Err(self.failure(status)) }
    }

    /// An error with its last words.
    fn failure(&self, status: ExitStatus) -> anyhow::Error {
        let texts = [&self.errors, &self.output].map(|file| last_words(&contents(file).unwrap_or_default()));
        anyhow!("{} failed ({status}): {}", self.name, texts[usize::from(texts[0].is_empty())])
    }
}

fn exists(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|folder| folder.join(program).exists())
}

/// The end of what a tool printed, on one line.
pub fn last_words(text: &str) -> String {
    let words: Vec<_> = text.split_whitespace().collect();
    printable(&words[words.len().saturating_sub(40)..].join(" "))
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Reads without moving the offset, which the process shares.
fn contents(file: &File) -> Result<String> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Looks in the kernel's tables, because these servers would take a test connection for their client.
fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    let tables = ["tcp", "tcp6"].map(|table| read_to_string(format!("/proc/thread-self/net/{table}")));
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().take(4).collect();
        matches!(fields[..], [_, local, _, LISTEN] if local.ends_with(&suffix))
    })
}
