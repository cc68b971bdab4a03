"""Both papers' experiments, and those that chose the default recipe. Run `python -m benchmarks.papers --help`."""
