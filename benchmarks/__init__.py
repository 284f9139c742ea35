"""Problems, peers and timings. Each command is `python -m benchmarks.<name>`."""
