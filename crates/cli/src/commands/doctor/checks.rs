//! What the doctor tries, and what it advises.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::{ptr, thread};

use anyhow::{Context, Result, anyhow};
use rustix::fs::{Dir, Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::net::{AddressFamily, SocketType, sockopt};
use rustix::process::{Resource, getrlimit};
use softib_control::{Call, Failure, Location};

use super::probe::{self, Probe};
use super::{Check, Finding};
use crate::options::{Choices, private_fabric};
use crate::{environment, libraries, program};

/// The usual soft limit, which softib is made to fit.
const ENOUGH_DESCRIPTORS: u64 = 1024;
/// What the stages of a busy fabric grow to.
const ENOUGH_MEMORY: u64 = 1 << 30;
/// Below this, a daemon has less than 1 GiB for queues.
const ENOUGH_ADDRESS_SPACE: u64 = 2 << 30;
/// The receive buffer that a RoCE port asks for.
const ENOUGH_RECEIVE_BUFFER: u64 = 8 << 20;

const PTRACE_SCOPE: &str = "kernel/yama/ptrace_scope";

/// Runs every check that needs no program.
pub fn all(chosen: &Location) -> Vec<Check> {
    let private = private_fabric();
    let checks = [
        ("memory_access", memory_access()),
        ("yama", yama()),
        ("library_cache", library_cache()),
        ("fabric_directory", fabric_directory(chosen)),
        ("daemon_log", daemon_log(chosen)),
        ("shared_memory", shared_memory()),
        ("descriptors", descriptors()),
        ("rmem_max", rmem_max()),
        ("cpus", cpus()),
        ("real_adapters", real_adapters()),
        ("daemon", daemon(&private)),
        ("self_test", self_test(&private)),
    ];
    // Should this fail, the daemon soon leaves by itself.
    if let Ok(Some(mut daemon)) = crate::daemon::open(&private)
        && daemon.call(&Call::Down).is_ok()
    {
        daemon.wait_for_close();
    }
    checks.into_iter().map(|(name, finding)| Check { name, finding }).collect()
}

/// Checks whether a program can use softib, without running it.
pub fn program(name: &OsStr) -> Check {
    let finding = match program::find(name) {
        None => unrunnable(Path::new(name)),
        Some(file) => match program::examine(&file) {
            Ok(None) => Finding::ok(format!("{} loads with softib's libraries", file.display())),
            Ok(Some(risk)) if risk.is_risk() => Finding::warning(risk.to_string(), risk.advice()),
            Ok(Some(obstacle)) => Finding::failure(anyhow!("{obstacle}"), obstacle.advice()),
            Err(error) => Finding::failure(error, "Mend the failures above first."),
        },
    };
    Check { name: "program", finding }
}

/// Says why `execvp` would find nothing to run.
fn unrunnable(name: &Path) -> Finding {
    let is_path = name.as_os_str().as_encoded_bytes().contains(&b'/');
    let search_path =
        if is_path { Default::default() } else { std::env::var_os("PATH").unwrap_or_default() };
    let mut files = std::env::split_paths(&search_path).map(|dir| dir.join(name));
    match files.find(|file| file.exists()) {
        Some(file) if file.is_dir() => Finding::failure(
            anyhow!("{} is a directory", file.display()),
            "Name the program's own file.",
        ),
        Some(file) => Finding::failure(
            anyhow!("{} is not executable", file.display()),
            "Allow it with `chmod +x`, on a file system that is not mounted noexec.",
        ),
        None => Finding::failure(
            anyhow!("found no program {}", name.display()),
            if is_path { "Check its path." } else { "Give its path, or a name that is on PATH." },
        ),
    }
}

fn memory_access() -> Finding {
    let Err(refusal) = probe::between_siblings(Probe::CopyByPid) else {
        return Finding::ok("process_vm_readv and process_vm_writev work between processes");
    };
    if let Err(error) = probe::between_siblings(Probe::CopyByDescriptor) {
        return Finding::failure(
            error.context("neither process_vm_* nor /proc/self/mem reaches another process"),
            "Mount /proc writable, or let the sandbox allow process_vm_readv and process_vm_writev.",
        );
    }
    let advice = if sysctl(PTRACE_SCOPE).is_some_and(|scope| scope > 0) {
        "Yama forbids the faster way: see below."
    } else {
        "For the faster way, let the seccomp filter or security module allow process_vm_readv \
         and process_vm_writev."
    };
    let detail = format!("WRITE and READ go through /proc/self/mem, which is slower ({refusal:#})");
    Finding::warning(detail, advice)
}

fn sysctl(name: &str) -> Option<u64> {
    fs::read_to_string(Path::new("/proc/sys").join(name)).ok()?.trim().parse().ok()
}

/// Root passes the test of memory access even where the users whom it serves would not.
fn yama() -> Finding {
    let Some(scope) = sysctl(PTRACE_SCOPE).filter(|scope| *scope > 0) else {
        return Finding::ok("does not restrict access between a user's processes");
    };
    let (whom, advice) = match scope {
        1 | 2 => (
            "programs without CAP_SYS_PTRACE",
            "softib then goes through /proc/self/mem. `sysctl kernel.yama.ptrace_scope=0` allows \
             process_vm_*, and lets each user's processes debug one another.",
        ),
        _ => {
            ("all programs", "softib goes through /proc/self/mem. Only a reboot lowers this level.")
        }
    };
    let detail =
        format!("kernel.yama.ptrace_scope is {scope}, which denies process_vm_* to {whom}");
    Finding::warning(detail, advice)
}

fn rmem_max() -> Finding {
    // A container may not show the setting, so ask a socket. The kernel doubles what it grants.
    let granted = || -> Result<u64> {
        let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
        sockopt::set_socket_recv_buffer_size(&socket, ENOUGH_RECEIVE_BUFFER as usize)?;
        Ok(sockopt::socket_recv_buffer_size(&socket)? as u64 / 2)
    };
    let advice = "It matters only for RoCE between hosts, where RC is then slower, and UC and UD \
                  lose bursts: `sysctl net.core.rmem_max=8388608` on each host.";
    match sysctl("net/core/rmem_max").map_or_else(granted, Ok) {
        Ok(bytes) if bytes >= ENOUGH_RECEIVE_BUFFER => {
            Finding::ok("a socket can have the 8 MiB that a RoCE port asks for")
        }
        Ok(bytes) => Finding::warning(
            format!(
                "net.core.rmem_max is {bytes}, and a RoCE port asks for {ENOUGH_RECEIVE_BUFFER}"
            ),
            advice,
        ),
        Err(error) => Finding::warning(format!("cannot find net.core.rmem_max: {error}"), advice),
    }
}

fn daemon_log(location: &Location) -> Finding {
    let path = location.log_path();
    let log = location.open_home().and_then(|_| fs::read(&path)).unwrap_or_default();
    match String::from_utf8_lossy(&log).lines().find(|line| !line.is_empty()) {
        None => Finding::ok(format!("no daemon of fabric {location} has failed")),
        Some(line) => Finding::warning(
            format!("a daemon has failed, and wrote {}:\n{line}", path.display()),
            "Unless it ran out of memory, this is a bug in softib: report it with that file. \
             Delete the file to end this warning.",
        ),
    }
}

fn library_cache() -> Finding {
    let attempt = || -> Result<libraries::Libraries> {
        let libraries = libraries::install()?;
        for path in libraries.preload_paths(true) {
            let file = File::open(&path)?;
            let rights = ProtFlags::READ | ProtFlags::EXEC;
            // SAFETY: a new mapping, which is removed without being used.
            unsafe {
                mmap(ptr::null_mut(), 1, rights, MapFlags::PRIVATE, file, 0)
                    .and_then(|page| munmap(page, 1))
            }
            .with_context(|| format!("cannot map {} as code", path.display()))?;
        }
        Ok(libraries)
    };
    let advice = "Set XDG_CACHE_HOME to a directory of yours from which programs may run.";
    match attempt() {
        Ok(found) if found.passed_over.is_empty() => Finding::ok(found.dir().to_string_lossy()),
        Ok(found) => Finding::warning(
            format!("{}, for want of a better place:{}", found.dir().display(), found.passed_over),
            advice,
        ),
        Err(error) => Finding::failure(error, advice),
    }
}

fn fabric_directory(location: &Location) -> Finding {
    let home = location.home();
    let attempt = || -> Result<String> {
        if crate::daemon::open(location)?.is_some() {
            return Ok(format!("fabric {location} is running in {}", home.display()));
        }
        let existing = home.ancestors().find(|dir| dir.exists()).unwrap_or(&home);
        tempfile::tempfile_in(existing)
            .with_context(|| format!("cannot write in {}", existing.display()))?;
        Ok(format!("fabric {location} can start in {}", home.display()))
    };
    let advise = |error: anyhow::Error| {
        let advice = match error.downcast_ref() {
            Some(Failure { errno: libc::ETIMEDOUT, .. }) => {
                "Resume or end that daemon, or give --fabric another name."
            }
            _ => "Give --fabric another name, or a directory of yours.",
        };
        Finding::failure(error, advice)
    };
    attempt().map_or_else(advise, Finding::ok)
}

fn shared_memory() -> Finding {
    if let Err(error) = Probe::MapArena.run([]) {
        return Finding::failure(
            error.context("cannot map a fabric's shared memory"),
            "It is a sparse file of at least 576 MiB, of which a process maps about 60 MiB at first: \
             raise `ulimit -f` and `ulimit -v`.",
        );
    }
    if let Some(limit) = cgroup_memory_limit().filter(|limit| *limit < ENOUGH_MEMORY) {
        return Finding::warning(
            format!("this cgroup is limited to {} MiB, queues included", limit >> 20),
            "Many busy queues can take 1 GiB: raise the container's memory limit. The size of \
             /dev/shm does not matter.",
        );
    }
    if let Some(limit) =
        getrlimit(Resource::Fsize).maximum.filter(|limit| *limit < softib_shm::ARENA_BYTES)
    {
        return Finding::warning(
            format!("files are limited to {} MiB, and shared memory is a file", limit >> 20),
            "Below 16 GiB a fabric holds fewer queues. Raise the hard `ulimit -f`.",
        );
    }
    match getrlimit(Resource::As).current {
        Some(limit) if limit < ENOUGH_ADDRESS_SPACE => Finding::warning(
            format!("a program is limited to {} MiB of address space", limit >> 20),
            "softib takes about 60 MiB of that, and the fabric holds fewer queues. Raise `ulimit -v`.",
        ),
        _ => Finding::ok("a program can map it"),
    }
}

/// The lowest limit of this process's cgroup and those above it, in either version's files.
fn cgroup_memory_limit() -> Option<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let files = memberships.lines().filter_map(|line| {
        let (root, name, group) = match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => ("/sys/fs/cgroup", "memory.max", group),
            ("memory", group) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => return None,
        };
        Some(Path::new(group).ancestors().map(move |dir| Path::new(root).join(dir).join(name)))
    });
    files.flatten().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

