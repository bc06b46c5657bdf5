//! Starting programs, changing user, signal handlers, and I/O that runs behind the program's back.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{sighandler_t, uid_t};
use softib_sdp_link::Reason;

use crate::attachment::Attachment;
use crate::escape::{self, Unread, escape_descriptor};
use crate::lifecycle::{before_exec, leave_fabric};
use crate::{Fd, errno, signals, table};

type Strings = *const *const c_char;
type Opaque = *mut c_void;

unsafe extern "C" {
    static environ: Strings;
}

/// # Safety
/// `environment` is null, or a list of C strings that ends in null.
unsafe fn starting<R>(environment: Strings, start: impl FnOnce() -> R) -> R {
    // SAFETY: the caller's promise.
    errno::preserved(|| unsafe { before_exec(environment) });
    start()
}

pub fn after_changing_user(result: c_int) -> c_int {
    errno::preserved(|| leave_fabric(|fabric| fabric.uid == rustix::process::geteuid().as_raw()));
    result
}

fn after_changing_namespace(result: c_int, may_be_network: bool) -> c_int {
    if result == 0 && may_be_network {
        errno::preserved(|| leave_fabric(|_| false));
        // It holds for one thread, so the others could be in either.
        Attachment::refuse(!softib_shm::is_single_threaded());
    }
    result
}

/// Any socket may end up in a ring, whose requests no hook sees.
pub fn with_io_uring<R>(set_up: impl FnOnce() -> R) -> R {
    Attachment::refuse(true);
    table::with(|table| escape::escape_all(table, Reason::Asynchronous));
    set_up()
}

hooks!(
    #[also(execvp)]
    fn execv(next: Next, path: *const c_char, arguments: Strings) -> c_int {
        starting(environ, next)
    }

    #[also(execvpe)]
    fn execve(next: Next, path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        starting(environment, next)
    }

    fn fexecve(next: Next, fd: Fd, arguments: Strings, environment: Strings) -> c_int {
        starting(environment, next)
    }

    fn execveat(
        next: Next,
        directory: Fd,
        path: *const c_char,
        arguments: Strings,
        environment: Strings,
        flags: c_int,
    ) -> c_int {
        starting(environment, next)
    }

    fn system(next: Next, command: *const c_char) -> c_int {
        starting(environ, next)
    }

    fn popen(next: Next, command: *const c_char, mode: *const c_char) -> Opaque {
        starting(environ, next)
    }

    fn posix_spawn_file_actions_adddup2(
        next: Next,
        actions: Opaque,
        source: Fd,
        target: Fd,
    ) -> c_int {
        // The child's environment is not known yet, and a standard stream needs the kernel anyway.
        if let Some(socket) = table::socket(source).filter(|_| !signals::is_deferring()) {
            table::with(|table| escape::escape(table, &socket, Reason::Exec, Unread::Relay));
        }
        next()
    }

    #[also(seteuid)]
    fn setuid(next: Next, user: uid_t) -> c_int {
        after_changing_user(next())
    }

    fn setreuid(next: Next, real: uid_t, effective: uid_t) -> c_int {
        after_changing_user(next())
    }

    fn setresuid(next: Next, real: uid_t, effective: uid_t, saved: uid_t) -> c_int {
        after_changing_user(next())
    }

    fn unshare(next: Next, flags: c_int) -> c_int {
        after_changing_namespace(next(), flags & libc::CLONE_NEWNET != 0)
    }

    fn setns(next: Next, fd: Fd, kinds: c_int) -> c_int {
        after_changing_namespace(next(), kinds == 0 || kinds & libc::CLONE_NEWNET != 0)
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

    // liburing makes its system calls without libc.
    fn io_uring_queue_init(next: Next, entries: c_uint, ring: Opaque, flags: c_uint) -> c_int {
        with_io_uring(next)
    }

    fn io_uring_queue_init_params(
        next: Next,
        entries: c_uint,
        ring: Opaque,
        parameters: Opaque,
    ) -> c_int {
        with_io_uring(next)
    }

    fn io_uring_setup(next: Next, entries: c_uint, parameters: Opaque) -> c_int {
        with_io_uring(next)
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
            next.map_or(libc::ENOSYS, |next| unsafe { starting(environment, || next(pid, path, actions, attributes, arguments, environment)) })
        }
    )+};
}

spawners!(posix_spawn, posix_spawnp);
