"""Measuring speed and memory, for `onepass bench` and the repository's benchmarks."""
