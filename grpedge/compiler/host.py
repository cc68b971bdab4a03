"""Runs a Program's launches in Triton's interpreter, on raw host addresses."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from grpedge.compiler.executor import Executor
from grpedge.compiler.frames import frame_record, read_candidates
from grpedge.compiler.program import CANDIDATES, COUNTS, FRAMES, SETTINGS, WEIGHTS, Kernel, Launch, Program
from grpedge.detections import Candidates
from grpedge.frames import Frame
from grpedge.kernels import records
from grpedge.kernels.interpreter import Address, interpret


def source_of(kernel: Kernel) -> Any:
    """The kernel's `@triton.jit` function."""
    return getattr(import_module(f"grpedge.kernels.{kernel.name}"), kernel.name)


def run_kernel(kernel: Kernel, grid: tuple[int, ...], arguments: Sequence[int], seed: int | None = None) -> None:
    """`arguments` are a Launch's. With `seed`, the programs run in a shuffled order."""
    addresses = (Address(value, each.dtype) for value, each in zip(arguments, kernel.flat_parameters, strict=False))
    pointers = [
        tuple(next(addresses) for _ in group) if isinstance(group, tuple) else next(addresses)
        for group in kernel.parameters
    ]
    batch = arguments[len(kernel.flat_parameters)]
    interpret(source_of(kernel), grid, *pointers, batch, seed=seed, ARCH=0, **dict(kernel.constants))


def run_program(program: Program, addresses: Mapping[str, int], batch: int, seed: int | None = None) -> None:
    for launch in program.launches:
        run_kernel(launch.kernel, launch.grid.at(batch), launch.arguments(addresses, batch), seed)


class HostExecutor(Executor):
    """Every region starts as NaN, so that reading what was never written shows. `seed` shuffles the programs."""

    def __init__(self, program: Program, seed: int | None = None) -> None:
        self.program, self._seed = program, seed
        self._regions = {name: np.full(size, 0xFF, np.uint8) for name, size in program.regions.items()}
        self.addresses = {name: region.ctypes.data for name, region in self._regions.items()}
        self.write(WEIGHTS, program.weights)

    def write(self, region: str, data: np.ndarray) -> None:
        self._regions[region][: data.nbytes] = data.reshape(-1).view(np.uint8)

    def read(self, region: str) -> np.ndarray:
        return self._regions[region].copy()

    def run(self, batch: int) -> None:
        run_program(self.program, self.addresses, self.program.checked_batch(batch), self._seed)

    def examine(self, frames: Sequence[Frame], conf: float, logits: np.ndarray | None = None) -> list[Candidates]:
        canvas = self.program.canvas
        self.program.check_frames(frames)
        self.write(FRAMES, np.stack([frame_record(f, canvas, f.pixels.ctypes.data, f.pixels.strides) for f in frames]))
        self.write(SETTINGS, np.array((conf, 0, 0 if logits is None else logits.ctypes.data), records.SETTINGS))
        try:
            self.run(len(frames))
        finally:
            self._regions[SETTINGS].view(records.SETTINGS)["logits"] = 0
        rows = self._regions[CANDIDATES].view(records.CANDIDATE).reshape(-1, self.program.anchors)
        return list(map(read_candidates, self._regions[COUNTS].view(records.COUNT)[: len(frames)], rows))

    def time(self, launches: Sequence[Launch], batch: int) -> float:
        start = time.perf_counter()
        run_program(replace(self.program, launches=tuple(launches)), self.addresses, batch)
        return time.perf_counter() - start
