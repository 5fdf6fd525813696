"""Benchmarks of the load generator against its peers. Run `python -m benchmarks.generator --help`."""
