//! Benchmark programs: ordinary clients of the C ABI.
