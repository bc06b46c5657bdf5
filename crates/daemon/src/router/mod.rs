//! Routes calls and events between the parts.

mod cm;
mod faults;
mod mads;
mod ports;
mod sdp;
