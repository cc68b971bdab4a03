"""One frame in flight through a compiled OpenVINO model, in buffers that are allocated once."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

import cv2
import numpy as np

from grpedge.backends.cpu_runtime import openvino
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.graph.card import Card
from grpedge.preprocess import PAD_LEVEL, gamma_of, gamma_table, resize


class Request:
    """After a run, `logits` holds a row for each anchor, and `heads` are views of it."""

    def __init__(self, compiled: Any, card: Card, canvas: Canvas) -> None:
        self.compiled = compiled
        self._settings, self._canvas = card.preprocessing, canvas
        self._request = compiled.create_infer_request()
        self._in_cells = compiled.input().partial_shape[3].get_length() == 4
        self._in_bytes = compiled.input().element_type.bitwidth == 8
        cell, channels = (2, 4) if self._in_cells else (1, 3)
        self._request.get_input_tensor(0).shape = [1, canvas.height // cell, canvas.width // cell, channels]
        self._input = self._request.get_input_tensor(0).data[0]
        self._levels = np.empty((canvas.height, canvas.width), self._input.dtype) if self._in_cells else self._input
        self._box: Letterbox | None = None

        row = 5 + len(card.class_names)
        shapes = [(1, canvas.height // h.stride, canvas.width // h.stride, len(h.anchors_wh) * row) for h in card.heads]
        edges = list(accumulate((int(np.prod(shape)) for shape in shapes), initial=0))
        flat = np.empty(edges[-1], np.float32)
        self.logits = flat.reshape(-1, row)
        self.heads = [
            flat[start:stop].reshape(shape) for (start, stop), shape in zip(pairwise(edges), shapes, strict=True)
        ]
        for index, head in enumerate(self.heads):
            self._request.set_output_tensor(index, openvino().Tensor(head, shared_memory=True))

    def load(self, frame: Frame) -> Letterbox:
        """What `to_canvas` does, written straight into the network's input."""
        box = self._place(frame)
        resized = resize(frame, box, self._settings.resize)
        table = gamma_table(frame.full_scale, gamma_of(frame, resized, self._settings.gamma))
        if self._in_bytes:
            table = cv2.convertScaleAbs(table, alpha=255).ravel()
        if resized.ndim < self._levels.ndim:
            resized = cv2.cvtColor(resized, cv2.COLOR_GRAY2BGR)
        inside = self._levels[box.top : box.top + box.height, box.left : box.left + box.width]
        if resized.dtype == np.uint8:
            cv2.LUT(resized, table, dst=inside)
        else:
            inside[...] = table[resized]
        if self._in_cells:
            # Two neighbours in a row move as one number of twice the width.
            pair: Any = np.uint16 if self._in_bytes else np.float64
            pairs = self._levels.view(pair)
            cv2.merge([pairs[::2], pairs[1::2]], self._input.view(pair))
        return box

    def _place(self, frame: Frame) -> Letterbox:
        """A camera's frames all have one size, so the padding stays from one to the next."""
        if self._box is None or (self._box.source_height, self._box.source_width) != (frame.height, frame.width):
            self._box = Letterbox.fit(frame.height, frame.width, self._canvas)
            self._levels.fill(PAD_LEVEL if self._in_bytes else PAD_LEVEL / 255)
        return self._box

    def run(self) -> None:
        self._request.infer(share_outputs=True)

    def start(self) -> None:
        self._request.start_async()

    def wait(self) -> None:
        self._request.wait()
