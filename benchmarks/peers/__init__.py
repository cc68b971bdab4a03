"""grpedge beside other detectors, in one run: `python -m benchmarks.peers --help`."""
