//! Exports that need no device: names, conversions and buffer accessors.

mod fork;
mod kernel_structs;
mod mad_buffer;
mod mad_names;
pub mod names;
mod rates;
mod sysfs;
