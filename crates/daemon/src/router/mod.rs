//! Routes calls and events between the parts.

mod mads;
mod ports;
