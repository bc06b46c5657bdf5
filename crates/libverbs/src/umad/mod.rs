//! libibumad. Its functions return a negative errno, unless their man page says otherwise.

mod devices;
mod issm;
mod ports;

use std::ffi::{CStr, c_char, c_int};

use softib_control::{AdapterInfo, Condition, Failure};
use softib_transport::{Link, Port};
use softib_wire::smp::physical_state;

use crate::errno;
use crate::verbs::attachment::Attachment;

/// What fits in `ca_name`.
const LONGEST_NAME: usize = 19;

fn negative_on_failure(call: impl FnOnce() -> Result<c_int, Failure>) -> c_int {
    call().unwrap_or_else(|failure| errno::fail(failure.errno, -failure.errno))
}

/// Each with its index among the process's devices.
fn adapters() -> Result<Vec<(u32, AdapterInfo)>, Failure> {
    let all = (0..).zip(Attachment::get()?.adapters());
    Ok(all.filter(|(_, info)| info.condition != Condition::Removed).collect())
}

/// The adapter of that name, or without one the most usable. Port 0 is any.
///
/// # Safety
/// `name` is null or a C string.
unsafe fn choose(name: *const c_char, port: c_int) -> Result<(u32, AdapterInfo), Failure> {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_bytes());
    let is_named =
        |own: &[u8]| name.is_none_or(|name| own == name || own.get(..LONGEST_NAME) == Some(name));
    let named = adapters()?.into_iter().filter(|(_, info)| is_named(info.name.as_bytes()));
    let best = named.min_by_key(|(_, info)| {
        (!info.is_active(), info.state.physical != physical_state::LINK_UP)
    });
    match best {
        Some(best) if port == 0 || port == Port::NUMBER.into() => Ok(best),
        Some(_) if name.is_some() => Err(Failure::invalid("the device has only port 1")),
        _ => Err(rustix::io::Errno::NODEV.into()),
    }
}

/// The same, for subnet management.
///
/// # Safety
/// As for [`choose`].
unsafe fn choose_smi(name: *const c_char, port: c_int) -> Result<(u32, AdapterInfo), Failure> {
    // SAFETY: the caller's promise.
    let chosen =
        Some(unsafe { choose(name, port) }?).filter(|(_, info)| info.port.link != Link::Roce);
    Ok(chosen.ok_or(rustix::io::Errno::NODEV)?)
}
