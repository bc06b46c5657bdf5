//! Shared with the simulation of `softib-management`.
//!
//! `SOFTIB_SEEDS=N` is the long mode; `SOFTIB_SEEDS=FIRST..LAST` repeats some seeds.

/// Runs `test` for each seed, and names the one that fails.
pub fn for_each_seed(quick: u64, test: impl Fn(&mut fastrand::Rng)) {
    struct Named(u64);
    impl Drop for Named {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("repeat with SOFTIB_SEEDS={0}..{0}", self.0);
            }
        }
    }
    let wanted = std::env::var("SOFTIB_SEEDS").unwrap_or(quick.to_string());
    let (first, last) = wanted.split_once("..").unwrap_or(("1", &wanted));
    for seed in first.parse().unwrap()..=last.parse().unwrap() {
        let _named = Named(seed);
        test(&mut fastrand::Rng::with_seed(seed));
    }
}
