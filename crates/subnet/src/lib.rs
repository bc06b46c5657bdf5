//! An InfiniBand subnet as its management sees it, with no I/O and no clock.
//!
//! A [`Network`] comes from a dump or a generator. Its agents answer SMPs and performance queries,
//! and it says where a packet goes. Whether another subnet manager or the built-in one has set it
//! up makes no difference to that.

#![forbid(unsafe_code)]

mod administrator;
mod agent;
mod directed;
mod dot;
mod dump;
mod forwarding;
mod generate;
mod groups;
mod hosts;
mod link;
mod manager;
mod network;
mod paths;
mod performance;
mod speed;
mod tables;

pub use dump::{DumpError, LONGEST_DUMP};
pub use forwarding::{Lane, Stop};
pub use generate::Shape;
pub use groups::{Groups, Joiner};
pub use hosts::Host;
pub use network::{Counters, End, Kind, MOST_NODES, MOST_SWITCHES, Network, Node, PKEYS, Port};
pub use speed::{Rate, Speed};
