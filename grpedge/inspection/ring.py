"""Finds a round part: a Hough transform on a thumbnail proposes circles, and a fit to the edge confirms one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from grpedge.frames import Frame
from grpedge.inspection.checks import to_grey
from grpedge.inspection.recipe import Point, Region

EDGE_RANGE = (0.8, 1.3)  # the radii that are tried, over the one that the recipe gives
_RADIUS = 56  # pixels of the reduced picture that the edge is fitted in; the thumbnail has half as many
_NEAR, _FAR = 5, 20  # how far from a proposed circle its edge is looked for
_TOLERANCE = 1.2  # how far from the fitted circle an edge point may lie
_MIN_STEP = 4  # levels across the edge
_MIN_SUPPORT = 0.7  # of the rays
_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False, dtype=np.float32)
_ACROSS = np.arange(1, 9) / 9  # where the ring's level is sampled, from its inner to its outer radius
_BASIS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES), np.ones_like(_ANGLES)], axis=1)
Proposal = tuple[float, float, float, int]  # x, y, radius, and how far from it to look


@dataclass(frozen=True)
class Located:
    """`radius` is that of the edge that was found, and `level` the mean of the ring, out of 255."""

    centre: Point
    radius: float
    level: float


def locate(frame: Frame, region: Region, given: Point | None) -> Located | None:
    """Where the part is, or None if there is none. A centre that is `given` stands, if there is a circle round it."""
    assert region.ring
    zoom = (region.edge or region.ring[1]) / _RADIUS
    size = max(4, round(frame.width / zoom / 2)) * 2, max(4, round(frame.height / zoom / 2)) * 2
    reduced = to_grey(cv2.resize(frame.pixels, size), frame.bit_depth)
    scale = np.array([frame.width / size[0], frame.height / size[1]])
    for x, y, radius, reach in (
        _proposals(reduced) if given is None else _around(reduced, np.array(given) / scale - 0.5)
    ):
        circle, confirmed = _fit(reduced, x, y, radius, reach)
        if not confirmed and reach > _NEAR:
            circle, confirmed = _fit(reduced, circle[0], circle[1], circle[2], _NEAR)
        if confirmed and EDGE_RANGE[0] - 0.05 <= circle[2] / _RADIUS <= EDGE_RANGE[1] + 0.05:
            inner, outer = region.ring
            band = _polar(reduced, circle[:2], (inner + (outer - inner) * _ACROSS) / zoom)
            x, y = map(float, (circle[:2] + 0.5) * scale if given is None else given)
            return Located((x, y), float(circle[2] * zoom), cv2.mean(band)[0])
    return None


def _proposals(reduced: np.ndarray) -> Iterator[Proposal]:
    """The transform is only roughly right, so the strongest edge far around its circle is tried first."""
    # Edges vote along their gradient, whose direction is true only where they are smooth.
    thumbnail = cv2.GaussianBlur(cv2.pyrDown(reduced), (3, 3), 0)
    low, high = (round(_RADIUS / 2 * factor) for factor in EDGE_RANGE)
    darkest, brightest = cv2.minMaxLoc(thumbnail)[:2]
    strong = max(12.0, 0.4 * (brightest - darkest))
    circles = cv2.HoughCircles(thumbnail, cv2.HOUGH_GRADIENT, 1, 2, None, strong, 10, low, high)
    rough = np.empty((0, 2)) if circles is None else circles[0, :4, :2] * 2 - 1
    yield from ((x, y, _RADIUS * sum(EDGE_RANGE) / 2, _FAR) for x, y in rough)
    for centre in rough:
        yield from _around(reduced, centre)


def _around(reduced: np.ndarray, centre: np.ndarray) -> list[Proposal]:
    """The radii at which the mean level round a centre changes most."""
    radii = np.arange(*(round(_RADIUS * factor) for factor in EDGE_RANGE))
    steps = np.abs(np.diff(_polar(reduced, centre, radii).mean(axis=0)))
    return [(centre[0], centre[1], radii[index], _NEAR) for index in np.argsort(-steps)[:3]]


def _polar(image: np.ndarray, centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    points = (_BASIS[:, None, :2] * radii[None, :, None] + centre).astype(np.float32)
    return cv2.remap(image, points, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE).astype(np.float32)  # type: ignore[call-overload]


def _fit(image: np.ndarray, x: float, y: float, radius: float, reach: int) -> tuple[np.ndarray, bool]:
    """A better circle, and whether the edge follows it. Off by (dx, dy), a ray meets it dx cos + dy sin further out."""
    offsets = np.arange(-reach - 1, reach + 2, dtype=np.float32)
    rays = _polar(image, np.array([x, y]), radius + offsets)
    steps, offsets = rays[:, 2:] - rays[:, :-2], offsets[1:-1]
    # One sign all the way round keeps to one side of a thin rim. Glints may turn it, so either sign is tried last.
    sign = 1 if steps.max(axis=1).sum() > -steps.min(axis=1).sum() else -1
    for strength in (steps * sign, np.abs(steps)):
        edge = offsets[strength.argmax(axis=1)]
        weights = (strength.max(axis=1) >= _MIN_STEP).astype(np.float32)
        for _ in range(3):
            weighted = _BASIS.T * weights
            circle = cv2.solve(weighted @ _BASIS, (weighted @ edge)[:, None], None, cv2.DECOMP_SVD)[1][:, 0]
            misses = np.abs(edge - _BASIS @ circle)
            weights = (weights > 0) / (0.25 + misses**2)
        if np.count_nonzero((misses <= _TOLERANCE) & (weights > 0)) >= _MIN_SUPPORT * len(edge):
            return circle + np.array([x, y, radius]), True
    return circle + np.array([x, y, radius]), False
