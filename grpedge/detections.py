"""What a detector finds, and the host's way from decoded candidates to it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from grpedge.errors import UsageError
from grpedge.geometry import Letterbox

MAX_CANDIDATES = 4096


@dataclass(frozen=True)
class Thresholds:
    """Keep scores above `conf`; within a class, drop a box that overlaps a better one by more than `iou`."""

    conf: float = 0.25
    iou: float = 0.45
    max_detections: int = 300

    def __post_init__(self) -> None:
        for name, value in (("conf", self.conf), ("iou", self.iou)):
            if not 0 <= value <= 1:
                raise UsageError(f"{name} {value}: it must be from 0 to 1")
        if not 1 <= self.max_detections <= MAX_CANDIDATES:
            raise UsageError(f"max_detections {self.max_detections}: it must be from 1 to {MAX_CANDIDATES}")


@dataclass(frozen=True, eq=False)
class Candidates:
    """One picture's boxes above the threshold before NMS, in canvas pixels and in any order.

    `anchor_ids` break ties in score. They count over heads, then rows, then columns, then a cell's anchors.
    """

    boxes_xyxy: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray
    anchor_ids: np.ndarray


@dataclass(frozen=True, eq=False)
class Detections:
    """The defects in one picture, best first. `boxes` are x1 y1 x2 y2 in the picture's own pixels.

    `capped` says that there were more candidates or detections than the caps allow, and the lowest scores were dropped.
    """

    boxes: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray
    class_names: tuple[str, ...]
    width: int
    height: int
    capped: bool = False

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def labels(self) -> list[str]:
        """The class name of each detection."""
        return [self.class_names[index] for index in self.class_ids.tolist()]

    def select(self, which: np.ndarray) -> Detections:
        """The detections that a mask or an index array picks."""
        return replace(self, boxes=self.boxes[which], scores=self.scores[which], class_ids=self.class_ids[which])

    def to_json(self) -> dict[str, Any]:
        """The fields of a `detect` line, apart from `source`."""
        boxes, scores = self.boxes.astype(float).round(2).tolist(), self.scores.astype(float).round(4).tolist()
        found = [
            {"class": label, "score": score, "box": box}
            for label, score, box in zip(self.labels, scores, boxes, strict=True)
        ]
        return {"width": self.width, "height": self.height, "detections": found, "capped": self.capped}


def suppress(boxes_xyxy: np.ndarray, class_ids: np.ndarray, iou: float) -> np.ndarray:
    """Greedy NMS within each class over boxes that are sorted best first. Returns the indices that stay, in order."""
    if len(boxes_xyxy) < 2 or iou >= 1:
        return np.arange(len(boxes_xyxy))
    xywh = boxes_xyxy.astype(np.float64)
    xywh[:, 2:] -= xywh[:, :2]
    kept = []
    for class_id in set(class_ids.tolist()):
        members = np.flatnonzero(class_ids == class_id)
        ranks = np.arange(len(members), 0, -1, dtype=np.float32)
        kept.append(members[cv2.dnn.NMSBoxes(xywh[members], ranks, 0, iou)])  # type: ignore[arg-type]
    return np.sort(np.concatenate(kept))


def finish(candidates: Candidates, box: Letterbox, thresholds: Thresholds, class_names: tuple[str, ...]) -> Detections:
    """Order by (score, anchor), cap, suppress, cap again, and map to the picture's pixels."""
    order = np.lexsort((candidates.anchor_ids, -candidates.scores))[:MAX_CANDIDATES]
    kept = order[suppress(candidates.boxes_xyxy[order], candidates.class_ids[order], thresholds.iou)]
    capped = len(candidates.scores) > MAX_CANDIDATES or len(kept) > thresholds.max_detections
    kept = kept[: thresholds.max_detections]
    return Detections(
        box.to_source(candidates.boxes_xyxy[kept]),
        candidates.scores[kept],
        candidates.class_ids[kept].astype(np.int64),
        class_names,
        box.source_width,
        box.source_height,
        capped,
    )
