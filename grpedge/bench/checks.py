"""Nothing is timed until it has been seen to give the right answer."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec

from grpedge.agreement import FLOAT32, HALF, before_nms, compare
from grpedge.backends.base import Backend
from grpedge.detections import Detections, Thresholds
from grpedge.errors import GrpEdgeError
from grpedge.frames import Frame
from grpedge.geometry import Canvas, box_iou
from grpedge.graph.model import Model

_PICTURES = 4
_LEADING = Thresholds(conf=0, iou=1, max_detections=20)
_SAME_PLACE = 0.5
_LEAST_SHARE = 0.7


class Reference:
    """The plainest float32 form of a model that this machine can run."""

    def __init__(self, model: Model, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> None:
        from grpedge.bench.peers import cpu_peers

        name = "OpenVINO on plain ONNX, fp32" if find_spec("openvino") else "PyTorch eager, fp32"
        backend = next(peer for peer in cpu_peers(model, canvas) if peer.name == name).open()
        self._frames, self._canvas, self._thresholds = frames[:_PICTURES], canvas, thresholds
        self._candidates = backend.detect(self._frames, canvas, before_nms(thresholds))
        self._leading = backend.detect(self._frames, canvas, Thresholds(0, 1, 3 * _LEADING.max_detections))

    def check(self, backend: Backend) -> str:
        """Says what agreed, or raises GrpEdgeError. The best candidates count too, since a good part has no detections."""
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
    """A box that lies wholly in the padding has no area, and is left out."""
    boxes = found.boxes[(found.boxes[:, 2:] > found.boxes[:, :2]).all(axis=1)]
    if not len(boxes):
        return float(len(found) > 0)
    return float((box_iou(boxes, reference.boxes).max(axis=1, initial=0) > _SAME_PLACE).mean())
