"""Raw head tensors to candidates on the host. The decode kernel must agree with this."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from grpedge.detections import Candidates
from grpedge.errors import GrpEdgeError
from grpedge.geometry import Canvas
from grpedge.graph.card import Head

NOT_FINITE = "the network gave values that are not finite, so the picture was not examined: try precision fp32"


def logit(probability: float) -> float:
    if not 0 < probability < 1:
        return math.copysign(math.inf, probability - 0.5)
    return math.log(probability / (1 - probability))


@lru_cache(64)
def anchor_table(heads: tuple[Head, ...], canvas: Canvas) -> np.ndarray:
    """A row for each anchor id: its cell's centre x and y, its stride, and half its width and height."""
    tables = []
    for head in heads:
        table = np.empty(
            (canvas.height // head.stride, canvas.width // head.stride, len(head.anchors_wh), 5), np.float32
        )
        table[..., 0] = (np.arange(table.shape[1])[:, None] + 0.5) * head.stride
        table[..., 1] = (np.arange(table.shape[0])[:, None, None] + 0.5) * head.stride
        table[..., 2] = head.stride
        table[..., 3:] = np.divide(head.anchors_wh, 2)
        tables.append(table.reshape(-1, 5))
    return np.concatenate(tables)


def decode_rows(logits: np.ndarray, table: np.ndarray, conf: float) -> Candidates:
    """Decode one picture's float32 logits, one for each row of its `anchor_table`, where the score is above `conf`."""
    if not np.isfinite(logits).all():
        raise GrpEdgeError(NOT_FINITE)
    # A score cannot exceed its objectness, so most anchors are dropped before any exponential.
    (ids,) = (logits[:, 4] > logit(conf)).nonzero()
    rows = logits.take(ids, axis=0)
    doubled = np.tanh(0.5 * rows) + 1  # twice the sigmoid
    scores = 0.25 * doubled[:, 4] * doubled[:, 5:].max(axis=1)
    (keep,) = (scores > conf).nonzero()
    ids, doubled = ids[keep], doubled.take(keep, axis=0)
    anchors = table.take(ids, axis=0)
    centre = (doubled[:, :2] - 1) * anchors[:, 2:3] + anchors[:, :2]
    half = np.square(doubled[:, 2:4]) * anchors[:, 3:]
    boxes = np.concatenate([centre - half, centre + half], axis=1)
    return Candidates(boxes, scores[keep], rows[:, 5:].argmax(axis=1)[keep], ids)


def decode(outputs: Sequence[np.ndarray], heads: Sequence[Head], conf: float) -> Candidates:
    """Decode one picture's heads, each [H, W, anchors * (5 + classes)] in float32, where the score is above `conf`."""
    rows = [
        output.reshape(-1, output.shape[2] // len(head.anchors_wh)) for output, head in zip(outputs, heads, strict=True)
    ]
    canvas = Canvas(outputs[0].shape[0] * heads[0].stride, outputs[0].shape[1] * heads[0].stride)
    return decode_rows(np.concatenate(rows), anchor_table(tuple(heads), canvas), conf)
