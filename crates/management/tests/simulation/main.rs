//! The MAD layer and the communication manager on a fake clock, over a network that loses, doubles,
//! reorders and damages datagrams, with consumers that tear down at any step.

mod connections;
mod network;
mod scripted;
#[path = "../../../transport/tests/simulation/seeds.rs"]
mod seeds;
mod transactions;

use seeds::for_each_seed;
