//! The software device while it is open, with the thread that passes on its events and counters.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Once};
use std::time::Duration;

use adverb::Result;
use adverb::raw::Device;
use adverb::threads::{Alarm, Worker};

use super::counters::Reporter;
use super::{events, port};
use crate::call;

/// How old the counters that other processes see may be. mlx5 caches its own for 10 ms, but needs no thread for it.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);

/// The process whose thread has a last report to make, or 0, and the descriptor that wakes that thread.
static REPORTING_PROCESS: AtomicU32 = AtomicU32::new(0);
static REPORTER_ALARM: AtomicI32 = AtomicI32::new(-1);
/// The process that is about to exit, or 0.
static EXITING_PROCESS: AtomicU32 = AtomicU32::new(0);

pub struct Session {
    _thread: Worker,
    pub device: Device,
    pub reporter: Arc<Reporter>,
}

impl Session {
    pub fn open() -> Result<Self> {
        let device = Device::open(&port::name_to_open()?)?;
        call::explain(format_args!("using {}: {}", device.info().name, device.info().description));
        port::adopt(device.info())?;
        let reporter = Arc::new(Reporter::new(device.clone()));
        let (for_events, for_reports) = (device.clone(), reporter.clone());
        let thread = Worker::spawn("adverb-events", Alarm::new()?, move |alarm| {
            serve(alarm, &for_events, &for_reports)
        })?;
        extern "C" fn at_exit() {
            report_before_exit();
        }
        static AT_EXIT: Once = Once::new();
        // SAFETY: a preloaded library stays loaded until the handler has run.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        Ok(Self { _thread: thread, device, reporter })
    }
}

fn serve(alarm: &Alarm, device: &Device, reporter: &Reporter) {
    let process = std::process::id();
    REPORTER_ALARM.store(alarm.as_fd().as_raw_fd(), SeqCst);
    REPORTING_PROCESS.store(process, SeqCst);
    let conclude = || {
        // Programs may exit on their last completion. A NIC would have acknowledged that message by then.
        device.progress();
        reporter.conclude();
        REPORTING_PROCESS.store(0, SeqCst);
    };
    while alarm.sleep(device.event_fd(), Some(REPORT_INTERVAL)) {
        while let Ok(Some(event)) = device.next_event() {
            events::broadcast(event);
        }
        if EXITING_PROCESS.load(SeqCst) == process { conclude() } else { reporter.publish() }
    }
    conclude();
}

/// Has the thread write the counters, and waits for that.
///
/// `_exit` calls it, perhaps in a signal handler that interrupted `malloc` or a post. So the caller takes no lock,
/// and gives up if the thread needs one that the caller holds.
pub fn report_before_exit() {
    const STEP: Duration = Duration::from_micros(500);
    const MOST_STEPS: u32 = 4000;
    let process = std::process::id();
    let is_pending = || REPORTING_PROCESS.load(SeqCst) == process;
    if !is_pending() {
        return;
    }
    EXITING_PROCESS.store(process, SeqCst);
    // SAFETY: the descriptor is open while a report is pending.
    if adverb::signal::raise(unsafe { BorrowedFd::borrow_raw(REPORTER_ALARM.load(SeqCst)) }) {
        (0..MOST_STEPS).take_while(|_| is_pending()).for_each(|_| std::thread::sleep(STEP));
    }
}
