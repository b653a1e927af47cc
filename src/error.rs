//! Failures, each with an errno and a message that names the cause and the cure.

use alloc::borrow::Cow;
use alloc::format;
use core::fmt;
#[cfg(feature = "std")]
use std::io;

// The engine has no libc. These two are the same on every Unix.
pub(crate) const ENOMEM: i32 = 12;
const EINVAL: i32 = 22;

/// The result of a call that can fail.
pub type Result<T> = core::result::Result<T, Error>;

/// Why a call failed. Errors from posting and polling allocate nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    errno: i32,
    message: Cow<'static, str>,
}

impl Error {
    /// An error with a positive `errno`.
    #[cold]
    pub fn new(errno: i32, message: impl Into<Cow<'static, str>>) -> Self {
        Self { errno, message: message.into() }
    }

    /// `EINVAL`: the caller passed something wrong.
    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(EINVAL, message)
    }

    /// `EOPNOTSUPP`: this device or build cannot do it.
    #[cfg(feature = "std")]
    pub(crate) fn unsupported(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(libc::EOPNOTSUPP, message)
    }

    /// `ENOMEM`: an allocation failed.
    pub(crate) fn out_of_memory(what: &str) -> Self {
        Self::new(ENOMEM, format!("there is no memory for {what}; ask for less, or check `ulimit -v`"))
    }

    /// A failed system call: "cannot `action`: the kernel's words".
    #[cfg(feature = "std")]
    pub(crate) fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        Self::new(cause.raw_os_error().unwrap_or(libc::EIO), format!("cannot {action}: {cause}"))
    }

    /// Adds what to do about it.
    #[cfg(feature = "std")]
    pub(crate) fn cure(self, advice: impl fmt::Display) -> Self {
        Self::new(self.errno, format!("{}; {advice}", self.message))
    }

    /// The kind of failure, as a positive errno.
    pub fn errno(&self) -> i32 {
        self.errno
    }

    /// The cause and, where there is one, the cure.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl core::error::Error for Error {}

#[cfg(feature = "std")]
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno).kind(), error)
    }
}

/// A batch that was posted only in part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PostError {
    /// Requests that were posted. The next one is at fault, and none after it was posted.
    pub posted: usize,
    /// What is wrong with it. A full queue is `ENOMEM`.
    pub error: Error,
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl core::error::Error for PostError {}

impl From<PostError> for Error {
    fn from(failure: PostError) -> Self {
        failure.error
    }
}
