"""What the labels decide before training: the input size, the scale of tiles, and the anchors."""

from collections.abc import Sequence

import numpy as np

from grpedge.data.dataset import Sample
from grpedge.geometry import Canvas
from grpedge.graph.card import Head
from grpedge.training.pieces import Piece

SMALL_DEFECT_PIXELS = 10  # the side that all but the smallest twentieth of the defects should have on the canvas
ANCHOR_REACH = 4.0  # a head can give up to this many times an anchor's side
LARGEST_SIDE = 1280
TILE_SIDE = 640
_SMALLEST_SIDE = 320
_FITTING_ROUNDS = 30


def needed_scale(samples: Sequence[Sample]) -> float:
    """The canvas pixels for each source pixel that keep small defects visible, up to 1."""
    return min(SMALL_DEFECT_PIXELS / _small_defect(samples, [1.0] * len(samples)), 1.0)


def small_defect_on(canvas: Canvas, samples: Sequence[Sample]) -> float:
    """The side of a small defect, in canvas pixels, when whole pictures are shown."""
    return _small_defect(samples, [Piece(sample).scale_on(canvas) for sample in samples])


def choose_side(samples: Sequence[Sample]) -> int:
    """The shortest longer side that keeps small defects visible, within limits, and without enlarging the pictures."""
    longer = [max(sample.height, sample.width) for sample in samples]
    needed = SMALL_DEFECT_PIXELS / _small_defect(samples, [1 / side for side in longer])
    return round(min(max(needed, _SMALLEST_SIDE), float(np.percentile(longer, 90)), LARGEST_SIDE))


def trim(square: Canvas, samples: Sequence[Sample]) -> Canvas:
    """The smallest canvas that holds every picture at the scale at which `square` would."""
    trimmed = [square.trimmed_to(*shape) for shape in {(sample.height, sample.width) for sample in samples}]
    return Canvas(max(canvas.height for canvas in trimmed), max(canvas.width for canvas in trimmed))


def _small_defect(samples: Sequence[Sample], scales: Sequence[float]) -> float:
    return float(np.percentile(np.sqrt(_sizes_wh(samples, scales).prod(axis=1)), 5))


def _sizes_wh(samples: Sequence[Sample], scales: Sequence[float]) -> np.ndarray:
    pairs = zip(samples, scales, strict=True)
    return np.concatenate([(sample.boxes_xyxy[:, 2:] - sample.boxes_xyxy[:, :2]) * scale for sample, scale in pairs])


def reaches(heads: Sequence[Head], pieces: Sequence[Piece], canvas: Canvas) -> bool:
    """Whether nearly every box has an anchor that a head can stretch or shrink to it."""
    anchors = np.concatenate([head.anchors_wh for head in heads])
    ratios = _sizes_on(canvas, pieces)[:, None] / anchors
    return bool((np.maximum(ratios, 1 / ratios).max(axis=2).min(axis=1) < ANCHOR_REACH).mean() >= 0.98)


def _sizes_on(canvas: Canvas, pieces: Sequence[Piece]) -> np.ndarray:
    return _sizes_wh([piece.sample for piece in pieces], [piece.scale_on(canvas) for piece in pieces])


def fit_anchors(
    pieces: Sequence[Piece], canvas: Canvas, strides: tuple[int, ...], count: int, turns: bool
) -> tuple[Head, ...]:
    """`count` anchors a level, by k-means on the logarithms of the boxes' sides, the smallest on the finest level."""
    sizes = _sizes_on(canvas, pieces)
    points = np.log(np.concatenate([sizes, sizes[:, ::-1]] if turns else [sizes]).clip(min=2))
    anchors = len(strides) * count
    # Blurred copies stand for what augmentation does to the sizes, and keep a few boxes from giving equal anchors.
    random = np.random.default_rng(0)
    points = random.choice(points, 4096) + random.normal(0, 0.2, (4096, 2))
    by_area = points[np.argsort(points.sum(axis=1))]
    centres = by_area[np.linspace(0, len(points) - 1, anchors + 2)[1:-1].astype(int)]
    for _ in range(_FITTING_ROUNDS):
        nearest = np.square(points[:, None] - centres).sum(axis=2).argmin(axis=1)
        centres = np.array([points[nearest == i].mean(axis=0) if i in nearest else centres[i] for i in range(anchors)])
    levels = np.exp(centres[np.argsort(centres.sum(axis=1))]).round(1).reshape(len(strides), count, 2)
    return tuple(Head(stride, tuple(map(tuple, level.tolist()))) for stride, level in zip(strides, levels, strict=True))
