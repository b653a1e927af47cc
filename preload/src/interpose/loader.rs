//! `dlopen` of libibverbs or librdmacm gives this library, and `dlvsym` finds its functions under every version.
//!
//! `dlopen` and `dlvsym` take their return address for the caller, whose run path and `RTLD_NEXT` they then use. So
//! ours jump to the real ones, and leave no frame behind.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::{Next, next};

static DLOPEN: Next = next!(dlopen);
static DLVSYM: Next = next!(dlvsym);

type Arguments = [*mut c_void; 3];

/// Defines `$name`, which lets `$route` change the arguments and choose the function that gets them.
macro_rules! trampoline {
    ($name:ident => $route:ident) => {
        #[cfg(target_arch = "x86_64")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                "push rdx; push rsi; push rdi",
                "mov rdi, rsp; call {route}",
                "pop rdi; pop rsi; pop rdx",
                "jmp rax",
                route = sym $route,
            )
        }

        #[cfg(target_arch = "aarch64")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                "stp x0, x1, [sp, #-32]!; stp x2, x30, [sp, #16]",
                "mov x0, sp; bl {route}; mov x16, x0",
                "ldp x2, x30, [sp, #16]; ldp x0, x1, [sp], #32",
                "br x16",
                route = sym $route,
            )
        }
    };
}

trampoline!(dlopen => route_dlopen);
trampoline!(dlvsym => route_dlvsym);

/// # Safety
/// `text` must be null or terminated.
unsafe fn bytes<'a>(text: *mut c_void) -> &'a [u8] {
    // SAFETY: the caller's promise is the same.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text.cast()) }.to_bytes() }
}

/// Wheels carry copies with names such as `libibverbs-1a2b3c4d.so.1`.
fn is_replaced(path: &[u8]) -> bool {
    let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let is_copy = |rest: &[u8]| rest.len() > 9 && rest[0] == b'-' && rest[9..].starts_with(b".so");
    let rest = file.strip_prefix(b"libibverbs").or(file.strip_prefix(b"librdmacm"));
    rest.is_some_and(|rest| rest.starts_with(b".so") || is_copy(rest))
}

fn own_path() -> *const c_char {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the address is in this library, and zeros are a valid result.
    unsafe {
        libc::dladdr(own_path as *const c_void, found.as_mut_ptr());
        found.assume_init().dli_fname
    }
}

unsafe extern "C" fn route_dlopen([path, ..]: &mut Arguments) -> *mut c_void {
    // SAFETY: `dlopen` asks the same of its caller.
    if is_replaced(unsafe { bytes(*path) }) {
        *path = own_path().cast_mut().cast();
    }
    DLOPEN.address()
}

/// Our symbols have no version, so for them the call becomes a `dlsym` on this library.
unsafe extern "C" fn route_dlvsym([handle, name, version]: &mut Arguments) -> *mut c_void {
    // SAFETY: `dlvsym` asks the same of its caller, and the library is loaded already.
    unsafe {
        let version = bytes(*version);
        if version.starts_with(b"IBVERBS_") || version.starts_with(b"RDMACM_") {
            let own = libc::dlopen(own_path(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if !own.is_null() && !libc::dlsym(own, name.cast()).is_null() {
                *handle = own;
                return libc::dlsym as *mut c_void;
            }
        }
    }
    DLVSYM.address()
}

/// A function that glibc keeps only for old binaries, and hides from `dlsym`. Null if there is none.
pub fn obsolete(name: &CStr) -> *mut c_void {
    type Lookup = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void;
    if name == DLVSYM.name {
        return null_mut();
    }
    // SAFETY: that is the type of `dlvsym`, and the strings are terminated.
    unsafe {
        let lookup = std::mem::transmute::<*mut c_void, Option<Lookup>>(DLVSYM.address());
        let versions = [c"GLIBC_2.2.5", c"GLIBC_2.4", c"GLIBC_2.17"].into_iter();
        let found =
            versions.filter_map(|version| Some(lookup?(libc::RTLD_NEXT, name.as_ptr(), version.as_ptr())));
        let found = { found }.find(|address| !address.is_null());
        // The program's next `dlerror` must not report our search.
        libc::dlerror();
        found.unwrap_or(null_mut())
    }
}

#[test]
fn only_the_two_libraries_are_replaced() {
    for name in ["libibverbs.so", "/opt/lib/librdmacm.so.1.3.44.0", "libibverbs-1a2b3c4d.so.1.14"] {
        assert!(is_replaced(name.as_bytes()), "{name}");
    }
    for name in ["", "libibverbs/libmlx5-rdmav34.so", "libibverbs-shim.so", "librdmacm_extra.so"] {
        assert!(!is_replaced(name.as_bytes()), "{name}");
    }
}
