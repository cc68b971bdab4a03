"""What one launch can do, before it has tiles or addresses. Splits, concatenations and upsampling are only Views."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from grpedge.graph.card import Head
from grpedge.preprocess import Preprocessing

HALF_BYTES = 2
VECTOR = 8  # float16 values in a 16-byte load


@dataclass(frozen=True)
class Tensor:
    """Something that a launch writes, or an input."""

    name: str
    height: int
    width: int
    channels: int

    @property
    def whole(self) -> View:
        return View(self, 0, self.channels)


@dataclass(frozen=True)
class View:
    """Channels `start` up to `stop` of a tensor, enlarged `2**upsample` times."""

    tensor: Tensor
    start: int
    stop: int
    upsample: int = 0

    @property
    def channels(self) -> int:
        return self.stop - self.start

    @property
    def bytes(self) -> int:
        return self.tensor.height * self.tensor.width * self.channels * HALF_BYTES


@dataclass(frozen=True, eq=False)
class Operand:
    """A view, and the float32 [out, view.channels, kernel, kernel] that it is convolved with."""

    view: View
    weight: np.ndarray

    @property
    def kernel(self) -> int:
        return int(self.weight.shape[2])


@dataclass(frozen=True, eq=False)
class Op:
    """`flops` are the Graph's own for one picture."""

    label: str
    flops: int

    @property
    def reads(self) -> list[View]:
        return []

    @property
    def writes(self) -> list[Tensor]:
        return []

    @property
    def bytes(self) -> int:
        """The activations that it moves for one picture, each view once."""
        return sum(view.bytes for view in {*self.reads, *(tensor.whole for tensor in self.writes)})


@dataclass(frozen=True, eq=False)
class PixelsOp(Op):
    """Frames to the canvas, as 2x2 space-to-depth."""

    settings: Preprocessing
    grey: bool
    output: Tensor

    @property
    def writes(self) -> list[Tensor]:
        return [self.output]


@dataclass(frozen=True, eq=False)
class ConvOp(Op):
    """output = act(bias + the sum over the operands), and total = output + residual.

    The output is not stored where only the total is needed.
    """

    operands: tuple[Operand, ...]
    stride: int
    bias: np.ndarray
    silu: bool
    output: Tensor
    stored: bool = True
    residual: View | None = None
    total: Tensor | None = None

    @property
    def pointwise(self) -> bool:
        return self.stride == 1 and all(operand.kernel == 1 for operand in self.operands)

    @property
    def reads(self) -> list[View]:
        return [operand.view for operand in self.operands] + ([self.residual] if self.residual else [])

    @property
    def writes(self) -> list[Tensor]:
        return ([self.output] if self.stored else []) + ([self.total] if self.total else [])


@dataclass(frozen=True, eq=False)
class PairOp(Op):
    """`inner`, and a 1x1 that reads its result with `weight` [out, inner]. `outer` has the 1x1's other operands."""

    inner: ConvOp
    weight: np.ndarray
    outer: ConvOp

    @property
    def reads(self) -> list[View]:
        return self.inner.reads + self.outer.reads

    @property
    def writes(self) -> list[Tensor]:
        return self.outer.writes


@dataclass(frozen=True, eq=False)
class ChainOp(Op):
    """The three 3x3 stages of a Res2 block, from [x2, x3, x4] to [y2, y3, y4]."""

    source: View
    stages: tuple[ConvOp, ...]
    output: Tensor

    @property
    def split(self) -> int:
        return self.stages[0].output.channels

    @property
    def reads(self) -> list[View]:
        return [self.source]

    @property
    def writes(self) -> list[Tensor]:
        return [self.output]


@dataclass(frozen=True, eq=False)
class Res2Op(ChainOp):
    """A whole Res2 block, from its input to its output."""

    enter: ConvOp
    leave: ConvOp


@dataclass(frozen=True, eq=False)
class PoolOp(Op):
    """Max pools of one source, one for each of the rising `radii`."""

    source: View
    radii: tuple[int, ...]
    outputs: tuple[Tensor, ...]

    @property
    def reads(self) -> list[View]:
        return [self.source]

    @property
    def writes(self) -> list[Tensor]:
        return list(self.outputs)


@dataclass(frozen=True, eq=False)
class DecodeOp(Op):
    """The heads, each a bare 1x1 over one view, and their decoding."""

    convs: tuple[ConvOp, ...]
    heads: tuple[Head, ...]

    @property
    def anchors(self) -> int:
        return sum(conv.output.height * conv.output.width for conv in self.convs) * len(self.heads[0].anchors_wh)

    @property
    def reads(self) -> list[View]:
        return [conv.operands[0].view for conv in self.convs]


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def power_of_two(value: int, least: int = 1) -> int:
    """The smallest power of two that is at least `value` and `least`."""
    return max(least, 1 << (value - 1).bit_length())
