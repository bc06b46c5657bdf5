//! Every verbs object on the fabric. This is the truth; shared memory holds copies of it.
//!
//! Each kind is a part of its own, which is lent those that its objects depend on. None moves a
//! queue on or sends a packet.

mod cqs;
mod devices;
mod groups;
mod inventory;
mod keys;
mod meters;
mod qps;
mod srqs;
mod stages;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod xrc;

pub use cqs::Cqs;
pub use devices::Devices;
pub use groups::Groups;
pub use inventory::{Inventory, Used};
pub use keys::{KeyView, MemoryKeys, fit_for_answer};
pub use meters::{Meters, add_completion};
pub use qps::{Oldest, Parked, Qp, QpView, Qps};
pub use srqs::Srqs;
pub use stages::Stages;
pub use store::{Freed, Store};
pub use table::{Object, Table};
pub use xrc::{XrcDomains, for_half};
