"""Holds an engine against the float32 reference, on the user's pictures and on one of our own."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from grpedge.agreement import HALF, Agreement, Tolerance, before_nms, compare, head_spread
from grpedge.backends.base import Backend
from grpedge.backends.cuda_self_test import float32_backend, probe_picture
from grpedge.detections import Detections, Thresholds, finish
from grpedge.export.tensorrt_onnx import Shapes
from grpedge.frames import Frame
from grpedge.geometry import Letterbox
from grpedge.graph.decode import decode
from grpedge.graph.model import Model

_PICTURES = 4
_LEADING = Thresholds(conf=0, iou=1, max_detections=32)
_LOG_SPAN = 100  # takes the logarithm of any float32 score onto [0, 1], where `compare` expects scores
# The largest error of a logit, as a share of the logits' spread. INT8's accuracy is measured apart, on labels.
_LOGIT_ERRORS = {"fp16": HALF.head, "int8": 0.5}


class Reference:
    """What the model gives in float32 for a few frames that the engine can take."""

    def __init__(self, model: Model, shapes: Shapes, frames: Sequence[Frame] = ()) -> None:
        self._card, self._shapes = model.card, shapes
        probe = Frame(probe_picture(shapes.canvas, shapes.grey))
        self.frames = [_suited(frame, shapes) for frame in [*frames[:_PICTURES], probe]]
        self._heads = float32_backend(model).heads(self.frames, shapes.canvas)

    def check(self, engine: Backend) -> Agreement:
        """Compare the detections, and then the best candidates however weak: a good part has no detections at all."""
        canvas, usual = self._shapes.canvas, Thresholds()
        logit_error = _LOGIT_ERRORS[engine.precision] * head_spread(self._heads)
        # A centre moves by at most half a cell for each unit of its logit, and a score has two logits.
        box_px = HALF.box_px + logit_error * self._card.heads[-1].stride / 2
        leading = Tolerance(box_px, 2 * logit_error / _LOG_SPAN, 0)
        # One full batch, and then a short one.
        order = [index % len(self.frames) for index in range(max(self._shapes.batch + 1, len(self.frames)))]
        frames, results = [self.frames[index] for index in order], []
        for index, found in zip(order, engine.detect(frames, canvas, _LEADING), strict=True):
            expected = _by_log_score(self._candidates(index, _LEADING))
            result = compare(_by_log_score(found), expected, _LEADING, leading, canvas)
            if not result or not result.matched:
                difference = f"its {_LEADING.max_detections} best candidates in picture {index + 1} are not the model's"
                return replace(result, differences=(difference,))
        if engine.precision != "int8":
            for index, found in zip(order, engine.detect(frames, canvas, usual), strict=True):
                results.append(compare(found, self._candidates(index, usual), usual, HALF, canvas))
        return Agreement(
            sum(result.matched for result in results[: len(self.frames)]),
            max((result.box_error_px for result in results), default=0),
            max((result.score_error for result in results), default=0),
            tuple(difference for result in results for difference in result.differences),
        )

    def _candidates(self, index: int, thresholds: Thresholds) -> Detections:
        frame = self.frames[index]
        candidates = decode([head[index] for head in self._heads], self._card.heads, thresholds.conf)
        box = Letterbox.fit(frame.height, frame.width, self._shapes.canvas)
        return finish(candidates, box, before_nms(thresholds), self._card.class_names)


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
