//! A copy that cannot resume unchecked after its thread was stopped.
//!
//! It is one of the kernel's restartable sequences: a thread that loses its processor inside it
//! goes back to the check at its start. So it is revoked as a system call is, by spoiling its gate.

use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::Buffer;
use crate::atomic::AtomicU64;

/// Where glibc keeps each thread's `struct rseq`, from the thread pointer; or 0.
static AREA_OFFSET: AtomicIsize = AtomicIsize::new(0);

/// Whether such copies work here. They need x86-64, glibc 2.35 and Linux 4.18.
pub fn detect() -> bool {
    // SAFETY: the names are C strings, and glibc declares both variables with these types.
    let offset = unsafe {
        let [size, offset] = [c"__rseq_size", c"__rseq_offset"]
            .map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        size.cast::<u32>().as_ref().filter(|size| **size > 0).and(offset.cast::<isize>().as_ref())
    };
    let offset = if cfg!(target_arch = "x86_64") { offset.copied().unwrap_or(0) } else { 0 };
    AREA_OFFSET.store(offset, Relaxed);
    offset != 0
}

/// How a restartable copy ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Copied,
    /// The last byte has not been stored. Others may have been.
    Spoiled,
    Unsupported,
}

/// Copies between buffers of one length while `guard` has no sign bit. The last byte lands last,
/// in one store with the seven before it if they make an aligned word.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn copy(to: Buffer<'_>, from: Buffer<'_>, guard: &AtomicU64) -> Outcome {
    let offset = AREA_OFFSET.load(Relaxed);
    let length = to.length().min(from.length());
    if offset == 0 || length == 0 {
        return Outcome::Unsupported;
    }
    let ends_in_word = length >= 8 && (to.address() + length as u64).is_multiple_of(8);
    let outcome: u32;
    macro_rules! sequence {
        ($last_bytes:literal, $register:literal) => {
            std::arch::asm!(
                ".pushsection .data.rel.ro.softib_rseq, \"aw\"",
                ".balign 32",
                "2: .quad 0, 4f, 6f - 4f, 7f",
                ".popsection",
                // A thread that the kernel has not registered has a negative processor number.
                "mov eax, 2",
                "cmp dword ptr fs:[{area} + 4], 0",
                "js 9f",
                "3: lea rax, [rip + 2b]",
                "mov fs:[{area} + 8], rax",
                "4: mov eax, 1",
                "cmp qword ptr [{guard}], 0",
                "js 8f",
                // An interrupted string move leaves its progress in the registers.
                "jrcxz 5f",
                "rep movsb",
                concat!("5: mov ", $register, ", [rsi]"),
                concat!("mov [rdi], ", $register),
                "6: xor eax, eax",
                "jmp 8f",
                // The signature that glibc registers, inside an undefined instruction.
                ".byte 0x0f, 0xb9, 0x3d",
                ".long 0x53053053",
                "7: jmp 3b",
                "8: mov qword ptr fs:[{area} + 8], 0",
                "9:",
                area = in(reg) offset,
                guard = in(reg) guard,
                out("rax") outcome,
                inout("rcx") length - $last_bytes => _,
                inout("rsi") from.address() => _,
                inout("rdi") to.address() => _,
                options(nostack),
            )
        };
    }
    // SAFETY: it touches `length` bytes of each buffer, and the fields that `struct rseq` has at
    // those offsets.
    unsafe { if ends_in_word { sequence!(8, "rax") } else { sequence!(1, "al") } }
    match outcome {
        0 => Outcome::Copied,
        1 => Outcome::Spoiled,
        _ => Outcome::Unsupported,
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn copy(_to: Buffer<'_>, _from: Buffer<'_>, _guard: &AtomicU64) -> Outcome {
    Outcome::Unsupported
}
