"""Short names for what a picture shows, so that a model can say which pictures it was trained on."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from grpedge.data.dataset import Sample
from grpedge.errors import InputError
from grpedge.graph.card import Card
from grpedge.pictures import read_picture


def fingerprint(path: Path, bit_depth: int | None = None) -> str:
    """Twelve hex digits that survive renaming, lossless conversion, flips and quarter turns, but no other edit."""
    return fingerprint_of(read_picture(path, bit_depth or 16).pixels)


def fingerprint_of(pixels: np.ndarray) -> str:
    green = pixels if pixels.ndim == 2 else pixels[:, :, 1]
    profiles = (green.sum(axis=axis, dtype=np.uint64).astype("<u8") for axis in (0, 1))
    either_way = sorted(min(profile.tobytes(), profile[::-1].tobytes()) for profile in profiles)
    return hashlib.sha256(b"".join(either_way)).hexdigest()[:12]


def trained_on(card: Card, samples: Sequence[Sample]) -> bool:
    """Whether a model was trained on this set, judged by up to a hundred pictures from all over it."""
    known = set(card.training.get("fingerprints", ()))
    for sample in samples[:: 1 + len(samples) // 100] if known else ():
        with suppress(InputError):  # Whoever uses the picture reports it.
            if fingerprint(sample.path) in known:
                return True
    return False
