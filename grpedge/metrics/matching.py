"""Which detections are right. pycocotools decides, once; every figure is then counted from its answer."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from grpedge.data.classes import class_map
from grpedge.data.dataset import Sample
from grpedge.detections import Detections

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
MAX_PER_CLASS = 100  # COCO scores this many detections of a class in a picture
_PAIRS_AT_ONCE = 2000


@dataclass(frozen=True, eq=False)
class Matches:
    """One row for each detection, picture by picture and best first, and one for each labelled box.

    `right` and `ignored` have a bit for each of IOU_THRESHOLDS; a detection inside a crowd region is ignored.
    A class id of -1 is a class that the data set does not have. `truth_scores` is the score of the detection that
    found a box at IoU 0.5, or -inf. Boxes are kept only for the `alarms`, the rows that score above `conf`.
    """

    samples: tuple[Sample, ...]
    class_names: tuple[str, ...]
    conf: float
    pictures: np.ndarray
    class_ids: np.ndarray
    scores: np.ndarray
    right: np.ndarray
    ignored: np.ndarray
    alarms: np.ndarray
    alarm_boxes_xyxy: np.ndarray
    truth_pictures: np.ndarray
    truth_class_ids: np.ndarray
    truth_scores: np.ndarray

    @property
    def found(self) -> np.ndarray:
        """For each labelled box, whether an alarm matches it."""
        return np.asarray(self.truth_scores > self.conf)

    @property
    def wrong(self) -> np.ndarray:
        """For each alarm, whether it is false."""
        return np.asarray((self.right[self.alarms] | self.ignored[self.alarms]) & 1 == 0)


def to_xywh(boxes_xyxy: np.ndarray) -> np.ndarray:
    boxes = np.array(boxes_xyxy, np.float64).reshape(-1, 4)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes


def _scored(class_ids: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The detections that COCO scores, best first."""
    cap = MAX_PER_CLASS
    order = np.argsort(-scores, kind="stable")
    if len(order) > cap:
        for class_id in np.flatnonzero(np.bincount(class_ids + 1) > cap) - 1:
            order = np.delete(order, np.flatnonzero(class_ids[order] == class_id)[cap:])
    return order


class _Matcher:
    """Hands pycocotools each (picture, class) as an image of its own, with only the detections that could match."""

    def __init__(self) -> None:
        self.truths: list[dict[str, Any]] = []
        self.candidates: list[dict[str, Any]] = []
        self.pairs = 0
        self.results: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(self, sample: Sample, boxes: np.ndarray, class_ids: np.ndarray, first_row: int, first_truth: int) -> None:
        if sample.good or not len(boxes):
            return
        truth_xywh = to_xywh(np.vstack([sample.boxes_xyxy, *(crowd.box_xyxy for crowd in sample.crowds)]))
        truth_ids = np.array([*sample.class_ids, *(crowd.class_id for crowd in sample.crowds)])
        crowds = [int(index >= len(sample.class_ids)) for index in range(len(truth_ids))]
        xywh = to_xywh(boxes)
        near = (mask.iou(xywh, truth_xywh, crowds) >= IOU_THRESHOLDS[0]) & (class_ids[:, None] == truth_ids)
        rows, columns = np.flatnonzero(near.any(axis=1)).tolist(), np.flatnonzero(near.any(axis=0)).tolist()
        images = {class_id: self.pairs + at for at, class_id in enumerate(set(class_ids[rows].tolist()))}
        self.pairs += len(images)
        for row in rows:
            # Rows are already best first, and ids count from 1 because pycocotools takes 0 for "no match".
            self.candidates.append(_entry(first_row + row + 1, images[class_ids[row]], xywh[row], score=-row))
        for column in columns:
            number = -len(self.truths) - 1 if crowds[column] else first_truth + column + 1
            self.truths.append(_entry(number, images[truth_ids[column]], truth_xywh[column], iscrowd=crowds[column]))
        if self.pairs >= _PAIRS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if not self.pairs:
            return
        with contextlib.redirect_stdout(io.StringIO()):
            evaluator = COCOeval(self._coco(self.truths), self._coco(self.candidates), "bbox")
            evaluator.params.areaRng, evaluator.params.maxDets = [[0, np.inf]], [len(self.candidates)]
            evaluator.evaluate()
        images = evaluator.evalImgs
        rows = np.concatenate([image["dtIds"] for image in images]) - 1
        truths, ignored = (np.hstack([image[key] for image in images]).T for key in ("dtMatches", "dtIgnore"))
        self.results.append((rows, truths.astype(np.int64) - 1, ignored.astype(bool)))
        self.truths, self.candidates, self.pairs = [], [], 0

    def _coco(self, annotations: list[dict[str, Any]]) -> COCO:
        coco = COCO()
        images = [{"id": index} for index in range(self.pairs)]
        coco.dataset = {"images": images, "categories": [{"id": 0}], "annotations": annotations}
        coco.createIndex()
        return coco


def _entry(number: int, image: int, xywh: np.ndarray, **fields: int) -> dict[str, Any]:
    return {"id": number, "image_id": image, "category_id": 0, "bbox": xywh.tolist(), "area": 1, **fields}


def match(examined: Iterable[tuple[Detections, Sample]], class_names: Sequence[str], conf: float = 1) -> Matches:
    """Match each picture's detections as they arrive, keeping a few bytes of each. Classes correspond by name."""
    to_dataset = cache(lambda model_names: class_map(model_names, class_names))
    matcher, rows, truths, samples = _Matcher(), 0, 0, []
    class_ids, scores, boxes = [np.empty(0, np.int16)], [np.empty(0, np.float32)], [np.empty((0, 4), np.float32)]
    for found, sample in examined:
        mapped = to_dataset(tuple(found.class_names))[found.class_ids]
        order = _scored(mapped, found.scores)
        samples.append(sample)
        class_ids.append(mapped[order].astype(np.int16))
        scores.append(found.scores[order])
        boxes.append(found.boxes[order[scores[-1] > conf]])
        matcher.add(sample, found.boxes[order], class_ids[-1], rows, truths)
        rows, truths = rows + len(order), truths + len(sample.class_ids)
    matcher.flush()
    all_scores, bits = np.concatenate(scores), 1 << np.arange(len(IOU_THRESHOLDS))
    right, ignored = np.zeros((2, rows), np.uint16)
    truth_scores = np.full(truths, -np.inf, all_scores.dtype)
    for at, found_truths, in_crowd in matcher.results:
        right[at], ignored[at] = (found_truths >= 0) @ bits, in_crowd @ bits
        hits = found_truths[:, 0] >= 0
        truth_scores[found_truths[hits, 0]] = all_scores[at[hits]]
    pictures = np.arange(len(samples), dtype=np.int32)
    return Matches(
        tuple(samples),
        tuple(class_names),
        conf,
        np.repeat(pictures, [len(each) for each in scores[1:]]),
        np.concatenate(class_ids),
        all_scores,
        right,
        ignored,
        np.flatnonzero(np.concatenate([each > conf for each in scores])),
        np.concatenate(boxes),
        np.repeat(pictures, [len(sample.class_ids) for sample in samples]),
        np.concatenate([np.empty(0, np.int64), *(sample.class_ids for sample in samples)]),
        truth_scores,
    )
