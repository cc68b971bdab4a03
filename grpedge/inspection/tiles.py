"""Detection in a large frame: overlapping tiles at the scale of training, and one box for a defect across seams."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grpedge.detections import Detections
from grpedge.detector import Detector
from grpedge.frames import Frame
from grpedge.geometry import box_areas, box_intersections
from grpedge.inspection.recipe import TileSettings
from grpedge.preprocess import mean_level
from grpedge.tiling import Tiling

TILED_NOTE = (
    "Large frames are examined in tiles. If they show no more than a training picture does, only in more pixels, set "
    "tiles.enabled = false in the recipe."
)
WEAKEST_PIECE = 0.25  # of a defect's best score: a piece that scores less does not extend its box
_SHRINK = 1.25  # how far below the smallest scale of its training a model is trusted with a whole frame
_SCALES_UNKNOWN = {"scale": 1.0, "min_scale": 0.4}  # for a model that does not record them
_NEAR_EDGE = 0.04  # of a tile's side: a box that ends this near to a seam may be cut by it
_OUTWARD = np.array([-1, -1, 1, 1])


def tiling_for(detector: Detector, settings: TileSettings, height: int, width: int) -> Tiling | None:
    """The tiles for a frame of this size, or None if it is examined whole."""
    trained = detector.card.training if "scale" in detector.card.training else _SCALES_UNKNOWN
    scale = settings.scale or trained["scale"]
    smallest = settings.scale or trained.get("min_scale", scale) / _SHRINK
    if not settings.enabled or min(detector.size.height / height, detector.size.width / width) >= smallest:
        return None
    return Tiling.at_scale(detector.size, scale, settings.overlap)


def detect_in_tiles(detector: Detector, frame: Frame, windows_xyxy: np.ndarray) -> Detections:
    """Examine the windows in batches, all with the whole frame's gamma."""
    mean = mean_level(frame.pixels, frame.full_scale) if frame.mean is None else frame.mean
    tiles = [Frame(frame.pixels[y1:y2, x1:x2], frame.bit_depth, mean) for x1, y1, x2, y2 in windows_xyxy.tolist()]
    step = max(detector.backend.preferred_batch, 8)
    found = [each for start in range(0, len(tiles), step) for each in detector.batch(tiles[start : start + step])]
    return join(found, windows_xyxy, frame.width, frame.height)


def join(found: Sequence[Detections], windows_xyxy: np.ndarray, width: int, height: int) -> Detections:
    """Each tile's detections as the frame's. A defect has its best piece's score, and its box goes on across seams.

    Defects are grown from the best piece down. So those that score at least t depend only on the pieces that score at
    least t * WEAKEST_PIECE, and a calibration at a low threshold sees the very boxes that a station will.
    """
    found = [_in_frame(each, tile, windows_xyxy) if len(each) else each for tile, each in enumerate(found)]
    boxes, scores, class_ids = (
        np.concatenate([getattr(each, name) for each in found]) for name in ("boxes", "scores", "class_ids")
    )
    tiles = np.repeat(np.arange(len(found)), [len(each) for each in found])
    links, taken, best = _links(found, windows_xyxy), set(), []
    for seed in np.argsort(-scores, kind="stable").tolist():
        if seed in taken:
            continue
        taken.add(seed)
        members = [seed]
        for member in members:
            for other in sorted(set(links.get(member, ())) - taken, key=lambda piece: (-scores[piece], piece)):
                taken.add(other)
                # A second opinion on what one tile saw would only swell the box: a piece must show more of the defect.
                goes_on = ((boxes[other] - windows_xyxy[tiles[member]]) * _OUTWARD > 0).any()
                if goes_on and scores[other] >= scores[seed] * WEAKEST_PIECE:
                    rivals = [each for each in members if tiles[each] == tiles[other]]
                    if not _alike(boxes[[other]], boxes[rivals]).any():
                        members.append(other)
        if len(members) > 1:
            boxes[seed] = *boxes[members, :2].min(axis=0), *boxes[members, 2:].max(axis=0)
        best.append(seed)
    capped = any(each.capped for each in found)
    return Detections(boxes[best], scores[best], class_ids[best], found[0].class_names, width, height, capped)


def _neighbours(tile: int, windows: np.ndarray) -> list[int]:
    """The other tiles that overlap one. They come row by row."""
    x1, y1, x2, y2 = windows[tile]
    rows = np.arange(bisect_right(windows[:, 3], y1), bisect_left(windows[:, 1], y2))
    return rows[(windows[rows, 0] < x2) & (windows[rows, 2] > x1) & (rows != tile)].tolist()


def _in_frame(found: Detections, tile: int, windows: np.ndarray) -> Detections:
    """In the frame's pixels, less the boxes at the tile's edge that a neighbour has in full view, and judges better."""
    own = windows[tile]
    boxes = found.boxes + np.tile(own[:2], 2).astype(np.float32)
    others = windows[_neighbours(tile, windows), None]
    inside = ((boxes - others) * _OUTWARD <= 0).all(axis=2)
    seen_better = inside & _cut(boxes, own, others) & ~_cut(boxes, others, own)
    return replace(found, boxes=boxes).select(seen_better.sum(axis=0) == 0)


def _links(found: Sequence[Detections], windows: np.ndarray) -> dict[int, list[int]]:
    """For each piece, the pieces in neighbouring tiles that show the same defect."""
    firsts = np.cumsum([0, *map(len, found)])
    links: dict[int, list[int]] = {}
    for one in np.flatnonzero(np.diff(firsts)).tolist():
        for other in _neighbours(one, windows):
            if other > one and len(found[other]):
                same = _same_defect(found[one].boxes, windows[one], found[other].boxes, windows[other])
                same &= found[one].class_ids[:, None] == found[other].class_ids
                for a, b in (np.argwhere(same) + firsts[[one, other]]).tolist():
                    links.setdefault(a, []).append(b)
                    links.setdefault(b, []).append(a)
    return links


def _same_defect(
    first: np.ndarray, first_window: np.ndarray, second: np.ndarray, second_window: np.ndarray
) -> np.ndarray:
    """Two tiles can agree only about the strip that they share, so boxes are compared there."""
    near, far = np.maximum(first_window[:2], second_window[:2]), np.minimum(first_window[2:], second_window[2:])
    one, other = (np.clip(boxes, np.tile(near, 2), np.tile(far, 2)) for boxes in (first, second))
    # The boxes of a slanting scratch's two halves meet only at their corners.
    both_cut = _cut(first, first_window, second_window)[:, None] & _cut(second, second_window, first_window)
    return _alike(one, other) | (both_cut & (box_intersections(one, other) > 0))


def _alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair, whether more than half of the smaller box lies in the other."""
    return box_intersections(first, second) > 0.5 * np.minimum(box_areas(first)[:, None], box_areas(second))


def _cut(boxes: np.ndarray, window: np.ndarray, neighbour: np.ndarray) -> np.ndarray:
    """Which boxes reach an edge of their tile beyond which the neighbour goes on. Windows broadcast."""
    slack = _NEAR_EDGE * np.tile(window[..., 2:] - window[..., :2], 2)
    return np.asarray((((window - boxes) * _OUTWARD <= slack) & ((neighbour - window) * _OUTWARD > 0)).any(axis=-1))
