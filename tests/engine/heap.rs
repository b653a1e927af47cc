//! An allocator that counts for one test's thread and for the library's threads, and not for the test harness.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize, Ordering::SeqCst};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static COUNTING: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicIsize = AtomicIsize::new(0);
thread_local!(static IS_MEASURED: Cell<bool> = const { Cell::new(false) });

fn is_library_thread() -> bool {
    let mut name = [0u8; 16];
    // SAFETY: a thread's name takes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(b"adverb-")
}

fn count(bytes: isize) {
    if COUNTING.load(SeqCst) && (IS_MEASURED.get() || is_library_thread()) {
        CALLS.fetch_add(1, SeqCst);
        BYTES.fetch_add(bytes, SeqCst);
    }
}

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The allocator's calls during `work`, and the bytes by which the heap grew.
pub fn measure(work: impl FnOnce()) -> (usize, isize) {
    IS_MEASURED.set(true);
    COUNTING.store(true, SeqCst);
    work();
    COUNTING.store(false, SeqCst);
    IS_MEASURED.set(false);
    (CALLS.swap(0, SeqCst), BYTES.swap(0, SeqCst))
}
