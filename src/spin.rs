//! Busy waiting with a deadline.

use std::time::{Duration, Instant};

use crate::error::Result;

/// Several round trips' worth, so that a prompt answer costs no clock reading and no system call.
const TRIES_PER_YIELD: u32 = 256;

/// Repeats `attempt` until it gives something, or `time` has passed. It yields now and then, since the peer may need
/// this very core.
#[inline]
pub fn spin<T>(time: Duration, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let (tries, mut started) = (if time.is_zero() { 1 } else { TRIES_PER_YIELD }, None);
    loop {
        for _ in 0..tries {
            if let Some(found) = attempt()? {
                return Ok(Some(found));
            }
        }
        if started.get_or_insert_with(Instant::now).elapsed() >= time {
            return Ok(None);
        }
        std::thread::yield_now();
    }
}
