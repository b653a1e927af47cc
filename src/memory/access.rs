//! The instructions that touch memory which another thread, process or NIC may be changing.
//!
//! The compiler sees into none of them. So they may race with each other at any mix of sizes, which Rust's own atomics
//! may not, and the result is what the processor gives.

#![allow(unsafe_code)]

use core::ffi::c_void;

/// Takes the memory's address and two operands. It must not touch the stack, so that it can be abandoned at a fault.
pub type Operation = unsafe extern "C" fn(*mut u8, u64, u64) -> u64;

unsafe extern "C" {
    fn memmove(to: *mut c_void, from: *const c_void, length: usize) -> *mut c_void;
}

/// An access ran into memory that is unmapped, or no longer what was registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// # Safety
/// `from` must be readable, and `to` writable, for `length` bytes.
#[inline]
pub unsafe fn copy(to: *mut u8, from: *const u8, length: usize) {
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = memmove;
    // SAFETY: the static is never written, and the caller vouches for both ranges.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), length) };
}

/// Starts to fetch the cache line at `address`, for writing if `to_write`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch(address: usize, to_write: bool) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads and writes nothing, wherever it points. Processors without `prefetchw` skip it.
    unsafe {
        if to_write {
            core::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        } else {
            core::arch::asm!("prefetcht0 [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
    }
}

pub use processor::*;

#[cfg(target_arch = "x86_64")]
mod processor {
    use core::arch::naked_asm;

    use super::{Fault, Operation, memmove};

    /// Every load acquires and every store releases on this processor.
    macro_rules! operations {
        ($($name:ident: $($instruction:literal),+;)*) => {$(
            #[unsafe(naked)]
            pub unsafe extern "C" fn $name(_: *mut u8, _: u64, _: u64) -> u64 {
                naked_asm!($($instruction),+, "ret")
            }
        )*};
    }

    operations! {
        load_u8: "movzx eax, byte ptr [rdi]";
        load_u64: "mov rax, [rdi]";
        store_u8: "mov [rdi], sil";
        store_u32: "mov [rdi], esi";
        store_u64: "mov [rdi], rsi";
        compare_and_swap: "mov rax, rsi", "lock cmpxchg [rdi], rdx";
    }

    #[repr(C)]
    struct Outcome {
        value: u64,
        finished: u64,
    }

    /// Calls `operation` with the stack pointer in rbx. `abandon` knows the call by that, and zeroes it.
    #[unsafe(naked)]
    unsafe extern "C" fn trampoline(_: *mut u8, _: u64, _: u64, operation: *const ()) -> Outcome {
        naked_asm!("push rbx", "mov rbx, rsp", "call rcx", "mov rdx, rbx", "pop rbx", "ret")
    }

    /// # Safety
    /// The memory must suit `operation`, or else fault while the handler of `faults` is installed.
    #[inline(always)]
    pub unsafe fn try_run(operation: Operation, at: *mut u8, first: u64, second: u64) -> Result<u64, Fault> {
        // SAFETY: the caller's promise.
        let outcome = unsafe { trampoline(at, first, second, operation as _) };
        if outcome.finished != 0 { Ok(outcome.value) } else { Err(Fault) }
    }

    /// # Safety
    /// As for [`super::copy`], but either range may fault while the handler of `faults` is installed.
    #[inline(always)]
    pub unsafe fn try_copy(to: *mut u8, from: *const u8, length: usize) -> Result<(), Fault> {
        // SAFETY: the caller's promise. The arguments take the same registers as an operation's.
        let outcome = unsafe { trampoline(to, from as u64, length as u64, memmove as _) };
        if outcome.finished != 0 { Ok(()) } else { Err(Fault) }
    }

    /// If the thread faulted in `try_run` or `try_copy`, makes that return a `Fault`, and returns true.
    ///
    /// # Safety
    /// `context` must be what the kernel gave to a handler for a fault at `address`.
    #[cfg(feature = "std")]
    pub unsafe fn abandon(context: &mut libc::ucontext_t, address: usize) -> bool {
        /// The bytes of the trampoline's first three instructions.
        const RETURN_OFFSET: usize = 6;
        #[unsafe(naked)]
        unsafe extern "C" fn just_return() {
            naked_asm!("ret")
        }

        let registers = &mut context.uc_mcontext.gregs;
        let [stack, saved] = [libc::REG_RSP, libc::REG_RBX].map(|name| registers[name as usize] as usize);
        // A copy that has pushed something, as a sanitizer's does, cannot be abandoned.
        let is_leaf = saved == stack.wrapping_add(8) && address.abs_diff(stack) > 8;
        // SAFETY: the fault was not at the top of the stack, which is therefore readable.
        if !is_leaf || unsafe { *(stack as *const usize) } != trampoline as *const () as usize + RETURN_OFFSET
        {
            return false;
        }
        registers[libc::REG_RBX as usize] = 0;
        registers[libc::REG_RIP as usize] = just_return as *const () as i64;
        true
    }
}

/// Here a fault is not survived.
#[cfg(not(target_arch = "x86_64"))]
mod processor {
    use core::sync::atomic::Ordering::{Acquire, Release, SeqCst};
    use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

    use super::{Fault, Operation};

    macro_rules! operations {
        ($($name:ident: |$at:ident: $atomic:ty, $first:pat_param, $second:pat_param| $body:expr;)*) => {$(
            pub unsafe extern "C" fn $name(at: *mut u8, first: u64, second: u64) -> u64 {
                unsafe extern "C" fn hidden(at: *mut u8, $first: u64, $second: u64) -> u64 {
                    // SAFETY: the caller passes an aligned place of this size.
                    let $at = unsafe { <$atomic>::from_ptr(at.cast()) };
                    $body
                }
                static HIDDEN: Operation = hidden;
                // SAFETY: the static is never written, and the caller vouches for the place.
                unsafe { (&raw const HIDDEN).read_volatile()(at, first, second) }
            }
        )*};
    }

    operations! {
        load_u8: |at: AtomicU8, _, _| at.load(Acquire).into();
        load_u64: |at: AtomicU64, _, _| at.load(Acquire);
        store_u8: |at: AtomicU8, value, _| (at.store(value as u8, Release), 0).1;
        store_u32: |at: AtomicU32, value, _| (at.store(value as u32, Release), 0).1;
        store_u64: |at: AtomicU64, value, _| (at.store(value, Release), 0).1;
        compare_and_swap: |at: AtomicU64, old, new| at.compare_exchange(old, new, SeqCst, SeqCst).unwrap_or_else(|found| found);
    }

    /// # Safety
    /// The memory must suit `operation`.
    #[inline(always)]
    pub unsafe fn try_run(operation: Operation, at: *mut u8, first: u64, second: u64) -> Result<u64, Fault> {
        // SAFETY: the caller's promise.
        Ok(unsafe { operation(at, first, second) })
    }

    /// # Safety
    /// As for [`super::copy`].
    #[inline(always)]
    pub unsafe fn try_copy(to: *mut u8, from: *const u8, length: usize) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe { super::copy(to, from, length) };
        Ok(())
    }
}
