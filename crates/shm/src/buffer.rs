//! Payload bytes in this process's address space.

use std::marker::PhantomData;
use std::ptr;

/// A byte range that others may write at any time, so no reference to it is ever made.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a> {
    address: usize,
    length: usize,
    borrowed: PhantomData<&'a mut [u8]>,
}

impl<'a> From<&'a mut [u8]> for Buffer<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self {
            address: bytes.as_mut_ptr().expose_provenance(),
            length: bytes.len(),
            borrowed: PhantomData,
        }
    }
}

impl Buffer<'_> {
    /// The buffer at an address.
    ///
    /// # Safety
    /// For as long as the buffer lives the range must be readable, and writable if it is copied to.
    #[inline]
    pub unsafe fn at(address: u64, length: usize) -> Self {
        Self { address: address as usize, length, borrowed: PhantomData }
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.address as u64
    }

    #[inline]
    pub fn length(self) -> usize {
        self.length
    }

    /// The `length` bytes from `offset`, if it has them.
    #[inline]
    pub fn range(self, offset: usize, length: usize) -> Option<Self> {
        (offset <= self.length && length <= self.length - offset).then(|| Self {
            address: self.address + offset,
            length,
            ..self
        })
    }

    /// Removes and returns the first `length` bytes, or all if there are fewer.
    #[inline]
    pub fn split_off(&mut self, length: usize) -> Self {
        let first = Self { length: length.min(self.length), ..*self };
        self.address += first.length;
        self.length -= first.length;
        first
    }

    /// A hash of the bytes, and of `seed`.
    pub fn digest(self, seed: u64) -> u64 {
        // SAFETY: the range is readable. The hash takes no decision on a byte's value, so a
        // concurrent store can only change the result, which is what callers look for.
        let bytes = unsafe {
            std::slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.length)
        };
        twox_hash::XxHash3_64::oneshot(bytes) ^ seed.rotate_left(1)
    }

    /// Up to 16 bytes in two words, for [`Self::unpack`] into a buffer of the same length.
    /// The words overlap where they must, which takes neither a loop nor a call.
    #[inline(always)]
    pub fn pack(self) -> Option<[u64; 2]> {
        let start = ptr::with_exposed_provenance::<u8>(self.address);
        let length = self.length;
        // SAFETY: each arm reads within `length` bytes.
        unsafe {
            Some(match length {
                8..=16 => [0, length - 8].map(|at| start.add(at).cast::<u64>().read_unaligned()),
                4..8 => {
                    [0, length - 4].map(|at| start.add(at).cast::<u32>().read_unaligned().into())
                }
                2..4 => {
                    [0, length - 2].map(|at| start.add(at).cast::<u16>().read_unaligned().into())
                }
                1 => [start.read().into(), 0],
                0 => [0, 0],
                _ => return None,
            })
        }
    }

    /// Writes out the words of [`Self::pack`]. False if the buffer is too long to have been packed.
    #[inline(always)]
    pub fn unpack(self, [first, last]: [u64; 2]) -> bool {
        #[inline(always)]
        unsafe fn write_ends<T>(start: *mut u8, length: usize, first: T, last: T) {
            // SAFETY: the caller has at least one `T` of room at `start`.
            unsafe {
                start.cast::<T>().write_unaligned(first);
                start.add(length - size_of::<T>()).cast::<T>().write_unaligned(last);
            }
        }
        let start = ptr::with_exposed_provenance_mut::<u8>(self.address);
        let length = self.length;
        // SAFETY: each arm writes within `length` bytes.
        unsafe {
            match length {
                8..=16 => write_ends(start, length, first, last),
                4..8 => write_ends(start, length, first as u32, last as u32),
                2..4 => write_ends(start, length, first as u16, last as u16),
                1 => start.write(first as u8),
                0 => {}
                _ => return false,
            }
        }
        true
    }

    /// Copies as many bytes as both have.
    #[inline]
    pub fn copy_from(self, source: Buffer<'_>) {
        let from = ptr::with_exposed_provenance::<u8>(source.address);
        let to = ptr::with_exposed_provenance_mut::<u8>(self.address);
        // SAFETY: both ranges are valid by construction, and any bytes will do.
        unsafe { ptr::copy(from, to, self.length.min(source.length)) };
    }

    /// Copies as [`Self::copy_from`] does, but the last byte last, for a program that watches it.
    #[inline]
    pub fn copy_in_order(mut self, mut source: Buffer<'_>) {
        let Some(most) = self.length.min(source.length).checked_sub(1) else { return };
        self.split_off(most).copy_from(source.split_off(most));
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        self.split_off(1).copy_from(source.split_off(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_bytes_come_back_and_touch_no_others() {
        for length in 0..=16 {
            let (mut source, mut target) =
                (std::array::from_fn::<u8, 17, _>(|at| at as u8 + 1), [0; 18]);
            let words = Buffer::from(&mut source[..length]).pack().unwrap();
            assert!(Buffer::from(&mut target[1..=length]).unpack(words));
            assert_eq!(target[1..=length], source[..length]);
            assert!(target[0] == 0 && target[length + 1..].iter().all(|byte| *byte == 0));
            assert_eq!(Buffer::from(&mut source[..]).pack(), None);
        }
    }
}
