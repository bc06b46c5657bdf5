//! The subcommands. Each has its `Args` and its `main`.

pub mod bench;
pub mod doctor;
pub mod down;
pub mod env;
pub mod run;
pub mod status;
pub mod up;
