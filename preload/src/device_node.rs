//! UCX uses a device only if `/dev/infiniband` has a node for it, which only root could create.
//!
//! So for that one path `stat` and `access` answer as for `/dev/null`. Every other path goes to their `*at` forms.

use std::ffi::{CStr, c_char, c_int};

/// The node's name, as `ibv_device.dev_name` gives it.
pub const NAME: &str = "uverbs-adverb0";

/// # Safety
/// `path` must be null or terminated.
unsafe fn redirect(path: *const c_char) -> *const c_char {
    // SAFETY: the caller's promise is the same.
    let bytes = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
    let is_ours = bytes.and_then(|path| path.strip_prefix(b"/dev/infiniband/")) == Some(NAME.as_bytes());
    if is_ours { c"/dev/null".as_ptr() } else { path }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: `stat` asks the same of its caller.
    unsafe { libc::fstatat(libc::AT_FDCWD, redirect(path), status, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: `access` asks the same of its caller.
    unsafe { libc::faccessat(libc::AT_FDCWD, redirect(path), mode, 0) }
}
