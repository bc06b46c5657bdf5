//! Finds the function that a hook stands in front of.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::errno;

/// The next definition of a C function, as an `Option` of the given function pointer type:
/// `next!(close as unsafe extern "C" fn(c_int) -> c_int)`. Whoever calls it vouches for that type.
///
/// The look-up happens when the library is loaded, or at a first use before that. Later uses take
/// no lock and allocate nothing. `None` means that no library defines the function, or that a
/// look-up has called the hook, as `dlsym` may do with `free`.
///
/// Before glibc 2.36 `RTLD_NEXT` finds a function's *oldest* version. Where that behaves
/// differently, name the version to prefer: `next!(glob @ c"GLIBC_2.27" as ...)`.
#[macro_export]
macro_rules! next {
    (realloc as $type:ty) => {
        $crate::next!(@in $crate::next::REALLOC, $type)
    };
    (syscall as $type:ty) => {
        $crate::next!(@in $crate::next::SYSCALL, $type)
    };
    (brk as $type:ty) => {
        $crate::next!(@in $crate::next::BRK, $type)
    };
    (sbrk as $type:ty) => {
        $crate::next!(@in $crate::next::SBRK, $type)
    };
    ($name:ident $(@ $version:literal)? as $type:ty) => {{
        static NEXT: $crate::next::Next =
            $crate::next::Next::new(concat!(stringify!($name), "\0"), &[$($version)?]);
        $crate::next!(@in NEXT, $type)
    }};
    (@in $next:path, $type:ty) => {{
        extern "C" fn look_up() {
            $next.get();
        }
        #[used]
        #[unsafe(link_section = ".init_array")]
        static AT_LOAD: extern "C" fn() = look_up;

        fn typed(address: ::std::ptr::NonNull<::libc::c_void>) -> $type {
            // SAFETY: the address is a function's, and calling through the pointer is unsafe.
            unsafe { ::std::mem::transmute::<::std::ptr::NonNull<::libc::c_void>, $type>(address) }
        }
        $next.get().map(typed)
    }};
}

/// Where functions that glibc keeps only for old binaries, such as `__xstat`, are found.
const RETIRED_VERSIONS: [&CStr; 3] = [c"GLIBC_2.2.5", c"GLIBC_2.4", c"GLIBC_2.17"];

/// Found before any other function, `free` above all. `dlerror` calls `realloc`, and a look-up from
/// there that could free would take away the record that `dlerror` is about to write to.
pub static REALLOC: Next = Next::new("realloc\0", &[]);

/// Found next. A look-up that fails calls the program's allocator, which may get its pages with
/// these, or with a hook that falls back on `syscall`.
pub static SYSCALL: Next = Next::new("syscall\0", &[]);
pub static BRK: Next = Next::new("brk\0", &[]);
pub static SBRK: Next = Next::new("sbrk\0", &[]);

/// The thread that is looking an address up, or zero.
static SEEKER: AtomicUsize = AtomicUsize::new(0);

/// The state behind one use of [`next!`].
pub struct Next {
    name: &'static CStr,
    preferred_versions: &'static [&'static CStr],
    address: AtomicPtr<c_void>,
}

impl Next {
    pub const fn new(name: &'static str, preferred_versions: &'static [&'static CStr]) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("the name must end in NUL");
        };
        Self { name, preferred_versions, address: AtomicPtr::new(ptr::null_mut()) }
    }

    #[inline]
    pub fn get(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed)).or_else(|| self.look_up_once())
    }

    #[cold]
    fn look_up_once(&self) -> Option<NonNull<c_void>> {
        for earlier in [&REALLOC, &SYSCALL, &BRK, &SBRK] {
            if ptr::eq(self, earlier) {
                break;
            }
            earlier.get();
        }
        // SAFETY: it has no preconditions.
        let thread = unsafe { libc::pthread_self() } as usize;
        if SEEKER.swap(thread, Relaxed) == thread {
            return None;
        }
        let address = errno::preserved(|| self.look_up());
        if let Some(address) = address {
            self.address.store(address.as_ptr(), Relaxed);
        }
        SEEKER.store(0, Relaxed);
        address
    }

    fn look_up(&self) -> Option<NonNull<c_void>> {
        // Loaded as another library's dependency, we come after libc and nothing is next. Our own
        // calls still reach the hooks.
        let earlier = || self.find(libc::RTLD_DEFAULT).filter(|address| !is_ours(address.as_ptr()));
        let address = self.find(libc::RTLD_NEXT).or_else(earlier);
        if address.is_none() {
            // SAFETY: it has no preconditions. This keeps our failure from the program's `dlerror`.
            unsafe { libc::dlerror() };
        }
        address
    }

    fn find(&self, scope: *mut c_void) -> Option<NonNull<c_void>> {
        let name = self.name.as_ptr();
        // SAFETY: `scope` is a pseudo-handle and `name` is a C string.
        let plain = || NonNull::new(unsafe { libc::dlsym(scope, name) });
        let versioned = |version: &&CStr| {
            // SAFETY: as above, and `version` is a C string.
            NonNull::new(unsafe { libc::dlvsym(scope, name, version.as_ptr()) })
        };
        let preferred = self.preferred_versions.iter().find_map(versioned);
        preferred.or_else(plain).or_else(|| RETIRED_VERSIONS.iter().find_map(versioned))
    }
}

fn is_ours(address: *const c_void) -> bool {
    let library_of = |address| {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` takes any address, and has filled `info` if it succeeds.
        unsafe {
            (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase)
        }
    };
    library_of(address) == library_of(is_ours as *const c_void)
}

#[cfg(test)]
mod tests {
    #[test]
    fn finds_a_libc_function_and_not_an_absent_one() {
        let getpid = next!(getpid as unsafe extern "C" fn() -> u32).unwrap();
        // SAFETY: that is its signature.
        assert_eq!(unsafe { getpid() }, std::process::id());
        assert!(next!(softib_no_such_function as unsafe extern "C" fn()).is_none());
    }
}
