"""A simple model of a launch's time. It only ranks candidates, and timing on the device overrules it."""

from __future__ import annotations

from dataclasses import dataclass

from grpedge.compiler.ops import HALF_BYTES, ChainOp, ConvOp, Op, PairOp, Res2Op, ceil_div, round_up
from grpedge.compiler.targets import Target
from grpedge.compiler.tiles import (
    ChainGeometry,
    ChainTile,
    GemmTile,
    Tile,
    depths,
    inner_block,
    shared_bytes,
    view_block_k,
)
from grpedge.kernels.shapes import CHAIN_HALO, RES2_SPLITS

_LAUNCH_S = 1.5e-6
_BURST_CHANNELS = 32  # memory moves 64 bytes at a time, however narrow a view is
# In a multiprocessor's clocks, or for one of them.
_MEMORY_LATENCY = 700
_STEP_LATENCY = 120  # a barrier, and waiting for the tensor cores
_SHARED_BYTES = 128
_ACTIVATIONS = 12
_LONE_L2_GAIN = 1.6  # a multiprocessor reads faster while others are idle
_REGISTERS = 65536


@dataclass(frozen=True)
class _Work:
    """One thread block's: clocks of tensor cores or shared memory, bytes from L2, and clocks spent only waiting."""

    busy: float = 0
    loaded: float = 0
    waiting: float = 0

    def __add__(self, other: _Work) -> _Work:
        return _Work(self.busy + other.busy, self.loaded + other.loaded, self.waiting + other.waiting)

    def __mul__(self, times: int) -> _Work:
        return _Work(self.busy * times, self.loaded * times, self.waiting * times)


def estimate(op: Op, tile: Tile, target: Target, batch: int) -> float:
    """Seconds."""
    views = {*op.reads, *(tensor.whole for tensor in op.writes)}
    moved = sum(view.bytes * round_up(view.channels, _BURST_CHANNELS) / view.channels for view in views)
    memory_s = batch * moved / target.bytes_per_s
    if tile is None:
        return _LAUNCH_S + memory_s
    if isinstance(tile, ChainTile):
        assert isinstance(op, ChainOp)
        blocks, work, sums = _chain(op, tile, target, batch)
    else:
        assert isinstance(op, ConvOp | PairOp)
        blocks, work, sums = _gemm(op, tile, target, batch)
    registers = min(255 * 32 * tile.warps, sums + 64 * 32 * tile.warps)
    resident = max(1, min(target.shared_bytes // shared_bytes(op, tile, target), _REGISTERS // registers))
    each = ceil_div(blocks, target.multiprocessors)
    l2_bytes = target.l2_bytes * min(_LONE_L2_GAIN, each * target.multiprocessors / blocks)
    # Blocks that share a multiprocessor hide each other's waiting, and loads overlap most of the arithmetic.
    slower, faster = sorted((work.busy, work.loaded / l2_bytes), reverse=True)
    clocks = each * (slower + 0.25 * faster) + ceil_div(each, resident) * work.waiting
    compute_s = clocks / target.clock_hz
    return _LAUNCH_S + max(compute_s, memory_s) + 0.25 * min(compute_s, memory_s)


def _dot(rows: int, columns: int, depth: int, warps: int, target: Target) -> float:
    """The clocks of a product whose operands come from shared memory."""
    if target.arch == 90 and rows >= 64:
        rate, reads = float(target.macs), rows // 64 * (64 + columns)
    else:
        rate, reads = min(target.macs, 1024) * min(1, warps / 4 + 0.25), 2 * rows + warps // 2 * columns
    return max(rows * columns * depth / rate, (reads + rows + columns) * depth * HALF_BYTES / _SHARED_BYTES)


def _loops(op: ConvOp, tile: GemmTile, block_n: int, target: Target) -> _Work:
    work = _Work()
    # Without a pipeline the loads go through L1, where the taps of one kernel row share their pixels.
    cached = tile.stages == 1 and op.stride == 1 and not op.pointwise
    rows_loaded = tile.block_m / 3 if cached else tile.block_m
    for depth in depths(op.operands):
        block_k = view_block_k(depth, tile.block_k)
        steps = ceil_div(depth, block_k * tile.splits)
        dot = _dot(tile.block_m, block_n, block_k, tile.warps, target)
        stall = _MEMORY_LATENCY if tile.stages == 1 else max(_STEP_LATENCY, _MEMORY_LATENCY / (tile.stages - 1) - dot)
        busy = dot + cached * tile.block_m * block_k * HALF_BYTES / _SHARED_BYTES
        loaded = block_k * (rows_loaded + block_n) * HALF_BYTES
        work += _Work(steps * busy, steps * loaded, _MEMORY_LATENCY + (steps - 1) * stall)
    return work


def _epilogue(values: int, residual: bool) -> _Work:
    return _Work(values / _ACTIVATIONS, values * HALF_BYTES * (1 + 2 * residual), 300 + residual * _MEMORY_LATENCY)


def _gemm(op: ConvOp | PairOp, tile: GemmTile, target: Target, batch: int) -> tuple[int, _Work, int]:
    """The thread blocks, the work of one, and the registers of its sums."""
    conv = op.outer if isinstance(op, PairOp) else op
    values = tile.block_m * tile.block_n
    rows = ceil_div(batch * conv.output.height * conv.output.width, tile.block_m)
    blocks = rows * ceil_div(conv.output.channels, tile.block_n) // tile.blocks * tile.splits
    work = _loops(conv, tile, tile.block_n, target) + _epilogue(values, conv.residual is not None)
    if tile.splits > 1:
        work += _Work(0, 4 * values * (1 + tile.splits), 3 * _MEMORY_LATENCY)
    if not isinstance(op, PairOp):
        return blocks, work, values
    inner = inner_block(op)
    work += _Work(_dot(tile.block_m, tile.block_n, inner, tile.warps, target), inner * tile.block_n * HALF_BYTES, 400)
    first = _loops(op.inner, tile, inner, target) + _Work(tile.block_m * inner / _ACTIVATIONS, 0, 300)
    return blocks, first + work * tile.blocks, max(tile.block_m * inner, tile.block_m * inner // 2 + values)


def _chain(op: ChainOp, tile: ChainTile, target: Target, batch: int) -> tuple[int, _Work, int]:
    geometry = ChainGeometry.of(op)
    cells, block = tile.height * tile.width, geometry.block
    values = cells * block
    shifts = 2 * values * (tile.height + tile.width) / min(target.macs, 1024) + 8 * values * HALF_BYTES / _SHARED_BYTES
    taps = 9 * values * block / (0.7 * target.macs)
    waiting = 8 * _STEP_LATENCY + (0 if tile.stages > 1 else 3 * _MEMORY_LATENCY)
    work = _Work(shifts + taps + values / _ACTIVATIONS, 9 * block * block * HALF_BYTES, waiting) * CHAIN_HALO
    if isinstance(op, Res2Op):
        channels = RES2_SPLITS * block
        busy = 2 * cells * channels * (channels / (0.7 * target.macs) + 1 / _ACTIVATIONS)
        steps = ceil_div(channels, tile.block_channels)
        work += _Work(busy, 2 * channels * (cells + channels) * HALF_BYTES, (1 + steps) * _MEMORY_LATENCY * 1.5)
    else:
        work += _Work(0, 2 * CHAIN_HALO * values * HALF_BYTES, 2 * _MEMORY_LATENCY)
    return batch * geometry.tiles(tile), work, 8 * values
