"""What a back end is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from grpedge.detections import Detections, Thresholds, finish
from grpedge.errors import UnavailableError, UsageError
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.graph.card import Card
from grpedge.graph.decode import decode


@dataclass(frozen=True)
class Options:
    """`precision` is auto, fp32, bf16, fp16 or int8. `device` is a GPU's index. `threads` limits a CPU back end."""

    precision: str = "auto"
    device: int = 0
    threads: int | None = None

    def choose_precision(self, backend: str, offered: Sequence[str]) -> str:
        """The precision that was asked for, or for `auto` the first one offered."""
        if self.precision == "auto":
            return offered[0]
        if self.precision not in offered:
            raise UnavailableError(f"precision {self.precision}: here the {backend} back end runs {', '.join(offered)}")
        return self.precision


class Backend(ABC):
    """Runs one model. A Detector makes one call at a time, though not always from the same thread."""

    name: str
    card: Card
    precision: str
    hardware: str  # where it runs, in words
    canvas: Canvas | None = None  # set where the model was compiled for one canvas
    takes_device_frames = False
    preferred_batch = 1  # the frames a call that give the best throughput

    @abstractmethod
    def detect(self, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> list[Detections]:
        """Examine any number of frames, of any sizes and pixel types, each letterboxed into `canvas`."""

    def heads(self, frames: Sequence[Frame], canvas: Canvas) -> list[np.ndarray]:
        """Each head's raw logits as float32 [N, H, W, anchors * (5 + classes)], for comparing back ends."""
        raise UsageError(f"the {self.name} back end does not give raw head tensors for this model")

    def _decode_on_host(
        self, outputs: Sequence[np.ndarray], frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds
    ) -> list[Detections]:
        return [
            finish(
                decode([output[index] for output in outputs], self.card.heads, thresholds.conf),
                Letterbox.fit(frame.height, frame.width, canvas),
                thresholds,
                self.card.class_names,
            )
            for index, frame in enumerate(frames)
        ]
