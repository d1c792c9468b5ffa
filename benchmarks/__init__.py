"""Run time and clustering cost against other libraries. Run `python -m benchmarks --help`."""
