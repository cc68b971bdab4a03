import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpedge.detections import Detections
from grpedge.inspection import Region, TileSettings
from grpedge.inspection.tiles import WEAKEST_PIECE, join
from grpedge.tiling import Tiling


def test_a_defect_is_one_box_wherever_it_lies(station, picture):
    inspector, random = station(), np.random.default_rng(0)
    for _ in range(60):
        pixels = picture(height=330, width=430)
        start, end = random.integers(5, (425, 325), (2, 2))
        if random.random() < 0.5:
            cv2.line(pixels, start.tolist(), end.tolist(), (0, 0, 200), 3)
        else:
            cv2.circle(pixels, start.tolist(), int(random.integers(2, 70)), (0, 0, 200), -1)
        x, y, width, height = cv2.boundingRect((pixels[:, :, 1] == 0).astype(np.uint8))
        view = inspector(pixels).views[0]
        assert view.tiles == 12 and view.found.boxes.tolist() == [[x, y, x + width, y + height]]


def test_neighbours_on_a_seam_stay_apart(station, picture):
    boxes = [[90, 20, 140, 24], [90, 30, 140, 34], [110, 60, 114, 64], [117, 60, 121, 64]]
    found = station()(picture(*((0, 0.9, box) for box in boxes), width=230)).views[0].found
    assert sorted(found.boxes.tolist()) == boxes


def test_tiles_are_batched_share_the_frames_mean_and_skip_what_is_ignored(station, picture, backend):
    pixels = picture((0, 0.9, (30, 600, 40, 610)), height=2000, width=100)
    assert station()(pixels).views[0].tiles == 20
    assert [len(call) for call in backend.calls] == [8, 8, 4]
    assert backend.calls[2] == pytest.approx([pixels.mean() / 255] * 4)
    view = station(ignore=(Region(rectangle=(0, 700, 100, 2000)),))(pixels).views[0]
    assert view.tiles == 8 and view.found.boxes.tolist() == [[30, 600, 40, 610]]


def test_tiling_starts_where_the_frame_would_be_shrunk_too_far(station, picture):
    assert [station()(picture(width=width)).views[0].tiles for width in (160, 161)] == [1, 2]
    assert station(tiles=TileSettings(enabled=False))(picture(width=600)).views[0].tiles == 1
    assert station(tiles=TileSettings(scale=0.5))(picture(width=400)).views[0].tiles == 2


@given(st.integers(0, 10**6), st.floats(0.05, 0.9))
def test_the_boxes_above_a_score_do_not_depend_on_how_low_the_detector_looked(seed, score):
    random, windows = np.random.default_rng(seed), Tiling(100, 100).windows(180, 260)
    tiles = []
    for _ in windows:
        boxes = np.sort(random.uniform(-30, 130, (6, 2, 2)), axis=1).reshape(6, 4).clip(0, 100).astype(np.float32)
        tiles.append(Detections(boxes, np.sort(random.random(6) ** 3)[::-1], random.integers(0, 2, 6), (), 100, 100))
    low = join(tiles, windows, 260, 180)
    high = join([each.select(each.scores >= score * WEAKEST_PIECE) for each in tiles], windows, 260, 180)
    assert np.array_equal(low.boxes[low.scores >= score], high.boxes[high.scores >= score])


def test_a_box_at_a_tiles_edge_is_left_to_the_neighbour_that_sees_all_round_it():
    def tile(*boxes):
        return Detections(
            np.array(boxes, np.float32).reshape(-1, 4), np.ones(len(boxes)), np.zeros(len(boxes), int), (), 100, 100
        )

    windows = Tiling(100, 100).windows(100, 180)
    found = join([tile([92, 10, 100, 20], [60, 40, 100, 50], [0, 70, 9, 80]), tile()], windows, 180, 100)
    assert found.boxes.tolist() == [[60, 40, 100, 50], [0, 70, 9, 80]]
