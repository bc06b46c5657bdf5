//! Listing, opening and closing devices.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rustix::event::EventfdFlags;
use softib_abi::*;
use softib_checker::program::Event;
use softib_control::{AdapterInfo, Call, Failure, Reply};
use softib_transport::limits;

use super::attachment::Attachment;
use super::{
    cq, cq_ex, device_memory, domains, memory, minus_one_on_failure, null_on_failure, object,
    paging, post, qp, query, srq, xrc,
};
use crate::{c_heap, instrumentation};

/// An entry of the device list.
#[repr(C)]
pub struct Device {
    public: ibv_device,
    pub index: u32,
    info: &'static AdapterInfo,
}

/// An open device.
#[repr(C)]
pub struct Context {
    public: UnsafeCell<verbs_context>,
    pub attachment: &'static Attachment,
    pub info: &'static AdapterInfo,
    pub handle: u32,
    /// Among the process's devices.
    pub index: u32,
    pub events: OwnedFd,
    /// No command goes through it, but programs expect it to be open.
    _commands: OwnedFd,
    pub reported_fatal: AtomicBool,
    pub address_handles: AtomicU32,
    /// A forked child's program goes on using its parent's `ibv_context` for this one.
    inherited: Option<NonNull<ibv_context>>,
}

/// The text in a C array, cut to leave its NUL.
pub fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| {
        if index + 1 < N && index < text.len() { text.as_bytes()[index] as c_char } else { 0 }
    })
}

impl Device {
    /// The entry for the adapter at `index`.
    pub fn new(index: u32, info: &'static AdapterInfo) -> Self {
        let public = ibv_device {
            node_type: IBV_NODE_CA as _,
            transport_type: IBV_TRANSPORT_IB as _,
            name: c_array(&info.name),
            dev_name: c_array(&format!("uverbs{index}")),
            dev_path: c_array(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
            ibdev_path: c_array(&format!("/sys/class/infiniband/{}", info.name)),
            ..ibv_device::default()
        };
        Self { public, index, info }
    }

    /// The pointer that the program has.
    pub fn pointer(&self) -> *mut ibv_device {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

impl Context {
    const NAME: &str = "open device";

    /// The open device behind a program's pointer.
    ///
    /// One that came through `fork` is opened anew, so that the child can create objects on it.
    pub fn live(pointer: *mut ibv_context) -> Result<&'static Self, Failure> {
        if let Some(own) = Self::own(pointer) {
            return Ok(own);
        }
        let not_open = || {
            instrumentation::missing(pointer.addr());
            Failure::invalid("the device is not open in this process")
        };
        if Attachment::ancestors().next().is_none() {
            return Err(not_open());
        }
        let _alone = Attachment::get()?.begin_reopening();
        if let Some(own) = Self::own(pointer) {
            return Ok(own);
        }
        let inherited = Self::find_inherited(pointer).ok_or_else(not_open)?;
        let reopened = Self::open(inherited.info, NonNull::new(pointer))?;
        Self::forget_inherited(pointer);
        Ok(reopened)
    }

    fn own(pointer: *mut ibv_context) -> Option<&'static Self> {
        let address = *Attachment::current()?.objects().contexts.get(&pointer.addr())?;
        // SAFETY: the table holds the addresses of open devices, until the program closes them.
        Some(unsafe { &*std::ptr::with_exposed_provenance(address) })
    }

    fn find_inherited(pointer: *mut ibv_context) -> Option<&'static Self> {
        let address = Attachment::ancestors().find_map(|ancestor| {
            ancestor.abandoned_objects()?.contexts.get(&pointer.addr()).copied()
        })?;
        // SAFETY: it was open at the fork, and nothing frees it in this process.
        Some(unsafe { &*std::ptr::with_exposed_provenance(address) })
    }

    fn forget_inherited(pointer: *mut ibv_context) -> bool {
        let mut tables = Attachment::ancestors().filter_map(Attachment::abandoned_objects);
        tables.any(|mut objects| objects.contexts.remove(&pointer.addr()).is_some())
    }

    /// `info` may be from a parent's list.
    fn open(
        info: &AdapterInfo,
        inherited: Option<NonNull<ibv_context>>,
    ) -> Result<&'static Self, Failure> {
        let attachment = Attachment::get()?;
        let device =
            attachment.devices.iter().find(|own| own.info.name == info.name).ok_or_else(|| {
                Failure::new(libc::ENODEV, "device: this process's node has none of that name")
            })?;
        let commands = rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?;
        let open = Call::OpenDevice { adapter: device.index };
        let (handle, events) = attachment
            .session
            .create_with_descriptor(&open, |context| Call::CloseDevice { context })?;
        let context = Box::into_raw(Box::new(Self {
            public: UnsafeCell::new(operations(device, commands.as_raw_fd(), events.as_raw_fd())),
            attachment,
            info: device.info,
            index: device.index,
            handle,
            events,
            _commands: commands,
            reported_fatal: AtomicBool::new(false),
            address_handles: AtomicU32::new(0),
            inherited,
        }));
        // SAFETY: it lives until the program closes it.
        let opened = unsafe { &*context };
        let address = opened.pointer().addr();
        instrumentation::emit(Event::Created { address, kind: Self::NAME, device: None });
        attachment.objects().contexts.insert(address, context.expose_provenance());
        Ok(opened)
    }

    /// The open device behind a pointer, unchecked.
    ///
    /// # Safety
    /// `pointer` came from `ibv_open_device`, and is not closed while the reference is used.
    pub unsafe fn trusted(pointer: *mut ibv_context) -> &'static Self {
        // SAFETY: the caller's promise; `public` is the first field.
        unsafe { &*pointer.byte_sub(offset_of!(verbs_context, context)).cast() }
    }

    /// The pointer that the program has.
    pub fn pointer(&self) -> *mut ibv_context {
        let own = self.public.get().wrapping_byte_add(offset_of!(verbs_context, context));
        self.inherited.map_or(own.cast(), NonNull::as_ptr)
    }
}

