//! Listing and describing adapters.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::ptr;

use rustix::io::Errno;
use softib_abi::{IBV_NODE_CA, umad_ca, umad_device_node, umad_port};
use softib_control::{AdapterInfo, Failure};
use softib_transport::{Link, Port};

use super::{adapters, choose, choose_smi, negative_on_failure};
use crate::verbs::device::c_array;
use crate::{c_heap, errno};

/// The devices and ports for SMPs and for other MADs.
///
/// Newer than the headers that the other structs are checked against.
#[repr(C)]
pub struct CaPair {
    smi_name: [c_char; 20],
    smi_preferred_port: u32,
    gsi_name: [c_char; 20],
    gsi_preferred_port: u32,
}

impl CaPair {
    fn of(info: &AdapterInfo) -> Self {
        let gsi_name = c_array(&info.name);
        let port = Port::NUMBER.into();
        let (smi_name, smi_preferred_port) =
            if info.port.link == Link::Roce { ([0; 20], 0) } else { (gsi_name, port) };
        Self { smi_name, smi_preferred_port, gsi_name, gsi_preferred_port: port }
    }
}

/// Gives their number, or -1.
///
/// # Safety
/// `out` has room for `room` items.
unsafe fn list<T>(out: *mut T, room: usize, describe: impl Fn(&AdapterInfo) -> T) -> c_int {
    adapters().map_or_else(
        |failure| errno::fail(failure.errno, -1),
        |all| {
            // SAFETY: the caller's promise.
            (0..room)
                .zip(&all)
                .map(|(index, (_, info))| unsafe { out.add(index).write(describe(info)) })
                .count() as c_int
        },
    )
}

/// Lists the devices' names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_get_cas_names(names: *mut [c_char; 20], room: c_int) -> c_int {
    // SAFETY: the caller passes that much room.
    unsafe { list(names, room.max(0) as usize, |info| c_array(&info.name)) }
}

/// Lists each device's [`CaPair`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_get_smi_gsi_pairs(pairs: *mut CaPair, room: usize) -> c_int {
    // SAFETY: the caller passes that much room.
    unsafe { list(pairs, room, CaPair::of) }
}

/// Finds the [`CaPair`] of one device. Gives 1 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_get_smi_gsi_pair_by_ca_name(
    name: *const c_char,
    port: u8,
    out: Option<&mut CaPair>,
    needs_smi: c_uint,
) -> c_int {
    // SAFETY: the caller passes a name or null.
    let chosen = unsafe {
        if needs_smi == 0 { choose(name, port.into()) } else { choose_smi(name, port.into()) }
    };
    out.zip(chosen.ok()).map(|(out, (_, info))| *out = CaPair::of(&info)).is_none().into()
}

/// Lists a device's port GUIDs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_get_ca_portguids(
    name: *const c_char,
    guids: *mut [u64; 2],
    room: c_int,
) -> c_int {
    negative_on_failure(|| {
        // SAFETY: the caller passes a name or null.
        let (_, info) = unsafe { choose(name, 0) }?;
        if !guids.is_null() {
            Some(()).filter(|()| room >= 2).ok_or(Errno::NOMEM)?;
            // SAFETY: the caller passes that much room. The first entry is a switch's.
            unsafe { guids.write([0, info.port.guid.to_be()]) };
        }
        Ok(2)
    })
}

fn on_heap<T: Copy>(items: &[T]) -> Result<*mut T, Failure> {
    Ok(Some(c_heap::copy(items)).filter(|copy| !copy.is_null()).ok_or(Errno::NOMEM)?)
}

fn describe_port(info: &AdapterInfo) -> Result<umad_port, Failure> {
    let AdapterInfo { port, state, .. } = info;
    Ok(umad_port {
        ca_name: c_array(&info.name),
        portnum: Port::NUMBER.into(),
        base_lid: port.lid.into(),
        lmc: port.lmc.into(),
        sm_lid: state.sm_lid.into(),
        sm_sl: state.sm_sl.into(),
        state: state.logical.into(),
        phys_state: state.physical.into(),
        rate: state.gbits,
        capmask: state.capabilities.to_be(),
        gid_prefix: port.subnet_prefix.to_be(),
        port_guid: port.guid.to_be(),
        pkeys_size: port.pkeys().len() as c_uint,
        pkeys: on_heap(port.pkeys())?,
        link_layer: c_array(info.link_layer()),
    })
}

