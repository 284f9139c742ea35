"""Problems, peers and timings. `python -m benchmarks` lists the commands."""
