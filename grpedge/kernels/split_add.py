"""The Res2 chain y2 = K2(x2), yi = Ki(xi + y(i-1)) on a tile with a halo, with nothing stored between its stages."""

import triton
import triton.language as tl

from grpedge.kernels import shapes
from grpedge.kernels.common import await_inputs, bias_rows, block_offsets, clamp, silu

STAGES = tl.constexpr(shapes.CHAIN_HALO)


@triton.jit
def split_add(source, weights, bias, output, batch, CHAIN: tl.constexpr, ARCH: tl.constexpr):
    """From x2, x3, x4 side by side at `source` to y2, y3, y4 side by side at `output`. Each K is 3x3, bias and SiLU.

    Weights are [stage, 3, 3, block, block] and biases [stage, block]. One program computes one tile's interior.
    """
    pixels, inside, owned = tile_cells(CHAIN)
    lanes = tl.arange(0, CHAIN.block)[None, :]
    real = lanes < CHAIN.pack * CHAIN.split
    reads = source + cell_offsets(pixels, lanes, CHAIN.split, CHAIN.source_pitch, CHAIN.pack)
    writes = output + cell_offsets(pixels, lanes, CHAIN.split, CHAIN.output_pitch, CHAIN.pack)
    y = tl.zeros((CHAIN.tile_height * CHAIN.tile_width, CHAIN.block), tl.float16)
    await_inputs(ARCH)
    for index in range(STAGES):
        x = tl.load(reads + index * CHAIN.split, mask=real, other=0.0)
        y = stage(x + y, inside, weights, bias, index, CHAIN, ARCH)
        tl.store(writes + index * CHAIN.split, y, mask=owned & real)


@triton.jit
def tile_cells(CHAIN: tl.constexpr):
    """Columns that give, for each cell of this program's tile: its first pixel (the nearest, if it lies outside the
    picture), whether it lies inside, and whether this program stores it."""
    STEP_Y: tl.constexpr = CHAIN.tile_height - 2 * STAGES
    STEP_X: tl.constexpr = CHAIN.tile_width - 2 * CHAIN.halo_width
    DOWN: tl.constexpr = (CHAIN.height + STEP_Y - 1) // STEP_Y
    ACROSS: tl.constexpr = (CHAIN.width + STEP_X - 1) // STEP_X
    tile = tl.program_id(0)
    cells = tl.arange(0, CHAIN.tile_height * CHAIN.tile_width)[:, None]
    row, column = cells // CHAIN.tile_width - STAGES, cells % CHAIN.tile_width - CHAIN.halo_width
    y, x = tile // ACROSS % DOWN * STEP_Y + row, tile % ACROSS * STEP_X + column
    inside = (y >= 0) & (y < CHAIN.height) & (x >= 0) & (x < CHAIN.width)
    owned = inside & (row >= 0) & (row < STEP_Y) & (column >= 0) & (column < STEP_X)
    line = tile // (ACROSS * DOWN) * CHAIN.height + clamp(y, 0, CHAIN.height - 1)
    return (line * CHAIN.width + clamp(x, 0, CHAIN.width - 1)) * CHAIN.pack, inside, owned


@triton.jit
def cell_offsets(pixels, lanes, CHANNELS: tl.constexpr, PITCH: tl.constexpr, PACK: tl.constexpr):
    """Where `lanes` of each cell lie. A cell's lanes run over its pixels, then over CHANNELS of each."""
    if PACK > 1:
        lanes = lanes // CHANNELS * PITCH + lanes % CHANNELS
    return pixels * PITCH + lanes


@triton.jit
def stage(tile, inside, weights, bias, index, CHAIN: tl.constexpr, ARCH: tl.constexpr):
    """SiLU(3x3(tile) + bias) on [cells, block]. The result is wrong one more cell in from the tile's edge.

    Nine taps need only four shifts: the input moves left and right, and the sums of the upper and lower kernel rows
    move down and up.
    """
    HEIGHT: tl.constexpr = CHAIN.tile_height
    WIDTH: tl.constexpr = CHAIN.tile_width
    BLOCK: tl.constexpr = CHAIN.block
    taps = weights + index * (9 * BLOCK * BLOCK) + block_offsets(BLOCK, BLOCK)
    centre = tl.where(inside, tile, 0.0).to(tl.float16)  # the convolution's zero padding
    lines = tl.reshape(centre, (HEIGHT, WIDTH, BLOCK))
    left = tl.reshape(_neighbours(lines, -1), (HEIGHT * WIDTH, BLOCK))
    right = tl.reshape(_neighbours(lines, 1), (HEIGHT * WIDTH, BLOCK))
    nothing = tl.zeros((HEIGHT * WIDTH, BLOCK), tl.float32)
    above = _neighbours(_columns(_kernel_row(nothing, left, centre, right, taps, 0), CHAIN), -1)
    below = _neighbours(_columns(_kernel_row(nothing, left, centre, right, taps, 2), CHAIN), 1)
    outer = tl.reshape(tl.permute(above + below, (1, 0, 2)), (HEIGHT * WIDTH, BLOCK))
    sums = _kernel_row(bias_rows(bias + index * BLOCK, HEIGHT * WIDTH, BLOCK), left, centre, right, taps, 1)
    return silu(sums + outer.to(tl.float32), ARCH).to(tl.float16)


@triton.jit
def _kernel_row(sums, left, centre, right, taps, ROW: tl.constexpr):
    TAP: tl.constexpr = taps.shape[0] * taps.shape[1]
    sums = tl.dot(left, tl.load(taps + 3 * ROW * TAP), sums)
    sums = tl.dot(centre, tl.load(taps + (3 * ROW + 1) * TAP), sums)
    return tl.dot(right, tl.load(taps + (3 * ROW + 2) * TAP), sums)


@triton.jit
def _columns(sums, CHAIN: tl.constexpr):
    return tl.permute(tl.reshape(sums.to(tl.float16), (CHAIN.tile_height, CHAIN.tile_width, CHAIN.block)), (1, 0, 2))


@triton.jit
def _neighbours(tile, BY: tl.constexpr):
    """result[a, b, c] = tile[a, b + BY, c], and 0 past the edge.

    A product with a shifted identity is exact, and leaves its result in the registers where the next dot wants it.
    """
    places = tl.arange(0, tile.shape[1])
    identity = (places[None, :, None] + BY == places[None, None, :]).to(tl.float16)
    return tl.dot(tl.broadcast_to(identity, (tile.shape[0], tile.shape[1], tile.shape[1])), tile, out_dtype=tl.float16)
