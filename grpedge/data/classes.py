"""Class names, and when two of them mean the same."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np


def class_key(name: str) -> str:
    """The same for `Pin-Hole`, `pin_hole` and `pin hole`."""
    return re.sub(r"(?<=.)[\s_-]+(?=.)", " ", unicodedata.normalize("NFC", name).strip()).casefold()


def class_map(model_names: Sequence[str], dataset_names: Sequence[str]) -> np.ndarray:
    """For each class of a model, the data set's class of that name, or -1."""
    exact = {name: index for index, name in enumerate(dataset_names)}
    loose = {class_key(name): index for index, name in enumerate(dataset_names)}
    return np.array([exact.get(name, loose.get(class_key(name), -1)) for name in model_names], np.int64)
