"""The benchmark catalogue. Run it with `python -m benchmarks`."""
