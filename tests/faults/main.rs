//! Faults on demand and `--limits`, as a program sees them.

mod calls;
mod connections;
mod limits;
mod objects;
mod outages;
mod requests;
#[path = "../support/mod.rs"]
mod support;

use support::steered::{BRIEF, Bench, FOR_EVER};

/// Defines a test on each link for each of these functions, which take a `Bench`.
macro_rules! on_both_links {
    ($($name:ident)+) => {$(
        mod $name {
            #[test]
            fn direct() {
                super::$name(&crate::Bench::direct());
            }

            #[test]
            fn packets() {
                super::$name(&crate::Bench::packets());
            }
        }
    )+};
}
use on_both_links;
