"""The Graph rewritten into the equivalent ONNX that OpenVINO runs fastest, for one picture on one canvas.

OpenVINO's convolutions keep channels innermost, where a slice or a concatenation is a slow copy, a few bytes at a time,
and where fewer than 16 channels leave most of a vector idle. So:

- A tensor is a list of pieces. A convolution whose result is sliced becomes one convolution for each piece.
- Equal pieces are stacked one below the other, which is free, and a 1x1 reads them as a dilated column.
- A narrow convolution computes neighbouring pixels as extra channels, which is the same bytes in memory.
- In INT8 each piece has its own scale and zero point, which its readers fold into their weights and bias.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx

from grpedge.geometry import Canvas
from grpedge.graph.cuts import channel_cuts
from grpedge.graph.nodes import Add, Conv, Graph, Input, MaxPool, Slice, Upsample
from grpedge.graph.onnx_form import OnnxBuilder

_VECTOR_CHANNELS = 16
_MOST_PIXELS_A_CELL = 4
_TO_NHWC, _TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]
ANY_PROCESSORS_STEPS = 63  # without VNNI, x86 adds pairs of products in 16 bits, which larger weights overflow
_UNIT = 0.5  # the scale that OpenVINO is told for every INT8 piece; it would drop a scale of 1


@dataclass(frozen=True, eq=False)
class Target:
    """`int8` is a Model's calibration, or empty for float. `packed` stacks pieces and packs pixels."""

    canvas: Canvas
    grey: bool
    int8: Mapping[str, np.ndarray]
    weight_steps: int = ANY_PROCESSORS_STEPS
    packed: bool = True


@dataclass(frozen=True)
class _Piece:
    """Some channels of a tensor, worth `(stored - zero) * scale`, with `pack` neighbouring pixels in each cell."""

    tensor: str
    channels: int
    height: int
    width: int
    pack: int = 1
    scale: float = 1.0
    zero: int = 0


