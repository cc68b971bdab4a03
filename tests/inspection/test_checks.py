import cv2
import numpy as np
import pytest

from grpedge import Frame
from grpedge.inspection import Code, FrameLimits
from grpedge.inspection.checks import fault_in, measure
from grpedge.inspection.normal import learn_limits, learn_normal
from grpedge.pictures import find_pictures, read_picture


def noisy(pixels):
    return np.clip(pixels + np.random.default_rng(1).normal(0, 2, pixels.shape[:2])[:, :, None], 0, 255).astype(
        np.uint8
    )


def filled(pixels, rows, value):
    pixels[rows] = value
    return pixels


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda p: p * 0, Code.BLACK),
        (lambda p: noisy(p * 0 + 16), Code.BLACK),
        (lambda p: cv2.putText(p * 0, "12:00", (2, 12), 0, 0.4, (255, 255, 255)), Code.BLACK),
        (lambda p: p * 0 + 255, Code.SATURATED),
        (lambda p: cv2.convertScaleAbs(p, alpha=3), Code.SATURATED),
        (lambda p: p * 0 + 128, Code.BLURRED),
        (lambda p: cv2.GaussianBlur(p, (0, 0), 5), Code.BLURRED),
        (lambda p: noisy(cv2.GaussianBlur(p, (0, 0), 8)), Code.BLURRED),
        (lambda p: cv2.GaussianBlur(p, (61, 1), 10), Code.BLURRED),
        (lambda p: filled(p, slice(70, None), 128), Code.INCOMPLETE),
        (lambda p: filled(p, slice(50, 58), 0), Code.INCOMPLETE),
        (lambda p: p[:1, :1], Code.BLURRED),
    ],
)
def test_a_spoilt_frame_is_an_error(station, picture, spoil, code):
    assert station()(spoil(picture())).code is code


@pytest.mark.parametrize(
    "sound",
    [
        lambda p: p[:, :, 0],
        lambda p: p[::-1, ::2],
        lambda p: p[:40, :9],
        lambda p: Frame.of(p.astype(np.uint16) * 16, 12),
        lambda p: p // 3,
        lambda p: filled(filled(p, slice(20), 0), slice(-20, None), 0),
        lambda p: cv2.copyMakeBorder(p[:40, :40], 44, 44, 44, 44, cv2.BORDER_CONSTANT),
    ],
)
def test_a_sound_frame_is_examined(station, picture, sound):
    assert station()(sound(picture())).passed


def test_focus_is_judged_at_the_scale_of_the_tiles(station, picture):
    pixels = np.full((1500, 1500, 3), 40, np.uint8)
    pixels[900:1300, 100:500] = picture(height=400, width=400)
    assert station()(pixels).passed
    assert station()(cv2.GaussianBlur(pixels, (0, 0), 6)).code is Code.BLURRED


def looks_of(pictures):
    return [[measure(Frame.of(each))] for each in pictures]


def test_calibration_tightens_limits_and_is_not_misled_by_a_black_frame(picture):
    limits = learn_limits(looks_of([*(picture() for _ in range(60)), picture() * 0]), FrameLimits(max_blank=0.5))
    assert limits.max_blank == 0.5
    for spoilt, code in [
        (picture() // 3, Code.BLACK),
        (cv2.GaussianBlur(picture(), (0, 0), 2), Code.BLURRED),
        (picture()[:100], Code.INCOMPLETE),
    ]:
        look = measure(Frame.of(spoilt))
        assert fault_in(look, FrameLimits()) is None and fault_in(look, limits).code is code


def test_calibration_accepts_a_product_that_always_looks_extreme(picture):
    backlit = looks_of(cv2.copyMakeBorder(picture()[:40, :40], *[44] * 4, 0, value=(255,) * 3) for _ in range(6))
    assert fault_in(backlit[0][0], FrameLimits()).code is Code.SATURATED
    assert fault_in(backlit[0][0], learn_limits(backlit[1:], FrameLimits())) is None


@pytest.mark.parametrize(
    ("measure_name", "change"),
    [
        ("brightness", lambda p, t: cv2.convertScaleAbs(p, alpha=1 - 0.3 * t)),
        ("sharpness", lambda p, t: cv2.GaussianBlur(p, (0, 0), 0.01 + 1.3 * t)),
    ],
)
def test_a_slow_drift_is_reported_once_and_changes_no_verdict(station, picture, measure_name, change):
    inspector = station(normal=learn_normal(looks_of(picture() for _ in range(60))))
    assert not any(inspector(picture()).notes for _ in range(150))
    results = [inspector(change(picture(), t)) for t in np.linspace(0, 1, 200)]
    (note,) = [note for result in results for note in result.notes]
    assert note.startswith(f"drift: {measure_name} has fallen") and inspector.drifting == {measure_name}
    assert all(result.passed for result in results)
    assert any(inspector(picture()).notes for _ in range(150)) and not inspector.drifting


@pytest.mark.parametrize("name", ["neu-det", "aluminium-sheet", "magnetic-tile"])
def test_no_real_picture_trips_a_check(shared, name):
    looks = {path: measure(read_picture(path)) for path in find_pictures([shared / "data" / name])}
    calibrated = learn_limits([[look] for path, look in looks.items() if "val" in path.parts], FrameLimits())
    for limits in (FrameLimits(), calibrated):
        assert len(looks) > 300 and not [path for path, look in looks.items() if fault_in(look, limits)]


def test_lost_lines_are_an_error_however_long_the_strip(station, picture):
    strip = picture(height=9000, width=100)
    assert station()(strip).passed
    assert station()(filled(strip, slice(4000, 4040), 0)).code is Code.INCOMPLETE
