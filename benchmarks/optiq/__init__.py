"""The benchmarks of OptiQ."""
