"""From a Graph's nodes to ops, with the rewrites that always pay.

Sibling 1x1s become one, an addition joins the convolution before it, pools in sequence become one op, and the stem
reads the canvas as space-to-depth, with one channel for a grey camera.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from grpedge.compiler.ops import ConvOp, DecodeOp, Op, Operand, PixelsOp, PoolOp, Tensor, View
from grpedge.errors import UsageError
from grpedge.geometry import Canvas
from grpedge.graph.card import Card
from grpedge.graph.nodes import Add, Concat, Conv, Graph, Input, MaxPool, Node, Slice, Upsample

MAX_KERNEL = 7  # the conv kernel keeps a pixel's valid rows and columns in 8 bits each
MAX_POOL_RADIUS = 15


@dataclass(frozen=True)
class Lowered:
    """`inputs` and `outputs` are the tensors that live outside the arena, each with its node's name."""

    ops: tuple[Op, ...]
    inputs: tuple[tuple[str, Tensor], ...]
    outputs: tuple[tuple[str, Tensor], ...]


def lower(graph: Graph, canvas: Canvas, card: Card | None, grey: bool, decode: bool) -> Lowered:
    """With a card the Graph's input is made from frames, and with `decode` its outputs are decoded as the heads."""
    lowering = _Lowering(graph, canvas, card, grey)
    for node in graph.nodes:
        lowering.add(node)
    outputs: list[tuple[str, Tensor]] = []
    if card and decode:
        lowering.add_decode(card)
    else:
        for name in graph.outputs:
            outputs.append((name, lowering.own_tensor(name, [tensor for _, tensor in lowering.inputs + outputs])))
    return Lowered(
        _without_unread(lowering.ops, [tensor for _, tensor in outputs]), tuple(lowering.inputs), tuple(outputs)
    )


