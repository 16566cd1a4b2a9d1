"""Benchmarks. Run them from the root of the checkout: `python -m benchmarks --help`."""
