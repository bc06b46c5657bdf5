//! Declares a wire format as a table of big-endian bit fields.

use crate::Gid;

/// A value at a bit offset. The bytes are long enough: `layout!` checks that as it compiles.
pub(crate) trait Field: Sized {
    const BITS: usize;

    fn get(bytes: &[u8], offset: usize, bits: usize) -> Self;

    /// The field's bits are zero beforehand. Bits of the value that do not fit are dropped.
    fn put(&self, bytes: &mut [u8], offset: usize, bits: usize);
}

/// The bytes that a field touches, and how far it ends above the last one's lowest bit.
fn extent(offset: usize, bits: usize) -> (std::ops::Range<usize>, usize) {
    let end = (offset + bits).div_ceil(8);
    (offset / 8..end, end * 8 - offset - bits)
}

macro_rules! integer_fields {
    ($($type:ty),+) => {$(
        impl Field for $type {
            const BITS: usize = <$type>::BITS as usize;

            fn get(bytes: &[u8], offset: usize, bits: usize) -> Self {
                let (range, shift) = extent(offset, bits);
                let word = bytes[range].iter().fold(0, |word, byte| word << 8 | u128::from(*byte));
                (word >> shift & ((1 << bits) - 1)) as Self
            }

            fn put(&self, bytes: &mut [u8], offset: usize, bits: usize) {
                let (range, shift) = extent(offset, bits);
                let word = (u128::from(*self) & ((1 << bits) - 1)) << shift;
                for (byte, part) in bytes[range].iter_mut().rev().zip(word.to_le_bytes()) {
                    *byte |= part;
                }
            }
        }
    )+};
}

integer_fields!(u8, u16, u32, u64);

impl Field for bool {
    const BITS: usize = 1;

    fn get(bytes: &[u8], offset: usize, bits: usize) -> Self {
        u8::get(bytes, offset, bits) != 0
    }

    fn put(&self, bytes: &mut [u8], offset: usize, bits: usize) {
        u8::from(*self).put(bytes, offset, bits);
    }
}

impl Field for Gid {
    const BITS: usize = 128;

    fn get(bytes: &[u8], offset: usize, bits: usize) -> Self {
        Self(Padded::get(bytes, offset, bits).0)
    }

    fn put(&self, bytes: &mut [u8], offset: usize, bits: usize) {
        Padded(self.0).put(bytes, offset, bits);
    }
}

/// An area of fixed size whose contents have no length: what is unused is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Padded<const N: usize>(pub [u8; N]);

impl<const N: usize> Padded<N> {
    /// Pads `contents` with zeros. `None` if `contents` do not fit.
    pub fn new(contents: &[u8]) -> Option<Self> {
        let mut area = [0; N];
        area.get_mut(..contents.len())?.copy_from_slice(contents);
        Some(Self(area))
    }
}

impl<const N: usize> Default for Padded<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> Field for Padded<N> {
    const BITS: usize = N * 8;

    fn get(bytes: &[u8], offset: usize, _: usize) -> Self {
        Self(std::array::from_fn(|index| bytes[offset / 8 + index]))
    }

    fn put(&self, bytes: &mut [u8], offset: usize, _: usize) {
        bytes[offset / 8..][..N].copy_from_slice(&self.0);
    }
}

/// A field is at `[byte]` and as wide as its type, or at `[byte, bit, width]`, where bit 0 is the
/// byte's most significant. A struct is a field itself.
macro_rules! layout {
    ($(
        $(#[$meta:meta])*
        struct $name:ident [$length:literal] {
            $($(#[$field_meta:meta])* $field:ident: $type:ty = $place:tt,)+
        }
    )+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)+
        }

        const _: () = {
            use $crate::layout::Field;
            $(
                let (offset, bits) = layout!(@place $type $place);
                assert!(offset + bits <= $length * 8 && bits <= <$type as Field>::BITS);
            )+

            impl Field for $name {
                const BITS: usize = $length * 8;

                fn get(bytes: &[u8], start: usize, _: usize) -> Self {
                    Self {$($field: {
                        let (offset, bits) = layout!(@place $type $place);
                        Field::get(bytes, start + offset, bits)
                    },)+}
                }

                fn put(&self, bytes: &mut [u8], start: usize, _: usize) {$(
                    let (offset, bits) = layout!(@place $type $place);
                    self.$field.put(bytes, start + offset, bits);
                )+}
            }

            impl $name {
                pub const LENGTH: usize = $length;

                /// Reads the front of `bytes`. `None` if they are too few.
                pub fn parse(bytes: &[u8]) -> Option<Self> {
                    (bytes.len() >= $length).then(|| Field::get(bytes, 0, 0))
                }

                pub fn emit(&self) -> [u8; $length] {
                    let mut bytes = [0; $length];
                    self.put(&mut bytes, 0, 0);
                    bytes
                }
            }
        };
    )+};
    (@place $type:ty [$byte:literal]) => { ($byte * 8, <$type as Field>::BITS) };
    (@place $type:ty [$byte:literal, $bit:literal, $bits:literal]) => { ($byte * 8 + $bit, $bits) };
}
