import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from grpedge import Detector, InputError, UnavailableError, UsageError
from grpedge.agreement import FLOAT32, compare
from grpedge.backends import registry
from grpedge.data.synthetic import render_bearing
from grpedge.devices import Gpu
from grpedge.geometry import Canvas, box_iou
from grpedge.graph.model import locate
from grpedge.pictures import write_picture

BEARING = render_bearing(100_003, defects=2)
GREY = cv2.cvtColor(BEARING.pixels, cv2.COLOR_BGR2GRAY)


@pytest.fixture(scope="module")
def detector():
    return Detector("bearing-demo", "cpu")


def assert_same(found, expected, detector):
    agreement = compare(found, expected, detector.thresholds, FLOAT32)
    assert agreement and agreement.matched, agreement


def test_the_demo_model_finds_rendered_defects_in_the_pictures_own_pixels(detector):
    found = detector(cv2.resize(BEARING.pixels, None, fx=3, fy=3))
    assert (found.width, found.height) == (960, 960)
    assert (box_iou(BEARING.boxes_xyxy * 3, found.boxes).max(axis=1) > 0.4).all()


@pytest.mark.parametrize(
    "form",
    [
        lambda grey: grey[:, :, None],
        lambda grey: cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR),
        lambda grey: cv2.cvtColor(grey, cv2.COLOR_GRAY2BGRA),
        lambda grey: grey.astype(np.uint16) * 257,
        lambda grey: (grey.astype(np.uint16) * 257).astype(">u2"),
        lambda grey: np.repeat(grey, 2, axis=1)[:, ::2],
        lambda grey: grey[::-1].copy()[::-1],
        np.asfortranarray,
    ],
    ids=["one channel", "bgr", "bgra", "16 bits", "big-endian", "strided", "upside down in memory", "column-major"],
)
def test_the_same_picture_in_any_form_gives_the_same_detections(detector, form):
    assert_same(detector(form(GREY)), detector(GREY), detector)


def test_a_batch_of_mixed_sizes_gives_what_each_would_alone(detector):
    pictures = [BEARING.pixels, GREY[:301], GREY, BEARING.pixels[:, :317]]
    for found, picture in zip(detector.batch(pictures), pictures, strict=True):
        assert_same(found, detector(picture), detector)
    assert detector.batch([]) == []


@pytest.mark.parametrize("shape", [(1, 1), (3, 9000), (5000, 2)])
def test_a_very_thin_strip_works(detector, shape):
    found = detector(np.full(shape, 90, np.uint8))
    assert (found.height, found.width) == shape


def test_a_stream_keeps_order_and_goes_on_after_a_bad_picture(detector, tmp_path):
    write_picture(tmp_path / "good.png", BEARING.pixels)
    results = list(detector.stream([tmp_path / "good.png"] * 9 + [tmp_path / "missing.png", GREY / 2, GREY]))
    assert [isinstance(result, InputError) for result in results] == [False] * 9 + [True, True, False]
    assert_same(results[8], detector(BEARING.pixels), detector)


def test_a_camera_may_reuse_its_buffer(detector):
    def camera():
        buffer = np.empty_like(GREY)
        for picture in (GREY, 0 * GREY) * 3:
            buffer[:] = picture
            yield buffer

    for found in list(detector.stream(camera()))[::2]:
        assert_same(found, detector(GREY), detector)


def test_threads_may_share_a_detector_or_use_clones(detector):
    pictures = [GREY, GREY[::-1], GREY.T, GREY[:, ::-1]] * 4
    detectors = [detector, detector, detector.clone(), detector.clone()] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(Detector.__call__, detectors, pictures))
    for found, picture in zip(results, pictures, strict=True):
        assert_same(found, detector(picture), detector)


def test_it_pickles_by_reference_and_notices_a_replaced_file(tmp_path):
    shutil.copy(locate("bearing-demo"), tmp_path / "m.grp")
    reference = pickle.dumps(Detector(tmp_path / "m.grp", "torch", conf=0.5))
    assert len(reference) < 1000 and pickle.loads(reference).thresholds.conf == 0.5
    shutil.copy(locate("steel"), tmp_path / "m.grp")
    with pytest.raises(InputError, match="has been replaced"):
        pickle.loads(reference)


@pytest.mark.parametrize(
    ("options", "canvas"),
    [({"size": 128}, (64, 128)), ({"size": "128x128"}, (128, 128)), ({"size": 128, "pad": "square"}, (128, 128))],
)
def test_one_number_is_the_longer_side_and_two_are_the_canvas(options, canvas):
    detector = Detector("bearing-demo", "torch", **options)
    assert detector.canvas_for(detector.frame(GREY[:150])) == Canvas(*canvas)


def test_what_is_asked_for_is_used_or_refused():
    with pytest.raises(UnavailableError, match="precision int8"):
        Detector("steel", "torch", precision="int8")
    with pytest.raises(UsageError, match="choose from auto, cpu"):
        Detector("steel", "gpu")


def test_auto_passes_over_an_old_gpu_and_says_what_it_chose(monkeypatch):
    monkeypatch.setattr(registry, "find_gpus", lambda: [Gpu("T4", 75)])
    assert "cpu back end (chosen by auto)" in str(Detector("bearing-demo"))
