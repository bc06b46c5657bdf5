//! The structs and constants of `<infiniband/verbs.h>` and its neighbours, under their C names.
//!
//! - A C enum is a `u32` with constants, because a caller may pass any value.
//! - A field whose name is a Rust keyword ends in an underscore.
//! - Of an unnamed C union only the member that sets its size is declared.
//! - Every struct is `Copy`, and its `Default` is all zero bits.
//!
//! The declaring macros also write the tests that compare each item with the real header.

#![allow(non_camel_case_types, non_snake_case)]

#[macro_use]
mod declare;
#[cfg(test)]
mod header_check;

mod address;
mod cm;
mod context;
mod cq;
mod device;
mod event;
mod extensions;
mod kernel;
mod management;
mod memory;
mod port;
mod qp;
mod socket_address;
mod srq;
mod work_request;

pub use address::*;
pub use cm::*;
pub use context::*;
pub use cq::*;
pub use device::*;
pub use event::*;
pub use extensions::*;
pub use kernel::*;
pub use management::*;
pub use memory::*;
pub use port::*;
pub use qp::*;
pub use socket_address::SocketAddress;
pub use srq::*;
pub use work_request::*;
