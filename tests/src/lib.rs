//! What the multi-process tests and the benchmarks share.
