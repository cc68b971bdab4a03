"""The tile sizes that each op may run with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grpedge.compiler.ops import HALF_BYTES, ChainOp, ConvOp, Op, Operand, PairOp, Res2Op, ceil_div, power_of_two
from grpedge.compiler.targets import INTERPRETER, Target
from grpedge.kernels.shapes import CHAIN_HALO, RES2_SPLITS, TICKETS

LEAST_K = 16  # of a tensor-core instruction
_GEMM_SHAPES = (  # block_m, block_n, warps
    (32, 32, 2), (32, 64, 4), (64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 32, 4), (128, 64, 4), (128, 128, 8),
    (256, 32, 4), (256, 64, 8), (128, 256, 8), (256, 128, 8),
)  # fmt: skip
_PAIR_SHAPES = ((32, 2), (64, 4), (128, 4), (128, 8), (256, 8))  # block_m, warps: a warp needs 16 rows of its own
_CHAIN_SIDE = 16  # the least that a dot can shift; a larger tile spills
_MOST_CACHED_DEPTH = 9 * 32
_MOST_LOADED = 192  # values that a thread of a pair loads in one step; the addresses of more would spill
_MOST_SUMS = 128  # float32 accumulators that a thread can hold beside its addresses
_INTERPRETER_OVERHEAD = 150_000  # what a program costs it apart from its values, counted in values
_INTERPRETER_VALUES = 1 << 19  # in one tensor; Triton allows twice as many


@dataclass(frozen=True)
class GemmTile:
    """`splits` divides K among thread blocks. A pair's block computes `blocks` column blocks, one after another."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int = 1
    blocks: int = 1


@dataclass(frozen=True)
class ChainTile:
    """`height` x `width` cells, halo included. A whole block's 1x1s take `block_channels` at a time."""

    height: int
    width: int
    block_channels: int
    warps: int
    stages: int


Tile = GemmTile | ChainTile | None


