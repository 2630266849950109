"""Tensorkiln measured beside its peers, on real models. Run `python -m benchmarks --help`."""
