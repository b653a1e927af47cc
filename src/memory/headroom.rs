//! Refusing a call while memory is short, since Rust aborts when a `Box`, `Arc` or `String` finds none.

use memmap2::MmapMut;

use crate::error::{Error, Result};

/// Far more than the small allocations of any one call, and what glibc maps at a time when its heap cannot grow.
const MARGIN: usize = 2 << 20;

/// Fails unless `bytes` can be mapped, with a margin to spare. The failure itself allocates nothing.
///
/// It asks the kernel, because freeing so large a block would change the thresholds of the program's `malloc`.
pub fn check(bytes: usize) -> Result<()> {
    let probe = MmapMut::map_anon(bytes.saturating_add(MARGIN));
    probe.map(drop).map_err(|_| {
        Error::new(libc::ENOMEM, "there is no memory for this call; ask for less, or check `ulimit -v`")
    })
}