@dataclass(frozen=True)
class ChainGeometry:
    """How a chain's map is cut up. A cell holds `pack` pixels of `block // pack` channels."""

    pack: int
    block: int
    height: int
    width: int
    halo_width: int

    @classmethod
    def of(cls, op: ChainOp) -> ChainGeometry:
        pack = LEAST_K // op.split if LEAST_K % op.split == 0 else 1
        while op.output.width % pack:
            pack //= 2
        block = power_of_two(pack * op.split, LEAST_K)
        return cls(pack, block, op.output.height, op.output.width // pack, ceil_div(CHAIN_HALO, pack))

    @property
    def columns(self) -> int:
        return min(self.block, 32)

    @property
    def stacked(self) -> bool:
        return self.block == LEAST_K

    def tiles(self, tile: ChainTile) -> int:
        down = ceil_div(self.height, tile.height - 2 * CHAIN_HALO)
        return down * ceil_div(self.width, tile.width - 2 * self.halo_width)


def view_block_k(depth: int, largest: int) -> int:
    """The block for a view whose K is `depth`: the largest that wastes little on padding."""
    block = min(largest, power_of_two(depth, LEAST_K))
    while block > LEAST_K and -depth % block > max(depth // 7, 2 * LEAST_K - 4):
        block //= 2
    return block


def depths(operands: Sequence[Operand]) -> list[int]:
    """The K of each loop, supposing that operands which are read alike end up side by side."""
    found: dict[tuple[int, int], int] = {}
    for operand in operands:
        key = operand.kernel, operand.view.upsample
        found[key] = found.get(key, 0) + operand.weight[0].size
    return list(found.values())


def inner_block(op: PairOp) -> int:
    return power_of_two(op.inner.output.channels, LEAST_K)


def shared_bytes(op: Op, tile: GemmTile | ChainTile, target: Target) -> int:
    """An estimate. The cubin has the truth, and a tile that turns out too large is dropped then."""
    # Asynchronous tensor cores read a buffer in place. The others copy it to registers first, which frees it.
    buffers = tile.stages if target.arch in range(90, 120) else max(1, tile.stages - 1)
    if isinstance(tile, ChainTile):
        assert isinstance(op, ChainOp)
        block, cells = ChainGeometry.of(op).block, tile.height * tile.width
        chain = buffers * 9 * block * block + cells * block
        return HALF_BYTES * max(chain, buffers * tile.block_channels * (cells + RES2_SPLITS * block))
    result = tile.block_m * tile.block_n
    if isinstance(op, PairOp):
        joint = inner_block(op) * tile.block_n
        inner = buffers * _step_values(op.inner, tile, inner_block(op))
        outer = max(buffers * _step_values(op.outer, tile, tile.block_n), result)
        return HALF_BYTES * (joint + max(inner, outer) if tile.blocks == 1 else max(inner, 2 * joint + outer))
    assert isinstance(op, ConvOp)
    return HALF_BYTES * max(buffers * _step_values(op, tile, tile.block_n), result)


def _step_values(op: ConvOp, tile: GemmTile, block_n: int) -> int:
    blocks = [view_block_k(depth, tile.block_k) for depth in depths(op.operands)]
    return (tile.block_m + block_n) * max(blocks, default=0)


def candidates(op: Op, target: Target, batch: int, split_k: bool) -> list[Tile]:
    """`[None]` for an op that has nothing to choose."""
    tiles: Iterator[GemmTile | ChainTile]
    if not isinstance(op, ConvOp | PairOp | ChainOp):
        return [None]
    if target is INTERPRETER:
        return [_largest(op, batch)]
    if isinstance(op, ConvOp):
        tiles = _conv_tiles(op, target, batch, split_k)
    elif isinstance(op, PairOp):
        tiles = _pair_tiles(op)
    else:
        tiles = _chain_tiles(op)
    return list(dict.fromkeys(tile for tile in tiles if shared_bytes(op, tile, target) <= target.shared_bytes))


def _pipelines(depth: int) -> Iterator[tuple[int, int]]:
    """Each block_k and number of stages worth trying for a loop over `depth`."""
    for largest in (32, 64, 128):
        block_k = view_block_k(depth, largest)
        steps = ceil_div(depth, block_k)
        yield from ((block_k, min(stages, steps + 1 if steps > 1 else 1)) for stages in (3, 5))


def _conv_tiles(op: ConvOp, target: Target, batch: int, split_k: bool) -> Iterator[GemmTile]:
    pixels, depth = batch * op.output.height * op.output.width, max(depths(op.operands))
    for block_m, widest, warps in _GEMM_SHAPES:
        block_n = min(widest, power_of_two(op.output.channels, LEAST_K))
        blocks = ceil_div(pixels, block_m) * ceil_div(op.output.channels, block_n)
        for splits in (1, 2, 3, 4, 6, 8) if split_k else (1,):
            idle = blocks * splits <= min(2 * target.multiprocessors, TICKETS)
            if splits == 1 or (idle and depth >= 128 * splits and block_m * block_n <= 32 * warps * _MOST_SUMS // 2):
                for block_k, stages in _pipelines(depth if splits == 1 else depth // splits // 64 * 64):
                    yield GemmTile(block_m, block_n, block_k, warps, stages, splits)
        if op.stride == 1 and not op.pointwise and depth <= _MOST_CACHED_DEPTH:
            # Asynchronous copies bypass L1. Plain loads find a narrow map's neighbouring taps there.
            yield GemmTile(block_m, block_n, view_block_k(depth, 64), warps, 1)


def _pair_tiles(op: PairOp) -> Iterator[GemmTile]:
    channels, inner = op.outer.output.channels, inner_block(op)
    for block_m, warps in _PAIR_SHAPES:
        for block_n in {min(widest, power_of_two(channels, LEAST_K)) for widest in (64, 128)}:
            # The inner tile stays, as float16, while the outer sums are taken.
            if block_m * max(inner, inner // 2 + block_n) > 32 * warps * _MOST_SUMS:
                continue
            column_blocks = ceil_div(channels, block_n)
            for blocks in (count for count in range(1, column_blocks + 1) if column_blocks % count == 0):
                for block_k, stages in _pipelines(max(depths(op.inner.operands))):
                    if max((block_m + inner) * block_k, inner * block_n) <= 32 * warps * _MOST_LOADED:
                        yield GemmTile(block_m, block_n, block_k, warps, stages, blocks=blocks)


def _chain_tiles(op: ChainOp) -> Iterator[ChainTile]:
    for warps in (16, 8) if ChainGeometry.of(op).stacked else (8,):
        for block_channels in (64, 32) if isinstance(op, Res2Op) else (0,):
            yield from (ChainTile(_CHAIN_SIDE, _CHAIN_SIDE, block_channels, warps, stages) for stages in (2, 1))


def _largest(op: ConvOp | PairOp | ChainOp, batch: int) -> GemmTile | ChainTile:
    """The interpreter pays for each operation and for each value, so: few tiles, with little padding."""
    if isinstance(op, ChainOp):
        geometry = ChainGeometry.of(op)
        channels = min(RES2_SPLITS * geometry.block, 128)
        tiles = [ChainTile(height, width, channels, 4, 1) for height in (16, 32, 64) for width in (16, 32, 64)]
        return min(
            tiles,
            key=lambda tile: (
                geometry.tiles(tile) * (tile.height * tile.width * geometry.block * 10 + 3 * _INTERPRETER_OVERHEAD)
            ),
        )
    convs = [op.inner, op.outer] if isinstance(op, PairOp) else [op]
    output = convs[-1].output
    block_n, block_k = min(power_of_two(output.channels, LEAST_K), 512), 1024
    blocks = [view_block_k(depth, block_k) for conv in convs for depth in depths(conv.operands)]
    widest = max(block_n, *blocks, inner_block(op) if isinstance(op, PairOp) else 0)
    sizes = [size for size in (1 << bits for bits in range(4, 15)) if size * widest <= _INTERPRETER_VALUES]
    overhead = _INTERPRETER_OVERHEAD // widest
    block_m = min(sizes, key=lambda size: ceil_div(batch * output.height * output.width, size) * (size + overhead))
    return GemmTile(block_m, block_n, block_k, 4, 1)
