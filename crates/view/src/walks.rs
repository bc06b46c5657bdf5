//! `nftw`, `ftw` and `fts_open`, whose calls inside glibc pass by the other hooks.
//!
//! glibc still does the walking. An entry of ours gets a walk of its own in the tree, whose paths
//! and levels are put right on their way to the program.

use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::ptr;

use libc::{c_char, c_int, c_void};

use crate::ErrorValue;
use crate::grafts::{entries_at, join};
use crate::redirect::Redirection;

const FTW_F: c_int = 0;
const FTW_D: c_int = 1;
const FTW_NS: c_int = 3;
const FTW_SL: c_int = 4;
/// A directory whose entries have been visited.
const FTW_DP: c_int = 5;
const FTW_SLN: c_int = 6;
const FTW_CHDIR: c_int = 4;

/// `struct FTW`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Position {
    /// Where the last name starts in the path.
    base: c_int,
    level: c_int,
}

type Visit = unsafe extern "C" fn(*const c_char, *const c_void, c_int, *mut Position) -> c_int;
type OldVisit = unsafe extern "C" fn(*const c_char, *const c_void, c_int) -> c_int;
type Nftw = unsafe extern "C" fn(*const c_char, Visit, c_int, c_int) -> c_int;

#[derive(Clone, Copy)]
enum Visitor {
    New(Visit),
    Old(OldVisit),
}

#[derive(Clone, Copy)]
struct Walk<'a> {
    visitor: Visitor,
    descriptors: c_int,
    flags: c_int,
    /// For a walk in the tree: the program's name for its start, and the length of glibc's.
    start: Option<(&'a [u8], usize)>,
    level: c_int,
}

thread_local! {
    /// The innermost walk of this thread, as glibc passes its visitor no argument of ours.
    static CURRENT: Cell<*const Walk<'static>> = const { Cell::new(ptr::null()) };
}

macro_rules! walkers {
    ($($new:ident, $old:ident;)+) => {$(
        /// # Safety
        /// As for libc's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $new(path: *const c_char, visit: Visit, descriptors: c_int, flags: c_int) -> c_int {
            let walk = Walk { visitor: Visitor::New(visit), descriptors, flags, start: None, level: 0 };
            // SAFETY: the caller's promise.
            unsafe { walk.from(path) }
        }

        /// # Safety
        /// As for libc's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $old(path: *const c_char, visit: OldVisit, descriptors: c_int) -> c_int {
            let walk = Walk { visitor: Visitor::Old(visit), descriptors, flags: 0, start: None, level: 0 };
            // SAFETY: the caller's promise.
            unsafe { walk.from(path) }
        }
    )+};
}

walkers! {
    nftw, ftw;
    nftw64, ftw64;
}

