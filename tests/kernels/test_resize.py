"""resize and gamma against grpedge.preprocess."""

import numpy as np
import pytest
from acceptance.pixel_cases import PIXEL_CASES, PixelCase

from grpedge.compiler.host import HostExecutor
from grpedge.compiler.targets import INTERPRETER, target_for
from grpedge.errors import InputError
from grpedge.frames import Frame
from grpedge.preprocess import Preprocessing


@pytest.mark.parametrize("case", PIXEL_CASES, ids=lambda case: case.name)
def test_the_canvas_is_the_hosts(case):
    assert case.error(HostExecutor(case.program(INTERPRETER))) <= 1


def test_the_mean_is_gathered_from_a_gpus_many_tiles(strict):
    case = PixelCase("", (45, 70, 3))
    assert case.error(strict(case.program(target_for(90)))) <= 1


def test_the_comparison_tells_the_filters_apart():
    bilinear = PixelCase("", (101, 233, 3), Preprocessing("bilinear"))
    assert PixelCase("", (101, 233, 3)).error(HostExecutor(bilinear.program(INTERPRETER))) > 10


@pytest.mark.parametrize("gamma", ["auto", 1.0])
def test_a_frame_above_its_stated_depth_is_not_examined(gamma):
    executor = HostExecutor(PixelCase("", (), Preprocessing(gamma=gamma)).program(INTERPRETER))
    pixels = np.full((32, 64), 4095, np.uint16)
    executor.examine([Frame(pixels, 12)], 1.0)
    pixels[20, 30] = 4096
    with pytest.raises(InputError, match="bit depth"):
        executor.examine([Frame(pixels, 12)], 1.0)
