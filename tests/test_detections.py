import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpedge import UsageError
from grpedge.detections import MAX_CANDIDATES, Candidates, Thresholds, finish
from grpedge.geometry import Canvas, Letterbox, box_iou

WHOLE = Letterbox.fit(640, 640, Canvas(640, 640))
NAMES = ("a", "b", "c")


def crowd(seed, count):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 300, (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(5, 300, (count, 2))]).astype(np.float32)
    scores = (random.integers(30, 100, count) / 100).astype(np.float32)
    return Candidates(boxes, scores, random.integers(0, 3, count), random.permutation(count))


@given(st.integers(0, 999), st.integers(0, 120), st.sampled_from([0, 0.3, 0.45, 0.9, 1]))
def test_nms_is_greedy_within_each_class_and_breaks_ties_by_anchor(seed, count, iou):
    given = crowd(seed, count)
    overlap, kept = box_iou(given.boxes_xyxy, given.boxes_xyxy), []
    for index in sorted(range(count), key=lambda index: (-given.scores[index], given.anchor_ids[index])):
        if all(given.class_ids[index] != given.class_ids[other] or overlap[index, other] <= iou for other in kept):
            kept.append(index)
    found = finish(given, WHOLE, Thresholds(iou=iou), NAMES)
    assert found.boxes.tolist() == given.boxes_xyxy[kept].tolist()
    assert found.class_ids.tolist() == given.class_ids[kept].tolist()
    assert not found.capped


@pytest.mark.parametrize(
    ("count", "thresholds"), [(50, Thresholds(iou=1, max_detections=5)), (MAX_CANDIDATES + 1, Thresholds(iou=0))]
)
def test_a_cap_keeps_the_highest_scores_and_says_so(count, thresholds):
    given = crowd(0, count)
    found = finish(given, WHOLE, thresholds, NAMES)
    assert found.capped and found.to_json()["capped"]
    assert found.scores[0] == given.scores.max() and (np.diff(found.scores) <= 0).all()


@pytest.mark.parametrize("bad", [{"conf": 25}, {"conf": float("nan")}, {"iou": -1}, {"max_detections": 0}])
def test_thresholds_out_of_range_are_refused(bad):
    with pytest.raises(UsageError, match=next(iter(bad))):
        Thresholds(**bad)
