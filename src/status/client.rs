//! The asker's side: finds this user's devices, and fetches their reports.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::{Heading, PREFIX};

/// Far more than a device with every queue pair in use has to say.
const MAX_REPORT_LEN: u32 = 64 << 20;

/// A software device in a running process.
pub struct Found {
    /// The process.
    pub pid: u32,
    /// The device's name.
    pub name: String,
    /// Tells it from other devices, also from earlier ones with this name.
    pub id: u64,
    reports: PathBuf,
    /// The pipe and its inode, if the device has a progress thread.
    requests: Option<(PathBuf, u64)>,
    /// Of the report that was there before the request.
    old_serial: u32,
}

/// The software devices of this user's processes, by ascending process ID. Those of a process that the kernel shields
/// from its own user, as it does one with file capabilities, are root's to see.
pub fn find() -> io::Result<Vec<Found>> {
    let user = rustix::process::geteuid().as_raw();
    let mut found = Vec::new();
    for process in fs::read_dir("/proc")?.flatten() {
        let Some(pid) = process.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        let folder = process.path().join("fd");
        if fs::metadata(&folder).is_ok_and(|about| about.uid() == user) {
            found.extend(devices_of(pid, &folder));
        }
    }
    Ok(found)
}

fn devices_of(pid: u32, folder: &Path) -> Vec<Found> {
    let (mut pipes, mut devices) = (HashMap::new(), Vec::new());
    for descriptor in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let target = fs::read_link(&descriptor).unwrap_or_default();
        let target = target.to_string_lossy();
        if let Some(inode) =
            target.strip_prefix("pipe:[").and_then(|rest| rest.strip_suffix(']')?.parse::<u64>().ok())
        {
            pipes.insert(inode, descriptor);
        } else if let Some((inode, name)) =
            target.strip_prefix("/memfd:").and_then(|rest| rest.strip_prefix(PREFIX)?.split_once(':'))
        {
            devices.push((
                descriptor,
                inode.parse().unwrap_or(0),
                name.trim_end_matches(" (deleted)").to_owned(),
            ));
        }
    }
    let complete = |(reports, inode, name): (PathBuf, u64, String)| {
        let (id, requests) =
            (fs::metadata(&reports).ok()?.ino(), pipes.remove(&inode).map(|pipe| (pipe, inode)));
        Some(Found { pid, name, id, reports, requests, old_serial: 0 })
    };
    devices.into_iter().filter_map(complete).collect()
}

impl Found {
    /// Whether it has a progress thread to answer.
    pub fn can_answer(&self) -> bool {
        self.requests.is_some()
    }

    /// Asks for a report. It fails if the device has closed meanwhile.
    pub fn ask(&mut self) -> io::Result<()> {
        self.old_serial = heading(&self.open_reports()?).serial;
        let Some((path, inode)) = &self.requests else { return Ok(()) };
        match reopen(path, *inode, true)?.write(&[0]) {
            // The pipe of a process that has long been stopped is full of requests.
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    /// The report, once it has come. It fails if the device has closed meanwhile.
    pub fn answer(&self) -> io::Result<Option<Vec<u8>>> {
        let file = self.open_reports()?;
        let Heading { serial, length, crc } = heading(&file);
        if serial == self.old_serial || length > MAX_REPORT_LEN {
            return Ok(None);
        }
        let mut report = vec![0; length as usize];
        let is_whole =
            file.read_exact_at(&mut report, Heading::LEN as u64).is_ok() && crc32fast::hash(&report) == crc;
        Ok(is_whole.then_some(report))
    }

    fn open_reports(&self) -> io::Result<File> {
        reopen(&self.reports, self.id, false)
    }
}

fn heading(file: &File) -> Heading {
    let mut bytes = [0; Heading::LEN];
    file.read_exact_at(&mut bytes, 0).map(|()| Heading::from_bytes(bytes)).unwrap_or_default()
}

/// Opens another process's pipe or memfd. Its number may name some other file by now, which must not even be opened.
fn reopen(descriptor: &Path, inode: u64, is_pipe: bool) -> io::Result<File> {
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(descriptor)?;
    let about = place.metadata()?;
    if about.ino() != inode || !if is_pipe { about.file_type().is_fifo() } else { about.is_file() } {
        return Err(io::ErrorKind::NotFound.into());
    }
    // Reading too, so that a pipe whose owner has just gone raises no SIGPIPE.
    let path = format!("/proc/thread-self/fd/{}", place.as_raw_fd());
    File::options().read(true).write(is_pipe).custom_flags(libc::O_NONBLOCK).open(path)
}
