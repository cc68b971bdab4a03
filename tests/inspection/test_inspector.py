import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from grpedge.data.synthetic import render_bearing
from grpedge.inspection import ClassRule, Code, Inspector, ModelChoice, PartSettings, Recipe, Region, Shot

SMALL, LONG = (10, 10, 16, 18), (20, 40, 60, 53)  # diagonals of 10 and 42.06 pixels


@pytest.mark.parametrize(
    ("rule", "defects", "code", "reason"),
    [
        ({}, [], Code.PASS, "no defect beyond the limits"),
        ({}, [(0.24, SMALL)], Code.PASS, "no defect beyond the limits"),
        ({}, [(0.25, SMALL)], Code.DOUBTFUL_DEFECT, "possible scratch, score 0.25"),
        ({}, [(0.5, SMALL)], Code.DEFECT, "scratch, score 0.5"),
        ({"max_length_mm": 3}, [(0.9, SMALL), (0.9, LONG)], Code.TOO_LONG, "scratch 4.2 mm, limit 3.0 mm"),
        ({"max_length_mm": 4.2}, [(0.9, LONG)], Code.TOO_LONG, "scratch 4.21 mm, limit 4.20 mm"),
        ({"max_length_mm": 3}, [(0.3, LONG)], Code.DOUBTFUL_LENGTH, "possible scratch 4.2 mm, limit 3.0 mm"),
        ({"max_length_mm": 1}, [(0.9, SMALL)], Code.PASS, "no defect beyond the limits"),
        ({"max_area_mm2": 5}, [(0.9, LONG)], Code.TOO_LARGE, "scratch 5.2 mm2, limit 5.0 mm2"),
        ({"max_count": 1}, [(0.9, LONG)], Code.PASS, "no defect beyond the limits"),
        ({"max_count": 1}, [(0.9, LONG), (0.8, SMALL)], Code.TOO_MANY, "scratch x 2, limit 1"),
        ({"max_count": 1}, [(0.9, LONG), (0.3, SMALL)], Code.DOUBTFUL_COUNT, "possible scratch x 2, limit 1"),
    ],
)
def test_scores_and_limits_give_the_verdict(station, picture, rule, defects, code, reason):
    inspector = station(mm_per_pixel=0.1, classes={"scratch": ClassRule(**rule)})
    result = inspector.inspect(picture(*((0, score, box) for score, box in defects)), "A7")
    assert (result.part_id, result.code, result.reason, result.verdict) == ("A7", code, reason, code.verdict)


def test_a_class_that_the_recipe_leaves_out_still_rejects(station, picture):
    assert station(classes={"scratch": ClassRule(0.9)})(picture((1, 0.6, SMALL))).verdict == "fail"


@pytest.mark.parametrize(
    ("regions", "passed"),
    [
        ({"inspect": (Region(rectangle=(70, 0, 128, 128)),)}, True),
        ({"inspect": (Region(rectangle=(58, 0, 128, 128)),)}, False),
        ({"inspect": (Region(rectangle=(30, 44, 32, 46)),)}, False),
        ({"ignore": (Region(rectangle=(20, 40, 60, 53)),)}, True),
        ({"ignore": (Region(rectangle=(0, 0, 50, 128)),)}, False),
        ({"ignore": (Region(rectangle=(0, 0, 40, 100)), Region(rectangle=(40, 0, 90, 100)))}, True),
        ({"inspect": (Region(polygon=((128, 0), (128, 128), (0, 128))),)}, True),
        ({"inspect": (Region(polygon=((0, 0), (128, 0), (0, 128))),)}, False),
        ({"ignore": (Region(ring=(0, 30), centre=(40, 46)),)}, True),
    ],
)
def test_only_defects_in_the_area_count(station, picture, regions, passed):
    result = station(**regions)(picture((0, 0.9, LONG)))
    assert result.code is (Code.PASS if passed else Code.DEFECT)


def test_a_frame_that_does_not_hold_the_area_is_an_error(station, picture):
    assert station(inspect=(Region(rectangle=(0, 0, 200, 100)),))(picture()).code is Code.INCOMPLETE
    assert station(inspect=(Region(rectangle=(128, 0, 130, 100)),))(picture()).code is Code.INCOMPLETE
    assert station(ignore=(Region(rectangle=(0, 0, 200, 200)),))(picture()).verdict == "error"


