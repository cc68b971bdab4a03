"""A whole Res2 block in one launch: it reads its input and writes its output, and nothing else."""

import triton
import triton.language as tl

from grpedge.kernels.common import await_inputs, bias_rows, block_offsets, silu
from grpedge.kernels.split_add import STAGES, cell_offsets, stage, tile_cells


@triton.jit
def res2(
    source, enter_weights, enter_bias, weights, bias, leave_weights, leave_bias, output, batch,
    CHAIN: tl.constexpr, BLOCK_C: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """output = source + SiLU(1x1([x1, y2, y3, y4])), where x1..x4 = SiLU(1x1(source)) and the y are `split_add`'s.

    A cell's channels are taken BLOCK_C at a time. `enter_weights` are [step, split, BLOCK_C, block] and
    `leave_weights` [step, split, block, BLOCK_C]. One program computes one tile's interior.
    """
    CELLS: tl.constexpr = CHAIN.tile_height * CHAIN.tile_width
    BLOCK: tl.constexpr = CHAIN.block
    CHANNELS: tl.constexpr = 4 * CHAIN.split
    LANES: tl.constexpr = CHAIN.pack * CHANNELS
    STEPS: tl.constexpr = (LANES + BLOCK_C - 1) // BLOCK_C
    SIZE: tl.constexpr = BLOCK * BLOCK_C
    pixels, inside, owned = tile_cells(CHAIN)

    x1, x2 = bias_rows(enter_bias, CELLS, BLOCK), bias_rows(enter_bias + BLOCK, CELLS, BLOCK)
    x3, x4 = bias_rows(enter_bias + 2 * BLOCK, CELLS, BLOCK), bias_rows(enter_bias + 3 * BLOCK, CELLS, BLOCK)
    await_inputs(ARCH)
    for step in range(STEPS):
        lanes = step * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        reads = source + cell_offsets(pixels, lanes, CHANNELS, CHAIN.source_pitch, CHAIN.pack)
        values = tl.load(reads, mask=lanes < LANES, other=0.0)
        entering = enter_weights + step * (4 * SIZE) + block_offsets(BLOCK_C, BLOCK)
        x1 = tl.dot(values, tl.load(entering), x1)
        x2 = tl.dot(values, tl.load(entering + SIZE), x2)
        x3 = tl.dot(values, tl.load(entering + 2 * SIZE), x3)
        x4 = tl.dot(values, tl.load(entering + 3 * SIZE), x4)

    # A queue: each stage takes an x from its front and puts a y at its back. As a loop, it has its weights prefetched.
    y1, front = silu(x1, ARCH).to(tl.float16), silu(x2, ARCH).to(tl.float16)
    middle, back = silu(x3, ARCH).to(tl.float16), silu(x4, ARCH).to(tl.float16)
    for index in tl.range(STAGES, num_stages=2):
        y = stage(tl.where(index == 0, front, front + back), inside, weights, bias, index, CHAIN, ARCH)
        front, middle, back = middle, back, y

    for step in tl.range(STEPS, num_stages=2):
        leaving = leave_weights + step * (4 * SIZE) + block_offsets(BLOCK, BLOCK_C)
        sums = tl.dot(y1, tl.load(leaving), bias_rows(leave_bias + step * BLOCK_C, CELLS, BLOCK_C))
        sums = tl.dot(front, tl.load(leaving + SIZE), sums)
        sums = tl.dot(middle, tl.load(leaving + 2 * SIZE), sums)
        sums = tl.dot(back, tl.load(leaving + 3 * SIZE), sums)
        lanes = step * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        mask = owned & (lanes < LANES)
        skipped = source + cell_offsets(pixels, lanes, CHANNELS, CHAIN.source_pitch, CHAIN.pack)
        result = silu(sums, ARCH).to(tl.float16) + tl.load(skipped, mask=mask, other=0.0)
        tl.store(output + cell_offsets(pixels, lanes, CHANNELS, CHAIN.output_pitch, CHAIN.pack), result, mask=mask)
