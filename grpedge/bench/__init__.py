"""Measures a model on this machine, beside its peers: what `grpedge bench` does."""
