"""A whole Res2 block in one launch: it reads its input and writes its output, and nothing else."""

import triton
import triton.language as tl

from grpedge.kernels.common import await_inputs, bias_rows, block_offsets, silu
from grpedge.kernels.split_add import STAGES, cell_offsets, quarters, stage, tile_cells


@triton.jit
def res2(
    source, enter_weights, enter_bias, weights, bias, leave_weights, leave_bias, output, batch,
    CHAIN: tl.constexpr, BLOCK_C: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """output = source + SiLU(1x1([x1, y2, y3, y4])), where x1..x4 = SiLU(1x1(source)) and the y are `split_add`'s.

    A cell's channels are taken BLOCK_C at a time: `enter_weights` are [step, BLOCK_C, split, block], and
    `leave_weights` [step, split, block, BLOCK_C]. One program computes one tile's interior.
    """
    CELLS: tl.constexpr = CHAIN.tile_height * CHAIN.tile_width
    SPLITS: tl.constexpr = 4 * CHAIN.block
    CHANNELS: tl.constexpr = 4 * CHAIN.split
    LANES: tl.constexpr = CHAIN.pack * CHANNELS
    STEPS: tl.constexpr = (LANES + BLOCK_C - 1) // BLOCK_C
    pixels, inside, _ = tile_cells(0, CHAIN)

    sums = bias_rows(enter_bias, CELLS, SPLITS)
    await_inputs(ARCH)
    for step in range(STEPS):
        lanes = step * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        reads = source + cell_offsets(pixels, lanes, CHANNELS, CHAIN.source_pitch, CHAIN.pack)
        values = tl.load(reads, mask=lanes < LANES, other=0.0)
        sums = tl.dot(values, tl.load(enter_weights + step * (BLOCK_C * SPLITS) + block_offsets(BLOCK_C, SPLITS)), sums)

    # Each split holds its x until its stage replaces that with its y. As a loop, the stages have their weights
    # prefetched, provided that no value merely moves from one variable to another.
    first, second, third, fourth = quarters(_now(silu(sums, ARCH).to(tl.float16), ARCH))
    for index in tl.range(STAGES, disable_licm=True):
        x = tl.where(index == 0, second, third + tl.where(index == 1, second, fourth))
        y = stage(x, inside, weights, bias, index, CHAIN, ARCH)
        second, third, fourth = (
            tl.where(index == 0, y, second),
            tl.where(index == 1, y, third),
            tl.where(index == 2, y, fourth),
        )
    ys = tl.reshape(tl.permute(tl.join(tl.join(first, third), tl.join(second, fourth)), (0, 2, 3, 1)), (CELLS, SPLITS))

    pixels, _, owned = tile_cells(1, CHAIN)
    for step in range(STEPS):
        lanes = step * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        mask = owned & (lanes < LANES)
        skipped = source + cell_offsets(pixels, lanes, CHANNELS, CHAIN.source_pitch, CHAIN.pack)
        offsets = bias_rows(leave_bias + step * BLOCK_C, CELLS, BLOCK_C)
        leaving = tl.load(leave_weights + step * (SPLITS * BLOCK_C) + block_offsets(SPLITS, BLOCK_C))
        residual = tl.load(skipped, mask=mask, other=0.0)
        result = silu(tl.dot(ys, leaving, offsets), ARCH).to(tl.float16) + residual
        tl.store(output + cell_offsets(pixels, lanes, CHANNELS, CHAIN.output_pitch, CHAIN.pack), result, mask=mask)


@triton.jit
def _now(values, ARCH: tl.constexpr):
    """Keeps the compiler from putting off the first split's SiLU until after the chain, at twice the registers."""
    if ARCH != 0:
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float16, is_pure=False, pack=2)
    return values
