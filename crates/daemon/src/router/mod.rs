//! Routes calls and events between the parts.

mod cm;
mod faults;
mod mads;
mod packets;
mod ports;
mod sdp;
