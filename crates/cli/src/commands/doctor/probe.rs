//! Experiments that take a process of their own: a sandbox or a limit may answer with a signal.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use libloading::Library;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use softib_adapter::fabric::Fabric;
use softib_control::{Message, receive, send};
use softib_shm::descriptor::GuardedFd;
use softib_shm::{Arena, Direction, Gate, Identity, PeerMemory, Transfer};

use crate::environment::{self, Variable};
use crate::output;

pub const SUBCOMMAND: &str = "probe";

/// A target's pid, and the address and value of its cookie. It comes with its /proc/self/mem.
type Offer = (i32, u64, u64);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Probe {
    /// Sends an `Offer` over standard input, and stays until that closes.
    Target,
    /// Each of these takes an `Offer` from standard input, and reads and writes its cookie.
    CopyByPid,
    CopyByDescriptor,
    MapArena,
    /// Prints the first device's name.
    ListDevices,
}

impl Probe {
    /// Runs it in a child, and returns what that printed.
    pub fn run(self, settings: impl IntoIterator<Item = Variable>) -> Result<String> {
        run(self.command()?.envs(settings))
    }

    /// The child's side.
    pub fn main(self) -> Result<()> {
        match self {
            Self::Target => offer_memory(),
            Self::CopyByPid | Self::CopyByDescriptor => copy(self),
            Self::MapArena => map_arena(),
            Self::ListDevices => list_devices(),
        }
    }

    fn command(self) -> Result<Command> {
        let name = self.to_possible_value().expect("no probe is skipped");
        let mut command = Command::new(environment::executable()?);
        command.args([SUBCOMMAND, name.get_name()]).env_clear();
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command)
    }

    fn start_with_socket(self) -> Result<(Child, OwnedFd)> {
        let (near, far) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((self.command()?.stdin(far).spawn()?, near))
    }
}

/// Has one child copy from and to another. A parent would be allowed more than a peer is.
pub fn between_siblings(way: Probe) -> Result<()> {
    let (target, to_target) = Probe::Target.start_with_socket()?;
    let copied = (|| {
        let offer: Message<Offer> = receive(&to_target, &mut Vec::new())?;
        let memory: Vec<_> = offer.descriptors.iter().map(AsFd::as_fd).collect();
        let (copier, to_copier) = way.start_with_socket()?;
        send(&to_copier, &offer.body, &memory)?;
        finish(copier).map(drop)
    })();
    drop(to_target);
    finish(target).and(copied)
}

/// Returns what the command printed.
pub fn run(command: &mut Command) -> Result<String> {
    finish(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
}

fn finish(child: Child) -> Result<String> {
    let output = child.wait_with_output()?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    match String::from_utf8_lossy(&output.stderr).trim() {
        "" => bail!("the attempt ended with {}", output.status),
        complaint => bail!("{}", complaint.replace("softib: ", "")),
    }
}

fn map_arena() -> Result<()> {
    // As a daemon does.
    let maximum = getrlimit(Resource::Fsize).maximum;
    setrlimit(Resource::Fsize, Rlimit { current: maximum, maximum })?;
    Ok(Fabric::map(Arena::create_file()?).map(drop)?)
}

fn offer_memory() -> Result<()> {
    let Identity { cookie_address, cookie } = Identity::renew()?;
    let offer: Offer = (std::process::id() as i32, cookie_address, cookie);
    let memory = PeerMemory::open_own().context("cannot open /proc/self/mem")?;
    send(io::stdin(), &offer, &[memory.as_fd()])?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

fn copy(way: Probe) -> Result<()> {
    let mut offer: Message<Offer> = receive(io::stdin(), &mut Vec::new())?;
    let (pid, peer_address, cookie) = offer.body;
    let (memory, name) = if way == Probe::CopyByPid {
        (PeerMemory::at_pid(pid, Identity { cookie_address: peer_address, cookie }), "process_vm_*")
    } else {
        let file = offer.descriptors.pop().context("the descriptor did not arrive")?;
        (PeerMemory::Descriptor(GuardedFd::new(file)?), "the descriptor")
    };
    let mut bytes = [0; 8];
    for direction in [Direction::FromPeer, Direction::ToPeer] {
        let own = bytes.as_mut_slice().into();
        let transfer = Transfer { direction, own, peer_address, ordered: false };
        memory.copy(transfer, &Gate::default(), &|| true).context(name)?;
        ensure!(bytes == cookie.to_ne_bytes(), "{name}: read the wrong bytes");
    }
    Ok(())
}

fn list_devices() -> Result<()> {
    type GetList = unsafe extern "C" fn(*mut c_int) -> *const *mut c_void;
    type GetName = unsafe extern "C" fn(*mut c_void) -> *const c_char;
    // SAFETY: the library's initialisers ask nothing of us, and the types are those of verbs.h.
    // The list ends with a null pointer, and neither it nor the names are ever freed.
    let name = unsafe {
        let library = Library::new("libibverbs.so.1")?;
        let list = library.get::<GetList>("ibv_get_device_list")?(std::ptr::null_mut());
        ensure!(!list.is_null(), "ibv_get_device_list: {}", io::Error::last_os_error());
        ensure!(!(*list).is_null(), "the library loads, but lists no device");
        CStr::from_ptr(library.get::<GetName>("ibv_get_device_name")?(*list)).to_owned()
    };
    output::print(name.to_bytes())
}
