"""Pixels to the network's input on the host: resize, mean, gamma, pad. The gamma kernel must agree with this."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import cv2
import numpy as np

from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox

PAD_LEVEL = 114  # of 255; gamma is not applied to it
MEAN_RANGE = (0.01, 0.99)
GAMMA_RANGE = (0.4, 2.5)
_MOST_ROWS_IN_16_BITS = 257

Gamma = float | Literal["auto"]
ResizeFilter = Literal["area", "bilinear"]


@dataclass(frozen=True)
class Preprocessing:
    """`area` averages when it shrinks and is bilinear when it enlarges. A gamma of 1 changes nothing."""

    resize: ResizeFilter = "area"
    gamma: Gamma = "auto"


def gamma_for_mean(mean: float) -> float:
    """The exponent that takes `mean` to mid-grey, within limits."""
    mean = min(max(mean, MEAN_RANGE[0]), MEAN_RANGE[1])
    return min(max(math.log(0.5) / math.log(mean), GAMMA_RANGE[0]), GAMMA_RANGE[1])


def mean_level(pixels: np.ndarray, full_scale: int) -> float:
    """The mean over all channels, on [0, 1]."""
    return sum(cv2.mean(pixels)) / (1 if pixels.ndim == 2 else pixels.shape[2]) / full_scale


def resize(frame: Frame, box: Letterbox, method: ResizeFilter) -> np.ndarray:
    """The frame's pixels at the letterbox's size, in their own type and channel order."""
    if (frame.height, frame.width) == (box.height, box.width):
        return np.asarray(frame.pixels)
    if method != "area" or not box.shrinks:
        return cv2.resize(frame.pixels, (box.width, box.height), interpolation=cv2.INTER_LINEAR)
    # OpenCV is quick at whole ratios, and otherwise takes about a nanosecond a pixel, shared between its threads.
    whole = frame.height % box.height == 0 and frame.width % box.width == 0
    tall = 3 * max(2, cv2.getNumThreads()) <= frame.height // box.height < _MOST_ROWS_IN_16_BITS
    if frame.pixels.dtype == np.uint8 and tall and not whole:
        return _average_bands(frame.pixels, box.height, box.width)
    return cv2.resize(frame.pixels, (box.width, box.height), interpolation=cv2.INTER_AREA)


def _average_bands(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Area averaging that first adds up each band of rows as integers, which leaves little for floating point."""
    edges, remainders = np.divmod(np.arange(height + 1) * len(pixels), height)
    rows = pixels.reshape(len(pixels), -1)
    sums = np.empty((height, rows.shape[1]), np.float32)
    for band, (first, stop) in zip(sums, pairwise(edges.tolist()), strict=True):
        band[:] = np.add.reduce(rows[first:stop], 0, np.uint16)
    # An edge cuts through the first row of the band below it, whose upper share belongs to the band above.
    shares = rows[edges[1:-1]] * (remainders[1:-1, None] / height).astype(np.float32)
    sums[:-1] += shares
    sums[1:] -= shares
    narrowed = cv2.resize(sums.reshape(height, *pixels.shape[1:]), (width, height), interpolation=cv2.INTER_AREA)
    return cv2.convertScaleAbs(narrowed, alpha=height / len(pixels))


def gamma_of(frame: Frame, resized: np.ndarray, gamma: Gamma) -> float:
    if gamma != "auto":
        return gamma
    return gamma_for_mean(mean_level(resized, frame.full_scale) if frame.mean is None else frame.mean)


def gamma_table(full_scale: int, gamma: float) -> np.ndarray:
    """`(level / full_scale) ** gamma` for every level, as float32."""
    return (np.arange(full_scale + 1, dtype=np.float32) / np.float32(full_scale)) ** np.float32(gamma)


def apply_gamma(pixels: np.ndarray, full_scale: int, gamma: float) -> np.ndarray:
    """`(pixels / full_scale) ** gamma` as float32."""
    table = gamma_table(full_scale, gamma)
    return cv2.LUT(pixels, table) if pixels.dtype == np.uint8 else table[pixels]


def to_canvas(frame: Frame, canvas: Canvas, settings: Preprocessing) -> np.ndarray:
    """The network's input as float32 on [0, 1]: H x W for a grey frame, else H x W x 3 in BGR order."""
    box = Letterbox.fit(frame.height, frame.width, canvas)
    resized = resize(frame, box, settings.resize)
    levels = apply_gamma(resized, frame.full_scale, gamma_of(frame, resized, settings.gamma))
    bottom, right = canvas.height - box.height - box.top, canvas.width - box.width - box.left
    if not bottom and not right:
        return levels
    return cv2.copyMakeBorder(
        levels, box.top, bottom, box.left, right, cv2.BORDER_CONSTANT, value=(PAD_LEVEL / 255,) * 3
    )


def to_rgb_planes(canvas_levels: np.ndarray) -> np.ndarray:
    """What `to_canvas` gives, as the 3 x H x W in RGB order that a Graph and the torch modules take."""
    if canvas_levels.ndim == 2:
        return np.broadcast_to(canvas_levels, (3, *canvas_levels.shape))
    return canvas_levels.transpose(2, 0, 1)[::-1]
