//! The one source of keys, sequence numbers and names that a peer must not guess.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::rand::{GetRandomFlags, getrandom};

/// 64 unpredictable bits. It makes a system call, so it is not for the data path.
///
/// The kernel is asked every time, because a forked child would repeat any generator kept in the process.
pub(crate) fn u64() -> u64 {
    let mut bytes = [0; 8];
    match getrandom(&mut bytes, GetRandomFlags::NONBLOCK) {
        Ok(8) => u64::from_ne_bytes(bytes),
        _ => without_getrandom(),
    }
}

/// For early boot, and sandboxes that forbid the call. The hash's key is inherited by a child, but its input is not.
fn without_getrandom() -> u64 {
    static DRAWS: AtomicU64 = AtomicU64::new(0);
    RandomState::new().hash_one((std::process::id(), crate::clock::now(), DRAWS.fetch_add(1, Relaxed)))
}
