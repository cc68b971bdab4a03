"""The one definition of how a large frame is cut into overlapping tiles, for training and for inspection."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from grpedge.errors import UsageError
from grpedge.geometry import Canvas

DEFAULT_OVERLAP = 0.2


@dataclass(frozen=True)
class Tiling:
    """Tiles of `height` x `width` source pixels. Neighbours share at least the fraction `overlap` of a side."""

    height: int
    width: int
    overlap: float = DEFAULT_OVERLAP

    def __post_init__(self) -> None:
        if min(self.height, self.width) < 8 or not 0 <= self.overlap <= 0.75:
            raise UsageError(
                f"tiles of {self.height}x{self.width} pixels with an overlap of {self.overlap}: "
                "a side must be at least 8, and the overlap from 0 to 0.75"
            )

    @classmethod
    def at_scale(cls, canvas: Canvas, scale: float, overlap: float = DEFAULT_OVERLAP) -> Tiling:
        """The tiles that fill `canvas` when one source pixel becomes `scale` canvas pixels."""
        return cls(round(canvas.height / scale), round(canvas.width / scale), overlap)

    def windows(self, frame_height: int, frame_width: int) -> np.ndarray:
        """The fewest tiles that cover a frame, evenly spread, row by row, as integer x1 y1 x2 y2.

        All have one size and lie inside the frame, so along a side shorter than a tile they are as short as the frame.
        """
        height, width = min(self.height, frame_height), min(self.width, frame_width)
        left, top = np.meshgrid(self._starts(frame_width, width), self._starts(frame_height, height))
        return np.stack([left, top, left + width, top + height], axis=2).reshape(-1, 4)

    def _starts(self, length: int, side: int) -> np.ndarray:
        longest_step = max(1, side - round(side * self.overlap))
        steps = -(-(length - side) // longest_step)
        return np.arange(steps + 1, dtype=np.int64) * (length - side) // max(steps, 1)