impl Walk<'_> {
    /// # Safety
    /// As for `nftw`.
    unsafe fn from(self, path: *const c_char) -> c_int {
        // SAFETY: the caller's promise, and `apply` passes a C string.
        unsafe {
            match Redirection::of(libc::AT_FDCWD, path) {
                Some(redirection) => self.beyond(redirection, CStr::from_ptr(path)),
                None => self.run(path),
            }
        }
    }

    /// Walks where `redirection` leads, which the program knows as `shown`.
    unsafe fn beyond(self, redirection: Redirection, shown: &CStr) -> c_int {
        // SAFETY: `apply` passes a C string.
        redirection.apply(|path| unsafe {
            let start = Some((trimmed(shown), trimmed(CStr::from_ptr(path)).len()));
            Walk { start, ..self }.run(path)
        })
    }

    unsafe fn run(self, path: *const c_char) -> c_int {
        let Some(next) = next!(nftw64 @ c"GLIBC_2.3.3" as Nftw) else {
            return ErrorValue::with_errno(libc::ENOSYS);
        };
        let outer = CURRENT.replace(ptr::from_ref(&self).cast());
        // SAFETY: the caller's arguments, with a visitor of the same type.
        let result = unsafe { next(path, visit, self.descriptors, self.flags) };
        CURRENT.set(outer);
        result
    }

    /// Walks our entries in the directory at `path`. Anything but 0 ends the outer walk too.
    unsafe fn visit_grafted(self, path: &CStr, position: Position, is_inside: bool) -> c_int {
        let name = match self.flags & FTW_CHDIR {
            0 => path,
            _ if is_inside => c".",
            _ => &path[position.base as usize..],
        };
        let Some(entries) = entries_at(libc::AT_FDCWD, name) else { return 0 };
        let inner = Walk { level: position.level + 1, ..self };
        // Absolute, because an inner walk may change the working directory.
        let real =
            crate::inside::resolve(libc::AT_FDCWD, name.to_bytes(), |real| Some(real.to_vec()));
        let Some(real) = real else { return 0 };
        for entry in entries {
            let [shown, absolute] =
                [path.to_bytes(), &real].map(|directory| join(directory, &entry.name));
            // SAFETY: it is a C string; the caller vouches for the visitor.
            let result = unsafe {
                Redirection::of(libc::AT_FDCWD, absolute.as_ptr())
                    .map_or(0, |redirection| inner.beyond(redirection, &shown))
            };
            if result != 0 {
                return result;
            }
        }
        0
    }

    unsafe fn tell(
        &self,
        path: &CStr,
        status: *const c_void,
        kind: c_int,
        mut at: Position,
    ) -> c_int {
        // SAFETY: the visitor gets what glibc's walk would give it.
        let result = unsafe {
            match (self.visitor, kind) {
                (Visitor::New(visit), _) => visit(path.as_ptr(), status, kind, &mut at),
                (Visitor::Old(visit), FTW_SL) => visit(path.as_ptr(), status, FTW_F),
                (Visitor::Old(visit), FTW_SLN) => visit(path.as_ptr(), status, FTW_NS),
                (Visitor::Old(visit), _) => visit(path.as_ptr(), status, kind),
            }
        };
        // The visitor may have left a walk of its own by `longjmp`.
        CURRENT.set(ptr::from_ref(self).cast());
        result
    }
}

/// glibc drops the slashes that end a walk's start.
fn trimmed(path: &CStr) -> &[u8] {
    let bytes = path.to_bytes();
    &bytes[..bytes.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1)]
}

unsafe extern "C" fn visit(
    path: *const c_char,
    status: *const c_void,
    kind: c_int,
    position: *mut Position,
) -> c_int {
    // SAFETY: glibc calls this during `Walk::run`, with a C string and a position.
    unsafe {
        let walk = &*CURRENT.get();
        let path = CStr::from_ptr(path);
        let position = *position;
        if let Some((start, skipped)) = walk.start {
            let shown = [start, &path.to_bytes()[skipped..]].concat();
            let base = shown.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
            let position = Position { base: base as c_int, level: walk.level + position.level };
            return walk.tell(&CString::new(shown).unwrap_or_default(), status, kind, position);
        }
        if kind == FTW_DP {
            let result = walk.visit_grafted(path, position, true);
            if result != 0 {
                return result;
            }
        }
        match walk.tell(path, status, kind, position) {
            0 if kind == FTW_D => walk.visit_grafted(path, position, false),
            result => result,
        }
    }
}

macro_rules! openers {
    ($($name:ident),+) => {$(
        /// Starts in the tree where a root is ours. The entries then have the tree's paths.
        ///
        /// # Safety
        /// As for libc's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(roots: *const *const c_char, options: c_int, order: *mut c_void) -> *mut c_void {
            type Open = unsafe extern "C" fn(*const *const c_char, c_int, *mut c_void) -> *mut c_void;
            let Some(next) = next!($name as Open) else { return ErrorValue::with_errno(libc::ENOSYS) };
            // SAFETY: the caller's promise. glibc copies the names.
            unsafe { with_roots(roots, |roots| next(roots, options, order)) }
        }
    )+};
}

openers!(fts_open, fts64_open);

/// # Safety
/// `roots` is a list of C strings that ends with null.
unsafe fn with_roots<R>(
    roots: *const *const c_char,
    open: impl FnOnce(*const *const c_char) -> R,
) -> R {
    let mut paths = Vec::new();
    // SAFETY: the caller's promise, and `with_redirected` passes a C string.
    unsafe {
        for root in (0..).map(|index| *roots.add(index)).take_while(|root| !root.is_null()) {
            crate::redirect::with_redirected(libc::AT_FDCWD, root, |path| {
                paths.push(CStr::from_ptr(path).to_owned());
                0 as c_int
            });
        }
    }
    let list: Vec<_> = paths.iter().map(|path| path.as_ptr()).chain([ptr::null()]).collect();
    open(list.as_ptr())
}
