"""The one comparison that says whether two back ends found the same things, up to rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from grpedge.detections import MAX_CANDIDATES, Detections, Thresholds
from grpedge.geometry import Canvas, Letterbox, box_iou

_IOU_SLACK = 0.05


@dataclass(frozen=True)
class Tolerance:
    """`head` bounds a raw head tensor's largest error, as a share of the reference's spread within a channel."""

    box_px: float
    score: float
    head: float


FLOAT32 = Tolerance(box_px=1.0, score=0.01, head=0.01)
HALF = Tolerance(box_px=2.0, score=0.03, head=0.15)


@dataclass(frozen=True)
class Agreement:
    """The worst errors among the `matched` detections, and a sentence for each difference."""

    matched: int
    box_error_px: float
    score_error: float
    differences: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.differences


def before_nms(thresholds: Thresholds) -> Thresholds:
    """Thresholds for a reference run that lets `compare` accept either winner of a near tie in NMS."""
    return replace(thresholds, iou=1.0, max_detections=MAX_CANDIDATES)


def compare(
    found: Detections, reference: Detections, thresholds: Thresholds, tolerance: Tolerance, canvas: Canvas | None = None
) -> Agreement:
    """Compare detections made with `thresholds` with a reference, itself made with them or with `before_nms` of them.

    Each found box must be a reference box. Each reference box must be found, or overlap a found one that could have
    suppressed it. A score within tolerance of `conf` may be on either side. With `canvas`, box errors are counted in
    canvas pixels where those are the larger.
    """
    pixel = 1.0
    if canvas is not None:
        pixel = max(1.0, found.width / Letterbox.fit(found.height, found.width, canvas).width)
    same_class = found.class_ids[:, None] == reference.class_ids[None]
    box_error = np.abs(found.boxes[:, None] - reference.boxes[None]).max(axis=2) / pixel
    lead = found.scores[:, None] - reference.scores[None]
    same = same_class & (box_error <= tolerance.box_px) & (np.abs(lead) <= tolerance.score)

    # NMS saw the boxes before they were clipped, so the overlap of one at the picture's edge is not known exactly.
    least_iou = np.where(_at_edge(found)[:, None] | _at_edge(reference)[None], 0, thresholds.iou - _IOU_SLACK)
    suppressed = same_class & (lead >= -tolerance.score) & (box_iou(found.boxes, reference.boxes) > least_iou)
    inner = ~_at_edge(found)
    rivals = (found.class_ids[:, None] == found.class_ids[None]) & inner[:, None] & inner[None]
    doubled = np.tril(rivals & (box_iou(found.boxes, found.boxes) > thresholds.iou + _IOU_SLACK), -1).any(axis=1)

    floors = [each.scores.min() for each in (found, reference) if each.capped and len(each)]
    sure = max([thresholds.conf, *floors]) + tolerance.score
    matched = same.any(axis=1)
    differences = (
        *_describe(found, ~matched & (found.scores > sure), "is not in the reference"),
        *_describe(found, doubled, "should have been suppressed"),
        *_describe(reference, ~(same | suppressed).any(axis=0) & (reference.scores > sure), "was not found"),
    )
    if not matched.any():
        return Agreement(0, 0.0, 0.0, differences)
    pairs = np.flatnonzero(matched), np.where(same, box_error, np.inf)[matched].argmin(axis=1)
    return Agreement(len(pairs[0]), float(box_error[pairs].max()), float(np.abs(lead[pairs]).max()), differences)


def head_error(found: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> float:
    """The largest error of any raw head ([N, H, W, C]), for `Tolerance.head`. Infinite if a value is not finite."""
    errors = [np.abs(ours.astype(np.float32) - theirs).max() for ours, theirs in zip(found, reference, strict=True)]
    return float(max(errors)) / head_spread(reference) if np.isfinite(errors).all() else float("inf")


def head_spread(reference: Sequence[np.ndarray]) -> float:
    """The variation within channels. Across them, biases alone would give a dead network a wide spread."""
    return max(1e-6, *(float(np.sqrt(head.var(axis=(0, 1, 2)).mean())) for head in reference))


def _at_edge(found: Detections) -> np.ndarray:
    x1, y1, x2, y2 = found.boxes.T
    return (x1 <= 0) | (y1 <= 0) | (x2 >= found.width) | (y2 >= found.height)


def _describe(found: Detections, which: np.ndarray, fault: str) -> list[str]:
    lines = found.select(which).to_json()["detections"]
    return [f"{line['class']} {line['score']} at {line['box']} {fault}" for line in lines]
