"""Whether a frame is fit to be examined: whole, lit, not washed out, in focus and new.

Everything is measured on a grey sample at about the network's resolution and on reductions of it, in a few dozen
OpenCV calls, since this runs for every frame beside a network that may take a millisecond.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np

from grpedge.frames import Frame
from grpedge.inspection.recipe import FrameLimits
from grpedge.inspection.results import Code, Reason
from grpedge.tiling import Tiling

LIT_LEVEL = 24  # above video's black of 16, with noise
SATURATED_LEVEL = 250
_BRIGHT_LEVEL = 160  # an overexposed part is above this, and its dark background still below
_LEAST_BRIGHT = 0.2  # of the frame: a glint on a dark part is no overexposure
_SAMPLE_PIXELS = 400 * 400
_NOISE_VARIANCE = 9.0  # what a sensor adds at most; grain beyond it is the part's own texture
_ROUNDING_VARIANCE = 0.07  # what rounding a reduction to whole levels adds
_STRETCH_ROWS = 2000  # of a tiled frame: a band of lost rows is weighed against no more than these
_CODEC_LEVELS = 4  # how far a video codec moves an 8 x 8 block of a still picture


@dataclass(frozen=True, eq=False)
class Look:
    """What a frame looks like, in levels out of 255.

    `lit` is the share of the frame that is not black, and `saturated` the share of what is bright that is white.
    `blank` is the share of rows that are filled with one value and cut the picture off. `detail` is the contrast at two
    sample pixels, less sensor noise, and `sharpness` is that over the contrast at eight: each in the worse of the two
    directions, so that motion blur shows. `ring_level` is the mean of the ring region, where there is one.
    """

    width: int
    height: int
    brightness: float
    lit: float
    saturated: float
    blank: float
    detail: float
    sharpness: float
    signature: tuple[bytes, object]  # equal for equal frames
    blocks: np.ndarray
    ring_level: float | None = None


def measure(frame: Frame, tiling: Tiling | None = None) -> Look:
    """The focus of a frame that is examined in tiles is judged at their scale, where it has most contrast."""
    pixels = frame.pixels
    height, width = pixels.shape[:2]
    sample = _sample(pixels, frame.bit_depth)
    half, blocks, turned, detail, sharpness = _reduce(sample)
    blank = sum(_blank_bands(half, turned)) / len(half)
    if tiling is not None:
        # The sample of a long strip skips hundreds of rows, and a small share of it hides whole defects.
        columns = to_grey(np.ascontiguousarray(pixels[:, :: max(1, width // 64)]), frame.bit_depth)
        blank = max(blank, min(1, max(_blank_bands(columns, columns.T), default=0) / min(height, _STRETCH_ROWS)))
        places = [_reduce(_sample(tile, frame.bit_depth))[3:] for tile in _busiest_tiles(pixels, blocks, tiling)]
        detail, sharpness = max(places, key=lambda place: place[0] * place[1])
    lit, white = _share_from(half, LIT_LEVEL), _share_from(half, SATURATED_LEVEL)
    saturated = white / max(_share_from(half, _BRIGHT_LEVEL), _LEAST_BRIGHT) if white else 0.0
    # A sparse or shallow sample could miss the only difference between two frames.
    total = cv2.sumElems(pixels) if height * width > 4 * _SAMPLE_PIXELS or frame.bit_depth > 8 else None
    exposure = cv2.mean(blocks)[0], lit, saturated
    return Look(width, height, *exposure, blank, detail, sharpness, (sample.tobytes(), total), blocks)


def to_grey(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """As 8 bits."""
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    return pixels if pixels.dtype == np.uint8 else cv2.convertScaleAbs(pixels, alpha=255 / ((1 << bit_depth) - 1))


def _sample(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """Every so many pixels as grey, to leave at most about 400 x 400, in whole 8 x 8 blocks."""
    height, width = pixels.shape[:2]
    step = max(1, min(math.ceil(math.sqrt(height * width / _SAMPLE_PIXELS)), min(height, width) // 32))
    shape = max(32, height // step & ~7), max(32, width // step & ~7)
    grey = to_grey(pixels[: shape[0] * step : step, : shape[1] * step], bit_depth)
    return grey if grey.shape == shape else cv2.resize(grey, shape[::-1], interpolation=cv2.INTER_NEAREST)


def _share_from(image: np.ndarray, level: int) -> float:
    return cv2.countNonZero(cv2.threshold(image, level - 1, 1, cv2.THRESH_BINARY)[1]) / image.size


def _halve(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, None, 0.5, 0.5, cv2.INTER_AREA)


def _contrast(image: np.ndarray) -> float:
    """The mean square of the second difference down the columns, scaled to give white noise its variance."""
    slopes = cv2.subtract(image[1:], image[:-1], None, None, cv2.CV_16S)
    return cv2.norm(slopes[1:], slopes[:-1], cv2.NORM_L2SQR) / (6 * (slopes.size - slopes.shape[1]))


def _reduce(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float, float]:
    """The sample halved, its 8 x 8 blocks, the half transposed, and its detail and sharpness."""
    half = _halve(sample)
    turned, blocks = cv2.transpose(half), _halve(_halve(half))
    down, across = _contrast(half), _contrast(turned)
    # Noise is alike in both directions, and averaging four pixels leaves a quarter of it.
    noise = _NOISE_VARIANCE
    if min(down, across) < 4 * _NOISE_VARIANCE:
        weaker = sample[:, ::4] if down < across else cv2.transpose(sample[::4])
        noise = min(noise, _contrast(weaker))
    floor = noise / 4 + _ROUNDING_VARIANCE
    down, across = max(down - floor, 0), max(across - floor, 0)
    ratio = min(down / (_contrast(blocks) + 0.01), across / (_contrast(cv2.transpose(blocks)) + 0.01))
    return half, blocks, turned, math.sqrt(min(down, across)), math.sqrt(ratio)


def _busiest_tiles(pixels: np.ndarray, blocks: np.ndarray, tiling: Tiling, count: int = 3) -> list[np.ndarray]:
    height, width = pixels.shape[:2]
    cells = max(1, width // tiling.width), max(1, height // tiling.height)
    contrast = cv2.resize(np.abs(cv2.Laplacian(blocks, cv2.CV_32F)), cells, interpolation=cv2.INTER_AREA)
    rows, columns = np.unravel_index(np.argsort(-contrast, axis=None)[:count], contrast.shape)
    tall, wide = height // cells[1], width // cells[0]
    return [pixels[y * tall : (y + 1) * tall, x * wide : (x + 1) * wide] for y, x in zip(rows, columns, strict=True)]


def _blank_bands(half: np.ndarray, turned: np.ndarray) -> list[int]:
    """Their heights. Decoders and frame grabbers fill rows that never came with one value, right across a picture."""
    # Few rows of a sound frame are equal even in these columns, which spares most frames the rest.
    probes = turned[:: max(1, len(turned) // 8)]
    flat = (probes == probes[0]).all(axis=0)
    if not flat.any():
        return []
    flat &= (turned == turned[0]).all(axis=0)
    if flat[0] and flat[-1] and half[0, 0] == half[-1, 0]:
        flat &= half[:, 0] != half[0, 0]  # a plain background, or the bars around a video
    bands = []
    for start, end in np.flatnonzero(np.diff(flat, prepend=False, append=False)).reshape(-1, 2).tolist():
        inside, beside = (start, start - 1) if start else (end - 1, end)
        # Black and white may be the scene's own, fading in. No other level is ever so even.
        step = 1 if LIT_LEVEL <= half[inside, 0] < SATURATED_LEVEL else 6
        if beside < len(half) and np.mean(cv2.absdiff(half[beside], half[inside]) > step) >= 0.25:
            bands.append(end - start)
    return bands


def fault_in(look: Look, limits: FrameLimits) -> Reason | None:
    """The first limit that the frame is outside."""
    if look.width < limits.min_width or look.height < limits.min_height:
        size = f"{look.width} x {look.height} pixels, expected at least {limits.min_width} x {limits.min_height}"
        return Reason(Code.INCOMPLETE, f"incomplete frame: {size}")
    if look.lit < limits.min_lit:
        return Reason(Code.BLACK, f"black frame: {look.lit:.1%} of it is lit, minimum {limits.min_lit:.1%}")
    if look.saturated > limits.max_saturated:
        text = f"{look.saturated:.0%} of what is bright is white, limit {limits.max_saturated:.0%}"
        return Reason(Code.SATURATED, f"saturated frame: {text}")
    if look.blank > limits.max_blank:
        return Reason(
            Code.INCOMPLETE, f"incomplete frame: blank rows are {look.blank:.1%}, limit {limits.max_blank:.1%}"
        )
    if look.brightness < limits.min_brightness:
        return Reason(Code.BLACK, f"dark frame: brightness {look.brightness:.0f}, minimum {limits.min_brightness:.0f}")
    if look.brightness > limits.max_brightness:
        text = f"brightness {look.brightness:.0f}, limit {limits.max_brightness:.0f}"
        return Reason(Code.SATURATED, f"overexposed frame: {text}")
    if look.sharpness < limits.min_sharpness:
        return Reason(Code.BLURRED, f"blurred frame: sharpness {look.sharpness:.2f}, minimum {limits.min_sharpness:g}")
    if look.detail < limits.min_detail:
        return Reason(Code.BLURRED, f"blurred frame: detail {look.detail:.2f}, minimum {limits.min_detail:g}")
    return None


def repeats(look: Look, earlier: Look | None, lossy: bool) -> bool:
    """Whether a frame is an earlier one again. Sensor noise makes two exposures differ, even of a still scene."""
    if earlier is None or (look.width, look.height) != (earlier.width, earlier.height):
        return False
    if lossy:
        return cv2.norm(look.blocks, earlier.blocks, cv2.NORM_INF) <= _CODEC_LEVELS
    return look.signature == earlier.signature
