"""Raw head tensors to candidates on the host. The decode kernel must agree with this."""

import math
from collections.abc import Sequence

import numpy as np

from grpedge.detections import Candidates
from grpedge.errors import GrpEdgeError
from grpedge.graph.card import Head

NOT_FINITE = "the network gave values that are not finite, so the picture was not examined: try precision fp32"


def logit(probability: float) -> float:
    if not 0 < probability < 1:
        return math.copysign(math.inf, probability - 0.5)
    return math.log(probability / (1 - probability))


def decode(outputs: Sequence[np.ndarray], heads: Sequence[Head], conf: float) -> Candidates:
    """Decode one picture's heads, each [H, W, anchors * (5 + classes)] in float32, where the score is above `conf`."""
    rows, cells, anchors, ids = [], [], [], []
    first_id = 0
    for output, head in zip(outputs, heads, strict=True):
        if not np.isfinite(output).all():
            raise GrpEdgeError(NOT_FINITE)
        count = len(head.anchors_wh)
        logits = output.reshape(-1, output.shape[2] // count)
        # A score cannot exceed its objectness, so most anchors are dropped before any exponential.
        index = np.flatnonzero(logits[:, 4] > logit(conf))
        cell, anchor = np.divmod(index, count)
        y, x = np.divmod(cell, output.shape[1])
        rows.append(logits[index])
        cells.append(np.stack([x, y, np.full_like(x, head.stride)], axis=1))
        anchors.append(np.array(head.anchors_wh, np.float32)[anchor])
        ids.append(first_id + index)
        first_id += len(logits)
    logits, grid = np.concatenate(rows), np.concatenate(cells).astype(np.float32)
    unit = 0.5 + 0.5 * np.tanh(0.5 * logits)
    scores = unit[:, 4] * unit[:, 5:].max(axis=1)
    centre = (2 * unit[:, :2] - 0.5 + grid[:, :2]) * grid[:, 2:]
    half = 2 * unit[:, 2:4] ** 2 * np.concatenate(anchors)
    keep = scores > conf
    boxes = np.concatenate([centre - half, centre + half], axis=1)
    return Candidates(boxes[keep], scores[keep], logits[keep, 5:].argmax(axis=1), np.concatenate(ids)[keep])
