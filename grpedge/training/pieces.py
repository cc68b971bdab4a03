"""What the network is shown: whole pictures, or the tiles of large ones, read through a cache of fixed size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from grpedge.data.dataset import Sample
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.graph.card import Card
from grpedge.pictures import read_picture
from grpedge.preprocess import apply_gamma, gamma_of, mean_level, resize
from grpedge.tiling import Tiling

_ENOUGH_SHARE = 0.4
_ENOUGH_PIXELS = 12


@dataclass(frozen=True, eq=False, slots=True)
class Piece:
    """A picture, or the tile of it whose top left corner is `corner_xy`. The sample's size and boxes are the tile's."""

    sample: Sample
    corner_xy: tuple[int, int] | None = None

    def scale_on(self, canvas: Canvas) -> float:
        """Canvas pixels for each source pixel."""
        return min(canvas.height / self.sample.height, canvas.width / self.sample.width)


@dataclass(frozen=True, eq=False)
class View:
    """uint8 pixels after gamma, H x W or H x W x 3 in RGB order. `zoom` is what remains to reach the canvas's scale."""

    pixels: np.ndarray
    boxes_xyxy: np.ndarray
    class_ids: np.ndarray
    zoom: float = 1.0


def clip_boxes(boxes_xyxy: np.ndarray, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The boxes cut to a picture, and which of them still show enough of their defect, along each side, to count."""
    clipped = boxes_xyxy.clip(0, (width, height) * 2)
    whole, left = boxes_xyxy[:, 2:] - boxes_xyxy[:, :2], clipped[:, 2:] - clipped[:, :2]
    return clipped, (left >= np.minimum(whole * _ENOUGH_SHARE, _ENOUGH_PIXELS)).all(axis=1)


def pieces_of(samples: Sequence[Sample], card: Card) -> list[Piece]:
    """The pictures whole or, for a model that is trained on tiles, cut as inspection cuts them."""
    if not card.training.get("tiled"):
        return [Piece(sample) for sample in samples]
    tiling = Tiling.at_scale(card.size, card.training["scale"])
    return [
        _tile(sample, *window) for sample in samples for window in tiling.windows(sample.height, sample.width).tolist()
    ]


def _tile(sample: Sample, left: int, top: int, right: int, bottom: int) -> Piece:
    height, width = bottom - top, right - left
    boxes, kept = clip_boxes(sample.boxes_xyxy - (left, top) * 2, height, width)
    tile = replace(
        sample, height=height, width=width, boxes_xyxy=boxes[kept], class_ids=sample.class_ids[kept], crowds=()
    )
    return Piece(tile, (left, top))


class PieceReader:
    """Reads pieces as frames or views. Views are kept until `cache_bytes` are full, and the rest are read each time."""

    def __init__(self, card: Card, bit_depth: int | None = None, cache_bytes: int = 0) -> None:
        self._card, self._bit_depth, self._room = card, bit_depth, cache_bytes
        self._views: dict[Piece, View] = {}
        self._last: tuple[Path, Frame] | None = None

    def frame(self, piece: Piece) -> Frame:
        sample = piece.sample
        if piece.corner_xy is None:
            return read_picture(sample.path, self._bit_depth)
        if self._last is None or self._last[0] != sample.path:
            whole = read_picture(sample.path, self._bit_depth)
            self._last = sample.path, replace(whole, mean=mean_level(whole.pixels, whole.full_scale))
        (left, top), whole = piece.corner_xy, self._last[1]
        return replace(whole, pixels=whole.pixels[top : top + sample.height, left : left + sample.width])

    def view(self, piece: Piece) -> View:
        if piece in self._views:
            return self._views[piece]
        view = self._prepare(piece)
        if view.pixels.nbytes <= self._room:
            self._views[piece] = view
            self._room -= view.pixels.nbytes
        return view

    def _prepare(self, piece: Piece) -> View:
        frame, settings = self.frame(piece), self._card.preprocessing
        box = Letterbox.fit(frame.height, frame.width, self._card.size)
        # Enlarging is left to augmentation, since resampling twice would blur the texture that detection sees.
        pixels = resize(frame, box, settings.resize) if box.shrinks else np.asarray(frame.pixels)
        pixels = cv2.convertScaleAbs(
            apply_gamma(pixels, frame.full_scale, gamma_of(frame, pixels, settings.gamma)), alpha=255
        )
        height, width = pixels.shape[:2]
        if pixels.ndim == 3:
            grey = (pixels[:, :, 1:] == pixels[:, :, :1]).all()
            pixels = np.ascontiguousarray(pixels[:, :, 0] if grey else pixels[:, :, ::-1])
        boxes = piece.sample.boxes_xyxy * ((width / frame.width, height / frame.height) * 2)
        return View(pixels, boxes, piece.sample.class_ids, 1.0 if box.shrinks else piece.scale_on(self._card.size))
