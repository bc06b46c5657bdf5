//! Debian's own RDMA programs, unmodified, under `softib run`.

mod checked;
mod discovery;
mod perftest;
mod pingpong;
mod rdmacm;
#[path = "../support/mod.rs"]
mod support;
