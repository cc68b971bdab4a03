"""The sections of gpu_acceptance.py. Each module has `run(setup)`, which yields Results."""
