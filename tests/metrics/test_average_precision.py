from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from grpedge.data.dataset import Crowd, Sample
from grpedge.detections import Detections
from grpedge.metrics import matching, mean_ap
from grpedge.metrics.average_precision import average_precisions

NAMES = ("dent", "pit", "scratch", "never labelled")


def random_boxes(rng, count):
    corner = rng.integers(0, 60, (count, 2))
    return np.hstack([corner, corner + rng.integers(4, 40, (count, 2))]).astype(float)


def scene(seed, pictures=25):
    """Near misses, doubles, wrong classes, tied scores, crowds, good parts, and more than COCO's 100 detections."""
    rng = np.random.default_rng(seed)
    samples, detections = [], []
    for index in range(pictures):
        truth = random_boxes(rng, rng.integers(0, 6))
        class_ids = rng.integers(0, 3, len(truth))
        crowds = tuple(Crowd(int(rng.integers(3)), tuple(box)) for box in random_boxes(rng, int(index % 5 == 0)))
        samples.append(Sample(Path(f"{index}.png"), 100, 100, truth, class_ids, crowds=crowds))
        picked = rng.integers(0, len(truth), 2 * len(truth)) if len(truth) else np.empty(0, int)
        strays = random_boxes(rng, 450 if index == 3 else rng.integers(0, 8))
        boxes = np.vstack([truth[picked] + rng.integers(-3, 4, (len(picked), 4)) / 2, strays]).astype(np.float32)
        found_ids = np.concatenate([class_ids[picked], rng.integers(0, 4, len(strays))])
        scores = (rng.random(len(boxes)) / 2 + (np.arange(len(boxes)) < len(picked)) / 4).round(2).astype(np.float32)
        detections.append(Detections(boxes, scores, found_ids, NAMES, 100, 100))
    return detections, samples


def by_pycocotools(detections, samples):
    def entry(image, class_id, box, **more):
        x1, y1, x2, y2 = map(float, box)
        return {"image_id": image, "category_id": int(class_id), "bbox": [x1, y1, x2 - x1, y2 - y1], **more}

    truths, results = [], []
    for image, (found, sample) in enumerate(zip(detections, samples, strict=True)):
        truths += [entry(image, c, b, iscrowd=0) for c, b in zip(sample.class_ids, sample.boxes_xyxy, strict=True)]
        truths += [entry(image, crowd.class_id, crowd.box_xyxy, iscrowd=1) for crowd in sample.crowds]
        rows = zip(found.class_ids, found.boxes, found.scores, strict=True)
        results += [entry(image, c, b, score=float(s)) for c, b, s in rows]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(samples))],
        "categories": [{"id": index} for index in range(len(NAMES))],
        "annotations": [
            {**each, "id": at + 1, "area": each["bbox"][2] * each["bbox"][3]} for at, each in enumerate(truths)
        ],
    }
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator


@pytest.mark.parametrize("seed", range(4))
def test_map_equals_pycocotools(seed, monkeypatch):
    monkeypatch.setattr(matching, "_PAIRS_AT_ONCE", 10)
    detections, samples = scene(seed)
    ours, theirs = mean_ap(detections, samples, NAMES), by_pycocotools(detections, samples)
    assert 0.05 < ours.map50_95 < ours.map50 < 0.95
    assert (ours.map50_95, ours.map50) == pytest.approx(theirs.stats[:2], abs=1e-12)
    assert ours.ap50_95[:3] == pytest.approx(theirs.eval["precision"][:, :, :3, 0, -1].mean(axis=(0, 1)), abs=1e-12)
    assert np.isnan(ours.ap50[3])


def test_weights_give_what_repeating_the_pictures_gives():
    detections, samples = scene(7)
    rng = np.random.default_rng(0)
    for found in detections:
        found.scores[:] += rng.random(len(found), np.float32) / 200
    drawn = np.sort(rng.integers(0, len(samples), len(samples)))
    weights = np.bincount(drawn, minlength=len(samples))[None].astype(np.int32)
    table = average_precisions(matching.match(zip(detections, samples, strict=True), NAMES), weights)
    repeated = by_pycocotools([detections[at] for at in drawn], [samples[at] for at in drawn])
    assert np.nanmean(table) == pytest.approx(repeated.stats[0], abs=1e-12)


def test_classes_correspond_by_name():
    box = np.array([[10.0, 10, 30, 30]])
    sample = Sample(Path("a.png"), 100, 100, box, np.array([0]))
    found = Detections(box, np.array([0.9]), np.array([1]), ("other", "Pin-Hole"), 100, 100)
    assert mean_ap([found], [sample], ("pin_hole", "other")).map50 == 1
    assert mean_ap([found], [sample], ("other", "pin_hole")).map50 == 0


def test_nothing_detected_scores_zero():
    detections, samples = scene(0, 4)
    assert mean_ap([found.select(found.scores > 2) for found in detections], samples, NAMES).map50 == 0
