import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from grpedge.geometry import Canvas
from grpedge.training.augment import compose
from grpedge.training.pieces import View
from grpedge.training.recipe import Augmentation

STILL = Augmentation(mosaic=0, flip=0, scale=0, stretch=0, translate=0, light=0)


def marked(colour=False):
    pixels = np.zeros((70, 110, 3) if colour else (70, 110), np.uint8)
    pixels[10:40, 20:36] = 255
    return View(pixels, np.array([[20.0, 10, 36, 40]]), np.array([3]))


@given(st.integers(0, 10**6), st.sampled_from([1, 4]), st.booleans())
def test_boxes_follow_their_pixels(seed, count, colour):
    views = [marked(colour and not index) for index in range(count)]
    settings = Augmentation(turn=0.5, scale=0.4, light=0)
    made = compose(views, Canvas(128, 160), 1.2, settings, np.random.default_rng(seed))
    bright = np.atleast_3d(made.pixels)[:, :, 0] > 200
    assert set(made.class_ids) <= {3}
    for box in made.boxes_xyxy:
        left, top, right, bottom = (box + np.array([1.5, 1.5, -0.5, -0.5])).astype(int)
        assert bright[top:bottom, left:right].all()
        left, top, right, bottom = (box + np.array([0, 0, 1, 1])).astype(int)
        bright[top:bottom, left:right] = False
    # Only slivers of a defect that was cut off may be left without a box.
    assert bright.sum() < 12 * 65 * (count - len(made.boxes_xyxy)) + 1


def test_flips_and_turns_are_exact():
    view = View(
        np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8), np.array([[1.0, 2, 11, 22]]), np.array([0])
    )
    both = Augmentation(mosaic=0, flip=1, turn=1, scale=0, stretch=0, translate=0, light=0)
    made = compose([view], Canvas(64, 64), 1, both, np.random.default_rng(0))
    assert np.array_equal(made.pixels, view.pixels[::-1, ::-1].T)
    assert made.boxes_xyxy.tolist() == [[42, 53, 62, 63]]
    assert np.array_equal(compose([view], Canvas(64, 64), 1, STILL, np.random.default_rng(0)).pixels, view.pixels)
