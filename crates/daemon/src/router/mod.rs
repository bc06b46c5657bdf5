//! Routes calls and events between the parts.

mod ports;
