from pathlib import Path

import numpy as np
import pytest

from grpedge.data import Sample
from grpedge.geometry import Canvas
from grpedge.training import layout
from grpedge.training.pieces import Piece


def samples(height, width, *sizes_wh):
    return [Sample(Path("a.png"), width, height, np.array([[0.0, 0, *size]]), np.array([0])) for size in sizes_wh]


@pytest.mark.parametrize(
    ("picture", "defect", "canvas"),
    [
        ((200, 200), 5, "224x224"),  # never enlarged beyond the next multiple of 32
        ((2048, 2448), 400, "288x320"),
        ((2048, 2448), 30, "704x832"),
        ((2048, 2448), 4, "1088x1280"),
        ((4000, 250), 100, "416x32"),
    ],
)
def test_the_size_follows_the_smallest_defects(picture, defect, canvas):
    labelled = samples(*picture, (defect, defect), (defect, defect), (150, 150))
    assert str(layout.trim(Canvas.parse(layout.choose_side(labelled)), labelled)) == canvas


def test_tiles_shrink_only_as_far_as_the_defects_allow():
    assert layout.needed_scale(samples(5000, 5000, (4, 4))) == 1
    assert layout.needed_scale(samples(5000, 5000, (40, 40))) == 0.25


@pytest.mark.parametrize("sizes", [[(20, 20)], [(6, 6), (400, 12), (14, 300), (90, 80), (500, 500)]])
def test_every_box_gets_an_anchor_of_its_shape(sizes):
    pieces = [Piece(sample) for sample in samples(1280, 1280, *sizes)]
    heads = layout.fit_anchors(pieces, Canvas(640, 640), (8, 16, 32), 3, turns=False)
    anchors = np.array([head.anchors_wh for head in heads]).reshape(9, 2)
    misfit = np.abs(np.log(np.array(sizes)[:, None] / 2 / anchors)).max(axis=2).min(axis=1)
    assert misfit.max() < np.log(1.5)
    assert len(np.unique(anchors, axis=0)) == 9 and (np.diff(anchors.prod(axis=1)) > -1).all()
