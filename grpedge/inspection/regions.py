"""Which boxes and tiles lie in the area that a recipe inspects."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from grpedge.inspection.recipe import Point, Recipe, Region

MIN_SHARE = 0.05  # of a box, for it to count: a box drawn round an ignored stamp may stick out a little
_BOX_SAMPLES = 16
_TILE_SAMPLES = 128
_EDGE_SLACK = 0.02  # of the frame's side, by which a region may overhang it
_POINTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Area:
    """The regions of one view. With nothing to `inspect`, that is the whole frame."""

    inspect: tuple[Region, ...]
    ignore: tuple[Region, ...]

    @classmethod
    def of(cls, recipe: Recipe, view: int) -> Area:
        view = min(view, recipe.part.views)
        return cls(*(tuple(r for r in group if r.view in (None, view)) for group in (recipe.inspect, recipe.ignore)))

    @property
    def leading_ring(self) -> Region | None:
        """The ring by which the part is found: the largest that is inspected, or else the largest that follows."""
        rings = [region for region in self.inspect if region.ring]
        rings = rings or [region for region in self.ignore if region.ring and not region.centre]
        return max(rings, key=lambda region: region.ring[1] if region.ring else 0, default=None)

    def overhangs(self, height: int, width: int, centre: Point | None, part_radius: float) -> bool:
        """Whether some of the area is outside the frame. What a ring has beyond the part's edge may be."""
        for region in self.inspect:
            left, top, right, bottom = _bounds(region, centre, part_radius)
            if max(-left, right - width) > _EDGE_SLACK * width or max(-top, bottom - height) > _EDGE_SLACK * height:
                return True
            if left >= width or top >= height or right <= 0 or bottom <= 0:
                return True
        return False

    def counts(self, boxes_xyxy: np.ndarray, centre: Point | None) -> np.ndarray:
        """Which boxes reach into the area."""
        plain = [self._plainly_holds(box, centre) for box in boxes_xyxy.tolist()]
        if all(plain):
            return np.array(plain, bool)
        return (self._share(boxes_xyxy, centre, _BOX_SAMPLES) >= MIN_SHARE) | plain

    def _plainly_holds(self, box: list[float], centre: Point | None) -> bool:
        """A quick answer for boxes that are clear of all that is ignored, and meet a rectangle or lie in a ring."""
        x1, y1, x2, y2 = box
        for region in self.ignore:
            left, top, right, bottom = _bounds(region, centre)
            if x1 <= right and left <= x2 and y1 <= bottom and top <= y2:
                return False
        for region in self.inspect:
            if region.rectangle:
                left, top, right, bottom = region.rectangle
                if x1 < right and left < x2 and y1 < bottom and top < y2:
                    return True
            elif region.ring:
                x, y, inner, outer = _ring(region, centre)
                nearest = math.hypot(max(x1 - x, x - x2, 0), max(y1 - y, y - y2, 0))
                if inner <= nearest and math.hypot(max(x - x1, x2 - x), max(y - y1, y2 - y)) <= outer:
                    return True
        return not self.inspect

    def needs(self, windows_xyxy: np.ndarray, centre: Point | None) -> np.ndarray:
        """Which tiles hold any of the area."""
        return self._share(windows_xyxy, centre, _TILE_SAMPLES) > 0

    def _share(self, boxes: np.ndarray, centre: Point | None, samples: int) -> np.ndarray:
        """The largest inspected share of what each box has within a region's bounds, from a grid of points."""
        if not self.inspect and not self.ignore:
            return np.ones(len(boxes))
        corners = max(len(region.polygon or "-") for region in (*self.inspect, *self.ignore))
        at_once = max(1, _POINTS_AT_ONCE // (samples * samples * corners))
        if len(boxes) > at_once:
            groups = (boxes[start : start + at_once] for start in range(0, len(boxes), at_once))
            return np.concatenate([self._share(group, centre, samples) for group in groups])
        best = np.zeros(len(boxes))
        steps = (np.arange(samples) + 0.5) / samples
        for region in self.inspect or (None,):
            near, far = boxes[:, :2], boxes[:, 2:]
            if region:
                bounds = _bounds(region, centre)
                near, far = np.maximum(near, bounds[:2]), np.minimum(far, bounds[2:])
            points = near[:, :, None] + (far - near)[:, :, None] * steps
            x, y = points[:, 0, None, :], points[:, 1, :, None]
            inside = (far >= near).min(axis=1)[:, None, None]
            if region:
                inside = inside & _contains(region, centre, x, y)
            for ignored in self.ignore:
                inside = inside & ~_contains(ignored, centre, x, y)
            best = np.maximum(best, inside.sum(axis=(1, 2)))
        return best / samples**2


def _bounds(region: Region, centre: Point | None, largest_radius: float = np.inf) -> tuple[float, float, float, float]:
    if region.rectangle:
        return region.rectangle
    if region.polygon:
        xs, ys = zip(*region.polygon, strict=True)
        return min(xs), min(ys), max(xs), max(ys)
    x, y, _, outer = _ring(region, centre)
    outer = min(outer, largest_radius)
    return x - outer, y - outer, x + outer, y + outer


def _ring(region: Region, centre: Point | None) -> tuple[float, float, float, float]:
    centre = region.centre or centre
    assert region.ring and centre
    return (*centre, *region.ring)


def _contains(region: Region, centre: Point | None, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For x of [boxes, 1, n] and y of [boxes, n, 1], whether each point of the grids is in the region."""
    if region.rectangle:
        left, top, right, bottom = region.rectangle
        return ((left <= x) & (x <= right)) & ((top <= y) & (y <= bottom))
    if region.polygon:
        x1, y1 = np.array(region.polygon, float).T
        x2, y2 = np.roll(x1, 1), np.roll(y1, 1)
        # A point is inside if an odd number of edges cross its row to the right of it.
        slope = (x2 - x1) / np.where(y1 == y2, 1, y2 - y1)
        crossings = np.where((y1 > y) != (y2 > y), x1 + (y - y1) * slope, -np.inf)
        return np.logical_xor.reduce(crossings[:, :, :, None] > x[:, :, None, :], axis=2)
    centre_x, centre_y, inner, outer = _ring(region, centre)
    squared = (x - centre_x) ** 2 + (y - centre_y) ** 2
    return (inner**2 <= squared) & (squared <= outer**2)
