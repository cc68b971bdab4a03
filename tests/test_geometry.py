import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpedge import UsageError
from grpedge.geometry import Canvas, Letterbox, box_iou

sides = st.integers(1, 100_000)
canvases = st.builds(Canvas, *[st.integers(1, 40).map(lambda cells: 32 * cells)] * 2)


@given(sides, sides, canvases)
def test_a_picture_meets_the_canvas_centred_and_keeps_its_shape(height, width, canvas):
    box = Letterbox.fit(height, width, canvas)
    scale = min(canvas.height / height, canvas.width / width)
    assert box.height == canvas.height or box.width == canvas.width
    assert 0 <= canvas.height - box.height - 2 * box.top <= 1
    assert 0 <= canvas.width - box.width - 2 * box.left <= 1
    short, long = sorted([(height, box.height), (width, box.width)])
    assert abs(short[1] - short[0] * scale) <= 1
    assert abs(long[1] - long[0] * scale) <= 0.5 + 0.5 * long[0] / short[0]


@given(sides, sides, canvases)
def test_trimming_the_canvas_keeps_the_scale(height, width, canvas):
    whole, trimmed = (Letterbox.fit(height, width, each) for each in (canvas, canvas.trimmed_to(height, width)))
    assert (trimmed.height, trimmed.width) == (whole.height, whole.width)
    assert trimmed.canvas.height - trimmed.height < 32 and trimmed.canvas.width - trimmed.width < 32


@given(sides, sides, canvases, st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_boxes_come_back_to_the_pictures_own_pixels(height, width, canvas, shares):
    box = Letterbox.fit(height, width, canvas)
    boxes = np.array([shares]) * (width, height, width, height)
    np.testing.assert_allclose(box.to_source(box.to_canvas(boxes)), boxes, atol=1e-3)
    whole_canvas = np.array([[-9.0, -9, canvas.width + 9, canvas.height + 9]])
    assert box.to_source(whole_canvas).tolist() == [[0, 0, width, height]]


@pytest.mark.parametrize(
    ("size", "expected"), [(640, (640, 640)), ("480X640", (480, 640)), ((200, 300), (224, 320)), (" 33 ", (64, 64))]
)
def test_sizes_as_people_type_them(size, expected):
    assert Canvas.parse(size) == Canvas(*expected)


@pytest.mark.parametrize("size", ["", "big", "0", "-32", "640x", "1x2x3", "64.5", 10**6])
def test_bad_sizes_are_refused(size):
    with pytest.raises(UsageError, match="size"):
        Canvas.parse(size)


def test_iou():
    first, second = np.array([[0.0, 0, 2, 2]]), np.array([[1.0, 0, 3, 2], [5, 5, 6, 6], [0, 0, 2, 2]])
    np.testing.assert_allclose(box_iou(first, second), [[1 / 3, 0, 1]])
