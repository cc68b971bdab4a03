"""Nothing is timed until it has been seen to give the right answer."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np

from grpedge.agreement import FLOAT32, HALF, before_nms, compare
from grpedge.backends.base import Backend
from grpedge.bench.peers import cpu_peers
from grpedge.detections import Detections, Thresholds
from grpedge.errors import GrpEdgeError
from grpedge.frames import Frame
from grpedge.geometry import Canvas, box_areas, box_iou
from grpedge.graph.model import Model

_PICTURES = 4
_LEADING = Thresholds(conf=0, iou=1, max_detections=20)
_SAME_PLACE = 0.5  # IoU
_SAME_SCORE = 1.5  # as a factor
_LEAST_SCORE = 1e-3
_LEAST_SHARE = 0.7


class Reference:
    """The plainest float32 form of a model that this machine can run."""

    def __init__(self, model: Model, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> None:
        name = "OpenVINO on plain ONNX, fp32" if find_spec("openvino") else "PyTorch eager, fp32"
        backend = next(peer for peer in cpu_peers(model, canvas) if peer.name == name).open()
        self._frames, self._canvas, self._thresholds = frames[:_PICTURES], canvas, thresholds
        self._candidates = backend.detect(self._frames, canvas, before_nms(thresholds))
        self._leading = backend.detect(self._frames, canvas, Thresholds(0, 1, 3 * _LEADING.max_detections))

    def check(self, backend: Backend) -> str:
        """Says what agreed, or raises GrpEdgeError. The best candidates count too: a good part has no detections."""
        leading = backend.detect(self._frames, self._canvas, _LEADING)
        share = sum(map(_share_among, leading, self._leading)) / len(leading)
        if share < _LEAST_SHARE:
            raise GrpEdgeError(f"only {share:.0%} of its best candidates are the float32 reference's")
        if backend.precision in ("bf16", "int8"):
            return f"{share:.0%} of its best candidates are the float32 reference's"
        # On a GPU, PyTorch's float32 convolutions round to TF32.
        tolerance = FLOAT32 if backend.name == "cpu" and backend.precision == "fp32" else HALF
        matched = 0
        for found, expected in zip(
            backend.detect(self._frames, self._canvas, self._thresholds), self._candidates, strict=True
        ):
            agreement = compare(found, expected, self._thresholds, tolerance, self._canvas)
            if not agreement:
                raise GrpEdgeError(f"it differs from the float32 reference: {agreement.differences[0]}")
            matched += agreement.matched
        return f"its best candidates and its {matched} detections are the float32 reference's"


def _share_among(found: Detections, reference: Detections) -> float:
    """The share of boxes that the reference has in about the same place, with about the same score."""
    # A box that lies wholly in the padding has no area, and is left out.
    found = found.select(box_areas(found.boxes) > 0)
    if not len(found):
        return float(not len(reference) or bool((box_areas(reference.boxes) == 0).any()))
    ratio = (found.scores[:, None] + _LEAST_SCORE) / (reference.scores[None] + _LEAST_SCORE)
    alike = (box_iou(found.boxes, reference.boxes) > _SAME_PLACE) & (np.maximum(ratio, 1 / ratio) < _SAME_SCORE)
    return float(alike.any(axis=1).mean())
