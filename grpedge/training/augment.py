"""Random training pictures: flips, quarter turns, scale, shifts, light and mosaic, with one resampling in uint8."""

from collections.abc import Sequence

import cv2
import numpy as np

from grpedge.geometry import Canvas
from grpedge.preprocess import PAD_LEVEL
from grpedge.training.pieces import View, clip_boxes
from grpedge.training.recipe import Augmentation

_CHANCE_TO_AIM_AT_A_DEFECT = 0.5
_LEVELS = np.arange(256, dtype=np.float32) / 255


def compose(
    views: Sequence[View], canvas: Canvas, zoom: float, settings: Augmentation, random: np.random.Generator
) -> View:
    """One view, or a mosaic of four, on a canvas. `zoom` scales them all, for a canvas smaller than the model's."""
    height, width = canvas.height, canvas.width
    regions = [(0, 0, width, height)]
    if len(views) == 4:
        x, y = (random.uniform(0.25, 0.75, 2) * (width, height)).astype(int).tolist()
        regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    colour = any(view.pixels.ndim == 3 for view in views)
    pixels = np.empty((height, width, 3) if colour else (height, width), np.uint8)
    boxes, class_ids = [], []
    for view, (left, top, right, bottom) in zip(views, regions, strict=True):
        size_wh = np.array((right - left, bottom - top))
        linear = _random_linear(view.zoom * zoom, settings, random)
        placed = _place(
            _relight(view, settings.light, random), linear, size_wh, len(views) > 1, settings.translate, random
        )
        pixels[top:bottom, left:right] = np.atleast_3d(placed.pixels) if colour else placed.pixels
        boxes.append(placed.boxes_xyxy + (left, top) * 2)
        class_ids.append(placed.class_ids)
    return View(pixels, np.concatenate(boxes), np.concatenate(class_ids))


def _random_linear(zoom: float, settings: Augmentation, random: np.random.Generator) -> np.ndarray:
    scale, stretch = 1 + random.uniform(-1, 1, 2) * (settings.scale, settings.stretch)
    signs = np.where(random.random(2) < settings.flip, -1, 1)
    linear = np.diag(signs * zoom * scale * stretch ** np.array((0.5, -0.5)))
    return linear[::-1] if random.random() < settings.turn else linear


def _relight(view: View, strength: float, random: np.random.Generator) -> View:
    """A random gamma, contrast about mid-grey and, in colour, white balance."""
    if not strength:
        return view
    gamma, contrast = np.exp(random.uniform(-strength, strength, 2))
    table = (_LEVELS**gamma - 0.5) * contrast + 0.5
    if view.pixels.ndim == 3:
        table = table[:, None, None] * (1 + random.uniform(-strength, strength, 3) / 4)
    return View(cv2.LUT(view.pixels, (table.clip(0, 1) * 255 + 0.5).astype(np.uint8)), view.boxes_xyxy, view.class_ids)


def _place(
    view: View, linear: np.ndarray, size_wh: np.ndarray, crop: bool, translate: float, random: np.random.Generator
) -> View:
    """Map a view by `linear` and a random shift into a region. A `crop` leaves as little padding as it can."""
    far = linear @ view.pixels.shape[1::-1]
    origin, slack = -np.minimum(far, 0), size_wh - np.abs(far)
    corners = np.sort(view.boxes_xyxy.reshape(-1, 2, 2) @ linear.T + origin, axis=1)
    if not crop:
        shift = slack * random.random(2) + random.uniform(-translate, translate, 2) * size_wh
    elif len(corners) and random.random() < _CHANCE_TO_AIM_AT_A_DEFECT:
        aimed = size_wh * random.uniform(0.2, 0.8, 2) - corners[random.integers(len(corners))].mean(axis=0)
        shift = aimed.clip(np.minimum(slack, 0), np.maximum(slack, 0))
    else:
        shift = slack * random.random(2)
    width, height = size_wh.tolist()
    # Boxes count from pixel edges, and OpenCV from pixel centres.
    matrix = np.column_stack([linear, origin + shift + linear.sum(axis=1) / 2 - 0.5])
    pixels = cv2.warpAffine(view.pixels, matrix, (width, height), borderValue=(PAD_LEVEL,) * 3)
    boxes, kept = clip_boxes((corners + shift).reshape(-1, 4), height, width)
    return View(pixels, boxes[kept], view.class_ids[kept])
