//! Where the device's counters go: to sysfs, to the file of `--counters`, and to `--require-rdma`.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write as _};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use adverb::raw::Device;
use adverb::{Counters, DeviceInfo};
use memmap2::MmapRaw;
use rustix::fs::{FallocateFlags, fallocate};

use super::events;
use crate::latch::lock;
use crate::{call, scratch};

/// The sums over this user's processes on one address, past and present, as a NIC's counters are the whole host's.
pub struct Totals(MmapRaw);

impl Totals {
    /// Room for counters that later releases add.
    const BYTES: usize = 4096;

    pub fn open(info: &DeviceInfo) -> io::Result<Self> {
        let path = scratch::folder_for(info)?.join("counters");
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        // A full file system fails here, and not with SIGBUS later.
        fallocate(&file, FallocateFlags::empty(), 0, Self::BYTES as u64)?;
        memmap2::MmapOptions::new().len(Self::BYTES).map_raw(&file).map(Self)
    }

    fn cells(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and this long, and every process uses it through atomics.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), Self::BYTES / size_of::<u64>()) }
    }

    pub fn read(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Counters::default().iter().zip(self.cells()).map(|((name, _), cell)| (name, cell.load(Relaxed)))
    }

    fn add(&self, now: &Counters, before: &Counters) {
        for (((_, now), (_, before)), cell) in now.iter().zip(before.iter()).zip(self.cells()) {
            cell.fetch_add(now.saturating_sub(before), Relaxed);
        }
    }
}

pub struct Reporter {
    device: Device,
    /// What has been added to the totals, which are opened at the first packet.
    published: Mutex<(Counters, Option<Totals>)>,
    /// The file of `--counters`, until the line is written.
    log: Mutex<Option<PathBuf>>,
    /// The file that `--require-rdma` wants a byte in.
    witness: Option<PathBuf>,
    has_testified: AtomicBool,
}

impl Reporter {
    pub fn new(device: Device) -> Self {
        let path = |variable| std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
        let (log, witness) = (path("ADVERB_COUNTERS").into(), path("ADVERB_WITNESS"));
        Self { device, published: Mutex::default(), log, witness, has_testified: false.into() }
    }

    pub fn publish(&self) {
        let (published, totals) = &mut *lock(&self.published);
        let Some(counters) = self.device.counters().ok().filter(|counters| counters != published) else {
            return;
        };
        if totals.is_none() {
            *totals = Totals::open(self.device.info()).ok();
        }
        totals.iter().for_each(|totals| totals.add(&counters, published));
        *published = counters;
        // The device's counters would not do: a failed attempt to connect moves packets too.
        self.testify_if(events::any_carried_data);
    }

    /// Tells `--require-rdma` that RDMA was used, if it asks and `carried_data` says so.
    pub fn testify_if(&self, carried_data: impl FnOnce() -> bool) {
        if let Some(path) = &self.witness
            && !self.has_testified.load(Relaxed)
            && carried_data()
        {
            self.has_testified.store(true, Relaxed);
            // A process that outlives the job finds the file gone.
            let _ = File::options().append(true).open(path).and_then(|mut file| file.write_all(b"\n"));
        }
    }

    /// The last report, which adds the process's line to the file of `--counters`.
    pub fn conclude(&self) {
        self.publish();
        let counters = lock(&self.published).0;
        let Some(path) = lock(&self.log).take_if(|_| counters != Counters::default()) else { return };
        let mut line = format!("pid={} device={}", std::process::id(), self.device.info().name);
        counters.iter().for_each(|(name, value)| _ = write!(line, " {name}={value}"));
        line.push('\n');
        let file = File::options().append(true).create(true).open(&path);
        if let Err(cause) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
            call::say(format_args!("cannot write the counters to {}: {cause}", path.display()));
        }
    }
}
