"""COCO's average precision from matches, with a weight for each picture so that a resample needs no new matching."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from grpedge.data.dataset import Sample
from grpedge.detections import Detections
from grpedge.metrics.matching import IOU_THRESHOLDS, Matches, match

RECALL_POINTS = np.linspace(0, 1, 101)
_VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True, eq=False)
class MeanAP:
    """From 0 to 1. A class with no labelled box has NaN and is left out of the means, which are 0 if all are so."""

    map50: float
    map50_95: float
    ap50: np.ndarray
    ap50_95: np.ndarray


def mean_ap(detections: Iterable[Detections], samples: Sequence[Sample], class_names: Sequence[str]) -> MeanAP:
    """mAP as pycocotools gives it. `class_names` are the data set's, and detections correspond to them by name."""
    matches = match(zip(detections, samples, strict=True), class_names)
    table = average_precisions(matches, np.ones((1, len(samples)), np.int32))[0]
    present = table[~np.isnan(table[:, 0])]
    means = (present[:, 0].mean(), present.mean()) if len(present) else (0, 0)
    return MeanAP(float(means[0]), float(means[1]), table[:, 0], table.mean(axis=1))


def ranked(matches: Matches, class_id: int) -> np.ndarray:
    """The rows of one class, best first."""
    rows = np.flatnonzero(matches.class_ids == class_id)
    return rows[np.argsort(-matches.scores[rows], kind="stable")]


def average_precisions(matches: Matches, weights: np.ndarray) -> np.ndarray:
    """AP as [resample, class, IoU threshold], where `weights[resample, picture]` is how often a picture counts."""
    table = np.full((len(weights), len(matches.class_names), len(IOU_THRESHOLDS)), np.nan)
    for class_id in np.unique(matches.truth_class_ids):
        rows = ranked(matches, class_id)
        # Precision is only ever read at a right detection, so what follows the last one does not matter.
        rows = rows[: np.flatnonzero(matches.right[rows]).max(initial=-1) + 1]
        pictures, right, ignored = matches.pictures[rows], matches.right[rows], matches.ignored[rows]
        hits = [np.flatnonzero(right >> level & 1) for level in range(len(IOU_THRESHOLDS))]
        labelled = matches.truth_pictures[matches.truth_class_ids == class_id]
        step = max(1, _VALUES_AT_ONCE // max(len(rows), len(labelled)))
        for start in range(0, len(weights), step):
            some = weights[start : start + step]
            truths = some.take(labelled, axis=1).sum(axis=1, keepdims=True)
            counts = some.take(pictures, axis=1)
            seen = counts.cumsum(axis=1, dtype=np.int32)
            for level, at in enumerate(hits):
                if ignored.any():
                    seen = (counts * (ignored >> level & 1 == 0)).cumsum(axis=1, dtype=np.int32)
                found = counts.take(at, axis=1).cumsum(axis=1, dtype=np.int32)
                table[start : start + step, class_id, level] = _area(found, seen.take(at, axis=1), truths)
    return table


def _area(found: np.ndarray, seen: np.ndarray, truths: np.ndarray) -> np.ndarray:
    """The mean, over the recall points, of the best precision at that recall or beyond."""
    precision = found / np.maximum(seen, 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    points = np.searchsorted(RECALL_POINTS, found / np.maximum(truths, 1), side="right")
    area = (envelope * np.diff(points, axis=1, prepend=0)).sum(axis=1) / len(RECALL_POINTS)
    return np.where(truths[:, 0] > 0, area, np.nan)
