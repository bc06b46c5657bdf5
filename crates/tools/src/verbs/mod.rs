//! The parts of libibverbs and librdmacm that the tests use, behind owning types.
//! All the crate's `unsafe` is here.

pub mod cm;
mod connect;
mod device;
mod endpoint;
mod library;

pub use connect::Address;
pub use device::{Device, PortChoice};
pub use endpoint::{Endpoint, Request, Shape, Span};
