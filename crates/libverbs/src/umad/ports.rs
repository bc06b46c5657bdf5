//! Ports, agents, and sending and receiving. A port's id is its descriptor, as in rdma-core.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_ulong};
use std::io::ErrorKind;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::{Mutex, MutexGuard};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use softib_abi::{ib_mad_addr, ib_user_mad, umad_reg_attr};
use softib_control::{AgentRequest, Call, Failure, MadLabel};
use softib_management::mad::LONGEST_MESSAGE;
use softib_shm::Patience;
use softib_wire::mad::{MAD_LENGTH, RmppHeader, class};

use super::{choose, choose_smi, negative_on_failure};
use crate::errno;
use crate::verbs::attachment::Attachment;

/// `UMAD_USER_RMPP`: the program does its own segmenting.
const USER_RMPP: u32 = 1;
const OPENIB_OUI: u32 = 0x00_1405;
/// Polls, of about 0.3 us: enough for a daemon that sleeps to wake and answer.
const SPIN: u32 = 300;
/// How long a receive that may wait takes to fail on a port whose fabric has gone.
const PAUSE_MS: u32 = 1000;

#[derive(Clone, Copy, Default)]
struct OpenPort {
    handle: u32,
    /// A bit for each agent, and for each whose transfers are segmented for it.
    agents: u32,
    with_rmpp: u32,
}

/// By descriptor. Holding it also makes looking at a message and taking it one step.
fn ports() -> MutexGuard<'static, BTreeMap<c_int, OpenPort>> {
    static PORTS: Mutex<BTreeMap<c_int, OpenPort>> = Mutex::new(BTreeMap::new());
    softib_preload::lock(&PORTS)
}

fn find(id: c_int) -> Result<(OpenPort, BorrowedFd<'static>), Errno> {
    // SAFETY: it is open until the program closes the port.
    ports().get(&id).map(|port| (*port, unsafe { BorrowedFd::borrow_raw(id) })).ok_or(Errno::INVAL)
}

fn open(adapter: u32) -> Result<c_int, Failure> {
    let (handle, socket) = Attachment::get()?
        .session
        .create_with_descriptor(&Call::OpenMadPort { adapter }, |_| Call::Ping)?;
    let id = socket.into_raw_fd();
    ports().insert(id, OpenPort { handle, ..OpenPort::default() });
    Ok(id)
}

/// Opens a port for MADs, and gives its id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_open_port(name: *const c_char, port: c_int) -> c_int {
    // SAFETY: the caller passes a name or null.
    negative_on_failure(|| open(unsafe { choose(name, port) }?.0))
}

/// Opens a port that can carry SMPs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_open_smi_port(name: *const c_char, port: c_int) -> c_int {
    // SAFETY: the caller passes a name or null.
    negative_on_failure(|| open(unsafe { choose_smi(name, port) }?.0))
}

/// Closes a port, and so ends its agents.
#[unsafe(no_mangle)]
pub extern "C" fn umad_close_port(id: c_int) -> c_int {
    negative_on_failure(|| {
        ports().remove(&id).ok_or(Errno::INVAL)?;
        // SAFETY: it was the port's.
        unsafe { libc::close(id) };
        Ok(0)
    })
}

/// The descriptor on which a port's MADs can be awaited.
#[unsafe(no_mangle)]
pub extern "C" fn umad_get_fd(id: c_int) -> c_int {
    negative_on_failure(|| Ok(find(id).map(|_| id)?))
}

fn register(id: c_int, attributes: umad_reg_attr) -> Result<u32, Failure> {
    let umad_reg_attr {
        mgmt_class: class,
        mgmt_class_version: class_version,
        flags,
        method_mask: [low, high],
        oui,
        rmpp_version,
    } = attributes;
    let can_segment = rmpp_version == RmppHeader::VERSION
        && (class == 0 || class::rmpp_data_offset(class).is_some());
    if rmpp_version != 0 && !can_segment
        || class::VENDOR.contains(&class) && !(1..1 << 24).contains(&oui)
    {
        return Err(Errno::INVAL.into());
    }
    let methods = u128::from(high) << 64 | u128::from(low);
    let rmpp = can_segment && flags & USER_RMPP == 0;
    let request = AgentRequest { class, class_version, oui, methods, rmpp };
    let agent = Attachment::get()?
        .session
        .create(&Call::RegisterAgent { port: find(id)?.0.handle, request })?;
    ports().entry(id).and_modify(|port| {
        port.agents |= 1 << agent;
        port.with_rmpp = port.with_rmpp & !(1 << agent) | u32::from(rmpp) << agent;
    });
    Ok(agent)
}

