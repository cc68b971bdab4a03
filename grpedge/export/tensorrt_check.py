"""Holds an engine against the reference, on the user's pictures and on one of our own."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from grpedge.agreement import HALF, Tolerance, before_nms, compare, head_spread
from grpedge.backends.base import Backend
from grpedge.backends.cuda_self_test import float32_backend, probe_picture
from grpedge.detections import Detections, Thresholds
from grpedge.errors import GrpEdgeError
from grpedge.export.tensorrt_onnx import Shapes, engine_onnx
from grpedge.frames import Frame
from grpedge.graph.model import Model

_PICTURES = 4
_LEADING = Thresholds(conf=0, iou=1, max_detections=32)
_LOG_SPAN = 100  # takes the logarithm of any float32 score onto [0, 1], where `compare` expects scores
_LEAST_INT8_SHARE = 0.5  # one value rounded the other way moves some candidates far


class Reference:
    """A few frames that the engine can take, and what it should find in them.

    That is what the model finds in float32 or, with `int8`, what the quantized network finds on the CPU. What
    quantizing costs is another question, which only labelled pictures answer.
    """

    def __init__(self, model: Model, shapes: Shapes, frames: Sequence[Frame] = (), int8: bool = False) -> None:
        self._shapes, self._int8 = shapes, int8
        probe = Frame(probe_picture(shapes.canvas, shapes.grey))
        self.frames = [_suited(frame, shapes) for frame in [*frames[:_PICTURES], probe]]
        backend = float32_backend(model)
        # A small score's logarithm is a logit, and a centre moves by at most half a cell for each unit of its logit.
        logit_error = HALF.head * head_spread(backend.heads(self.frames, shapes.canvas))
        box_px = HALF.box_px + logit_error * model.card.heads[-1].stride / 2
        self._tolerance = Tolerance(box_px, logit_error / _LOG_SPAN, HALF.head)
        if int8:
            from grpedge.backends.tensorrt_on_cpu import EngineOnCpu

            backend = EngineOnCpu(engine_onnx(model, shapes, "none", "int8").SerializeToString(), "the INT8 network")
        self._candidates = backend.detect(self.frames, shapes.canvas, before_nms(_LEADING))

    def check(self, engine: Backend) -> str:
        """Says what agreed, or raises GrpEdgeError. The best candidates count too: a good part has no detections."""
        whose = "the quantized model's" if self._int8 else "the float32 model's"
        share = self.share(engine)
        if share < (_LEAST_INT8_SHARE if self._int8 else 1):
            raise GrpEdgeError(f"only {share:.0%} of its best candidates are {whose}, so it is not handed over")
        verdict = f"{share:.0%} of its best candidates are {whose}"
        if self._int8:
            return verdict
        usual, canvas = Thresholds(), self._shapes.canvas
        results = [
            compare(found, expected.select(expected.scores > usual.conf), usual, HALF, canvas)
            for found, expected in zip(engine.detect(self.frames, canvas, usual), self._candidates, strict=True)
        ]
        if differences := [difference for result in results for difference in result.differences]:
            raise GrpEdgeError(f"its detections are not {whose}, so it is not handed over: {differences[0]}")
        if matched := sum(result.matched for result in results):
            box_px, score = max(each.box_error_px for each in results), max(each.score_error for each in results)
            verdict += f", and its detections ({matched}) agree within {box_px:.2f} px and {score:.4f} in score"
        return verdict

    def share(self, engine: Backend) -> float:
        """How many of the engine's best candidates, however weak, are right: in a full batch, and then a short one."""
        order = [index % len(self.frames) for index in range(max(self._shapes.batch + 1, len(self.frames)))]
        found = engine.detect([self.frames[index] for index in order], self._shapes.canvas, _LEADING)
        return float(np.mean([self._share(each, self._candidates[i]) for i, each in zip(order, found, strict=True)]))

    def _share(self, found: Detections, expected: Detections) -> float:
        count = min(len(expected), _LEADING.max_detections)
        if len(found) != count or not count:
            return float(len(found) == count)
        found, expected = _by_log_score(found), _by_log_score(expected)
        matched = compare(found, expected, _LEADING, self._tolerance, self._shapes.canvas).matched
        in_rank = np.abs(found.scores - expected.scores[:count]) <= self._tolerance.score
        return min(matched, int(in_rank.sum())) / count


def _by_log_score(found: Detections) -> Detections:
    """Without classes, since on a background they tie."""
    return replace(found, scores=1 + np.log(found.scores) / _LOG_SPAN, class_ids=np.zeros_like(found.class_ids))


def _suited(frame: Frame, shapes: Shapes) -> Frame:
    pixels = frame.to_8_bits()
    if shapes.grey and not frame.grey:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    if shapes.frame:
        pixels = cv2.resize(pixels, shapes.frame[::-1])
    return Frame(pixels.astype(np.uint16) * 16, 12) if shapes.deep else Frame(pixels)