fn descriptors() -> Finding {
    match getrlimit(Resource::Nofile).current {
        Some(limit) if limit < ENOUGH_DESCRIPTORS => Finding::warning(
            format!("a process may open only {limit}"),
            "Each program and completion channel takes some of the daemon's. Raise `ulimit -n`.",
        ),
        Some(limit) => Finding::ok(format!("a process may open {limit}")),
        None => Finding::ok("no limit"),
    }
}

fn cpus() -> Finding {
    match thread::available_parallelism().map_or(1, usize::from) {
        1 => Finding::warning(
            "only 1 is available",
            "Programs that poll take turns, so latency is far higher. Give each end a core.",
        ),
        count => Finding::ok(format!("{count} are available")),
    }
}

fn real_adapters() -> Finding {
    // Not through libc, where an enclosing `softib run` would show its own devices.
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let class = rustix::fs::open("/sys/class/infiniband", flags, Mode::empty()).and_then(Dir::new);
    let entries = class.into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    if names.is_empty() {
        return Finding::ok("none that softib would hide");
    }
    Finding::warning(
        format!("programs under softib do not see {}", names.join(", ")),
        "To use those, run the program without softib, or give `softib bench` --native.",
    )
}

fn daemon(private: &Location) -> Finding {
    let attempt = || -> Result<()> {
        crate::daemon::open_or_start(private, &environment::executable()?)?.status()?;
        Ok(())
    };
    match attempt() {
        Ok(()) => Finding::ok("starts and answers on a private fabric"),
        Err(error) => Finding::failure(
            error,
            "It needs /proc, Unix sockets, and a writable /tmp, /dev/shm or /var/tmp.",
        ),
    }
}

fn self_test(private: &Location) -> Finding {
    let choices = Choices::plain(private.clone());
    let advice = "Mend the failures above first. If there are none, this is a bug in softib.";
    let attempt = || -> Result<String> {
        let settings = environment::for_program(&choices)?;
        let name = Probe::ListDevices.run(settings.clone())?;
        for operation in ["send", "write", "read"] {
            // The benchmark checks the bytes that arrive.
            let mut bench = Command::new(environment::executable()?);
            bench.args(["bench", "--launched", "bw", "-s", "8,64K", "-n", "4", "--op", operation]);
            probe::run(bench.env_clear().envs(settings.clone()))
                .with_context(|| format!("{name} cannot {operation}"))?;
        }
        Ok(format!("SEND, WRITE and READ move data between two processes on {name}"))
    };
    attempt().map_or_else(|error| Finding::failure(error, advice), Finding::ok)
}