type Methods = [c_ulong; 16 / size_of::<c_ulong>()];

/// The older forms have one errno for every refusal.
fn register_with(id: c_int, attributes: umad_reg_attr, methods: Option<&Methods>) -> c_int {
    let words = methods.into_iter().flatten();
    let mask = words.rfold(0, |mask: u128, word| mask << c_ulong::BITS | u128::from(*word));
    negative_on_failure(|| {
        find(id)?;
        let attributes =
            umad_reg_attr { method_mask: [mask as u64, (mask >> 64) as u64], ..attributes };
        Ok(register(id, attributes).map_err(|_| Errno::PERM)? as c_int)
    })
}

/// Registers an agent for a management class.
#[unsafe(no_mangle)]
pub extern "C" fn umad_register(
    id: c_int,
    class: c_int,
    class_version: c_int,
    rmpp_version: u8,
    methods: Option<&Methods>,
) -> c_int {
    let mgmt_class = class as u8;
    let mgmt_class_version = class_version as u8;
    register_with(
        id,
        umad_reg_attr {
            mgmt_class,
            mgmt_class_version,
            rmpp_version,
            oui: OPENIB_OUI,
            ..Default::default()
        },
        methods,
    )
}

/// Registers an agent for a vendor's class.
#[unsafe(no_mangle)]
pub extern "C" fn umad_register_oui(
    id: c_int,
    class: c_int,
    rmpp_version: u8,
    oui: Option<&[u8; 3]>,
    methods: Option<&Methods>,
) -> c_int {
    let (Ok(mgmt_class @ 0x30..=0x4f), Some(&[high, middle, low])) = (class.try_into(), oui) else {
        return errno::fail(libc::EINVAL, -libc::EINVAL);
    };
    let oui = u32::from_be_bytes([0, high, middle, low]);
    register_with(
        id,
        umad_reg_attr {
            mgmt_class,
            mgmt_class_version: 1,
            rmpp_version,
            oui,
            ..Default::default()
        },
        methods,
    )
}

/// Registers an agent from a struct of attributes. Gives an errno.
#[unsafe(no_mangle)]
pub extern "C" fn umad_register2(
    id: c_int,
    attributes: Option<&mut umad_reg_attr>,
    agent: Option<&mut u32>,
) -> c_int {
    -negative_on_failure(|| {
        let (attributes, agent) = attributes.zip(agent).ok_or(Errno::INVAL)?;
        if attributes.flags & !USER_RMPP != 0 {
            attributes.flags = USER_RMPP;
            return Err(Errno::INVAL.into());
        }
        *agent = register(id, *attributes)?;
        Ok(0)
    })
}

/// Ends an agent.
#[unsafe(no_mangle)]
pub extern "C" fn umad_unregister(id: c_int, agent: u32) -> c_int {
    negative_on_failure(|| {
        Attachment::get()?
            .session
            .destroy(&Call::UnregisterAgent { port: find(id)?.0.handle, agent })?;
        ports().entry(id).and_modify(|port| port.agents &= !1u32.wrapping_shl(agent));
        Ok(0)
    })
}

/// Sends a MAD through an agent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_send(
    id: c_int,
    agent: u32,
    umad: *mut ib_user_mad,
    length: c_int,
    timeout_ms: c_int,
    retries: c_int,
) -> c_int {
    negative_on_failure(|| {
        let (port, socket) = find(id)?;
        let length = length.max(0) as usize;
        let bit = 1u32
            .checked_shl(agent)
            .filter(|bit| port.agents & bit != 0 && !umad.is_null())
            .ok_or(Errno::INVAL)?;
        // SAFETY: the caller passes a header, which need not be aligned, and `length` bytes after it.
        let (header, message) = unsafe {
            (umad.read_unaligned(), std::slice::from_raw_parts(umad.add(1).cast(), length))
        };
        let is_transfer = port.with_rmpp & bit != 0 && RmppHeader::of(message).is_some();
        if !(RmppHeader::END..=if is_transfer { LONGEST_MESSAGE } else { MAD_LENGTH })
            .contains(&length)
        {
            return Err(Errno::INVAL.into());
        }
        let retries = retries.max(0) as u32;
        let ib_mad_addr { qpn, lid, gid, grh_present, .. } = header.addr;
        // SAFETY: as above.
        unsafe {
            umad.write_unaligned(ib_user_mad {
                agent_id: agent,
                timeout_ms: timeout_ms as u32,
                retries,
                ..header
            })
        };
        let qpn = u32::from_be(qpn);
        let lid = u16::from_be(lid);
        let has_gid = grh_present.into();
        let label =
            MadLabel { agent, timeout_ms, retries, qpn, lid, has_gid, gid, ..MadLabel::default() };
        loop {
            match label.send(socket, message) {
                // The program has made the descriptor non-blocking, but a send never fails for that.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    _ = rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::OUT)], None)
                }
                sent => return Ok(sent.map(|()| 0).map_err(|_| Errno::IO)?),
            }
        }
    })
}

