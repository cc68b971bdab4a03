"""A generated picture for checks that have no real one."""

import cv2
import numpy as np


def texture(height: int, width: int, seed: int = 0) -> np.ndarray:
    """BGR with detail at every scale. On flat pictures an untrained model magnifies float16's rounding."""
    random = np.random.default_rng(seed)
    octaves = [cv2.resize(random.random((cells, cells, 3), np.float32), (width, height)) for cells in (3, 12, 48, 192)]
    return (np.clip(np.mean(octaves, axis=0) * 2 - 0.6, 0, 1) * 255).astype(np.uint8)
