"""Labelled pictures as people save them: reading, splitting, checking, and a synthetic set."""

from grpedge.data.dataset import Dataset, Problem, Sample
from grpedge.data.load import load_dataset
from grpedge.data.parts import PartRule

__all__ = ["Dataset", "PartRule", "Problem", "Sample", "load_dataset"]