def test_a_full_list_of_ignored_detections_is_not_a_pass(station, picture):
    pixels = picture()
    pixels[0:40:2, 0:40:2] = 0, 0, 250
    assert station(ignore=(Region(rectangle=(0, 0, 50, 50)),))(pixels).code is Code.TOO_MANY_DETECTIONS


def test_views_make_one_verdict_with_their_own_regions_and_scale(station, picture):
    inspector = station(
        part=PartSettings(views=2),
        mm_per_pixel=(0.1, 1.0),
        classes={"scratch": ClassRule(max_length_mm=5), "pit": ClassRule(max_count=1)},
        ignore=(Region(rectangle=(0, 0, 30, 30), view=1),),
    )
    assert inspector([picture((0, 0.9, LONG), (1, 0.9, SMALL)), picture((1, 0.9, LONG))]).passed
    assert inspector([picture((1, 0.9, LONG)), picture((1, 0.9, SMALL))]).code is Code.TOO_MANY
    line = inspector([picture(), picture((0, 0.9, SMALL))]).to_json()
    assert line["reason"] == "view 2: scratch 10.0 mm, limit 5.0 mm"
    assert line["detections"] == line["views"][1]["detections"] != []
    assert inspector([picture()]).code is inspector([]).code is Code.MISSING
    assert inspector([Shot(picture(), view=1), Shot(picture(), view=1)]).verdict == "error"


def test_trouble_is_an_error_and_never_an_exception(station, picture, backend, tmp_path, monkeypatch):
    inspector = station(part=PartSettings(deadline_ms=60_000))
    (tmp_path / "cut.jpg").write_bytes(cv2.imencode(".jpg", picture())[1].tobytes()[:2000])
    assert inspector(None).code is Code.MISSING
    assert inspector(tmp_path / "absent.png").code is inspector(tmp_path / "cut.jpg").code is Code.UNREADABLE
    assert inspector(picture() / 255).code is inspector(object()).code is Code.UNREADABLE
    assert inspector(picture(), captured=time.monotonic() - 61).code is Code.LATE
    assert inspector(picture()).passed
    monkeypatch.setattr(backend, "detect", lambda *_: 1 / 0)
    line = inspector(picture()).to_json()
    assert line["code"] == Code.DETECTOR_FAILED and "ZeroDivisionError" in line["error"] and "detections" not in line
    assert inspector.counts == {"pass": 1, "review": 0, "fail": 0, "error": 7}


def test_a_frozen_camera_is_an_error_until_it_changes(station, picture):
    inspector, first, second = station(), picture(), picture()
    codes = [inspector(pixels).code for pixels in (first, first.copy(), first, second, first)]
    assert codes == [Code.PASS, Code.FROZEN, Code.FROZEN, Code.PASS, Code.PASS]
    two = station(part=PartSettings(views=2))
    assert [two([picture(), second]).code for _ in range(2)] == [Code.PASS, Code.FROZEN]


def test_large_frames_that_differ_in_one_pixel_are_not_frozen(station, picture):
    inspector, pixels = station(), picture(height=900, width=900)
    assert inspector(pixels).passed
    pixels[451, 452] += 1
    assert [inspector(pixels).code for _ in range(2)] == [Code.PASS, Code.FROZEN]


def test_an_array_on_a_gpu_is_copied_back(station, picture):
    class OnDevice:
        __cuda_array_interface__ = None

        def get(self):
            return picture((0, 0.9, SMALL))

    assert station()(OnDevice()).code is Code.DEFECT


def test_threads_may_share_an_inspector(station, picture):
    inspector, pictures = station(), [picture(*[(0, 0.9, SMALL)] * (n % 2)) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(inspector, pictures))
    assert [result.passed for result in results] == [True, False] * 20
    assert sorted(result.part_id for result in results) == list(range(1, 41))


def test_the_bundled_model_decides_rendered_bearings():
    inspector = Inspector(Recipe(ModelChoice("bearing-demo", backend="cpu"), inspect=(Region(ring=(60, 150)),)))
    assert all(inspector(render_bearing(seed, defects=4).pixels).verdict in ("review", "fail") for seed in range(3))
    assert sum(inspector(render_bearing(seed, defects=0).pixels).passed for seed in range(3, 7)) >= 3
    assert inspector(np.zeros((320, 320), np.uint8)).code is Code.BLACK
