//! Makes an open wait for devices that other threads are closing, so that it gets their ports and interfaces.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::fork::PerProcess;

/// Longer than any close takes, so that closes which follow each other without a gap cannot starve an open.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

static UNDER_WAY: PerProcess<(Mutex<usize>, Condvar)> = PerProcess::new();

/// The last field of something that holds a device. That begins it when it is dropped.
#[derive(Default)]
pub struct Closing(bool);

impl Closing {
    pub fn begin(&mut self) {
        *UNDER_WAY.get().0.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        self.0 = true;
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        if self.0 {
            let (count, ended) = UNDER_WAY.get();
            *count.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
            ended.notify_all();
        }
    }
}

pub fn wait_for_all() {
    let (count, ended) = UNDER_WAY.get();
    let count = count.lock().unwrap_or_else(PoisonError::into_inner);
    drop(ended.wait_timeout_while(count, LONGEST_WAIT, |count| *count > 0));
}
