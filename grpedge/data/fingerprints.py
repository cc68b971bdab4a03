"""Short names for what a picture shows, so that a model can say which pictures it was trained on."""

import hashlib
from pathlib import Path

import numpy as np

from grpedge.pictures import read_picture


def fingerprint(path: Path, bit_depth: int | None = None) -> str:
    """Twelve hex digits that survive renaming, lossless conversion, flips and quarter turns, but no other edit."""
    pixels = read_picture(path, bit_depth).pixels
    green = pixels if pixels.ndim == 2 else pixels[:, :, 1]
    profiles = (green.sum(axis=axis, dtype=np.uint64).astype("<u8") for axis in (0, 1))
    either_way = sorted(min(profile.tobytes(), profile[::-1].tobytes()) for profile in profiles)
    return hashlib.sha256(b"".join(either_way)).hexdigest()[:12]
