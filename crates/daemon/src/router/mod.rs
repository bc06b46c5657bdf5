//! Routes calls and events between the parts.

mod cm;
mod mads;
mod ports;
