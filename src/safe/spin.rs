//! Busy waiting with a deadline.

use std::time::{Duration, Instant};

use crate::error::{Error, Result};

/// Several round trips' worth, so that a prompt answer costs no clock reading and no system call.
const TRIES_PER_YIELD: u32 = 256;

/// Repeats `attempt` until it gives something. It yields now and then, since the peer may need this very core.
#[inline]
pub(super) fn spin<T>(
    timeout: Duration,
    timed_out: &'static str,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let mut started = None;
    loop {
        for _ in 0..TRIES_PER_YIELD {
            if let Some(found) = attempt()? {
                return Ok(found);
            }
        }
        if started.get_or_insert_with(Instant::now).elapsed() >= timeout {
            return Err(Error::new(libc::ETIMEDOUT, timed_out));
        }
        std::thread::yield_now();
    }
}
