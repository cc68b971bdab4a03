"""The `triton` back end: our fused kernels, as one CUDA graph on a GPU, or else in Triton's interpreter."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from grpedge.backends.base import Backend, Options
from grpedge.backends.triton_check import DisagreementError, check_on_device
from grpedge.compiler.build import compile_plan
from grpedge.compiler.cubins import Progress
from grpedge.compiler.driver import Device
from grpedge.compiler.executor import Executor
from grpedge.compiler.frames import split_heads
from grpedge.compiler.gpu import GpuExecutor
from grpedge.compiler.host import HostExecutor
from grpedge.compiler.plan import Planner
from grpedge.compiler.program import Launch
from grpedge.compiler.targets import INTERPRETER
from grpedge.compiler.tune import TILES_TRIED, recall_times, tune
from grpedge.detections import Detections, Thresholds, finish
from grpedge.devices import find_gpus
from grpedge.errors import UnavailableError
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.graph.model import Model, load_model

_KEPT_PROGRAMS = 8
_BATCHES = (1, 8, 32)  # a Program is planned for the first of these that holds the frames
_MOST_PIXELS = 32 * 640 * 640  # in a batch of several
_log = logging.getLogger("grpedge")


@dataclass(frozen=True)
class _Shape:
    """What a Program is planned for."""

    canvas: Canvas
    batch: int
    grey: bool


class TritonBackend(Backend):
    """`fuse` is the planner's: auto, all or none."""

    name = "triton"
    fallback = ""  # why a fused plan was given up, if one was

    def __init__(self, model: Model, options: Options | None = None, fuse: str = "auto") -> None:
        options = options or Options()
        self.card = model.card
        self.precision = options.choose_precision(self.name, ["fp16"])
        self._model, self._fuse = model, fuse
        self._executors: OrderedDict[_Shape, Executor] = OrderedDict()
        gpus = find_gpus()
        if not 0 <= options.device < max(len(gpus), 1):
            raise UnavailableError(f"device {options.device}: the NVIDIA driver shows {len(gpus)} GPUs")
        self._device = Device(options.device) if gpus else None
        self.on_gpu = self.takes_device_frames = bool(gpus)
        self.target = self._device.target() if self._device else INTERPRETER
        self.preferred_batch = _BATCHES[1] if gpus else 1
        self.hardware = self._device.name if self._device else "the CPU, in Triton's interpreter (no GPU found: slow)"

    def detect(self, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> list[Detections]:
        return [
            finish(found, Letterbox.fit(frame.height, frame.width, canvas), thresholds, self.card.class_names)
            for executor, part in self._parts(frames, canvas)
            for frame, found in zip(part, executor.examine(part, thresholds.conf), strict=True)
        ]

    def heads(self, frames: Sequence[Frame], canvas: Canvas) -> list[np.ndarray]:
        logits = []
        for executor, part in self._parts(frames, canvas):
            logits.append(np.empty((len(part), executor.program.anchors, 5 + len(self.card.class_names)), np.float32))
            executor.examine(part, 1.0, logits[-1])
        return split_heads(np.concatenate(logits), self.card, canvas)

    def time_launches(self, frames: Sequence[Frame], canvas: Canvas) -> list[tuple[Launch, float]]:
        """Each launch with its seconds for these frames together, or for as many of them as one Program takes."""
        executor, part = next(self._parts(frames, canvas))
        executor.examine(part, Thresholds().conf)
        return list(zip(executor.program.launches, executor.time_launches(len(part)), strict=True))

    def tune(
        self, frames: Sequence[Frame], canvas: Canvas, progress: Progress | None = None, tiles: int = TILES_TRIED
    ) -> None:
        """Time the candidates for frames like these on the GPU. Later runs, in any process, use the fastest."""
        if self._device:
            shape = self._shape(frames, canvas)
            tune(self._planner(shape, self._fuse), self._device, progress or _announce, tiles)
            if stale := self._executors.pop(shape, None):
                stale.close()

    def executor(self, frames: Sequence[Frame], canvas: Canvas) -> Executor:
        """The loaded Program for frames like these."""
        shape = self._shape(frames, canvas)
        if shape not in self._executors:
            if len(self._executors) == _KEPT_PROGRAMS:
                self._executors.popitem(last=False)[1].close()
            self._executors[shape] = self._load(shape)
        self._executors.move_to_end(shape)
        return self._executors[shape]

    def _parts(self, frames: Sequence[Frame], canvas: Canvas) -> Iterator[tuple[Executor, Sequence[Frame]]]:
        if frames:
            executor = self.executor(frames, canvas)
            for first in range(0, len(frames), executor.program.batch):
                yield executor, [*map(_readable, frames[first : first + executor.program.batch])]

    def _shape(self, frames: Sequence[Frame], canvas: Canvas) -> _Shape:
        batch = 1
        if self.on_gpu and len(frames) > 1:
            batch = next((size for size in _BATCHES if size >= len(frames)), _BATCHES[-1])
            batch = max(1, min(batch, _MOST_PIXELS // (canvas.height * canvas.width)))
        return _Shape(canvas, batch, all(frame.grey for frame in frames))

    def _planner(self, shape: _Shape, fuse: str) -> Planner:
        graph, card = self._model.graph, self.card
        return Planner(graph, shape.canvas, self.target, card=card, batch=shape.batch, grey=shape.grey, fuse=fuse)

    def _load(self, shape: _Shape) -> Executor:
        planner = self._planner(shape, self._fuse)
        if self._device is None:
            return HostExecutor(planner.plan().program)
        recall_times(planner, self._device)
        try:
            return self._checked(planner, self._device)
        except DisagreementError as error:
            if self._fuse != "auto":
                raise
            self.fallback = error.finding
            _log.warning("%s. Trying one launch for each layer, which is slower.", error.finding)
            return self._checked(self._planner(shape, "none"), self._device)

    def _checked(self, planner: Planner, device: Device) -> Executor:
        compiled = compile_plan(planner, _announce)
        executor = GpuExecutor(compiled, device.index)
        check_on_device(executor, compiled, self._model)
        return executor


def _announce(done: int, total: int) -> None:
    if done == 1:
        _log.warning("Compiling %d kernels for this GPU. They are kept, so this happens once.", total)


def _readable(frame: Frame) -> Frame:
    """An array that offers only DLPack is viewed through torch, without a copy."""
    if isinstance(frame.pixels, np.ndarray) or hasattr(frame.pixels, "__cuda_array_interface__"):
        return frame
    import torch

    return Frame(torch.from_dlpack(frame.pixels), frame.bit_depth, frame.mean)


def open_backend(path: Path, options: Options) -> Backend:
    return TritonBackend(load_model(path), options)
