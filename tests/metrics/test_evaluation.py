from pathlib import Path

import numpy as np
import pytest

from grpedge.data import Sample
from grpedge.detections import Detections
from grpedge.metrics.confusion import confusion
from grpedge.metrics.evaluation import evaluate
from grpedge.metrics.gallery import worst_false_alarms, worst_misses
from grpedge.metrics.matching import match

NAMES = ("dent", "scratch")
HERE, THERE = (0, 0, 10, 10), (50, 50, 70, 70)


def picture(part, labelled, detected):
    def boxes(rows):
        return np.array([row[1] for row in rows], float).reshape(-1, 4), np.array([row[0] for row in rows], int)

    found_boxes, found_ids = boxes(detected)
    found = Detections(found_boxes, np.array([row[2] for row in detected]), found_ids, (*NAMES, "stain"), 100, 100)
    return found, Sample(Path(f"{part}.png"), 100, 100, *boxes(labelled), part=part)


@pytest.fixture(scope="module")
def matches():
    pictures = [
        picture("found twice", [(0, HERE)], [(0, HERE, 0.9), (0, HERE, 0.5)]),
        picture("wrong class", [(0, HERE), (1, THERE)], [(1, HERE, 0.8), (1, THERE, 0.7)]),
        picture("wrong class", [], []),
        picture("escaped", [(1, THERE)], [(1, THERE, 0.1)]),
        picture("rejected", [], [(0, HERE, 0.3), (2, THERE, 0.4)]),
        picture("rejected", [], []),
        picture("passed", [], [(0, HERE, 0.25)]),
    ]
    return match(pictures, NAMES, conf=0.25)


def test_figures_counted_by_hand(matches):
    result = evaluate(matches).to_json()
    expected = {"images": 7, "parts": 5, "boxes": 4, "detections": 6, "precision": 2 / 6, "recall": 2 / 4}
    expected |= {"f_score": 0.4, "miss_rate": 0.5, "good_parts": 2, "false_alarms_per_good_part": 1}
    expected |= {"false_reject_rate": 1 / 2, "escape_rate": 1 / 3, "best_conf": 0.699, "best_f_score": 4 / 7}
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert result["classes"]["dent"]["precision"] == pytest.approx(1 / 3)
    assert result["classes"]["dent"]["intervals"] == {}


def test_the_confusion_matrix_has_good_parts(matches):
    assert confusion(matches).tolist() == [[1, 1, 0, 0], [0, 1, 0, 1], [1, 0, 0, 0], [1, 0, 1, 1]]


def test_escapes_and_rejected_good_parts_are_shown_first(matches):
    assert [case.caption for case in worst_misses(matches)] == [
        "scratch: scored only 0.100, escaped",
        "dent: not found",
    ]
    assert [case.caption for case in worst_false_alarms(matches)] == [
        "another class 0.40 on a good part",
        "scratch 0.80",
        "dent 0.50",
    ]


def found_or_not(found, views=1, one_part=True):
    pictures = [
        picture(f"{at}" if one_part else f"{at}.{view}", [(0, HERE)], [(0, HERE, 0.9)] * int(hit))
        for at, hit in enumerate(found)
        for view in range(views)
    ]
    return evaluate(match(pictures, NAMES, conf=0.25)).overall


def test_intervals_count_parts_and_not_pictures():
    found = np.arange(60) % 3 > 0
    alone, grouped, ungrouped = (found_or_not(found, *how).map50 for how in ((1,), (9,), (9, False)))
    assert alone == grouped
    assert alone.high - alone.low == pytest.approx(2 * 1.96 * np.sqrt(2 / 9 / 60), rel=0.15)
    assert alone.high - alone.low == pytest.approx(3 * (ungrouped.high - ungrouped.low), rel=0.2)


def test_no_miss_among_few_parts_is_no_certainty():
    miss_rate = found_or_not([True] * 20).miss_rate
    assert (miss_rate.value, miss_rate.low, miss_rate.high) == pytest.approx((0, 0, 0.161), abs=1e-3)


def test_good_parts_alone_give_their_false_alarms_and_no_map():
    result = evaluate(match([picture(f"{at}", [], []) for at in range(20)], NAMES, conf=0.25)).to_json()
    assert (result["map50"], result["recall"], result["false_alarms_per_good_part"]) == (None, None, 0)
    assert result["intervals"]["false_alarms_per_good_part"] == pytest.approx([0, 0.161], abs=1e-3)
