//! The OpenFabrics stack in user space.
fn main() {}
