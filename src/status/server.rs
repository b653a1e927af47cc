//! A device's side: the two descriptors, and the answer to a request.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{MemfdFlags, Mode, fchmod, memfd_create};

use super::{Heading, PREFIX};
use crate::fork::CloseOnFork;

/// The kernel's limit on a memfd's name.
const MAX_NAME_LEN: usize = 249;

pub struct Server {
    reports: CloseOnFork<File>,
    /// `None` if there is no thread to answer.
    requests: Option<CloseOnFork<File>>,
    serial: AtomicU32,
}

impl Server {
    pub fn open(device: &str, answers: bool) -> io::Result<Self> {
        let requests = answers.then(pipe).transpose()?;
        let inode = requests.as_ref().map_or(Ok(0), |pipe| pipe.metadata().map(|about| about.ino()))?;
        let name = format!("{PREFIX}{inode}:{device}");
        let reports = memfd_create(&name.as_bytes()[..name.len().min(MAX_NAME_LEN)], MemfdFlags::CLOEXEC)?;
        fchmod(&reports, Mode::RUSR | Mode::WUSR)?;
        let (reports, requests) = (CloseOnFork::new(File::from(reports)), requests.map(CloseOnFork::new));
        Ok(Self { reports, requests, serial: AtomicU32::new(0) })
    }

    /// Becomes readable when someone asks.
    pub fn requests(&self) -> Option<BorrowedFd<'_>> {
        self.requests.as_ref().map(AsFd::as_fd)
    }

    /// Publishes what `report` returns, if anyone has asked since the last time.
    pub fn answer(&self, report: impl FnOnce() -> String) {
        let Some(mut requests) = self.requests.as_deref() else { return };
        if !requests.read(&mut [0; 4096]).is_ok_and(|length| length > 0) {
            return;
        }
        let (report, serial) =
            (report().into_bytes(), self.serial.fetch_add(1, Ordering::Relaxed).wrapping_add(1));
        let heading = Heading { serial, length: report.len() as u32, crc: crc32fast::hash(&report) };
        // If memory is short, the asker sees no answer and says so.
        let _ = (self.reports.write_all_at(&report, Heading::LEN as u64))
            .and_then(|()| self.reports.write_all_at(&heading.to_bytes(), 0));
    }
}

/// Both ends of a pipe in one descriptor. A read end alone would always be ready, for want of a writer.
fn pipe() -> io::Result<File> {
    let (reader, _writer) = io::pipe()?;
    let path = format!("/proc/thread-self/fd/{}", reader.as_raw_fd());
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}
