//! Loading libibverbs, and owning what it creates.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;

use anyhow::{Context, Result};
use libloading::Library;
use softib_abi::*;

const SONAME: &str = "libibverbs.so.1";

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        /// The library's exports, with the signatures of `<infiniband/verbs.h>`.
        pub struct Verbs {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        impl Verbs {
            /// Loads the library for good: providers keep threads and handlers in it.
            pub fn load() -> Result<Self> {
                // SAFETY: libibverbs' initialisers ask nothing of the program that loads it.
                let library = unsafe { Library::new(SONAME) };
                let library = Box::leak(Box::new(library.context(format!("cannot load {SONAME}"))?));
                Ok(Self {
                    // SAFETY: the field's type is the header's, and the library is never unloaded.
                    $($name: *unsafe { library.get(stringify!($name)) }?,)*
                })
            }
        }
    };
}

functions! {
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
