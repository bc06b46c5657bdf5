//! The packet transport on a fake clock. QPs exchange encoded packets over a network that loses,
//! doubles, reorders and damages them.

mod congestion;
mod delivery;
mod host;
mod network;
mod scripted;
mod seeds;
mod timers;

use seeds::for_each_seed;
