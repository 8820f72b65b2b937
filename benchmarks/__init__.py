"""Benchmarks of internals, for `make benchmark`. Users measure servers with `plimsoll bench`."""
