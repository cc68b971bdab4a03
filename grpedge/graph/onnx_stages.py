"""Preprocessing, decoding and NMS in standard ONNX operators, for frames whose size is known only when they run.

Each stage gives what its counterpart on the host gives: geometry.py, preprocess.py, decode.py and detections.py.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from grpedge.detections import Thresholds
from grpedge.geometry import STRIDE, Canvas
from grpedge.graph.card import Card
from grpedge.graph.onnx_form import OnnxBuilder
from grpedge.preprocess import GAMMA_RANGE, MEAN_RANGE, PAD_LEVEL, Preprocessing


@dataclass(frozen=True)
class Placement:
    """A Letterbox as tensors: each is two integers, height first."""

    source: str
    size: str
    before: str
    after: str


def place(builder: OnnxBuilder, frames: str, canvas: Canvas, trim: bool) -> Placement:
    """`Letterbox.fit` for N x H x W x C frames, on the canvas or, with `trim`, on the least of it that holds them."""
    op, sides = builder.op, [canvas.height, canvas.width]
    source = op("Shape", frames, start=1, end=3)
    across, scaled = _swapped(builder, source), op("Mul", source, sides[::-1])
    # Whole numbers throughout, so that a half rounds to even exactly as it does in Python.
    floor = op("Div", scaled, across)
    past_half = op("Greater", op("Add", op("Mul", op("Mod", scaled, across), 2), op("Mod", floor, 2)), across)
    at_full_other = op("Max", op("Add", floor, builder.cast(past_half, np.int64)), 1)
    size = op("Where", op("LessOrEqual", _swapped(builder, at_full_other), sides[::-1]), sides, at_full_other)
    whole = op("Mul", op("Div", op("Add", size, STRIDE - 1), STRIDE), STRIDE) if trim else sides
    padding = op("Sub", whole, size)
    before = op("Div", padding, 2)
    return Placement(source, size, before, op("Sub", padding, before))


def preprocess(builder: OnnxBuilder, frames: str, placement: Placement, settings: Preprocessing) -> str:
    """uint8 frames, grey or BGR, to the float32 canvas as N x H x W x 3 in BGR order."""
    op = builder.op
    source, size = builder.cast(placement.source, np.float32), builder.cast(placement.size, np.float32)
    step = op("Div", source, size)
    window = builder.constant([1.0, 1.0])
    if settings.resize == "area":
        window = op("Where", op("GreaterOrEqual", op("ReduceMin", step), 1.0), step, window)
    levels = builder.cast(frames, np.float32)
    for side in (0, 1):
        levels = _resample(builder, levels, side + 1, *(op("Gather", each, side) for each in (source, size, window)))
    levels = op("Div", op("Clip", op("Round", levels), 0.0, 255.0), 255.0)
    if settings.gamma == "auto":
        mean = op("Clip", op("ReduceMean", op("ReduceMean", levels, [2]), [1, 3]), *MEAN_RANGE)
        levels = op("Pow", levels, op("Clip", op("Div", math.log(0.5), op("Log", mean)), *GAMMA_RANGE))
    elif settings.gamma != 1:
        levels = op("Pow", levels, float(settings.gamma))
    pads = op("Concat", [0], placement.before, [0, 0], placement.after, [0], axis=0)
    return op("Expand", op("Pad", levels, pads, PAD_LEVEL / 255), [1, 1, 1, 3])


def _resample(builder: OnnxBuilder, levels: str, axis: int, source: str, size: str, window: str) -> str:
    """The mean over a window around each new pixel, from a running sum. A window of one pixel is bilinear."""
    op = builder.op
    sums = op("CumSum", levels, axis, exclusive=1)
    centres = op("Mul", op("Add", op("Range", 0.0, size, 1.0), 0.5), op("Div", source, size))
    along = [-1, *[1] * (3 - axis)]
    edges, totals, parts = [], [], []
    for side in (-0.5, 0.5):
        edges.append(op("Min", op("Max", op("Add", centres, op("Mul", window, side)), 0.0), source))
        pixel = op("Min", op("Floor", edges[-1]), op("Sub", source, 1.0))
        index, share = builder.cast(pixel, np.int64), op("Reshape", op("Sub", edges[-1], pixel), along)
        totals.append(op("Gather", sums, index, axis=axis))
        parts.append(op("Mul", op("Gather", levels, index, axis=axis), share))
    covered = op("Add", op("Sub", totals[1], totals[0]), op("Sub", parts[1], parts[0]))
    return op("Div", covered, op("Reshape", op("Sub", edges[1], edges[0]), along))


def decode(builder: OnnxBuilder, heads: Sequence[str], card: Card) -> tuple[str, str, str]:
    """float32 N x H x W x C heads to every anchor's box [N, A, 4] on the canvas, score [N, A] and class [N, A]."""
    op, per_anchor = builder.op, 5 + len(card.class_names)
    boxes, rows = [], []
    for tensor, head in zip(heads, card.heads, strict=True):
        logits = op("Reshape", tensor, [0, 0, 0, len(head.anchors_wh), per_anchor])
        unit = op("Sigmoid", op("Slice", logits, [0], [4], [4]))
        sides = builder.cast(op("Shape", tensor, start=1, end=3), np.float32)
        y, x = (op("Range", -0.5, op("Sub", op("Gather", sides, side), 1.0), 1.0) for side in (0, 1))
        x_part, y_part = op("Mul", op("Reshape", x, [-1, 1, 1]), [1.0, 0.0]), op("Reshape", y, [-1, 1, 1, 1])
        cells = op("Add", x_part, op("Mul", y_part, [0.0, 1.0]))
        centre = op("Mul", op("Add", op("Mul", op("Slice", unit, [0], [2], [4]), 2.0), cells), float(head.stride))
        sizes = op("Slice", unit, [2], [4], [4])
        half = op("Mul", op("Mul", sizes, sizes), 2 * np.array(head.anchors_wh))
        boxes.append(op("Reshape", op("Concat", op("Sub", centre, half), op("Add", centre, half), axis=4), [0, -1, 4]))
        rows.append(op("Reshape", logits, [0, -1, per_anchor]))
    logits = op("Concat", *rows, axis=1)
    classes = op("Slice", logits, [5], [per_anchor], [2])
    best = op("Sigmoid", op("ReduceMax", classes, [2], keepdims=0))
    scores = op("Mul", op("Sigmoid", op("Gather", logits, 4, axis=2)), best)
    return op("Concat", *boxes, axis=1), scores, op("ArgMax", classes, axis=2, keepdims=0)


