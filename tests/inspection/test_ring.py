import cv2
import numpy as np
import pytest

from grpedge import Frame
from grpedge.inspection import Code, FrameLimits, Region
from grpedge.inspection.ring import locate
from grpedge.pictures import find_pictures, read_picture

RING = Region(ring=(20, 40))


@pytest.fixture
def washer(picture):
    def make(x, y, defect=None, size=150, outer=40):
        pixels, radius = picture(height=size, width=size), np.hypot(*(np.mgrid[:size, :size].T + 0.5 - (x, y)).T)
        pixels = np.where(((outer / 2 < radius.T) & (outer > radius.T))[:, :, None], pixels // 2 + 110, pixels // 4)
        if defect:
            pixels[y + defect[1] - 2 : y + defect[1] + 2, x + defect[0] - 2 : x + defect[0] + 2] = 0, 0, 230
        return pixels

    return make


@pytest.mark.parametrize(("x", "y"), [(45, 50), (100, 70), (75, 105)])
def test_the_ring_follows_the_part(station, washer, x, y):
    inspector = station(inspect=(RING,))
    result = inspector(washer(x, y, (0, 30)))
    assert result.code is Code.DEFECT and result.views[0].centre == pytest.approx((x, y), abs=0.5)
    assert inspector(washer(x, y, (3, 0))).passed
    assert inspector(washer(x, y, (37, -37))).passed


def test_a_large_part_is_found_as_exactly(washer):
    found = locate(Frame.of(washer(431, 377, size=800, outer=300)), Region(ring=(150, 280)), None)
    assert found.centre == pytest.approx((431, 377), abs=2) and found.radius == pytest.approx(300, abs=5)


def test_the_callers_centre_stands_if_a_part_is_there(station, washer):
    inspector = station(inspect=(RING,))
    assert inspector(washer(50, 50), centre=(51, 49)).views[0].centre == (51, 49)
    assert inspector(washer(50, 50), centre=(100, 100)).code is Code.NO_PART


def test_no_part_is_never_a_pass(station, washer, picture):
    inspector = station(inspect=(RING,), frames=FrameLimits(ring_level=(100, 255)))
    square = cv2.rectangle(picture(height=150, width=150) // 4, (35, 35), (115, 115), (200,) * 3, -1)
    empty_nest = 255 - washer(70, 70)
    for pixels in (picture(), picture() * 0 + 90, washer(70, 70, outer=22), square, empty_nest):
        assert inspector(pixels).code is Code.NO_PART
    assert inspector(washer(30, 70)).code in (Code.NO_PART, Code.INCOMPLETE)


def test_every_real_disc_is_found(shared):
    for path in find_pictures([shared / "data/aluminium-sheet"])[::3]:
        assert 170 < locate(read_picture(path), Region(ring=(0, 170)), None).radius < 210


def test_a_part_far_from_the_middle_of_a_very_wide_frame_is_found(washer):
    pixels = cv2.copyMakeBorder(washer(75, 75), 0, 0, 33_000, 0, cv2.BORDER_CONSTANT, value=(30, 30, 30))
    assert locate(Frame.of(pixels), RING, None).centre == pytest.approx((33_075, 75), abs=0.5)