def cpu_form(graph: Graph, target: Target) -> onnx.ModelProto:
    """Heads, each 1 x H x W x C, from a canvas that is float32 on [0, 1] or, in INT8, uint8.

    A colour canvas is 1 x H x W x 3 in BGR order. A grey one is 1 x H/2 x W/2 x 4, each cell 2 x 2 pixels.
    """
    builder, canvas, (cell, channels) = OnnxBuilder(), target.canvas, (2, 4) if target.grey else (1, 3)
    shape = [1, canvas.height // cell, canvas.width // cell, channels]
    heads = cpu_layers(builder, graph, target, builder.input("canvas", np.uint8 if target.int8 else np.float32, shape))
    for head, name in zip(heads, graph.outputs, strict=True):
        made = graph.shapes[name]
        builder.output(
            head, head, np.float32, [1, canvas.height // made.stride, canvas.width // made.stride, made.channels]
        )
    return builder.finish()


def cpu_layers(builder: OnnxBuilder, graph: Graph, target: Target, canvas: str) -> list[str]:
    """The layers of `cpu_form`. Without `packed` they take any batch and any canvas."""
    return _Rewriter(builder, graph, target).run(canvas)


class _Rewriter:
    def __init__(self, builder: OnnxBuilder, graph: Graph, target: Target) -> None:
        self._graph, self._target, self._int8 = graph, target, target.int8
        self._builder = builder
        self._cuts = channel_cuts(graph)
        self._pieces: dict[str, list[_Piece]] = {}
        self._made: dict[tuple[object, ...], str] = {}

    def run(self, canvas: str) -> list[str]:
        for node in self._graph.nodes:
            sources = [piece for name in node.sources for piece in self._pieces[name]]
            if isinstance(node, Input):
                pieces = [self._input(canvas)]
            elif isinstance(node, Conv):
                pieces = [self._conv(node, sources, *edges) for edges in pairwise(self._cuts[node.name])]
            elif isinstance(node, Slice):
                starts = accumulate((piece.channels for piece in sources), initial=0)
                pieces = [piece for piece, at in zip(sources, starts, strict=False) if node.start <= at < node.stop]
            elif isinstance(node, Add):
                pairs = zip(*(self._pieces[name] for name in node.sources), strict=True)
                pieces = [self._add(node, pair, at) for pair, at in zip(pairs, self._cuts[node.name], strict=False)]
            elif isinstance(node, Upsample):
                pieces = [self._upsample(piece) for piece in sources]
            elif isinstance(node, MaxPool):
                pooled = (self._builder.max_pool(self._view(piece, 1), node.kernel) for piece in sources)
                pieces = [replace(piece, tensor=each, pack=1) for piece, each in zip(sources, pooled, strict=True)]
            else:
                pieces = sources  # a Concat
            self._pieces[node.name] = pieces
        heads = (self._pieces[name][0].tensor for name in self._graph.outputs)
        return [self._builder.op("Transpose", head, perm=_TO_NHWC, name=f"head{at}") for at, head in enumerate(heads)]

    def _input(self, tensor: str) -> _Piece:
        cell, channels = (2, 4) if self._target.grey else (1, 3)
        height, width = self._target.canvas.height // cell, self._target.canvas.width // cell
        if self._int8:
            tensor = self._builder.op("DequantizeLinear", tensor, _UNIT, np.uint8(0))
        tensor = self._builder.op("Transpose", tensor, perm=_TO_NCHW)
        return _Piece(tensor, channels, height, width, scale=1 / 255 if self._int8 else 1.0)

    def _conv(self, node: Conv, sources: Sequence[_Piece], start: int, stop: int) -> _Piece:
        folded, first = self._graph.weights[node.name], sources[0]
        weight, bias, stride, padding = folded.weight[start:stop], folded.bias[start:stop], node.stride, node.padding
        if node.sources[0] == self._graph.nodes[0].name:
            weight = _over_grey_cells(weight) if self._target.grey else weight[:, ::-1]
            stride, padding = (1, padding // 2) if self._target.grey else (stride, padding)
        if self._int8 and padding and len(sources) > 1:
            sources = [first := self._as_one(sources, node.sources[0])]
        widths = [piece.channels for piece in sources]
        stack = self._target.packed and not padding and len(sources) > 1 and len(set(widths)) == 1
        tensor = self._stacked(sources) if stack else self._side_by_side(sources)
        if self._int8:
            scales = np.repeat([piece.scale / _UNIT for piece in sources], widths).astype(np.float32)[:, None, None]
            zeros = np.repeat([piece.zero * _UNIT for piece in sources], widths).astype(np.float32)[:, None, None]
            weight = self._builder.round_weights(weight * scales, self._target.weight_steps)
            if padding and zeros.any():
                # The padding must stand for the zero point, which therefore cannot move into the bias.
                tensor = self._once("Sub", tensor, zeros[0, 0, 0])
            else:
                bias = bias - (weight * zeros).sum(axis=(1, 2, 3))
        if stack:
            weight = weight.reshape(len(weight), len(sources), -1, 1).transpose(0, 2, 1, 3)

        height, width, is_head = first.height // stride, first.width // stride, node.name in self._graph.outputs
        pack = _pack_for(stop - start, width) if self._target.packed and not is_head else 1
        weight, bias = _over_neighbours(weight, stride, pack), np.tile(bias, pack)
        tensor = self._builder.op(
            "Conv",
            tensor,
            self._builder.int8_weights(weight, self._target.weight_steps) if self._int8 else weight,
            bias,
            name=f"{node.name}:{start}",
            strides=[stride, stride * pack],
            pads=[padding] * 4,
            dilations=[first.height if stack else 1, 1],
        )
        piece = _Piece(self._builder.silu(tensor) if node.silu else tensor, stop - start, height, width, pack)
        return piece if is_head else self._stored(piece, node.name, start)

    def _add(self, node: Add, pair: Sequence[_Piece], start: int) -> _Piece:
        op, pack = self._builder.op, max(piece.pack for piece in pair)
        terms = [self._view(piece, pack) for piece in pair]
        if self._int8:
            terms = [op("Mul", term, piece.scale / _UNIT) for term, piece in zip(terms, pair, strict=True)]
        total = op("Add", *terms, name=f"{node.name}:{start}")
        if offset := sum(piece.zero * piece.scale for piece in pair):
            total = op("Sub", total, offset)
        return self._stored(replace(pair[0], tensor=total, pack=pack), node.name, start)

    def _as_one(self, pieces: Sequence[_Piece], name: str) -> _Piece:
        """Padding can stand for only one zero point, so pieces that have their own are quantized again."""
        op, views = self._builder.op, [self._view(piece, 1) for piece in pieces]
        terms = [
            op("Mul", op("Sub", view, p.zero * _UNIT), p.scale / _UNIT) for view, p in zip(views, pieces, strict=True)
        ]
        whole = replace(
            pieces[0], tensor=op("Concat", *terms, axis=1), channels=sum(p.channels for p in pieces), pack=1
        )
        return self._stored(whole, name, 0)

    def _upsample(self, piece: _Piece) -> _Piece:
        tensor = self._builder.upsample(self._view(piece, 1))
        return replace(piece, tensor=tensor, height=2 * piece.height, width=2 * piece.width, pack=1)

    def _stored(self, piece: _Piece, name: str, start: int) -> _Piece:
        """In INT8, the piece as bytes. OpenVINO is told one scale for all, so that any pieces can be joined."""
        if not self._int8:
            return piece
        lows, highs = self._int8[name][:, start : start + piece.channels]
        low, high = min(float(lows.min()), 0), max(float(highs.max()), 1e-3)
        scale = (high - low) / 254
        zero = math.ceil(-low / scale)
        steps = self._builder.op("QuantizeLinear", piece.tensor, scale, np.uint8(zero))
        tensor = self._builder.op("DequantizeLinear", steps, _UNIT, np.uint8(0))
        return replace(piece, tensor=tensor, scale=scale, zero=zero)

    def _side_by_side(self, pieces: Sequence[_Piece]) -> str:
        views = [self._view(piece, 1) for piece in pieces]
        return views[0] if len(views) == 1 else self._once("Concat", *views, axis=1)

    def _stacked(self, pieces: Sequence[_Piece]) -> str:
        first = pieces[0]
        stack = self._once("Concat", *(self._view(piece, first.pack) for piece in pieces), axis=0)
        return self._reshaped(stack, (1, len(pieces) * first.height, first.width, first.channels))

    def _view(self, piece: _Piece, pack: int) -> str:
        if pack == piece.pack:
            return piece.tensor
        return self._reshaped(piece.tensor, (1, piece.height, piece.width // pack, piece.channels * pack))

    def _reshaped(self, tensor: str, shape_nhwc: tuple[int, ...]) -> str:
        """The same bytes under another shape. OpenVINO drops both transposes."""
        flat = self._once("Reshape", self._once("Transpose", tensor, perm=_TO_NHWC), shape_nhwc)
        return self._once("Transpose", flat, perm=_TO_NCHW)

    def _once(self, kind: str, *inputs: object, **attributes: Any) -> str:
        key = (kind, inputs, str(attributes))
        if key not in self._made:
            self._made[key] = self._builder.op(kind, *inputs, **attributes)
        return self._made[key]


def _pack_for(channels: int, width: int) -> int:
    """The neighbouring pixels that it takes to fill whole vectors, where a layer is narrow enough to gain by it."""
    if channels >= 2 * _VECTOR_CHANNELS:
        return 1
    pack = math.gcd(_VECTOR_CHANNELS // math.gcd(channels, _VECTOR_CHANNELS), width, _MOST_PIXELS_A_CELL)
    # OpenVINO 2026.5 miscomputes some INT8 layers whose row is a single cell.
    return pack if pack < width else 1


def _over_neighbours(weight: np.ndarray, stride: int, pack: int) -> np.ndarray:
    """The wider kernel that computes `pack` neighbouring pixels, one after the other along the output channels."""
    shifts = [(0, 0), (0, 0), (0, 0)]
    return np.concatenate([np.pad(weight, [*shifts, (at * stride, (pack - 1 - at) * stride)]) for at in range(pack)])


def _over_grey_cells(weight: np.ndarray) -> np.ndarray:
    """A stride-2 kernel over three equal channels, as a stride-1 kernel over cells of 2 x 2 grey pixels."""
    half = weight.shape[2] // 2
    return weight.sum(axis=1).reshape(-1, half, 2, half, 2).transpose(0, 2, 4, 1, 3).reshape(-1, 4, half, half)
