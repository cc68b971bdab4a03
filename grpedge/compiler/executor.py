"""What runs a Program from Python, in the interpreter or on a GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from grpedge.compiler.program import Launch, Program
from grpedge.detections import Candidates
from grpedge.frames import Frame


class Executor(ABC):
    """Owns a Program's regions. One thread at a time may use it."""

    program: Program

    @abstractmethod
    def write(self, region: str, data: np.ndarray) -> None:
        """Copy contiguous `data` to the start of a region."""

    @abstractmethod
    def read(self, region: str) -> np.ndarray:
        """A copy of a region's bytes."""

    @abstractmethod
    def run(self, batch: int) -> None:
        """Issue every launch."""

    @abstractmethod
    def examine(self, frames: Sequence[Frame], conf: float, logits: np.ndarray | None = None) -> list[Candidates]:
        """Run a whole network. `logits`, float32 [frames, anchors, 5 + classes], receives the raw heads."""

    @abstractmethod
    def time(self, launches: Sequence[Launch], batch: int) -> float:
        """The seconds of these launches, on the frames of the last `examine`, which must still exist."""

    def time_launches(self, batch: int) -> list[float]:
        return [self.time([launch], batch) for launch in self.program.launches]

    def close(self) -> None:  # noqa: B027 (host memory needs no closing)
        """Free the regions now."""

    def transform(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run a sub-Graph on [batch, height, width, channels] arrays."""
        for port, values in zip(self.program.inputs, inputs, strict=True):
            pitched = np.full((*values.shape[:3], port.pitch), np.nan, np.float16)
            pitched[..., : port.channels] = values
            self.write(port.region, pitched)
        self.run(batch := len(inputs[0]))
        return [
            self.read(port.region)
            .view(np.float16)
            .reshape(-1, port.height, port.width, port.pitch)[:batch, ..., : port.channels]
            for port in self.program.outputs
        ]
