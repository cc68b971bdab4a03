"""Detection in a large frame: overlapping tiles at the scale of training, and one box for a defect across seams."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from grpedge.detections import Detections
from grpedge.detector import Detector
from grpedge.frames import Frame
from grpedge.geometry import box_areas, box_intersections
from grpedge.inspection.recipe import TileSettings
from grpedge.preprocess import mean_level
from grpedge.tiling import Tiling

WEAKEST_PIECE = 0.25  # of a defect's best score: a piece that scores less does not extend its box
_SHRINK = 1.25  # how far below the smallest scale of its training a model is trusted with a whole frame
_SCALES_UNKNOWN = {"scale": 1.0, "min_scale": 0.4}  # for a model that does not record them
_NEAR_EDGE = 0.04  # of a tile's side: a box that ends this near to a seam may be cut by it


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
    """Each tile's detections as the frame's. The pieces of a defect become their union, with their best score.

    Defects are grown from the best piece down. So those that score at least t depend only on the pieces that score at
    least t * WEAKEST_PIECE, and a calibration at a low threshold sees the very boxes that a station will.
    """
    pieces = [
        each.boxes + np.tile(window[:2], 2).astype(np.float32) for each, window in zip(found, windows_xyxy, strict=True)
    ]
    boxes = np.concatenate(pieces)
    scores, class_ids = (
        np.concatenate([each.scores for each in found]),
        np.concatenate([each.class_ids for each in found]),
    )
    links = _links(pieces, [each.class_ids for each in found], windows_xyxy)
    taken, best = set(), []
    for seed in np.argsort(-scores, kind="stable").tolist():
        if seed in taken:
            continue
        taken.add(seed)
        members = [seed]
        for member in members:
            fresh = [other for other in links.get(member, ()) if other not in taken]
            taken.update(fresh)
            members += [other for other in fresh if scores[other] >= scores[seed] * WEAKEST_PIECE]
        if len(members) > 1:
            boxes[seed] = *boxes[members, :2].min(axis=0), *boxes[members, 2:].max(axis=0)
        best.append(seed)
    capped = any(each.capped for each in found)
    return Detections(boxes[best], scores[best], class_ids[best], found[0].class_names, width, height, capped)


def _links(pieces: list[np.ndarray], class_ids: list[np.ndarray], windows: np.ndarray) -> dict[int, list[int]]:
    """For each piece, the pieces in neighbouring tiles that show the same defect."""
    firsts = np.cumsum([0, *map(len, pieces)])
    occupied = np.flatnonzero(np.diff(firsts))
    tops = windows[occupied, 1]
    links: dict[int, list[int]] = {}
    for place, one in enumerate(occupied):
        later = occupied[place + 1 : np.searchsorted(tops, windows[one, 3])]
        for other in later[(windows[later, 0] < windows[one, 2]) & (windows[later, 2] > windows[one, 0])]:
            same = _same_defect(pieces[one], windows[one], pieces[other], windows[other])
            for a, b in (
                np.argwhere(same & (class_ids[one][:, None] == class_ids[other])) + firsts[[one, other]]
            ).tolist():
                links.setdefault(a, []).append(b)
                links.setdefault(b, []).append(a)
    return links


def _same_defect(
    first: np.ndarray, first_window: np.ndarray, second: np.ndarray, second_window: np.ndarray
) -> np.ndarray:
    """Two tiles can agree only about the strip that they share, so boxes are compared there."""
    near, far = np.maximum(first_window[:2], second_window[:2]), np.minimum(first_window[2:], second_window[2:])
    one, other = (np.clip(boxes, np.tile(near, 2), np.tile(far, 2)) for boxes in (first, second))
    shared = box_intersections(one, other)
    alike = shared >= 0.5 * np.minimum(box_areas(one)[:, None], box_areas(other))
    # The boxes of a slanting scratch's two halves meet only at their corners.
    both_cut = _cut(first, first_window, second_window)[:, None] & _cut(second, second_window, first_window)
    return (shared > 0) & (alike | both_cut)


def _cut(boxes: np.ndarray, window: np.ndarray, neighbour: np.ndarray) -> np.ndarray:
    """Which boxes reach an edge of their tile beyond which the neighbour goes on."""
    outward = np.array([-1, -1, 1, 1])
    slack = _NEAR_EDGE * np.tile(window[2:] - window[:2], 2)
    return (((window - boxes) * outward <= slack) & ((neighbour - window) * outward > 0)).any(axis=1)
