//! Loading libibverbs and librdmacm, and owning what they create.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;

use anyhow::{Context, Result};
use libloading::Library;
use softib_abi::*;

/// Declares a table of a library's exports, with the signatures of its header.
macro_rules! functions {
    ($table:ident in $soname:literal: $($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        impl $table {
            /// Loads the library for good: providers keep threads and handlers in it.
            pub fn load() -> Result<Self> {
                // SAFETY: these libraries' initialisers ask nothing of the program that loads them.
                let library = unsafe { Library::new($soname) };
                let library = Box::leak(Box::new(library.context(concat!("cannot load ", $soname))?));
                Ok(Self {
                    // SAFETY: the field's type is the header's, and the library is never unloaded.
                    $($name: *unsafe { library.get(stringify!($name)) }?,)*
                })
            }
        }
    };
}

functions! {
    Verbs in "libibverbs.so.1":
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

functions! {
    Rdmacm in "librdmacm.so.1":
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_destroy_event_channel(*mut rdma_event_channel);
    rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    rdma_event_str(u32) -> *const c_char;
    rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
    rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    rdma_bind_addr(*mut rdma_cm_id, *const c_void) -> c_int;
    rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    rdma_get_src_port(*mut rdma_cm_id) -> u16;
    rdma_resolve_addr(*mut rdma_cm_id, *const c_void, *const c_void, c_int) -> c_int;
    rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    rdma_create_qp(*mut rdma_cm_id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
    rdma_destroy_qp(*mut rdma_cm_id);
    rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_disconnect(*mut rdma_cm_id) -> c_int;
}

/// A verbs object, destroyed on drop. A struct that holds several lists children before parents.
pub struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

impl<T> Owned<T> {
    /// Takes what a creating function has just returned; null means that errno has the reason.
    ///
    /// # Safety
    /// `object` is null or live, nothing else owns it, and `destroy` is its destructor.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, destroy })
    }

    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new`'s caller vouched for both, and this is the object's last use.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// Interprets the result of a function that returns an errno, or -1 and sets it.
pub fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        ..0 => Err(io::Error::last_os_error()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}
