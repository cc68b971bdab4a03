"""The `cpu` back end: OpenVINO on our ONNX. It needs no torch."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from grpedge.backends.base import Backend, Options
from grpedge.backends.cpu_networks import ExportedNetworks, ModelNetworks, Networks, is_for_tensorrt
from grpedge.backends.cpu_request import Request
from grpedge.backends.cpu_runtime import compile_cached, cores, openvino_config, processor
from grpedge.detections import Detections, Thresholds, finish
from grpedge.errors import UnavailableError, UsageError
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.graph.decode import anchor_table, decode_rows
from grpedge.graph.model import Model, load_model

_OWN_NETWORKS = 4  # later canvases share one network that takes any, since compiling takes a second or two
_KEPT_REQUESTS = 32
# With less than this for each thread, meeting after every layer costs more than sharing the layer saves.
_LEAST_FLOPS_A_THREAD = {"fp32": 1e8, "bf16": 2e8, "fp16": 2e8, "int8": 3e8}
_FRAMES_THAT_REPAY_COMPILING = 48


class CpuBackend(Backend):
    """One frame has all the cores that it can use. In a long run of batches, each core takes frames of its own."""

    name = "cpu"

    def __init__(self, model: Model | Networks, options: Options | None = None) -> None:
        options = options or Options()
        if options.threads is not None and options.threads < 1:
            raise UsageError(f"threads {options.threads}: it must be at least 1")
        self._networks: Networks = ModelNetworks(model) if isinstance(model, Model) else model
        if options.precision == "int8" and "int8" not in self._networks.precisions:
            raise UnavailableError("precision int8 needs a calibrated model: make one with `grpedge compress`")
        self.card, self.canvas = self._networks.card, self._networks.canvas
        self.precisions = self._networks.precisions
        self.precision = options.choose_precision(self.name, self.precisions)
        self.hardware = processor()
        self._threads = options.threads
        self._cores = min(options.threads or cores(), cores())
        self.preferred_batch = 16 * self._cores
        self._requests: OrderedDict[tuple[Canvas, bool, bool], list[Request]] = OrderedDict()
        self._own: set[tuple[Canvas, bool]] = set()
        self._for_any_canvas: dict[bool, Any] = {}
        self._batched: Counter[Canvas] = Counter()

    def detect(self, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> list[Detections]:
        table = anchor_table(self.card.heads, canvas)
        return [
            finish(decode_rows(request.logits, table, thresholds.conf), box, thresholds, self.card.class_names)
            for request, box in self._run(frames, canvas)
        ]

    def heads(self, frames: Sequence[Frame], canvas: Canvas) -> list[np.ndarray]:
        results = [[head.copy() for head in request.heads] for request, _ in self._run(frames, canvas)]
        return [np.concatenate(head) for head in zip(*results, strict=True)]

    def request_for(self, frame: Frame, canvas: Canvas, *, profile: bool = False) -> tuple[Request, Frame]:
        """A request that can load this frame, and the frame as it takes it, for timing the stages one by one."""
        frame = self._simplest(frame)
        grey = frame.grey and self._networks.takes_grey
        if profile:
            return Request(self._compiled(canvas, grey, profile=True), self.card, canvas), frame
        return self._pool(canvas, grey, False)[0], frame

    def _run(self, frames: Sequence[Frame], canvas: Canvas) -> Iterator[tuple[Request, Letterbox]]:
        """Each frame's finished request, in order. It is reused once the next one is asked for."""
        overlap = False
        if len(frames) > 1 and self._cores > 1:
            self._batched[canvas] += len(frames)
            overlap = self._batched[canvas] > _FRAMES_THAT_REPAY_COMPILING
        running: deque[tuple[Request, Letterbox]] = deque()
        try:
            for index, frame in enumerate(map(self._simplest, frames)):
                pool = self._pool(canvas, frame.grey and self._networks.takes_grey, overlap)
                if len(running) == len(pool):
                    running[0][0].wait()
                    yield running.popleft()
                request = pool[index % len(pool)]
                box = request.load(frame)
                if overlap:
                    request.start()
                    running.append((request, box))
                else:
                    request.run()
                    yield request, box
            while running:
                running[0][0].wait()
                yield running.popleft()
        finally:
            for request, _ in running:
                request.wait()

    def _simplest(self, frame: Frame) -> Frame:
        """A grey picture saved with three equal channels needs only a third of the preprocessing and the stem."""
        if frame.grey or not self._networks.takes_grey:
            return frame
        pixels = frame.pixels
        middle = pixels[len(pixels) // 2]
        if not middle[:, 0].tobytes() == middle[:, 1].tobytes() == middle[:, 2].tobytes():
            return frame
        grey = cv2.extractChannel(pixels, 0)
        equal = cv2.norm(pixels, cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR), cv2.NORM_INF) == 0
        return replace(frame, pixels=grey) if equal else frame

    def _pool(self, canvas: Canvas, grey: bool, overlap: bool) -> list[Request]:
        key = canvas, grey, overlap
        if key not in self._requests:
            if len(self._own) < _OWN_NETWORKS:
                self._own.add((canvas, grey))
            if overlap or (canvas, grey) in self._own:
                compiled = self._compiled(canvas, grey, overlap=overlap)
            else:
                compiled = self._for_any_canvas[grey] = self._for_any_canvas.get(grey) or self._compiled(None, grey)
            # Twice the streams, so that the next frame is always ready.
            count = 2 * compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") if overlap else 1
            self._requests[key] = [Request(compiled, self.card, canvas) for _ in range(count)]
            if len(self._requests) > _KEPT_REQUESTS:
                del self._requests[next(old for old in self._requests if old[2] or old[:2] not in self._own)]
        self._requests.move_to_end(key)
        return self._requests[key]

    def _compiled(self, canvas: Canvas | None, grey: bool, *, overlap: bool = False, profile: bool = False) -> Any:
        useful = max(1, int(self._networks.flops(canvas or self.card.size) / _LEAST_FLOPS_A_THREAD[self.precision]))
        config = openvino_config(self.precision, useful if useful < self._cores and not overlap else self._threads)
        config |= {"PERFORMANCE_HINT": "THROUGHPUT" if overlap else "LATENCY", "PERF_COUNT": profile}
        if overlap:
            config["NUM_STREAMS"] = str(self._cores)
        identity = f"{self._networks.identity} {canvas} {grey} {self.precision}"
        return compile_cached(identity, lambda: self._networks.compile(canvas, grey, self.precision, config), config)


def open_backend(path: Path, options: Options) -> Backend:
    if not path.is_dir() and path.suffix.lower() not in (".onnx", ".xml"):
        return CpuBackend(load_model(path), options)
    if path.suffix.lower() == ".onnx" and is_for_tensorrt(path):
        from grpedge.backends import tensorrt_on_cpu

        return tensorrt_on_cpu.open_backend(path, options)
    return CpuBackend(ExportedNetworks(path), options)
