//! How a call's outcome reaches C: the three return conventions, `errno`, and the messages of `ADVERB_VERBOSE`.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Mutex};

use adverb::{Error, Result};

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
}

const PTHREAD_CANCEL_DISABLE: c_int = 1;

static VERBOSE: LazyLock<bool> = LazyLock::new(|| {
    std::env::var_os("ADVERB_VERBOSE").is_some_and(|value| !value.is_empty() && value != "0")
});

/// `EINVAL`.
pub fn invalid(message: impl Into<Cow<'static, str>>) -> Error {
    Error::new(libc::EINVAL, message)
}

/// `EOPNOTSUPP`, for a feature named in the plural or as a mass noun.
pub fn unsupported(feature: impl Display) -> Error {
    Error::new(libc::EOPNOTSUPP, format!("the drop-in does not support {feature}"))
}

/// A failed system call.
pub fn os(action: &str, cause: impl Into<std::io::Error>) -> Error {
    let cause = cause.into();
    Error::new(cause.raw_os_error().unwrap_or(libc::EIO), format!("cannot {action}: {cause}"))
}

/// A pointer argument that may not be null.
pub fn required<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| invalid("a pointer that is required is null"))
}

/// Writes one line to standard error, in one piece because ranks share it.
pub fn say(message: impl Display) {
    // Not `eprintln!`, whose lock another thread may have held at a `fork`.
    let _ = rustix::io::write(std::io::stderr(), format!("adverb: {message}\n").as_bytes());
}

/// Says it if `ADVERB_VERBOSE` asks, unless it was said lately: programs retry some failures in a loop.
#[cold]
pub fn explain(message: impl Display) {
    const REMEMBERED: usize = 8;
    static LATELY: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());
    if !*VERBOSE {
        return;
    }
    let message = message.to_string();
    // Not `lock`: at a `fork`, another thread may have held it.
    if let Ok(mut lately) = LATELY.try_lock() {
        if lately.contains(&message) {
            return;
        }
        lately.truncate(REMEMBERED - 1);
        lately.push_front(message.clone());
    }
    say(message);
}

/// Sets `errno` for the failed call `name`, and returns it.
#[cold]
pub fn fail(name: &str, error: &Error) -> c_int {
    // These two are answers, not faults: no event is waiting, or a GID is empty.
    if ![libc::EAGAIN, libc::ENODATA].contains(&error.errno()) {
        explain(format_args!("{name}: {error}"));
    }
    // SAFETY: this thread's errno is always writable.
    unsafe { *libc::__errno_location() = error.errno() };
    error.errno()
}

/// Runs a call that is off the data path. Neither a panic nor `pthread_cancel` can unwind out of it.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut state = 0;
    // SAFETY: the state is valid, and changes only this thread.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let outcome = catch_unwind(AssertUnwindSafe(work));
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &mut 0) };
    outcome
        .unwrap_or_else(|_| Err(Error::new(libc::EIO, "adverb has a bug; please report the message above")))
}

/// For calls that return a value, or `failure`.
pub fn value_or<T>(name: &str, failure: T, work: impl FnOnce() -> Result<T>) -> T {
    guarded(work).inspect_err(|error| _ = fail(name, error)).unwrap_or(failure)
}

/// For calls that return an object, or null.
pub fn pointer<T>(name: &str, work: impl FnOnce() -> Result<*mut T>) -> *mut T {
    value_or(name, std::ptr::null_mut(), work)
}

/// For calls that return 0, or -1.
pub fn minus_one(name: &str, work: impl FnOnce() -> Result<()>) -> c_int {
    value_or(name, -1, || work().map(|()| 0))
}

/// For calls that return 0, or an errno.
pub fn errno(name: &str, work: impl FnOnce() -> Result<()>) -> c_int {
    guarded(work).map_or_else(|error| fail(name, &error), |()| 0)
}
