//! The process's one software device, which all its contexts share.
//!
//! They share it because only the first device on an address has port 4791, the one that NICs send to.

use std::fmt::Write as _;
use std::io::{PipeReader, PipeWriter, Write as _};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::{self, JoinHandle};

use adverb::raw::Device;
use adverb::{Error, Result};
use rustix::event::{PollFd, PollFlags, poll};

use crate::call;
use crate::latch::lock;
use crate::registry::Registry;

static CURRENT: Mutex<Weak<Adapter>> = Mutex::new(Weak::new());

type Listeners = Mutex<Vec<Weak<Registry>>>;

pub struct Adapter {
    device: Device,
    /// The process that opened it. A child of `fork` has its descriptors and none of its threads.
    owner: u32,
    listeners: Arc<Listeners>,
    /// The thread that hands asynchronous events to the contexts, and the pipe that stops it.
    courier: Option<(JoinHandle<()>, PipeWriter)>,
    counters_written: AtomicBool,
}

impl Adapter {
    /// The adapter, opened if nothing in this process holds it.
    pub fn get() -> Result<Arc<Self>> {
        let mut current = lock(&CURRENT);
        if let Some(adapter) = current.upgrade().filter(|adapter| !adapter.is_inherited()) {
            return Ok(adapter);
        }
        // A program would only say that it found no device, so this cause is always shown.
        let adapter = Arc::new(Self::open().inspect_err(|error| call::say(error))?);
        *current = Arc::downgrade(&adapter);
        static AT_EXIT: Once = Once::new();
        // SAFETY: a preloaded library stays loaded until the handler has run.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        Ok(adapter)
    }

    fn open() -> Result<Self> {
        let name = std::env::var_os("ADVERB_DEVICE").unwrap_or_default();
        let device = Device::open(&software_name(&name.to_string_lossy())?)?;
        call::explain(format_args!("using {}: {}", device.info().name, device.info().description));
        let listeners = Arc::<Listeners>::default();
        let start = || {
            let (stopped, stop) = std::io::pipe()?;
            let (device, listeners) = (device.clone(), listeners.clone());
            let builder = thread::Builder::new().name("adverb-events".into());
            without_signals(|| builder.spawn(move || carry_events(&device, &listeners, &stopped)))
                .map(|thread| (thread, stop))
        };
        let courier = Some(start().map_err(|e: std::io::Error| call::os("start the thread for events", e))?);
        Ok(Self { device, owner: std::process::id(), listeners, courier, counters_written: false.into() })
    }

    /// Whether it was opened before a `fork`, by what is now another process.
    pub fn is_inherited(&self) -> bool {
        self.owner != std::process::id()
    }

    pub fn device(&self) -> Result<&Device> {
        if self.is_inherited() {
            return Err(Error::new(
                libc::ENODEV,
                "this context was opened before fork; open another in the child",
            ));
        }
        Ok(&self.device)
    }

    /// Offers every asynchronous event to `registry`, for as long as that lives.
    pub fn subscribe(&self, registry: &Arc<Registry>) {
        let mut listeners = lock(&self.listeners);
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(registry));
    }

    /// Appends a line to the file that `ADVERB_COUNTERS` names.
    fn write_counters(&self) {
        let Some(path) = std::env::var_os("ADVERB_COUNTERS").filter(|path| !path.is_empty()) else { return };
        let Ok(counters) = self.device.counters() else { return };
        if self.counters_written.swap(true, Ordering::Relaxed) || counters == adverb::Counters::default() {
            return;
        }
        let mut line = format!("pid={} device={}", self.owner, self.device.info().name);
        counters.iter().for_each(|(name, value)| _ = write!(line, " {name}={value}"));
        line.push('\n');
        let file = std::fs::File::options().append(true).create(true).open(&path);
        if let Err(cause) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
            call::say(format_args!("cannot write the counters to {}: {cause}", path.display()));
        }
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        let Some((thread, mut stop)) = self.courier.take() else { return };
        if self.is_inherited() {
            // Closing the device would wait for threads that exist only in the parent.
            return std::mem::forget((self.device.clone(), thread));
        }
        // A child of `fork` may hold the pipe open, so closing it is not enough.
        if stop.write_all(&[0]).is_ok() {
            let _ = thread.join();
        }
        self.write_counters();
    }
}

/// Programs may exit on their last completion and close nothing. A NIC would have acknowledged that message by then.
extern "C" fn at_exit() {
    let adapter = CURRENT.try_lock().ok().and_then(|current| current.upgrade());
    if let Some(adapter) = adapter.filter(|adapter| !adapter.is_inherited()) {
        adapter.device.progress();
        adapter.write_counters();
    }
}

fn carry_events(device: &Device, listeners: &Listeners, stopped: &PipeReader) {
    let events = device.event_fd();
    loop {
        let mut watched = [PollFd::new(stopped, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
        let _ = poll(&mut watched, None);
        if !watched[0].revents().is_empty() || watched[1].revents().contains(PollFlags::NVAL) {
            return;
        }
        while let Ok(Some(event)) = device.next_event() {
            lock(listeners).iter().filter_map(Weak::upgrade).for_each(|registry| registry.offer(event));
        }
    }
}

/// Threads that `work` starts take none of the program's signals.
fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let outcome = work();
    // SAFETY: the call above wrote `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    outcome
}

/// `name`, unless that could lead to libibverbs, which is us: `auto` becomes `udp`, and `verbs` is refused.
fn software_name(name: &str) -> Result<String> {
    let (kind, rest) = name.split_at(name.find([':', ',']).unwrap_or(name.len()));
    match kind.trim().to_ascii_lowercase().as_str() {
        "" | "auto" => Ok(format!("udp{rest}")),
        "verbs" => Err(call::invalid(format!(
            "the drop-in takes the place of libibverbs, so it cannot use {name}; \
             run the program without it, or name a udp:, xdp: or shm: device"
        ))),
        _ => Ok(name.to_owned()),
    }
}

#[test]
fn no_name_leads_back_into_libibverbs() {
    for (given, opened) in
        [("", "udp"), (" AUTO ,dscp=3", "udp,dscp=3"), (",gso=off", "udp,gso=off"), ("shm:a", "shm:a")]
    {
        assert_eq!(software_name(given).unwrap(), opened);
    }
    assert!(software_name(" Verbs:mlx5_0").is_err());
}
