//! `syscall`, by which programs reach the same calls under their numbers.

use std::ffi::{c_int, c_long};

use softib_sdp_link::Reason;

use super::{connections, descriptors, files, options, processes, reading, waiting, writing};
use crate::escape::escape_descriptor;
use crate::table::{self, Entry};
use crate::{attachment, errno, uring};

/// `IORING_REGISTER_FILES`
const REGISTER_FILES: usize = 2;

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    let Some(found) = next!(syscall as unsafe extern "C" fn(c_long, ...) -> c_long) else {
        return errno::fail(libc::ENOSYS, -1);
    };
    // SAFETY: the caller's arguments are those of the system call, which each hook's are too.
    unsafe {
        let next = || found(number, a, b, c, d, e, f);
        macro_rules! to {
            ($hook:path, $($argument:ident),+) => { $hook($($argument as _),+) as c_long };
        }
        let is_ours = |fd: usize| table::knows(fd as c_int);
        match number {
            libc::SYS_io_uring_setup => {
                let ring = next();
                if ring >= 0 && !attachment::is_refused() {
                    errno::preserved(|| uring::track(ring as c_int, &*(b as *const _)));
                }
                ring
            }
            libc::SYS_io_uring_enter => {
                if let Some(Entry::Ring(ring)) = table::get(a as c_int) {
                    errno::preserved(|| ring.inspect(a as c_int, b as u32));
                }
                next()
            }
            libc::SYS_io_uring_register if b == REGISTER_FILES && c != 0 => {
                let result = next();
                for index in (0..d as u32 as usize).filter(|_| result >= 0) {
                    escape_descriptor(*(c as *const c_int).add(index), Reason::Asynchronous);
                }
                result
            }
            libc::SYS_setuid => processes::changing_user(a as _, a as _, next),
            libc::SYS_setreuid | libc::SYS_setresuid => {
                processes::changing_user(a as _, b as _, next)
            }
            libc::SYS_unshare => to!(processes::unshare, a),
            libc::SYS_setns => to!(processes::setns, a, b),
            libc::SYS_prctl => to!(processes::prctl, a, b, c, d, e),
            libc::SYS_seccomp if a as u32 <= libc::SECCOMP_SET_MODE_FILTER => {
                let is_strict = a as u32 == libc::SECCOMP_SET_MODE_STRICT && b == 0;
                processes::before_prctl(libc::PR_SET_SECCOMP, is_strict.into(), c);
                next()
            }
            libc::SYS_execve | libc::SYS_execveat => processes::replacing(next),
            libc::SYS_exit_group => to!(processes::_exit, a),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_fork => processes::forking(next),
            libc::SYS_clone if a == libc::SIGCHLD as usize && b == 0 => processes::forking(next),
            libc::SYS_socket => to!(connections::socket, a, b, c),
            libc::SYS_accept => to!(connections::accept, a, b, c),
            libc::SYS_accept4 => to!(connections::accept4, a, b, c, d),
            libc::SYS_epoll_create1 => to!(waiting::epoll_create1, a),
            libc::SYS_epoll_ctl => to!(waiting::epoll_ctl, a, b, c, d),
            libc::SYS_close_range
                if !crate::signals::is_deferring()
                    && table::numbers_from(a as c_int).next().is_some() =>
            {
                to!(descriptors::close_range, a, b, c)
            }
            libc::SYS_dup3 if is_ours(a) || is_ours(b) => to!(descriptors::dup3, a, b, c),
            libc::SYS_sendmsg => to!(writing::sendmsg, a, b, c),
            libc::SYS_sendfile => to!(files::sendfile, a, b, c, d),
            libc::SYS_splice => to!(files::splice, a, b, c, d, e, f),
            libc::SYS_ppoll => to!(waiting::ppoll, a, b, c, d),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => to!(waiting::poll, a, b, c),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => to!(waiting::select, a, b, c, d, e),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_dup2 if is_ours(a) || is_ours(b) => to!(descriptors::dup2, a, b),
            _ if !is_ours(a) => next(),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => to!(waiting::epoll_wait, a, b, c, d),
            libc::SYS_epoll_pwait => to!(waiting::epoll_pwait, a, b, c, d, e),
            libc::SYS_epoll_pwait2 => to!(waiting::epoll_pwait2, a, b, c, d, e),
            libc::SYS_read => to!(reading::read, a, b, c),
            libc::SYS_readv => to!(reading::readv, a, b, c),
            libc::SYS_recvfrom => to!(reading::recvfrom, a, b, c, d, e, f),
            libc::SYS_recvmsg => to!(reading::recvmsg, a, b, c),
            libc::SYS_recvmmsg => to!(reading::recvmmsg, a, b, c, d, e),
            libc::SYS_write => to!(writing::write, a, b, c),
            libc::SYS_writev => to!(writing::writev, a, b, c),
            libc::SYS_sendto => to!(writing::sendto, a, b, c, d, e, f),
            libc::SYS_sendmmsg => to!(writing::sendmmsg, a, b, c, d),
            libc::SYS_connect => to!(connections::connect, a, b, c),
            libc::SYS_listen => to!(connections::listen, a, b),
            libc::SYS_shutdown => to!(connections::shutdown, a, b),
            libc::SYS_close => to!(descriptors::close, a),
            libc::SYS_dup => to!(descriptors::dup, a),
            libc::SYS_fcntl => to!(options::fcntl, a, b, c),
            libc::SYS_ioctl => to!(options::ioctl, a, b, c),
            libc::SYS_setsockopt => to!(options::setsockopt, a, b, c, d, e),
            libc::SYS_getsockopt => to!(options::getsockopt, a, b, c, d, e),
            _ => next(),
        }
    }
}