/// Describes a port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_get_port(
    name: *const c_char,
    port: c_int,
    out: *mut umad_port,
) -> c_int {
    negative_on_failure(|| {
        let out = ptr::NonNull::new(out).ok_or(Errno::INVAL)?;
        // SAFETY: the caller passes a name or null, and room for the struct.
        unsafe { out.write(describe_port(&choose(name, port)?.1)?) };
        Ok(0)
    })
}

/// Frees what [`umad_get_port`] allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_release_port(port: Option<&mut umad_port>) -> c_int {
    negative_on_failure(|| {
        let pkeys = std::mem::take(&mut port.ok_or(Errno::NODEV)?.pkeys);
        // SAFETY: `umad_get_port` has filled the struct in.
        unsafe { c_heap::free(&[pkeys.cast()]) };
        Ok(0)
    })
}

/// Describes a device and its ports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_get_ca(name: *const c_char, out: *mut umad_ca) -> c_int {
    negative_on_failure(|| {
        let out = ptr::NonNull::new(out).ok_or(Errno::INVAL)?;
        // SAFETY: the caller passes a name or null.
        let (_, info) = unsafe { choose(name, 0) }?;
        let mut adapter = umad_ca {
            ca_name: c_array(&info.name),
            node_type: IBV_NODE_CA as _,
            numports: 1,
            fw_ver: c_array(AdapterInfo::FIRMWARE),
            ca_type: c_array("softib"),
            hw_ver: c_array("0"),
            node_guid: info.node_guid.to_be(),
            system_guid: info.system_guid.to_be(),
            ..umad_ca::default()
        };
        adapter.ports[usize::from(Port::NUMBER)] = on_heap(&[describe_port(&info)?])?;
        // SAFETY: the caller passes room for the struct.
        unsafe { out.write(adapter) };
        Ok(0)
    })
}

/// Frees what [`umad_get_ca`] allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_release_ca(adapter: Option<&mut umad_ca>) -> c_int {
    negative_on_failure(|| {
        let port =
            std::mem::take(&mut adapter.ok_or(Errno::NODEV)?.ports[usize::from(Port::NUMBER)]);
        // SAFETY: `umad_get_ca` has filled the struct in.
        unsafe {
            c_heap::free(&[
                port.as_ref().map_or(ptr::null_mut(), |port| port.pkeys.cast()),
                port.cast(),
            ])
        };
        Ok(0)
    })
}

/// Gives the devices' names as a linked list.
#[unsafe(no_mangle)]
pub extern "C" fn umad_get_ca_device_list() -> *mut umad_device_node {
    let build = || {
        adapters()?.into_iter().try_rfold(ptr::null_mut(), |next, (_, info)| {
            let name = CString::new(info.name).unwrap_or_default();
            on_heap(&[umad_device_node {
                next,
                ca_name: on_heap(name.as_bytes_with_nul())?.cast(),
            }])
        })
    };
    build().unwrap_or_else(|failure| errno::fail(failure.errno, ptr::null_mut()))
}

/// # Safety
/// `head` is null or starts a list.
unsafe fn nodes(head: *mut umad_device_node) -> Vec<*mut umad_device_node> {
    // SAFETY: the caller's promise.
    let all = std::iter::successors(Some(head), |node| Some(unsafe { node.as_ref() }?.next));
    all.take_while(|node| !node.is_null()).collect()
}

/// Frees the list of [`umad_get_ca_device_list`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_free_ca_device_list(head: *mut umad_device_node) {
    // SAFETY: the list came from `umad_get_ca_device_list`.
    unsafe {
        for node in nodes(head) {
            c_heap::free(&[(*node).ca_name.cast_mut().cast(), node.cast()]);
        }
    }
}

/// Sorts a list of devices by name. `size` is its length, or 0. Gives an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_sort_ca_device_list(
    head: &mut *mut umad_device_node,
    size: usize,
) -> c_int {
    // SAFETY: the caller passes a list of named nodes.
    unsafe {
        let mut nodes = nodes(*head);
        if size > nodes.len() {
            return errno::fail(libc::EINVAL, libc::EINVAL);
        }
        nodes.sort_by_key(|node| CStr::from_ptr((**node).ca_name));
        *head = nodes.into_iter().rfold(ptr::null_mut(), |next, node| {
            (*node).next = next;
            node
        });
    }
    0
}
