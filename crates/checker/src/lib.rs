//! The rules of `--check`, and how findings get from a program or a daemon to the `softib` command.
//!
//! Programs record only addresses. The command turns them into names, outside the program.

#![forbid(unsafe_code)]

pub mod fabric;
mod finding;
mod journal;
mod mailbox;
mod request;
mod rule;
mod verb;

pub use finding::{Finding, Frame, Record, Site};
pub use journal::{Delivery, Detour, Journal, Journals};
pub use mailbox::Mailbox;
pub use request::Request;
pub use rule::{Rule, Severity};
pub use verb::Verb;

/// The exit status that says that the checker found an error.
pub const ERROR_STATUS: u8 = 66;
