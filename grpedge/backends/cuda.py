"""The `cuda` back end: the C++ runtime on a compiled Program. With a .grpx file it needs neither torch nor Triton."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from grpedge.backends.base import Backend, Options
from grpedge.compiler.frames import device_pixels, frame_record, split_heads
from grpedge.compiler.grpx import DETECTION, MAX_FILE_BYTES
from grpedge.detections import Detections, Thresholds
from grpedge.devices import OLDEST_CAPABILITY, find_gpus
from grpedge.errors import InputError, UnavailableError
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.card import Card
from grpedge.graph.model import load_model

SUFFIX = ".grpx"
_EXTENSION = "grpedge._runtime"
_NOT_BUILT = "the C++ runtime was not built with this package: install a C++17 compiler, then grpedge again"
_COMPILED_BATCH = 8
_KEPT_PROGRAMS = 4
_log = logging.getLogger("grpedge")


def gpu_problem(device: int = 0) -> str | None:
    """Why this back end cannot run here, or None if it can."""
    if find_spec(_EXTENSION) is None:
        return _NOT_BUILT
    gpus = find_gpus()
    if not 0 <= device < len(gpus):
        return f"there is no NVIDIA driver here, or it shows no GPU {device}"
    if gpus[device].capability < OLDEST_CAPABILITY:
        return f"{gpus[device].name} is older than sm_{OLDEST_CAPABILITY}: use the tensorrt back end"
    return None


class LoadedProgram:
    """The bytes of a .grpx file on a GPU, where they have passed their self-test."""

    def __init__(self, content: bytes, name: str, device: int) -> None:
        if find_spec(_EXTENSION) is None:
            raise UnavailableError(_NOT_BUILT)
        self._runtime = import_module(_EXTENSION)
        self._session = self._runtime.Session(content, name, device)
        facts = self._session.describe()
        self.card = Card.from_json(json.loads(facts["card"]))
        self.canvas = Canvas(facts["height"], facts["width"])
        self.batch: int = facts["batch"]
        self.gpu: str = facts["gpu"]
        self._stream: int = facts["stream"]

    def detect(self, frames: Sequence[Frame], thresholds: Thresholds) -> list[Detections]:
        """A batch is submitted before the one ahead of it is collected, so its upload overlaps that one's compute."""
        found: list[Detections] = []
        held: list[Any] = []
        try:
            for start in range(0, len(frames), self.batch):
                records = b"".join([self._record(frame, held) for frame in frames[start : start + self.batch]])
                self._session.submit(records, thresholds.conf, thresholds.iou, thresholds.max_detections)
                found += self._collect(frames[len(found) : start])
            found += self._collect(frames[len(found) :])
        finally:
            # After an error or an interrupt, a result left waiting would be taken for the next frame's.
            self._session.discard()
        return found

    def heads(self, frames: Sequence[Frame]) -> list[np.ndarray]:
        held: list[Any] = []
        logits = [np.frombuffer(self._session.logits(self._record(frame, held)), np.float32) for frame in frames]
        shape = len(frames), -1, 5 + len(self.card.class_names)
        return split_heads(np.stack(logits).reshape(shape), self.card, self.canvas)

    def _collect(self, frames: Sequence[Frame]) -> Iterator[Detections]:
        for frame in frames:
            content, capped = self._session.collect()
            rows = np.frombuffer(content, DETECTION)
            columns = rows["box_xyxy"].copy(), rows["score"].copy(), rows["class_id"].astype(np.int64)
            yield Detections(*columns, self.card.class_names, frame.width, frame.height, capped)

    def _record(self, frame: Frame, held: list[Any]) -> bytes:
        """The frame as the runtime takes it. What must stay alive until it is collected goes into `held`."""
        pixels = frame.pixels
        if isinstance(pixels, np.ndarray):
            # The runtime copies whole rows, which in a transposed or planar view would each span the picture.
            if not pixels.flags.aligned or max(map(abs, pixels.strides[1:])) > 4 * pixels.itemsize:
                held.append(pixels := pixels.copy())
            address, strides = pixels.ctypes.data, pixels.strides
        elif hasattr(pixels, "__cuda_array_interface__"):
            address, strides, stream = device_pixels(pixels)
            self._session.wait_for(stream)
        else:
            held.append(capsule := pixels.__dlpack__(stream=self._stream))
            address, strides = self._runtime.read_dlpack(capsule)
        return frame_record(frame, self.canvas, address, strides or _compact_strides(pixels)).tobytes()


def _compact_strides(pixels: Any) -> tuple[int, int, int]:
    sample = 1 if str(pixels.dtype).endswith("uint8") else 2
    step = sample * (pixels.shape[2] if len(pixels.shape) == 3 else 1)
    return pixels.shape[1] * step, step, sample


class CudaBackend(Backend):
    """`program_for(canvas, batch, grey)` gives a Program that takes such frames."""

    name = "cuda"
    precision = "fp16"
    takes_device_frames = True

    def __init__(self, card: Card, hardware: str, batch: int, program_for: Callable[..., LoadedProgram]) -> None:
        self.card, self.hardware, self.preferred_batch = card, hardware, batch
        self._program_for = program_for

    def detect(self, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> list[Detections]:
        return self._program(frames, canvas).detect(frames, thresholds)

    def heads(self, frames: Sequence[Frame], canvas: Canvas) -> list[np.ndarray]:
        return self._program(frames, canvas).heads(frames)

    def _program(self, frames: Sequence[Frame], canvas: Canvas) -> LoadedProgram:
        batch = 1 if len(frames) == 1 else self.preferred_batch
        return self._program_for(canvas, batch, all(frame.grey for frame in frames))


def open_backend(path: Path, options: Options) -> Backend:
    options.choose_precision(CudaBackend.name, [CudaBackend.precision])
    return _open_program(path, options.device) if path.suffix.lower() == SUFFIX else _open_model(path, options.device)


def _open_program(path: Path, device: int) -> Backend:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than a Program may be (2 GiB)")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    program = LoadedProgram(content, str(path), device)
    backend = CudaBackend(program.card, program.gpu, program.batch, lambda *_: program)
    backend.canvas = program.canvas
    return backend


def _open_model(path: Path, device: int) -> Backend:
    """Compiles a Program when a canvas is first used. Its kernels are kept on disk, so only the first time is slow."""
    from grpedge.backends.cuda_build import build_program, choose_target

    if problem := gpu_problem(device):
        raise UnavailableError(f"the cuda back end cannot run: {problem}")
    model, station = load_model(path), choose_target(device=device)

    def report(done: int, total: int) -> None:
        if done == 1:
            _log.info("Compiling %d kernels for %s. They are kept for next time.", total, station.target.name)

    @lru_cache(_KEPT_PROGRAMS)
    def program_for(canvas: Canvas, batch: int, grey: bool) -> LoadedProgram:
        return LoadedProgram(build_program(model, station, canvas, batch, grey, report, tune=False), str(path), device)

    return CudaBackend(model.card, find_gpus()[device].name, _COMPILED_BATCH, program_for)
