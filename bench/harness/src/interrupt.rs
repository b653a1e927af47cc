//! Ctrl-C and SIGTERM as an error, so that devices close and children end on the way out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use adverb::clock;
use anyhow::{Result, ensure};
use signal_hook::consts::{SIGINT, SIGPIPE, SIGTERM};
use signal_hook::low_level::{emulate_default_handler, register};

/// Signals this close together are one: `timeout` signals its child, and then the whole process group.
const SAME_SIGNAL_NS: u64 = 100_000_000;

/// When the first signal came, or 0.
static RAISED_AT: AtomicU64 = AtomicU64::new(0);

/// From now on a signal makes [`check`] fail, and a second one ends the process.
pub fn catch() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        let handler = move || {
            let now = clock::now();
            if let Err(first) = RAISED_AT.compare_exchange(0, now, Ordering::Relaxed, Ordering::Relaxed)
                && now > first + SAME_SIGNAL_NS
            {
                let _ = emulate_default_handler(signal);
            }
        };
        // SAFETY: reading the clock, an atomic and the default handler are all safe in a signal handler.
        unsafe { register(signal, handler) }?;
    }
    Ok(())
}

/// From now on writing to a closed pipe is an error, and does not end the process.
pub fn survive_closed_pipes() -> Result<()> {
    signal_hook::flag::register(SIGPIPE, Arc::new(AtomicBool::new(false)))?;
    Ok(())
}

#[inline]
pub fn is_raised() -> bool {
    RAISED_AT.load(Ordering::Relaxed) != 0
}

#[inline]
pub fn check() -> Result<()> {
    ensure!(!is_raised(), "interrupted");
    Ok(())
}