def all_finite(builder: OnnxBuilder, heads: Sequence[str]) -> str:
    """A bool for each frame."""
    op = builder.op
    total = op("Sum", *(op("ReduceSum", op("Abs", head), [1, 2, 3], keepdims=0) for head in heads))
    return op("Not", op("Or", op("IsNaN", total), op("IsInf", total)))


def suppress(
    builder: OnnxBuilder, decoded: tuple[str, str, str], placement: Placement, classes: int, thresholds: Thresholds
) -> str:
    """NMS within each class. A row for each detection: frame, x1, y1, x2, y2 in its own pixels, score and class."""
    op, (boxes, scores, class_ids) = builder.op, decoded
    is_best = op("Equal", op("Unsqueeze", class_ids, [1]), np.arange(classes)[:, None])
    by_class = op("Where", is_best, op("Unsqueeze", scores, [1]), -1.0)
    limits = [thresholds.max_detections], [float(thresholds.iou)], [float(thresholds.conf)]
    kept = op("NonMaxSuppression", boxes, by_class, *limits)
    where = op("Gather", kept, [0, 2], axis=1)
    source, size, before = (
        op("Gather", builder.cast(each, np.float32), [1, 0, 1, 0])
        for each in (placement.source, placement.size, placement.before)
    )
    in_source = op("Div", op("Sub", op("GatherND", boxes, where), before), op("Div", size, source))
    frame, class_id = (builder.cast(op("Gather", kept, [column], axis=1), np.float32) for column in (0, 1))
    score = op("Unsqueeze", op("GatherND", scores, where), [1])
    return op("Concat", frame, op("Min", op("Max", in_source, 0.0), source), score, class_id, axis=1)


def _swapped(builder: OnnxBuilder, pair: str) -> str:
    return builder.op("Gather", pair, [1, 0])
