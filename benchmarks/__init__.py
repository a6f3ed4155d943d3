"""Benchmarks and the soak test. Run them with scripts/benchmark and scripts/soak."""
