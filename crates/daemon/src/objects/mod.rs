//! Every verbs object on the fabric. This is the truth; shared memory holds copies of it.
//!
//! Each kind is a part of its own, which is lent those that its objects depend on. None moves a
//! queue on or sends a packet.

mod agent;
mod all;
mod cqs;
mod devices;
mod groups;
mod holds;
mod inventory;
mod keys;
mod meters;
mod peers;
mod qps;
mod receives;
mod srqs;
mod stages;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod waiters;
mod xrc;

pub use all::Objects;
pub use cqs::Cqs;
pub use devices::Devices;
use groups::Groups;
pub use inventory::{Inventory, Used};
pub use keys::{KeyView, MemoryKeys, Quiescing, fit_for_answer};
pub use meters::{Meters, add_completion};
pub use peers::heading;
pub use qps::{Oldest, Parked, Qp, QpView, Qps};
pub use srqs::Srqs;
pub use stages::Stages;
pub use store::{Freed, Store};
pub use table::{Object, Table};
pub use waiters::want_posts;
pub use xrc::{XrcDomains, for_half};
