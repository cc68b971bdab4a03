import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from grpedge.geometry import Canvas
from grpedge.tiling import Tiling


@given(st.integers(1, 700), st.integers(1, 700), st.integers(16, 300), st.integers(16, 300), st.floats(0, 0.75))
def test_equal_tiles_cover_the_frame_and_overlap_enough(height, width, tall, wide, overlap):
    windows = Tiling(tall, wide, overlap).windows(height, width)
    covered = np.zeros((height, width), bool)
    for x1, y1, x2, y2 in windows:
        covered[y1:y2, x1:x2] = True
    assert covered.all()
    assert windows.min() == 0 and windows[:, 2:].max(axis=0).tolist() == [width, height]
    assert (windows[:, 2:] - windows[:, :2] == (min(wide, width), min(tall, height))).all()
    assert (np.diff(np.unique(windows[:, 0])) <= wide - round(wide * overlap)).all()


def test_a_tile_fills_the_canvas_at_the_scale():
    assert Tiling.at_scale(Canvas(224, 448), 1.12) == Tiling(200, 400)
