//! Ctrl-C and SIGTERM as an error, so that devices close and children end on the way out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static RAISED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on a signal makes [`check`] fail, and a second one ends the process.
pub fn catch() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, RAISED.clone())?;
        flag::register(signal, RAISED.clone())?;
    }
    Ok(())
}

#[inline]
pub fn check() -> Result<()> {
    ensure!(!RAISED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}
