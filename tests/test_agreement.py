import numpy as np
import pytest

from grpedge.agreement import FLOAT32, HALF, compare, head_error
from grpedge.detections import Detections, Thresholds
from grpedge.geometry import Canvas

DEFECT = (0, 0.9, 100, 100, 200, 200)
RIVAL = (0, 0.895, 110, 100, 210, 200)


def found(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(table[:, 2:], table[:, 1], table[:, 0].astype(int), ("a", "b"), 640, 640)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], []),
        ([(0, 0.905, 100.5, 100, 200, 199.5)], [DEFECT]),
        ([DEFECT, (1, 0.255, 5, 5, 50, 50)], [DEFECT]),
        ([RIVAL], [DEFECT, RIVAL]),
    ],
    ids=["nothing", "rounding", "at the threshold", "a tie in NMS"],
)
def test_what_rounding_can_explain_agrees(ours, theirs):
    assert compare(found(*ours), found(*theirs), Thresholds(), FLOAT32)


@pytest.mark.parametrize(
    ("ours", "theirs", "fault"),
    [
        ([], [DEFECT], "was not found"),
        ([DEFECT], [], "is not in the reference"),
        ([RIVAL], [DEFECT], "is not in the reference"),
        ([(1, *DEFECT[1:])], [DEFECT], "is not in the reference"),
        ([(0, 0.87, *DEFECT[2:])], [DEFECT], "is not in the reference"),
        ([DEFECT, RIVAL], [DEFECT, RIVAL], "should have been suppressed"),
        ([(0, 0.5, *RIVAL[2:])], [DEFECT, (0, 0.5, *RIVAL[2:])], "was not found"),
    ],
    ids=["missed", "extra", "shifted", "other class", "other score", "no NMS", "the worse box won"],
)
def test_anything_else_differs(ours, theirs, fault):
    agreement = compare(found(*ours), found(*theirs), Thresholds(), FLOAT32)
    assert not agreement and fault in agreement.differences[0]


def test_box_errors_of_a_shrunk_picture_count_in_canvas_pixels():
    assert compare(found(RIVAL), found(DEFECT), Thresholds(), FLOAT32, Canvas(64, 64))
    assert not compare(found(RIVAL), found(DEFECT), Thresholds(), FLOAT32, Canvas(128, 128))


def test_biases_do_not_hide_a_dead_head():
    biases = np.array([-50, 50], np.float32)
    alive = np.random.default_rng(0).normal(biases, 1, (1, 8, 8, 2))
    assert head_error([alive + 0.001], [alive]) < FLOAT32.head
    assert head_error([0 * alive + biases], [alive]) > HALF.head
    assert head_error([alive * np.nan], [alive]) == np.inf
