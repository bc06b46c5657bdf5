//! Starting programs, changing user, signal handlers, and I/O that runs behind the program's back.

use std::ffi::{c_char, c_int, c_ulong, c_void};

use libc::{sighandler_t, uid_t};
use softib_sdp_link::Reason;

use crate::escape::escape_descriptor;
use crate::{Fd, closing, errno, lifecycle, signals};

type Strings = *const *const c_char;
type Opaque = *mut c_void;

const UNCHANGED: uid_t = uid_t::MAX;

/// Runs a call that puts another program in this process's place.
pub fn replacing<R>(exec: impl FnOnce() -> R) -> R {
    errno::preserved(|| lifecycle::before_exec(true));
    exec()
}

/// Runs a call that starts another program beside this one.
fn spawning<R>(spawn: impl FnOnce() -> R) -> R {
    errno::preserved(|| lifecycle::before_exec(false));
    spawn()
}

/// Runs a call that forks without the fork handlers.
pub fn forking<R: Default + PartialEq>(fork: impl FnOnce() -> R) -> R {
    if signals::is_deferring() {
        return fork();
    }
    lifecycle::before_fork();
    let child = fork();
    errno::preserved(|| {
        if child == R::default() {
            lifecycle::after_fork_in_child()
        } else {
            lifecycle::after_fork()
        }
    });
    child
}

/// Runs a call that may make `real` and `effective` the process's users.
pub fn changing_user<R>(real: uid_t, effective: uid_t, change: impl FnOnce() -> R) -> R {
    let is_other = |user| user != 0 && user != UNCHANGED;
    if (is_other(real) || is_other(effective)) && rustix::process::geteuid().is_root() {
        errno::preserved(|| {
            lifecycle::before_confinement();
            if is_other(real) {
                lifecycle::before_dropping_root();
            }
        });
    }
    change()
}

pub fn after_changing_namespace(result: c_int, kinds: c_int) -> c_int {
    if result == 0 && kinds & libc::CLONE_NEWUSER != 0 {
        errno::preserved(crate::trust::learn_surroundings);
    }
    if result == 0 && kinds & libc::CLONE_NEWNET != 0 {
        errno::preserved(lifecycle::after_changing_network);
    }
    result
}

/// Programs ask whether there are filters by installing a null one.
pub fn before_prctl(option: c_int, mode: usize, filter: usize) {
    if option == libc::PR_SET_SECCOMP && (mode == libc::SECCOMP_MODE_STRICT as usize || filter != 0)
    {
        errno::preserved(lifecycle::before_seccomp);
    }
}

hooks!(
    #[also(execvp)]
    fn execv(next: Next, path: *const c_char, arguments: Strings) -> c_int {
        replacing(next)
    }

    #[also(execvpe)]
    fn execve(next: Next, path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        replacing(next)
    }

    fn fexecve(next: Next, fd: Fd, arguments: Strings, environment: Strings) -> c_int {
        replacing(next)
    }

    fn execveat(
        next: Next,
        directory: Fd,
        path: *const c_char,
        arguments: Strings,
        environment: Strings,
        flags: c_int,
    ) -> c_int {
        replacing(next)
    }

    fn system(next: Next, command: *const c_char) -> c_int {
        spawning(next)
    }

    fn popen(next: Next, command: *const c_char, mode: *const c_char) -> Opaque {
        spawning(next)
    }

    fn posix_spawn_file_actions_adddup2(
        next: Next,
        actions: Opaque,
        source: Fd,
        target: Fd,
    ) -> c_int {
        escape_descriptor(source, Reason::Exec);
        next()
    }

    #[also(_Exit)]
    fn _exit(next: Next, status: c_int) -> c_int {
        closing::at_exit();
        next()
    }

    fn setuid(next: Next, user: uid_t) -> c_int {
        changing_user(user, user, next)
    }

    fn seteuid(next: Next, user: uid_t) -> c_int {
        changing_user(UNCHANGED, user, next)
    }

    fn setreuid(next: Next, real: uid_t, effective: uid_t) -> c_int {
        changing_user(real, effective, next)
    }

    fn setresuid(next: Next, real: uid_t, effective: uid_t, saved: uid_t) -> c_int {
        changing_user(real, effective, next)
    }

    fn chroot(next: Next, path: *const c_char) -> c_int {
        errno::preserved(lifecycle::before_confinement);
        next()
    }

    fn unshare(next: Next, flags: c_int) -> c_int {
        after_changing_namespace(next(), flags)
    }

    fn setns(next: Next, fd: Fd, kinds: c_int) -> c_int {
        after_changing_namespace(next(), if kinds == 0 { !0 } else { kinds })
    }

    // The arguments arrive where named ones would, on every Linux ABI that we support.
    fn prctl(next: Next, option: c_int, a: c_ulong, b: c_ulong, c: c_ulong, d: c_ulong) -> c_int {
        before_prctl(option, a as usize, b as usize);
        next()
    }

    #[also(__sigaction)]
    fn sigaction(
        _next: Next,
        signal: c_int,
        new: *const libc::sigaction,
        old: *mut libc::sigaction,
    ) -> c_int {
        signals::sigaction(signal, new, old)
    }

    #[also(bsd_signal, sysv_signal, __sysv_signal, sigset)]
    fn signal(next: Next, number: c_int, handler: sighandler_t) -> sighandler_t {
        signals::after_installing(number, next)
    }

    // The descriptor is a request's first field.
    #[also(aio_read64, aio_write, aio_write64)]
    fn aio_read(next: Next, request: *const Fd) -> c_int {
        request.as_ref().inspect(|fd| escape_descriptor(**fd, Reason::Asynchronous));
        next()
    }
);

/// The oldest version of each, which `RTLD_NEXT` may find, runs a shell for a file that is no program.
macro_rules! spawners {
    ($($name:ident),+) => {$(
        /// # Safety
        /// As for libc's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(pid: Opaque, path: Opaque, actions: Opaque, attributes: Opaque, arguments: Strings, environment: Strings) -> c_int {
            let next = next!($name @ c"GLIBC_2.15" as unsafe extern "C" fn(Opaque, Opaque, Opaque, Opaque, Strings, Strings) -> c_int);
            // SAFETY: the caller's promise.
            next.map_or(libc::ENOSYS, |next| spawning(|| unsafe { next(pid, path, actions, attributes, arguments, environment) }))
        }
    )+};
}

spawners!(posix_spawn, posix_spawnp);
