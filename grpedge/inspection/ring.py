"""Finds a round part, by fitting a circle to its edge along rays.

The rays start from the middle of the frame, where a fixture puts most parts, and else from the centres that a Hough
transform on a thumbnail proposes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from grpedge.frames import Frame
from grpedge.inspection.checks import to_grey
from grpedge.inspection.recipe import Point, Region

EDGE_RANGE = (0.8, 1.3)  # the radii that are tried, over the one that the recipe gives
_RADIUS = 56  # the recipe's radius in steps along a ray, the unit of all lengths here. A thumbnail's pixel is two
_NEAR, _FAR = 5, 20  # how far from a proposed circle its edge is looked for
_TOLERANCE = 1.2  # how far from the fitted circle an edge point may lie
_MIN_STEP = 4  # levels across the edge
_MIN_SUPPORT = 0.7  # of the rays
_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False, dtype=np.float32)
_ACROSS = np.arange(1, 9, dtype=np.float32) / 9  # where the ring's level is sampled, from its inner to its outer radius
_BASIS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES), np.ones_like(_ANGLES)], axis=1)
_DIRECTIONS = np.exp(1j * _ANGLES).astype(np.complex64)[:, None]
_ANY_RADIUS = _RADIUS * sum(EDGE_RANGE) / 2
Circle = tuple[float, float, float]  # x, y and radius


@dataclass(frozen=True)
class Located:
    """`radius` is that of the edge that was found, and `level` the mean of the ring, out of 255."""

    centre: Point
    radius: float
    level: float


@dataclass(frozen=True)
class _Scaled:
    """A frame, measured in steps of `zoom` pixels."""

    frame: Frame
    zoom: float

    def rays(self, x: float, y: float, radii: np.ndarray) -> np.ndarray:
        """The grey levels at these ascending radii, in a row for each angle."""
        # remap takes no picture of more than 32,766 pixels on a side.
        frame, x, y, reach = self.frame, x * self.zoom, y * self.zoom, float(radii[-1]) * self.zoom + 2
        left, top = min(max(0, int(x - reach)), frame.width - 1), min(max(0, int(y - reach)), frame.height - 1)
        window = frame.pixels[top : top + int(2 * reach) + 2, left : left + int(2 * reach) + 2]
        points = _DIRECTIONS * (radii * self.zoom) + complex(x - left - 0.5, y - top - 0.5)
        places = points.astype(np.complex64, copy=False).view(np.float32).reshape(len(_ANGLES), -1, 2)
        levels = cv2.remap(window, places, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
        return to_grey(levels, frame.bit_depth)


def locate(frame: Frame, region: Region, given: Point | None) -> Located | None:
    """Where the part is, or None if there is none. A centre that is `given` stands, if there is a circle round it."""
    assert region.ring
    zoom = (region.edge or region.ring[1]) / _RADIUS
    scaled = _Scaled(frame, zoom)
    fits = _search(scaled) if given is None else _fits_around(scaled, given[0] / zoom, given[1] / zoom)
    for (x, y, radius), confirmed in fits:
        if confirmed and EDGE_RANGE[0] - 0.05 <= radius / _RADIUS <= EDGE_RANGE[1] + 0.05:
            inner, outer = region.ring
            band = scaled.rays(x, y, _ACROSS * ((outer - inner) / zoom) + inner / zoom)
            centre = (x * zoom, y * zoom) if given is None else (float(given[0]), float(given[1]))
            return Located(centre, radius * zoom, cv2.mean(band)[0])
    return None


def _search(scaled: _Scaled) -> Iterator[tuple[Circle, bool]]:
    """A proposed centre is only roughly right, so the strongest edge far around its circle is tried first."""
    width, height = scaled.frame.width / scaled.zoom, scaled.frame.height / scaled.zoom
    (x, y, _), confirmed = first = _fit(scaled, (width / 2, height / 2, _ANY_RADIUS), _FAR)
    if confirmed:
        # From far beside its centre, the rays miss some of the edge, and the fit leans.
        yield first if math.hypot(x - width / 2, y - height / 2) <= _NEAR else _fit(scaled, (x, y, _ANY_RADIUS), _FAR)
    centres = _propose(scaled.frame, width, height)
    for x, y in centres:
        circle, confirmed = _fit(scaled, (x, y, _ANY_RADIUS), _FAR)
        yield (circle, True) if confirmed else _fit(scaled, circle, _NEAR)
    for x, y in centres:
        yield from _fits_around(scaled, x, y)


def _propose(frame: Frame, width: float, height: float) -> list[Point]:
    size = max(4, round(width / 2)) * 2, max(4, round(height / 2)) * 2
    # Edges vote along their gradient, whose direction is true only where they are smooth.
    thumbnail = cv2.GaussianBlur(cv2.pyrDown(to_grey(cv2.resize(frame.pixels, size), frame.bit_depth)), (3, 3), 0)
    low, high = (round(_RADIUS / 2 * factor) for factor in EDGE_RANGE)
    darkest, brightest = cv2.minMaxLoc(thumbnail)[:2]
    strong = max(12.0, 0.4 * (brightest - darkest))
    circles = cv2.HoughCircles(thumbnail, cv2.HOUGH_GRADIENT, 1, 2, None, strong, 10, low, high)
    found = [] if circles is None else circles[0, :4].tolist()
    return [((2 * x - 0.5) * width / size[0], (2 * y - 0.5) * height / size[1]) for x, y, _ in found]


def _fits_around(scaled: _Scaled, x: float, y: float) -> Iterator[tuple[Circle, bool]]:
    """At the radii where the mean level round a centre changes most."""
    radii = np.arange(*(round(_RADIUS * factor) for factor in EDGE_RANGE), dtype=np.float32)
    steps = np.abs(np.diff(scaled.rays(x, y, radii).mean(axis=0)))
    return (_fit(scaled, (x, y, float(radii[index])), _NEAR) for index in np.argsort(-steps)[:3])


def _fit(scaled: _Scaled, circle: Circle, reach: int) -> tuple[Circle, bool]:
    """A better circle, and whether the edge follows it. Off by (dx, dy), a ray meets it dx cos + dy sin further out."""
    x, y, radius = circle
    rays = scaled.rays(x, y, np.arange(-reach - 1, reach + 2, dtype=np.float32) + radius)
    steps = cv2.subtract(rays[:, 2:], rays[:, :-2], None, None, cv2.CV_16S)
    # One sign all the way round keeps to one side of a thin rim. Glints may turn it, so either sign is tried last.
    rises, falls = steps.max(axis=1), -steps.min(axis=1)
    one_sign = (steps, rises) if rises.sum() > falls.sum() else (-steps, falls)
    (dx, dy, more), confirmed = _regress(*one_sign, reach)
    if not confirmed:
        (dx, dy, more), confirmed = _regress(np.abs(steps), np.maximum(rises, falls), reach)
    return (x + dx, y + dy, radius + more), confirmed


def _regress(strength: np.ndarray, strongest: np.ndarray, reach: int) -> tuple[list[float], bool]:
    """The shift of a circle that takes it through each ray's strongest edge, and whether most lie on it."""
    edge = (strength.argmax(axis=1) - reach).astype(np.float32)
    weights = usable = (strongest >= _MIN_STEP).astype(np.float32)
    for _ in range(3):
        weighted = _BASIS.T * weights
        shift = cv2.solve(weighted @ _BASIS, (weighted @ edge)[:, None], None, cv2.DECOMP_SVD)[1][:, 0]
        squares = np.square(edge - _BASIS @ shift)
        support = usable @ (squares <= _TOLERANCE**2)
        if support == len(edge):
            break
        weights = usable / (0.25 + squares)
    return shift.tolist(), bool(support >= _MIN_SUPPORT * len(edge))
