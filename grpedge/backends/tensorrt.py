"""The `tensorrt` back end: frames into an engine's bindings, and its outputs to detections. It needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from grpedge.backends.base import Backend, Options
from grpedge.backends.tensorrt_bindings import EngineCard, Status
from grpedge.backends.tensorrt_engine import Engine
from grpedge.detections import Candidates, Detections, Thresholds, finish
from grpedge.errors import GrpEdgeError, InputError, UsageError
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.preprocess import resize

_FAULTS = {
    Status.NOT_FINITE: "the network gave values that are not finite in half precision",
    Status.BAD_INPUT: "the engine refused its region or thresholds",
    Status.ABOVE_FULL_SCALE: "it holds values above its bit depth",
}


class Runner(Protocol):
    """Whatever executes the engine's bindings. `inputs` have room for the largest batch."""

    hardware: str

    @property
    def inputs(self) -> Mapping[str, np.ndarray]: ...

    def run(self, batch: int) -> Mapping[str, np.ndarray]: ...


class TensorRtBackend(Backend):
    name = "tensorrt"
    canvas: Canvas

    def __init__(self, runner: Runner, source: str | Path, options: Options | None = None) -> None:
        self._runner, self._source = runner, source
        self.preferred_batch, height, width, _ = runner.inputs["pixels"].shape
        runner.inputs["regions"][0] = 0, 0, height, width, -1, 255
        runner.inputs["thresholds"][0] = 1, 1
        about = EngineCard.from_words(runner.run(1)["card"][0], str(source))
        self.card, self.canvas, self.plugin = about.card, about.canvas, about.plugin
        self.precision = (options or Options()).choose_precision(self.name, [about.precision])
        self.hardware = runner.hardware

    def detect(self, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> list[Detections]:
        if canvas != self.canvas:
            raise UsageError(
                f"{self._source} was exported for size {self.canvas}: export it again with --size {canvas}"
            )
        found = []
        for start in range(0, len(frames), self.preferred_batch):
            boxes = [self._place(frame, row) for row, frame in enumerate(frames[start : start + self.preferred_batch])]
            self._runner.inputs["thresholds"][:] = thresholds.conf, thresholds.iou
            outputs = self._runner.run(len(boxes))
            found += [self._read(outputs, row, box, thresholds) for row, box in enumerate(boxes)]
        return found

    def _place(self, frame: Frame, row: int) -> Letterbox:
        """Write a frame into `pixels`, and return where it lies there."""
        slot = self._runner.inputs["pixels"][row]
        self._check_fits(frame, slot)
        if (frame.height, frame.width) == slot.shape[:2]:
            box = Letterbox(frame.height, frame.width, frame.height, frame.width, 0, 0, self.canvas)
        else:
            box = Letterbox.fit(frame.height, frame.width, self.canvas)
        pixels = resize(frame, box, self.card.preprocessing.resize)
        if frame.grey and slot.shape[2] == 3:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
        slot[box.top : box.top + box.height, box.left : box.left + box.width] = np.atleast_3d(pixels)
        mean = -1 if frame.mean is None else frame.mean
        self._runner.inputs["regions"][row] = box.top, box.left, box.height, box.width, mean, frame.full_scale
        return box

    def _check_fits(self, frame: Frame, slot: np.ndarray) -> None:
        height, width, channels = slot.shape
        if (height, width) not in ((frame.height, frame.width), (self.canvas.height, self.canvas.width)):
            misfit = f"is {frame.height}x{frame.width}", f"{height}x{width} frames", "without --frame"
        elif frame.bit_depth > 8 and slot.dtype == np.uint8:
            misfit = f"has {frame.bit_depth} bits", "8-bit frames", "with --deep"
        elif channels == 1 and not frame.grey:
            misfit = "is in colour", "grey frames", "without --grey"
        else:
            return
        raise InputError("the picture {}, and {source} takes {}: export it {}".format(*misfit, source=self._source))

    def _read(self, outputs: Mapping[str, np.ndarray], row: int, box: Letterbox, thresholds: Thresholds) -> Detections:
        status, count = int(outputs["status"][row]), int(outputs["count"][row])
        if status & ~int(Status.CAPPED | Status.NEEDS_NMS):
            causes = [cause for bit, cause in _FAULTS.items() if status & bit] or [f"the engine gave status {status}"]
            raise GrpEdgeError(f"the picture was not examined: {', and '.join(causes)}")
        boxes, scores, class_ids = (outputs[name][row, :count] for name in ("boxes", "scores", "class_ids"))
        # Boxes that were suppressed on the device are also clipped, which changes their overlaps.
        rest = thresholds if status & Status.NEEDS_NMS else replace(thresholds, iou=1.0)
        found = finish(Candidates(boxes, scores, class_ids, np.arange(count)), box, rest, self.card.class_names)
        return replace(found, capped=True) if status & Status.CAPPED else found


def open_backend(path: Path, options: Options) -> Backend:
    if path.suffix.lower() == ".grp":
        raise UsageError(
            f"the tensorrt back end runs engines: first run `grpedge export --model {path} --format tensorrt "
            f"-o {path.stem}.engine`"
        )
    return TensorRtBackend(Engine(path.read_bytes(), path, options.device), path, options)
