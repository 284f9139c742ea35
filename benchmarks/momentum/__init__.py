"""The benchmarks of the momentum rules."""