/// A thread can be cancelled in here, so the callers hold nothing that needs dropping.
fn wait(id: c_int, timeout_ms: c_int) -> Result<(), Errno> {
    thread_local!(static PATIENCE: Cell<Patience> = Cell::default());
    let socket = find(id)?.1;
    let mut patience = PATIENCE.get();
    let look = || {
        rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&Timespec::default()))
            .ok()
            .filter(|ready| *ready > 0)
    };
    let is_ready = timeout_ms != 0 && patience.spin(SPIN, look).is_some();
    PATIENCE.set(patience);
    let mut entry = libc::pollfd { fd: id, events: libc::POLLIN, revents: 0 };
    // SAFETY: it is one entry.
    match if is_ready { 1 } else { unsafe { libc::poll(&mut entry, 1, timeout_ms) } } {
        0 => Err(Errno::TIMEDOUT),
        1 => Ok(()),
        _ => Err(Errno::from_raw_os_error(errno::get())),
    }
}

/// An interrupted wait is -EIO, with EINTR in `errno`.
fn report(error: Errno) -> c_int {
    errno::fail(
        error.raw_os_error(),
        if error == Errno::INTR { -libc::EIO } else { -error.raw_os_error() },
    )
}

/// Waits until a port has a MAD.
#[unsafe(no_mangle)]
pub extern "C" fn umad_poll(id: c_int, timeout_ms: c_int) -> c_int {
    wait(id, timeout_ms).map_or_else(report, |()| 0)
}

/// Takes the next message if `buffer` has room for it.
fn take(id: c_int, buffer: &mut [u8]) -> Result<MadLabel, Errno> {
    let socket = find(id)?.1;
    let _alone = ports();
    let taken = MadLabel::peek(socket, &mut buffer[..MAD_LENGTH]).and_then(|label| {
        if label.length as usize > buffer.len() {
            return Ok(label);
        }
        Ok(MadLabel::receive(socket, buffer, |buffer, length| buffer.get_mut(..length))?.0)
    });
    taken.map_err(
        |error| if error.kind() == ErrorKind::WouldBlock { Errno::AGAIN } else { Errno::IO },
    )
}

/// Receives a MAD, and gives its agent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_recv(
    id: c_int,
    umad: *mut ib_user_mad,
    length: Option<&mut c_int>,
    timeout_ms: c_int,
) -> c_int {
    let Some(length) = length.filter(|length| **length >= MAD_LENGTH as c_int && !umad.is_null())
    else {
        return report(Errno::INVAL);
    };
    // SAFETY: the caller passes room for a header and `length` bytes.
    let buffer = unsafe { std::slice::from_raw_parts_mut(umad.add(1).cast(), *length as usize) };
    let waited = if timeout_ms == 0 { Ok(()) } else { wait(id, timeout_ms) };
    let label = match waited.and_then(|()| take(id, buffer)) {
        Ok(label) => label,
        Err(error) => {
            // opensm logs the error and tries again at once, which would fill a disk.
            if error == Errno::IO {
                // SAFETY: there are no entries.
                unsafe {
                    libc::poll(std::ptr::null_mut(), 0, PAUSE_MS.min(timeout_ms as u32) as c_int)
                };
            }
            return report(error);
        }
    };
    let addr = ib_mad_addr {
        qpn: label.qpn.to_be(),
        lid: label.lid.to_be(),
        grh_present: label.has_gid as u8,
        gid: label.gid,
        ..ib_mad_addr::default()
    };
    let header = ib_user_mad {
        agent_id: label.agent,
        status: label.status as u32,
        timeout_ms: label.timeout_ms as u32,
        retries: label.retries,
        length: size_of::<ib_user_mad>() as u32 + label.length,
        addr,
    };
    // SAFETY: as above.
    unsafe { umad.write_unaligned(header) };
    let room = std::mem::replace(length, label.length as c_int);
    if room < *length { report(Errno::NOSPC) } else { label.agent as c_int }
}
