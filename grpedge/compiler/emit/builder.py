"""Collects a Program's weights, and makes launches out of arguments."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpedge.compiler.arena import ALIGNMENT, Layout
from grpedge.compiler.ops import Op, View
from grpedge.compiler.program import REGION_ALIGNMENT, WEIGHTS, Grid, Kernel, Launch, Parameter, Pointer
from grpedge.errors import UsageError


@dataclass(frozen=True)
class Argument:
    pointer: Pointer
    dtype: str
    weight_bytes: int = 0

    @property
    def parameter(self) -> Parameter:
        """The promise of alignment comes from the real offset."""
        return Parameter(self.dtype, math.gcd(self.pointer.offset, REGION_ALIGNMENT))


# For a pointer that the kernel's constants tell it not to touch.
UNUSED = Argument(Pointer(WEIGHTS, 0), "fp16")


class Builder:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._weights = bytearray(ALIGNMENT)

    @property
    def weights(self) -> np.ndarray:
        return np.frombuffer(self._weights, np.uint8)

    def view(self, view: View | None) -> Argument:
        return Argument(self.layout.places[view.tensor].pointer(view.start), "fp16") if view else UNUSED

    def pitch(self, view: View | None) -> int:
        return self.layout.places[view.tensor].pitch if view else 0

    def halves(self, values: np.ndarray, op: Op) -> Argument:
        if np.abs(values).max() > np.finfo(np.float16).max:
            raise UsageError(f"the weights of {op.label} do not fit half precision: use the cpu or torch back end")
        return self._append(values.astype(np.float16), "fp16")

    def floats(self, values: np.ndarray) -> Argument:
        return self._append(values.astype(np.float32), "fp32")

    def _append(self, values: np.ndarray, dtype: str) -> Argument:
        pointer = Pointer(WEIGHTS, len(self._weights))
        self._weights += values.tobytes() + bytes(-values.nbytes % ALIGNMENT)
        return Argument(pointer, dtype, values.nbytes)


def launch(
    op: Op,
    name: str,
    grid: Grid,
    arguments: list[Argument | tuple[Argument, ...]],
    constants: dict[str, Any],
    warps: int = 4,
    stages: int = 1,
) -> Launch:
    flat = [each for group in arguments for each in (group if isinstance(group, tuple) else (group,))]
    parameters = tuple(
        tuple(each.parameter for each in group) if isinstance(group, tuple) else group.parameter for group in arguments
    )
    kernel = Kernel(name, parameters, tuple(constants.items()), warps, stages)
    weight_bytes = sum(argument.weight_bytes for argument in flat)
    return Launch(op.label, kernel, grid, tuple(each.pointer for each in flat), op.bytes, op.flops, weight_bytes)


def padded(values: np.ndarray, *shape: int, fill: float = 0) -> np.ndarray:
    """`values` in the corner of an array of this shape."""
    result = np.full(shape, fill, np.float32)
    result[tuple(map(slice, values.shape))] = values
    return result