class _Lowering:
    def __init__(self, graph: Graph, canvas: Canvas, card: Card | None, grey: bool) -> None:
        self.graph, self.canvas, self.card, self.grey = graph, canvas, card, grey
        self.ops: list[Op] = []
        self.inputs: list[tuple[str, Tensor]] = []
        self.values: dict[str, list[View]] = {}
        self.pixels: dict[str, Tensor] = {}

    def add(self, node: Node) -> None:
        if node.name in self.values:
            return  # It was merged with a sibling.
        if isinstance(node, Input):
            self._input(node)
        elif isinstance(node, Conv):
            self._conv(node)
        elif isinstance(node, Slice):
            self.values[node.name] = _slice(self._views(node.sources[0]), node.start, node.stop)
        elif isinstance(node, Concat):
            self.values[node.name] = [view for source in node.sources for view in self._views(source)]
        elif isinstance(node, Upsample):
            views = self._views(node.sources[0])
            self.values[node.name] = [replace(view, upsample=view.upsample + 1) for view in views]
        elif isinstance(node, Add):
            self._sum(node)
        elif isinstance(node, MaxPool):
            self._pool(node)

    def add_decode(self, card: Card) -> None:
        if len({len(head.anchors_wh) for head in card.heads}) != 1:
            raise UsageError("the kernels need the same number of anchors on every head")
        convs = []
        for name in self.graph.outputs:
            index = self._maker(self._views(name))
            op = None if index is None else self.ops[index]
            bare = isinstance(op, ConvOp) and op.pointwise and not op.silu and not op.residual and len(op.operands) == 1
            if isinstance(op, ConvOp) and bare and not op.operands[0].view.upsample:
                convs.append(op)
            else:
                convs.append(self._identity(name, [[self._one_view(name)]]))
        self.ops.append(DecodeOp("heads", sum(conv.flops for conv in convs), tuple(convs), card.heads))

    def own_tensor(self, name: str, taken: Sequence[Tensor]) -> Tensor:
        """A tensor that holds just this value, and is none of `taken`."""
        views = self._views(name)
        if views == [views[0].tensor.whole] and views[0].tensor not in taken:
            return views[0].tensor
        self.ops.append(copy := self._identity(name, [views]))
        return copy.output

    def _views(self, name: str) -> list[View]:
        if name in self.pixels:
            raise UsageError("the kernels need the canvas to feed only convolutions of stride 2")
        return self.values[name]

    def _one_view(self, name: str) -> View:
        views = self._views(name)
        return views[0] if len(views) == 1 and not views[0].upsample else self.own_tensor(name, ()).whole

    def _tensor(self, name: str, like: str, channels: int | None = None) -> Tensor:
        shape = self.graph.shapes[like]
        height, width = self.canvas.height // shape.stride, self.canvas.width // shape.stride
        return Tensor(name, height, width, channels or shape.channels)

    def _maker(self, views: list[View]) -> int | None:
        """The index of the op that writes exactly these views."""
        return next((i for i, op in enumerate(self.ops) if any(views == [t.whole] for t in op.writes)), None)

    def _input(self, node: Input) -> None:
        if self.card is None:
            self.inputs.append((node.name, self._tensor(node.name, node.name)))
            self.values[node.name] = [self.inputs[-1][1].whole]
            return
        if self.pixels or (node.channels, node.stride) != (3, 1):
            raise UsageError("a network that starts from frames has one input, of three channels at stride 1")
        tensor = Tensor(node.name, self.canvas.height // 2, self.canvas.width // 2, 4 if self.grey else 16)
        self.pixels[node.name] = tensor
        self.ops.append(PixelsOp(node.name, 0, self.card.preprocessing, self.grey, tensor))

    def _conv(self, node: Conv) -> None:
        if node.kernel > MAX_KERNEL:
            raise UsageError(f"{node.name} is {node.kernel} x {node.kernel}, and the kernels take up to {MAX_KERNEL}")
        merged = [node]
        if self._may_merge(node):
            alike = (node.sources, node.silu)
            merged = [c for c in self.graph.convs if (c.sources, c.silu) == alike and self._may_merge(c)]
        weight = np.concatenate([self.graph.weights[conv.name].weight for conv in merged])
        bias = np.concatenate([self.graph.weights[conv.name].bias for conv in merged])
        output = self._tensor(join_labels([conv.name for conv in merged]), node.name, len(weight))
        (source,) = node.sources
        if source in self.pixels and node.stride == 2:
            operands, stride = [Operand(self.pixels[source].whole, _space_to_depth(weight, node.padding, self.grey))], 1
        else:
            operands, stride = _operands(self._views(source), weight), node.stride
        flops = 2 * weight.size * output.height * output.width
        self.ops.append(ConvOp(output.name, flops, tuple(operands), stride, bias, node.silu, output))
        for conv, stop in zip(merged, accumulate(conv.channels for conv in merged), strict=True):
            self.values[conv.name] = [View(output, stop - conv.channels, stop)]

    def _may_merge(self, node: Conv) -> bool:
        return (node.kernel, node.stride) == (1, 1) and node.name not in self.graph.outputs

    def _sum(self, node: Add) -> None:
        terms = [self._views(source) for source in node.sources]
        total = self._tensor(node.name, node.name)
        self.values[node.name] = [total.whole]
        for made, (other, *more) in (terms, terms[::-1]):
            index = self._maker(made)
            if index is None or more or other.upsample or any(other.tensor in op.writes for op in self.ops[index:]):
                continue
            op = self.ops[index]
            if isinstance(op, ConvOp) and op.residual is None:
                self.ops[index] = replace(op, residual=other, total=total)
                return
        self.ops.append(replace(self._identity(node.name, terms), output=total))

    def _pool(self, node: MaxPool) -> None:
        if node.kernel % 2 == 0 or not 1 <= node.kernel // 2 <= MAX_POOL_RADIUS:
            raise UsageError(f"{node.name}: the kernels take odd pools from 3 to {2 * MAX_POOL_RADIUS + 1} pixels wide")
        source, output, radius = self._one_view(node.sources[0]), self._tensor(node.name, node.name), node.kernel // 2
        self.values[node.name] = [output.whole]
        last = self.ops[-1] if self.ops else None
        if isinstance(last, PoolOp) and source == last.outputs[-1].whole and last.radii[-1] + radius <= MAX_POOL_RADIUS:
            self.ops[-1] = replace(last, radii=(*last.radii, last.radii[-1] + radius), outputs=(*last.outputs, output))
        else:
            self.ops.append(PoolOp(node.name, 0, source, (radius,), (output,)))

    def _identity(self, name: str, terms: list[list[View]]) -> ConvOp:
        """The sum of `terms` as a 1x1, for the rare value that must exist and that no convolution writes."""
        output = self._tensor(f"{name} (copy {len(self.ops)})", name)
        eye = np.eye(output.channels, dtype=np.float32)[:, :, None, None]
        operands = tuple(operand for views in terms for operand in _operands(views, eye))
        return ConvOp(output.name, 0, operands, 1, np.zeros(output.channels, np.float32), False, output)


def join_labels(labels: Sequence[str]) -> str:
    """`a.b.enter` and `a.b.bypass` give `a.b.enter+bypass`."""
    parent = labels[0].rpartition(".")[0] + "."
    return "+".join([labels[0], *(label.removeprefix(parent) for label in labels[1:])])


def _slice(views: list[View], start: int, stop: int) -> list[View]:
    pieces = []
    for view, end in zip(views, accumulate(view.channels for view in views), strict=True):
        shift = view.stop - end
        if max(start + shift, view.start) < min(stop + shift, view.stop):
            pieces.append(replace(view, start=max(start + shift, view.start), stop=min(stop + shift, view.stop)))
    return pieces


def _operands(views: list[View], weight: np.ndarray) -> list[Operand]:
    ends = accumulate(view.channels for view in views)
    return [Operand(view, weight[:, end - view.channels : end]) for view, end in zip(views, ends, strict=True)]


def _space_to_depth(weight: np.ndarray, padding: int, grey: bool) -> np.ndarray:
    """The stride-1 weights over [2, 2, R G B 0 or grey] cells that equal these stride-2 weights over RGB pixels."""
    planes = weight.sum(axis=1, keepdims=True) if grey else np.pad(weight, ((0, 0), (0, 1), (0, 0), (0, 0)))
    kernel = weight.shape[2]
    reach = max(-(-padding // 2), (kernel - 1 - padding) // 2)
    side = 2 * reach + 1
    margins = (2 * reach - padding, 2 * side - kernel - 2 * reach + padding)
    cells = np.pad(planes, ((0, 0), (0, 0), margins, margins)).reshape(len(weight), -1, side, 2, side, 2)
    return cells.transpose(0, 3, 5, 1, 2, 4).reshape(len(weight), -1, side, side)


def _without_unread(ops: list[Op], outputs: list[Tensor]) -> tuple[Op, ...]:
    needed, kept = set(outputs), []
    for op in reversed(ops):
        if isinstance(op, ConvOp):
            op = replace(op, stored=op.output in needed)
        if isinstance(op, DecodeOp) or needed.intersection(op.writes):
            kept.append(op)
            needed.update(view.tensor for view in op.reads)
    return tuple(reversed(kept))