/// Slots that stay empty make the header's inline functions return EOPNOTSUPP.
fn operations(device: &Device, cmd_fd: c_int, async_fd: c_int) -> verbs_context {
    let ops = ibv_context_ops {
        _compat_query_device: Some(query::ibv_query_device),
        _compat_query_port: Some(query::ibv_query_port),
        alloc_mw: Some(memory::alloc_mw),
        bind_mw: Some(post::bind_mw),
        dealloc_mw: Some(memory::dealloc_mw),
        poll_cq: Some(cq::poll_cq),
        req_notify_cq: Some(cq::req_notify_cq),
        post_srq_recv: Some(post::post_srq_recv),
        post_send: Some(post::post_send),
        post_recv: Some(post::post_recv),
        ..ibv_context_ops::default()
    };
    verbs_context {
        query_port: Some(query::query_port),
        query_rt_values: Some(query::query_rt_values),
        query_device_ex: Some(query::query_device_ex),
        create_cq_ex: Some(cq_ex::create_cq_ex),
        create_qp_ex: Some(qp::create_qp_ex),
        create_srq_ex: Some(srq::create_srq_ex),
        advise_mr: Some(paging::advise_mr),
        alloc_dm: Some(device_memory::alloc_dm),
        free_dm: Some(device_memory::free_dm),
        reg_dm_mr: Some(device_memory::reg_dm_mr),
        alloc_td: Some(domains::alloc_td),
        dealloc_td: Some(domains::dealloc_td),
        alloc_parent_domain: Some(domains::alloc_parent_domain),
        open_xrcd: Some(xrc::open_xrcd),
        close_xrcd: Some(xrc::close_xrcd),
        open_qp: Some(xrc::open_qp),
        get_srq_num: Some(srq::get_srq_num),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device: device.pointer(),
            ops,
            cmd_fd,
            async_fd,
            num_comp_vectors: limits::COMPLETION_VECTORS as c_int,
            abi_compat: VERBS_ABI_IS_EXTENDED,
            ..ibv_context::default()
        },
        ..verbs_context::default()
    }
}

/// Lists the devices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    let set_count = |value: usize| {
        // SAFETY: `count` is null or valid.
        if let Some(count) = unsafe { count.as_mut() } {
            *count = value as c_int;
        }
    };
    set_count(0);
    null_on_failure(verb!(ibv_get_device_list), || {
        let devices: Vec<_> = Attachment::get()?.present_devices().collect();
        set_count(devices.len());
        Ok(c_heap::terminated(devices.into_iter().map(Device::pointer))?)
    })
}

/// Frees the list of [`ibv_get_device_list`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: it is null or came from `ibv_get_device_list`.
    unsafe { c_heap::free(&[list.cast()]) }
}

/// # Safety
/// `device` is null or came from `ibv_get_device_list`. Devices are never freed.
unsafe fn device_at(device: *mut ibv_device) -> Option<&'static Device> {
    // SAFETY: the caller's promise.
    unsafe { device.cast::<Device>().as_ref() }
}

/// A device's name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the caller got it from the list.
    unsafe { device_at(device) }.map_or(std::ptr::null(), |device| device.public.name.as_ptr())
}

/// A device's node GUID, in network order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    // SAFETY: the caller got it from the list.
    unsafe { device_at(device) }.map_or(0, |device| device.info.node_guid.to_be())
}

/// A device's index.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_index(device: *mut ibv_device) -> c_int {
    // SAFETY: the caller got it from the list.
    unsafe { device_at(device) }.map_or(-1, |device| device.index as c_int)
}

/// Opens a device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    null_on_failure(verb!(ibv_open_device), || {
        // SAFETY: the caller got it from the list.
        let device =
            unsafe { device_at(device) }.ok_or_else(|| Failure::invalid("the device is null"))?;
        Ok(Context::open(device.info, None)?.pointer())
    })
}

/// Closes a device, and destroys the objects that are left on it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_close_device(pointer: *mut ibv_context) -> c_int {
    minus_one_on_failure(verb!(ibv_close_device), || {
        if Context::own(pointer).is_none() && Context::forget_inherited(pointer) {
            return Ok(0);
        }
        let Context { attachment, handle, .. } = *Context::live(pointer)?;
        instrumentation::closing(attachment, Some(handle));
        let reply = attachment.session.destroy(&Call::CloseDevice { context: handle })?;
        object::drop_orphans(attachment, handle);
        if let Reply::Ranges(unused) = reply {
            softib_pinning::release_places(&unused);
        }
        let address = attachment.objects().contexts.remove(&pointer.addr());
        if let Some(context) = address.map(std::ptr::with_exposed_provenance_mut::<Context>) {
            // SAFETY: it was leaked from a box, and its objects are gone.
            let remains = unsafe { instrumentation::remains_of(context) };
            instrumentation::bury(pointer.addr(), Context::NAME, Some(handle), remains);
        }
        Ok(0)
    })
}
