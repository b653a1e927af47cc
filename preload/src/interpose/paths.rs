//! Calls that name a path in `/sys/class/infiniband` or `/dev/infiniband` are given the one in [`sysfs`] instead.
//!
//! All their arguments are integers or pointers, so one signature serves them all. Any other path costs a search
//! for one word, and takes no lock and no memory: these calls are made in signal handlers and by allocators.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use super::{Next, next};
use crate::{call, sysfs};

type Arguments = [usize; 6];
/// Many of them are cancellation points.
type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> usize;

/// Declares the functions of each kind: what they return on failure, and which argument is the path.
macro_rules! redirected {
    ($($kind:ident, $position:literal: $($name:ident)+;)*) => {
        $($(
            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
                // SAFETY: the real function asks the same of its caller.
                unsafe { $kind(&NEXT.$name, [a, b, c, d, e, f], $position) }
            }
        )+)*

        struct Table {
            $($($name: Next,)+)*
        }

        static NEXT: Table = Table { $($($name: next!($name),)+)* };

        /// `dlsym` is not for signal handlers, so it is called when the library is loaded.
        extern "C" fn look_up_all() {
            $($(NEXT.$name.address();)+)*
        }
    };
}

redirected! {
    number, 0: open open64 __open_2 __open64_2 stat stat64 lstat lstat64 statfs statfs64 statvfs statvfs64
        access eaccess euidaccess readlink __readlink_chk chdir scandir scandir64
        getxattr lgetxattr listxattr llistxattr;
    number, 1: openat openat64 __openat_2 __openat64_2 fstatat fstatat64 statx faccessat readlinkat __readlinkat_chk
        scandirat scandirat64 __xstat __xstat64 __lxstat __lxstat64;
    number, 2: __fxstatat __fxstatat64;
    pointer, 0: fopen fopen64 freopen freopen64 opendir;
    canonical_path, 0: realpath __realpath_chk canonicalize_file_name;
    matches, 0: glob glob64;
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = look_up_all;

/// # Safety
/// `path` must be null or terminated.
unsafe fn mention_of_us<'a>(path: usize) -> Option<&'a Path> {
    let path = with_exposed_provenance::<c_char>(path);
    // SAFETY: the caller's promise is the same.
    unsafe {
        let is_mentioned = !path.is_null()
            && *path == b'/' as c_char
            && !libc::strstr(path, c"/infiniband".as_ptr()).is_null();
        is_mentioned.then(|| OsStr::from_bytes(CStr::from_ptr(path).to_bytes()).as_ref())
    }
}

fn is_ours(path: &Path) -> bool {
    [sysfs::CLASS, sysfs::VERBS_CLASS, sysfs::NODES].iter().any(|root| path.starts_with(root))
}

/// `path` without the `..` that it has inside our folders, if it enters one. They hold no link, so that is exact.
fn through_our_folders(path: &Path) -> Option<PathBuf> {
    let (mut plain, mut entered) = (PathBuf::new(), false);
    for component in path.components() {
        match component {
            Component::ParentDir if is_ours(&plain) => _ = plain.pop(),
            _ => plain.push(component),
        }
        entered |= is_ours(&plain);
    }
    entered.then_some(plain)
}

/// The path to use instead, and how many of its bytes stand for `/`.
#[cold]
fn substitute(path: &Path) -> Option<(CString, usize)> {
    let plain = through_our_folders(path)?;
    let real = match is_ours(&plain) {
        true => {
            call::guarded(|| sysfs::materialise(&plain)).inspect_err(|error| call::explain(error)).ok()?
        }
        false => (plain, 0),
    };
    Some((CString::new(real.0.into_os_string().into_vec()).ok()?, real.1))
}

/// Calls the real function. Returns its result if it exists, and the bytes that were put in front of the path.
///
/// # Safety
/// The arguments must suit the function.
unsafe fn forward(next: &Next, mut arguments: Arguments, position: usize) -> (Option<usize>, usize) {
    // SAFETY: the caller's promise is the same. The function ignores the arguments that it does not have.
    unsafe {
        let substitute = mention_of_us(arguments[position]).and_then(substitute);
        if let Some((path, _)) = &substitute {
            arguments[position] = path.as_ptr().expose_provenance();
        }
        (call_with(next, arguments), substitute.map_or(0, |(_, prefix)| prefix))
    }
}

/// # Safety
/// As for [`forward`].
unsafe fn call_with(next: &Next, [a, b, c, d, e, f]: Arguments) -> Option<usize> {
    // SAFETY: the caller's promise is the same, and this thread's errno is always writable.
    unsafe {
        let function = std::mem::transmute::<*mut c_void, Option<Function>>(next.address());
        if function.is_none() {
            *libc::__errno_location() = libc::ENOSYS;
        }
        function.map(|function| function(a, b, c, d, e, f))
    }
}

/// # Safety
/// As for [`forward`].
unsafe fn number(next: &Next, arguments: Arguments, position: usize) -> usize {
    // SAFETY: the caller's promise is the same.
    unsafe { forward(next, arguments, position) }.0.unwrap_or(usize::MAX)
}

/// # Safety
/// As for [`forward`].
unsafe fn pointer(next: &Next, arguments: Arguments, position: usize) -> usize {
    // SAFETY: the caller's promise is the same.
    unsafe { forward(next, arguments, position) }.0.unwrap_or(0)
}

/// The result is put back under `/`, so that what the program reads from there on is live too.
///
/// # Safety
/// As for [`forward`].
unsafe fn canonical_path(next: &Next, arguments: Arguments, position: usize) -> usize {
    // SAFETY: the caller's promise is the same. The result is a writable string that begins with the prefix.
    unsafe {
        let (Some(result @ 1..), prefix) = forward(next, arguments, position) else { return 0 };
        let text = with_exposed_provenance_mut::<c_char>(result);
        if let Some(rest) = libc::strlen(text).checked_sub(prefix).filter(|_| prefix > 0) {
            text.copy_from(text.add(prefix), rest + 1);
        }
        result
    }
}

/// `glob` reads folders without passing through here, unless it is given functions to read them with.
///
/// # Safety
/// As for [`forward`].
unsafe fn matches(next: &Next, mut arguments: Arguments, position: usize) -> usize {
    /// glibc's `glob_t`.
    #[repr(C)]
    struct Glob {
        results: [usize; 3],
        flags: c_int,
        functions: [*const (); 5],
    }
    let (flags, glob) = (arguments[1], with_exposed_provenance_mut::<Glob>(arguments[3]));
    // SAFETY: the caller's promise is the same.
    unsafe {
        if mention_of_us(arguments[position]).is_some()
            && flags & libc::GLOB_ALTDIRFUNC as usize == 0
            && !glob.is_null()
        {
            let (close, read) = (libc::closedir as *const (), libc::readdir64 as *const ());
            (*glob).functions =
                [close, read, opendir as *const (), lstat64 as *const (), stat64 as *const ()];
            arguments[1] |= libc::GLOB_ALTDIRFUNC as usize;
        }
        call_with(next, arguments).unwrap_or(libc::GLOB_ABORTED as usize)
    }
}

#[test]
fn only_our_folders_are_entered() {
    let plain = |path: &str| through_our_folders(path.as_ref()).map(|path| path.display().to_string());
    assert_eq!(plain("//sys/class/./infiniband/a/../b/").as_deref(), Some("/sys/class/infiniband/b"));
    assert_eq!(plain("/sys/class/infiniband/a/../../net/../x").as_deref(), Some("/sys/class/net/../x"));
    for other in ["/sys/class/infiniband_mad", "/usr/include/infiniband/verbs.h", "/chroot/dev/infiniband"] {
        assert_eq!(plain(other), None);
    }
}
