"""A Program is plain data: regions of memory, packed weights and launches. Its executors hold no network logic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpedge.frames import Frame
from grpedge.geometry import Canvas

# The regions that a launch can point into. Each must start on a multiple of REGION_ALIGNMENT bytes.
ARENA = "arena"  # may hold anything when a run starts
WEIGHTS = "weights"  # a copy of Program.weights
FRAMES = "frames"  # records.FRAME [batch], written by the caller
SETTINGS = "settings"  # one records.SETTINGS, written by the caller
COUNTS = "counts"  # records.COUNT [batch], cleared by the Program itself
CANDIDATES = "candidates"  # records.CANDIDATE [batch, anchors]
REGION_ALIGNMENT = 16


@dataclass(frozen=True)
class Pointer:
    region: str
    offset: int  # bytes


@dataclass(frozen=True)
class Parameter:
    """A pointer's Triton element type, and the bytes that its address is promised to be a multiple of."""

    dtype: str
    alignment: int = 16


@dataclass(frozen=True)
class Kernel:
    """All that decides a cubin, apart from the architecture. Launches with equal kernels share one.

    `name` is a function in the module of that name in grpedge.kernels. Its arguments are `parameters` (a tuple stands
    for several), an int32 batch, and `constants`.
    """

    name: str
    parameters: tuple[Parameter | tuple[Parameter, ...], ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int = 4
    stages: int = 1

    @property
    def flat_parameters(self) -> list[Parameter]:
        return [each for group in self.parameters for each in (group if isinstance(group, tuple) else (group,))]


@dataclass(frozen=True)
class Grid:
    """Thread blocks: x is `ceil(batch * items / items_per_block)`, and y and z are fixed."""

    items: int
    items_per_block: int = 1
    y: int = 1
    z: int = 1

    def at(self, batch: int) -> tuple[int, int, int]:
        return -(-batch * self.items // self.items_per_block), self.y, self.z


@dataclass(frozen=True)
class Launch:
    """`bytes` (activations, each view once) and `flops` (the Graph's own, without halos) are for one picture."""

    label: str
    kernel: Kernel
    grid: Grid
    pointers: tuple[Pointer, ...]
    bytes: int
    flops: int
    weight_bytes: int

    def arguments(self, addresses: Mapping[str, int], batch: int) -> list[int]:
        """The values of the kernel's parameters, given the address of each region."""
        values = [addresses[pointer.region] + pointer.offset for pointer in self.pointers]
        for value, parameter in zip(values, self.kernel.flat_parameters, strict=True):
            if value % parameter.alignment:
                raise ValueError(f"{self.label}: address {value:#x} is not a multiple of {parameter.alignment}")
        return [*values, batch]


@dataclass(frozen=True)
class Port:
    """An input or output of a sub-Graph: a region of float16 [batch, height, width, pitch].

    The pitch is `channels` rounded up to a multiple of 8. What lies between the two is neither read nor written.
    """

    region: str
    tensor: str
    height: int
    width: int
    channels: int
    pitch: int


@dataclass(frozen=True, eq=False)
class Program:
    """Runs any batch up to `batch`: issue the launches in order on one stream. `regions` gives each one's bytes.

    A whole network reads FRAMES and SETTINGS and fills COUNTS and CANDIDATES. A sub-Graph has `inputs` and `outputs`.
    A `grey` Program takes grey frames only; any other takes both kinds.
    """

    canvas: Canvas
    batch: int
    launches: tuple[Launch, ...]
    regions: Mapping[str, int]
    weights: np.ndarray  # uint8
    anchors: int = 0
    grey: bool = False
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()

    def checked_batch(self, batch: int) -> int:
        if not 1 <= batch <= self.batch:
            raise ValueError(f"a batch of {batch}, and the Program takes 1 to {self.batch}")
        return batch

    def check_frames(self, frames: Sequence[Frame]) -> None:
        self.checked_batch(len(frames))
        if self.grey and not all(frame.grey for frame in frames):
            raise ValueError("a colour frame, and the Program takes grey ones")


@dataclass(frozen=True, eq=False)
class Cubin:
    """A compiled kernel, and what its machine code says about it.

    `parameters` are the (offset, bytes) of Launch.arguments and then of Triton's hidden pointers, which are null.
    With `dependent_launch` it may be launched with programmatic stream serialization.
    """

    binary: bytes
    entry: str
    threads: int
    shared_bytes: int  # dynamic
    parameters: tuple[tuple[int, int], ...]
    dependent_launch: bool
    registers: int
    spill_bytes: int
    loads: Mapping[str, int]  # from global memory, by opcode and bytes, such as LDGSTS.16 (cp.async) and LDG.4
    instructions: Mapping[str, int]  # how often each opcode stands in the code
    hazard: str = ""  # a known fault of ptxas that the code shows

    @property
    def load_bytes(self) -> int:
        """The widest load."""
        return max((int(kind.partition(".")[2]) for kind in self.loads), default=0)

    @property
    def async_copies(self) -> bool:
        return "LDGSTS" in self.instructions

    @property
    def tensor_cores(self) -> bool:
        return any("MMA" in opcode for opcode in self.instructions)


@dataclass(frozen=True, eq=False)
class CompiledProgram:
    program: Program
    arch: int  # 87 for sm_87
    cubins: Mapping[Kernel, Cubin]
