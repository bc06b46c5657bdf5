//! The per-fabric daemon: registry, timers and clean-up.
