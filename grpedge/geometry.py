"""The one definition of how a picture lands on the network's canvas, and how boxes come back."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from grpedge.errors import UsageError

STRIDE = 32
MAX_CANVAS_SIDE = 8192


@dataclass(frozen=True)
class Canvas:
    """The network's input size in pixels."""

    height: int
    width: int

    def __post_init__(self) -> None:
        if any(side % STRIDE or not STRIDE <= side <= MAX_CANVAS_SIDE for side in (self.height, self.width)):
            raise UsageError(f"size {self}: each side must be a multiple of {STRIDE}, up to {MAX_CANVAS_SIDE}")

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"

    @classmethod
    def parse(cls, size: Canvas | int | str | tuple[int, int]) -> Canvas:
        """Read `640`, `"480x640"` or `(480, 640)`, height first. Sides are rounded up to a multiple of 32."""
        if isinstance(size, Canvas):
            return size
        text = "x".join(map(str, size)) if isinstance(size, tuple) else str(size)
        match = re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", text.strip().lower())
        if match is None:
            raise UsageError(f"size {size!r}: give one number such as 640, or height x width such as 480x640")
        return cls.around(int(match[1]), int(match[2] or match[1]))

    @classmethod
    def around(cls, height: int, width: int) -> Canvas:
        return cls(-(-height // STRIDE) * STRIDE, -(-width // STRIDE) * STRIDE)

    def trimmed_to(self, source_height: int, source_width: int) -> Canvas:
        """The smallest canvas that holds the picture at the scale at which this one would."""
        box = Letterbox.fit(source_height, source_width, self)
        return Canvas.around(box.height, box.width)


def is_whole_canvas(size: Canvas | int | str | tuple[int, int] | None) -> bool:
    """Whether a size gives both sides. One number gives only the longer, and leaves the other to the picture."""
    return size is not None and not str(size).strip().isdigit()


@dataclass(frozen=True)
class Letterbox:
    """A source picture, resized to `height` x `width` and placed at (`top`, `left`) on a canvas."""

    source_height: int
    source_width: int
    height: int
    width: int
    top: int
    left: int
    canvas: Canvas

    @classmethod
    def fit(cls, source_height: int, source_width: int, canvas: Canvas) -> Letterbox:
        """Scale the picture, up or down, until it meets the canvas, and centre it. Halves round to even."""
        height_at_full_width = max(1, round(source_height * canvas.width / source_width))
        width_at_full_height = max(1, round(source_width * canvas.height / source_height))
        # Each side is decided on its own, so that trimming the canvas never changes the scale.
        height = canvas.height if width_at_full_height <= canvas.width else height_at_full_width
        width = canvas.width if height_at_full_width <= canvas.height else width_at_full_height
        top, left = (canvas.height - height) // 2, (canvas.width - width) // 2
        return cls(source_height, source_width, height, width, top, left, canvas)

    @property
    def shrinks(self) -> bool:
        return self.height <= self.source_height and self.width <= self.source_width

    def to_canvas(self, boxes_xyxy: np.ndarray) -> np.ndarray:
        return boxes_xyxy * self._scale() + self._offset()

    def to_source(self, boxes_xyxy: np.ndarray) -> np.ndarray:
        """Canvas boxes in the picture's own pixels, clipped to it."""
        limit = np.array((self.source_width, self.source_height) * 2, np.float32)
        return np.minimum(np.maximum((boxes_xyxy - self._offset()) / self._scale(), 0), limit)

    def _scale(self) -> np.ndarray:
        return np.array((self.width / self.source_width, self.height / self.source_height) * 2, np.float32)

    def _offset(self) -> np.ndarray:
        return np.array((self.left, self.top) * 2, np.float32)


def box_areas(boxes_xyxy: np.ndarray) -> np.ndarray:
    return (boxes_xyxy[:, 2] - boxes_xyxy[:, 0]) * (boxes_xyxy[:, 3] - boxes_xyxy[:, 1])


def box_intersections(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> np.ndarray:
    """The shared area of every pair, as [first, second]."""
    near = np.maximum(first_xyxy[:, None, :2], second_xyxy[None, :, :2])
    far = np.minimum(first_xyxy[:, None, 2:], second_xyxy[None, :, 2:])
    return np.maximum(far - near, 0).prod(axis=2)


def box_iou(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> np.ndarray:
    """Intersection over union of every pair, as [first, second]."""
    shared = box_intersections(first_xyxy, second_xyxy)
    return shared / np.maximum(box_areas(first_xyxy)[:, None] + box_areas(second_xyxy)[None] - shared, 1e-9)
