//! Structs that begin with their size, so that programs and libraries of different ages can share them.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::constants::ADV_ZERO;
use super::pointers::null;
use crate::error::{Error, Result};

/// A size beyond this is an uninitialised field.
const LARGEST: usize = 4096;

/// Declared with [`growable!`].
///
/// # Safety
/// The type is `repr(C)` without padding, begins with `size: u32`, and is valid whatever its bytes.
pub(super) unsafe trait Growable: Sized {
    const NAME: &str;
    /// Its size in the first version that had it.
    const FIRST_SIZE: usize;
}

/// `growable!(adv_thing_config, field)` names the field that was last in the struct's first version. That stays
/// when fields are added. The struct must hold only integers and raw pointers, with no padding.
macro_rules! growable {
    ($name:ident, $last:ident) => {
        // SAFETY: the ABI list refuses padding, and the assertion below places `size`.
        unsafe impl $crate::ffi::growable::Growable for $name {
            const NAME: &str = stringify!($name);
            const FIRST_SIZE: usize = std::mem::offset_of!($name, $last)
                + $crate::ffi::growable::size_of_field(|it: &$name| &it.$last);
        }
        static_assertions::const_assert_eq!(std::mem::offset_of!($name, size), 0);
    };
}
pub(super) use growable;

pub(super) const fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// # Safety
/// `start` must have a readable `size`.
unsafe fn stated_size<T: Growable>(start: *const T) -> Result<usize> {
    // SAFETY: the struct begins with it.
    let size = unsafe { start.cast::<u32>().read_unaligned() } as usize;
    if (T::FIRST_SIZE..=LARGEST).contains(&size) {
        return Ok(size);
    }
    Err(Error::invalid(format!("{0}.size is {size}; set it to sizeof({0})", T::NAME)))
}

/// The caller's struct, with zero for the fields that it is too old to have. NULL gives all zeros.
///
/// # Safety
/// `start` must be NULL, or readable for the size that it states.
pub(super) unsafe fn read<T: Growable>(start: *const T) -> Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    if !start.is_null() {
        // SAFETY: the caller vouches for the stated size.
        let bytes = unsafe { slice::from_raw_parts(start.cast::<u8>(), stated_size(start)?) };
        let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if newer.iter().any(|&byte| byte != 0) {
            let problem =
                format!("the {} sets fields that adverb {} lacks", T::NAME, env!("CARGO_PKG_VERSION"));
            return Err(Error::new(libc::E2BIG, problem).cure("check its size, or use a newer library"));
        }
        // SAFETY: `known` is no longer than `value`.
        unsafe { ptr::copy_nonoverlapping(known.as_ptr(), value.as_mut_ptr().cast(), known.len()) };
    }
    // SAFETY: any bytes are a valid `T`.
    Ok(unsafe { value.assume_init() })
}

/// Fills the caller's struct up to the size that it states, with zero for fields that are newer than this library.
/// Its `size` is kept, and that of `value` ignored.
///
/// # Safety
/// `out` must be NULL, or writable for the size that it states.
pub(super) unsafe fn write<T: Growable>(out: *mut T, name: &str, value: T) -> Result<()> {
    const HEAD: usize = size_of::<u32>();
    if out.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller vouches for the stated size, and the copy ends within both structs.
    unsafe {
        let size = stated_size(out)?;
        let fields = out.cast::<u8>().add(HEAD);
        fields.write_bytes(0, size - HEAD);
        fields.copy_from((&raw const value).cast::<u8>().add(HEAD), size.min(size_of::<T>()) - HEAD);
    }
    Ok(())
}

/// A configuration field, where 0 means the default and `ADV_ZERO` means 0.
pub(super) fn or_default(field: u32, default: impl Into<u32>) -> u32 {
    match field {
        0 => default.into(),
        ADV_ZERO => 0,
        value => value,
    }
}

/// A field that Rust keeps in a byte.
pub(super) fn byte(field: u32, name: &str) -> Result<u8> {
    field.try_into().map_err(|_| Error::invalid(format!("{name} is {field}, which is far too large")))
}

/// Refuses flags that this version does not have.
pub(super) fn known_bits(field: u32, known: u32, name: &str) -> Result<u32> {
    match field & !known {
        0 => Ok(field),
        unknown => Err(Error::invalid(format!("{name} holds the unknown bits {unknown:#x}"))),
    }
}
