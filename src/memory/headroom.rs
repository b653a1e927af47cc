//! Refusing a call while memory is short. Rust aborts when a `Box`, `Arc` or `String` finds none.

use crate::error::{Error, Result};

/// Far more than the small allocations of any one call.
const MARGIN: usize = 1 << 20;

/// Fails unless `bytes` can be allocated, with a margin to spare. The failure itself allocates nothing.
pub fn check(bytes: usize) -> Result<()> {
    let mut probe = Vec::<u8>::new();
    let outcome = probe.try_reserve_exact(bytes.saturating_add(MARGIN));
    std::hint::black_box(&mut probe);
    outcome.map_err(|_| Error::new(libc::ENOMEM, "the process is out of memory; check `ulimit -v`"))
}
