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

    /// Copies as many bytes as both have.
    #[inline]
    pub fn copy_from(self, source: Buffer<'_>) {
        let from = ptr::with_exposed_provenance::<u8>(source.address);
        let to = ptr::with_exposed_provenance_mut::<u8>(self.address);
        // SAFETY: both ranges are valid by construction, and any bytes will do.
        unsafe { ptr::copy(from, to, self.length.min(source.length)) };
    }
}
