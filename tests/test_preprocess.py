import cv2
import numpy as np
import pytest

from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.preprocess import Preprocessing, gamma_for_mean, resize, to_canvas, to_rgb_planes


@pytest.mark.parametrize("size", [224, 640])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_one_pixel_scratch_at_any_offset_of_five_megapixels_survives(size, axis):
    shape, spacing = (2048, 2448), 47
    box = Letterbox.fit(*shape, Canvas(size, size))
    scale = (box.height, box.width)[axis] / shape[axis]

    def faintest(method):
        depths = []
        for first in range(spacing):
            pixels = np.full(shape, 200, np.uint8)
            pixels.swapaxes(0, axis)[first::spacing] = 0
            profile = 200 - resize(Frame(pixels), box, method).swapaxes(0, axis)[:, 5].astype(int)
            cells = ((np.arange(first, shape[axis], spacing) + 0.5) * scale).astype(int)
            depths += [profile[max(0, cell - 1) : cell + 2].max() for cell in cells]
        assert len(depths) == shape[axis]
        return min(depths)

    # At worst the scratch is shared between two cells.
    assert faintest("area") >= 200 * scale / 2 - 1
    assert faintest("bilinear") == 0


@pytest.mark.parametrize(("mean", "gamma"), [(0.5, 1), (0.25, 0.5), (0.5**0.5, 2), (0, 0.4), (1, 2.5)])
def test_gamma_takes_the_mean_to_mid_grey_within_limits(mean, gamma):
    assert gamma_for_mean(mean) == pytest.approx(gamma)


def test_padding_neither_enters_the_mean_nor_gets_gamma():
    levels = to_canvas(Frame(np.full((10, 64), 64, np.uint8)), Canvas(64, 64), Preprocessing())
    np.testing.assert_allclose(levels[27:37], 0.5, atol=1e-6)
    np.testing.assert_allclose(np.delete(levels, slice(27, 37), 0), 114 / 255)


def test_a_tile_uses_its_frames_mean():
    tile = Frame(np.full((32, 32), 64, np.uint8), mean=0.5)
    np.testing.assert_allclose(to_canvas(tile, Canvas(32, 32), Preprocessing()), 64 / 255, atol=1e-6)


def test_full_depth_reaches_gamma():
    ramp = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    levels = to_canvas(Frame.of(ramp, 12), Canvas(32, 32), Preprocessing(gamma=0.5))
    np.testing.assert_allclose(levels, np.sqrt(ramp / 4095), atol=1e-6)


def test_the_network_gets_rgb():
    blue = Frame(np.full((32, 32, 3), (255, 0, 0), np.uint8))
    assert to_rgb_planes(to_canvas(blue, Canvas(32, 32), Preprocessing()))[:, 0, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("shape", [(1000, 777), (613, 900, 3), (8223, 500), (9000, 300), (700, 20, 3)])
def test_a_large_frame_shrinks_as_opencv_would_shrink_it(shape, monkeypatch):
    monkeypatch.setattr(cv2, "getNumThreads", lambda: 1)
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    box = Letterbox.fit(*shape[:2], Canvas(32, 32))
    for pixels in (noise, noise[::-1, ::-1], np.full_like(noise, 255)):
        expected = cv2.resize(pixels, (box.width, box.height), interpolation=cv2.INTER_AREA).astype(int)
        error = np.abs(resize(Frame(pixels), box, "area") - expected)
        assert error.max() <= 1 and error.mean() < 0.01
