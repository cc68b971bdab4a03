"""The Graph: a few kinds of node in running order, each making the one tensor that bears its name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grpedge.geometry import Canvas


@dataclass(frozen=True)
class Shape:
    """A tensor's channels, and the canvas pixels that one of its cells spans on each side."""

    channels: int
    stride: int


@dataclass(frozen=True)
class Node:
    name: str
    sources: tuple[str, ...]

    def shape(self, sources: list[Shape]) -> Shape:
        """The result's shape. Raises ValueError where the sources do not fit."""
        (source,) = sources
        return source


@dataclass(frozen=True)
class Input(Node):
    """A whole network has one: the canvas after gamma and padding, RGB on [0, 1]."""

    channels: int
    stride: int

    def shape(self, sources: list[Shape]) -> Shape:
        return Shape(self.channels, self.stride)


@dataclass(frozen=True)
class Conv(Node):
    """A square convolution with bias and zero padding, then SiLU if `silu`. Its name is its module's path."""

    channels: int
    kernel: int
    stride: int
    padding: int
    silu: bool

    def shape(self, sources: list[Shape]) -> Shape:
        if self.stride not in (1, 2) or self.padding != (self.kernel - 1) // 2:
            raise ValueError("its stride or padding is not supported")
        return Shape(self.channels, super().shape(sources).stride * self.stride)


@dataclass(frozen=True)
class Slice(Node):
    """Channels `start` up to `stop`."""

    start: int
    stop: int

    def shape(self, sources: list[Shape]) -> Shape:
        source = super().shape(sources)
        if not 0 <= self.start < self.stop <= source.channels:
            raise ValueError("it reaches outside its source")
        return Shape(self.stop - self.start, source.stride)


@dataclass(frozen=True)
class Concat(Node):
    """Its sources side by side along the channels."""

    def shape(self, sources: list[Shape]) -> Shape:
        (stride,) = {source.stride for source in sources}
        return Shape(sum(source.channels for source in sources), stride)


@dataclass(frozen=True)
class Add(Node):
    def shape(self, sources: list[Shape]) -> Shape:
        first, second = sources
        if first != second:
            raise ValueError("its sources differ in shape")
        return first


@dataclass(frozen=True)
class Upsample(Node):
    """Nearest neighbour, twice the size."""

    def shape(self, sources: list[Shape]) -> Shape:
        source = super().shape(sources)
        return Shape(source.channels, source.stride // 2)


@dataclass(frozen=True)
class MaxPool(Node):
    """Stride 1, padded to keep the size."""

    kernel: int


NODE_KINDS: Mapping[str, type[Node]] = {
    kind.__name__.lower(): kind for kind in (Input, Conv, Slice, Concat, Add, Upsample, MaxPool)
}


@dataclass(frozen=True, eq=False)
class ConvWeights:
    """float32 with BatchNorm folded in: `weight` is [out, in, kernel, kernel] and `bias` is [out]."""

    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True, eq=False)
class Graph:
    """A network or a part of one, for any canvas and batch. A whole network's `outputs` are its heads, finest first."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    weights: Mapping[str, ConvWeights]

    @cached_property
    def shapes(self) -> Mapping[str, Shape]:
        """Every tensor's shape. Raises ValueError if the nodes and weights do not fit together."""
        shapes: dict[str, Shape] = {}
        for node in self.nodes:
            try:
                sources = [shapes[name] for name in node.sources]
                shapes[node.name] = node.shape(sources)
                if isinstance(node, Conv):
                    expected = (node.channels, sources[0].channels, node.kernel, node.kernel)
                    folded = self.weights[node.name]
                    if (folded.weight.shape, folded.bias.shape) != (expected, expected[:1]):
                        raise ValueError(f"its weights are {folded.weight.shape}, not {expected}")
            except (KeyError, ValueError) as error:
                raise ValueError(f"node {node.name} does not fit: {error}") from error
        return shapes

    @property
    def convs(self) -> list[Conv]:
        return [node for node in self.nodes if isinstance(node, Conv)]

    def flops(self, canvas: Canvas) -> int:
        """Twice the convolutions' multiply-adds for one picture."""
        pixels = canvas.height * canvas.width
        return sum(2 * self.weights[c.name].weight.size * pixels // self.shapes[c.name].stride ** 2 for c in self.convs)
