//! The simulator: the daemon, the engine and pretend processes in one process, on a fake clock.
//!
//! A seed gives a plan and a schedule. The plan says what the processes do, and which of them are
//! stopped or killed. The scheduler can switch between them at every access to shared memory. A
//! model judges each CQE and what memory holds.

#![cfg(simulation)]

mod daemon;
mod director;
mod machine;
mod model;
mod plan;
mod process;
mod seeds;

pub use seeds::main;
