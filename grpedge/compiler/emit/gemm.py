"""Launches of the conv, pair and pconv kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from grpedge.compiler.arena import TICKETS_POINTER, Layout
from grpedge.compiler.emit.builder import UNUSED, Argument, Builder, launch, padded
from grpedge.compiler.ops import VECTOR, ConvOp, Operand, PairOp, ceil_div, round_up
from grpedge.compiler.program import Grid, Launch, Pointer
from grpedge.compiler.tiles import GemmTile, inner_block, view_block_k
from grpedge.kernels.shapes import Gemm, Outlet, Source


@dataclass(frozen=True)
class _Packed:
    gemm: Gemm
    sources: tuple[Argument, ...]
    weights: Argument
    bias: Argument


def partial_sum_bytes(op: ConvOp, tile: GemmTile, batch: int) -> int:
    """The scratch memory of a launch that splits K."""
    rows = round_up(batch * op.output.height * op.output.width, tile.block_m)
    return 4 * tile.splits * rows * round_up(op.output.channels, tile.block_n) if tile.splits > 1 else 0


def conv_launch(builder: Builder, op: ConvOp, tile: GemmTile, scratch: Pointer | None) -> Launch:
    packed = _pack(builder, op, tile, tile.block_n)
    outlet, outputs = _outlet(builder, op)
    split_k = [Argument(scratch or UNUSED.pointer, "fp32"), Argument(TICKETS_POINTER, "i32")]
    made = launch(
        op,
        "conv",
        _grid(op, tile),
        [packed.sources, packed.weights, packed.bias, *outputs, *split_k],
        {"GEMM": packed.gemm, "OUTLET": outlet},
        tile.warps,
        tile.stages,
    )
    return replace(made, bytes=made.bytes + 2 * partial_sum_bytes(op, tile, 1))


def pair_launch(builder: Builder, op: PairOp, tile: GemmTile) -> Launch:
    inner = _pack(builder, op.inner, tile, inner_block(op))
    outer = _pack(builder, op.outer, tile, tile.block_n, padded(op.weight.T, inner_block(op), len(op.weight)))
    inner_outlet = Outlet(op.inner.output.channels, op.inner.silu, 0, builder.pitch(op.inner.residual))
    outlet, outputs = _outlet(builder, op.outer)
    first: list[Argument | tuple[Argument, ...]] = [inner.sources, inner.weights, inner.bias]
    return launch(
        op,
        "pair" if op.inner.silu else "pconv",
        _grid(op.outer, tile),
        [*first, builder.view(op.inner.residual), outer.sources or (UNUSED,), outer.weights, outer.bias, *outputs],
        {
            "INNER": inner.gemm,
            "INNER_OUTLET": inner_outlet,
            "GEMM": outer.gemm,
            "OUTLET": outlet,
            "BLOCKS": tile.blocks,
        },
        tile.warps,
        tile.stages,
    )


def _grid(op: ConvOp, tile: GemmTile) -> Grid:
    column_blocks = ceil_div(op.output.channels, tile.block_n)
    return Grid(op.output.height * op.output.width, tile.block_m, column_blocks // tile.blocks, tile.splits)


def _outlet(builder: Builder, op: ConvOp) -> tuple[Outlet, list[Argument]]:
    views = op.output.whole if op.stored else None, op.residual, op.total.whole if op.total else None
    return Outlet(op.output.channels, op.silu, *map(builder.pitch, views)), [builder.view(view) for view in views]


def _pack(builder: Builder, op: ConvOp, tile: GemmTile, block_n: int, leading: np.ndarray | None = None) -> _Packed:
    """The weights are [column block, K, block_n], where K runs over `leading` [rows, out] and then each source."""
    channels = op.output.channels
    matrices = [] if leading is None else [leading]
    sources, arguments = [], []
    for operand in _joined(op.operands, builder.layout):
        view, depth = operand.view, operand.weight[0].size
        block_k = view_block_k(depth, tile.block_k)
        steps = ceil_div(depth, block_k * tile.splits)
        geometry = view.channels, builder.pitch(view), operand.kernel, op.stride, view.upsample
        sources.append(Source(*geometry, block_k, steps, sum(map(len, matrices)) * block_n))
        arguments.append(builder.view(view))
        matrix = operand.weight.transpose(2, 3, 1, 0).reshape(depth, channels)
        matrices.append(padded(matrix, tile.splits * steps * block_k, channels))
    depth, columns = sum(map(len, matrices)), round_up(channels, block_n)
    blocks = padded(np.concatenate(matrices), depth, columns).reshape(depth, -1, block_n).transpose(1, 0, 2)
    gemm = Gemm(op.output.height, op.output.width, tuple(sources), tile.block_m, block_n, depth * block_n, tile.splits)
    return _Packed(gemm, tuple(arguments), builder.halves(blocks, op), builder.floats(padded(op.bias, columns)))


def _joined(operands: tuple[Operand, ...], layout: Layout) -> list[Operand]:
    """Operands that lie side by side as one, whose view reaches past its first tensor into the neighbours."""

    def position(operand: Operand) -> tuple[tuple[str, int, int, int], int]:
        place = layout.places[operand.view.tensor]
        alike = place.buffer.region, place.buffer.offset, operand.kernel, operand.view.upsample
        return alike, place.channel + operand.view.start

    runs: list[list[Operand]] = []
    for operand in sorted(operands, key=position):
        alike, start = position(operand)
        if runs and position(runs[-1][-1]) == (alike, start - runs[-1][-1].view.channels):
            runs[-1].append(operand)
        else:
            runs.append([operand])
    joined = []
    for run in runs:
        first, last = run[0].view, run[-1].view
        weight = np.concatenate([operand.weight for operand in run], axis=1)
        # A ragged view is widened to whole 16-byte loads, under zero weights, if its own tensors have the channels.
        start = position(run[0])[1]
        before, after = start % VECTOR, -(start + weight.shape[1]) % VECTOR
        if (before or after) and before <= first.start and last.stop + after <= last.tensor.channels:
            weight = np.pad(weight, ((0, 0), (before, after), (0, 0), (0, 0)))
            first = replace(first, start=first.start - before)
        joined.append(Operand(replace(first, stop=first.start + weight.shape[1]), weight))
    return sorted(joined, key=lambda operand: (-operand.kernel, -operand.view.upsample, operand.view.channels))
