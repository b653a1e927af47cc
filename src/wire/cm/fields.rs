//! Messages declared as the specification's tables are: a name, an offset and a width for each field.

/// Big-endian bits within at most eight bytes, or a run of whole bytes.
#[derive(Clone, Copy)]
pub(super) struct Field {
    first_bit: usize,
    width: usize,
}

/// `count` bytes from byte `at`.
pub(super) const fn bytes(at: usize, count: usize) -> Field {
    bits(at, 0, 8 * count)
}

/// `width` bits that start `skip` bits below the top of byte `at`.
pub(super) const fn bits(at: usize, skip: usize, width: usize) -> Field {
    Field { first_bit: 8 * at + skip, width }
}

impl Field {
    /// The byte after its last.
    pub(super) const fn end(self) -> usize {
        (self.first_bit + self.width).div_ceil(8)
    }

    fn span(self) -> core::ops::Range<usize> {
        self.first_bit / 8..self.end()
    }

    fn shift(self) -> usize {
        8 * self.end() - self.first_bit - self.width
    }

    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }

    pub(super) fn get(self, from: &[u8]) -> u64 {
        from[self.span()].iter().fold(0, |word, &byte| word << 8 | u64::from(byte)) >> self.shift()
            & self.mask()
    }

    /// The field must still be zero. Bits of `value` beyond its width are dropped.
    pub(super) fn set(self, into: &mut [u8], value: u64) {
        let word = (value & self.mask()) << self.shift();
        for (byte, part) in into[self.span()].iter_mut().rev().zip(word.to_le_bytes()) {
            *byte |= part;
        }
    }
}

/// What a field can hold.
pub(super) trait Value {
    fn read(field: Field, from: &[u8]) -> Self;
    fn write(&self, field: Field, into: &mut [u8]);
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Value for $integer {
            fn read(field: Field, from: &[u8]) -> Self {
                field.get(from) as Self
            }

            fn write(&self, field: Field, into: &mut [u8]) {
                field.set(into, (*self).into());
            }
        }
    )*};
}

integers!(u8, u16, u32, u64);

impl Value for bool {
    fn read(field: Field, from: &[u8]) -> Self {
        field.get(from) != 0
    }

    fn write(&self, field: Field, into: &mut [u8]) {
        field.set(into, (*self).into());
    }
}

impl<const N: usize> Value for [u8; N] {
    fn read(field: Field, from: &[u8]) -> Self {
        let source = &from[field.span()];
        core::array::from_fn(|i| source[i])
    }

    fn write(&self, field: Field, into: &mut [u8]) {
        into[field.span()].copy_from_slice(self);
    }
}

/// Declares a number with named values, which may hold any other too.
macro_rules! code {
    ($(#[$meta:meta])* $name:ident($integer:ty) { $($(#[$doc:meta])* $variant:ident = $value:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $integer);

        impl $name {
            $($(#[$doc])* pub const $variant: Self = Self($value);)*
        }

        impl $crate::wire::cm::fields::Value for $name {
            fn read(field: $crate::wire::cm::fields::Field, from: &[u8]) -> Self {
                Self(field.get(from) as $integer)
            }

            fn write(&self, field: $crate::wire::cm::fields::Field, into: &mut [u8]) {
                field.set(into, self.0.into());
            }
        }
    };
}

/// Declares a message's struct with its reader and writer. Its default is all zero.
macro_rules! message {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty = $place:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        const _: () = { $(assert!($place.end() <= BODY_LEN);)* };

        impl $name {
            pub(super) fn read(body: &[u8]) -> Self {
                Self { $($field: Value::read($place, body),)* }
            }

            pub(super) fn write(&self, body: &mut [u8]) {
                $(self.$field.write($place, body);)*
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::read(&[0; BODY_LEN])
            }
        }
    };
}

pub(super) use {code, message};
