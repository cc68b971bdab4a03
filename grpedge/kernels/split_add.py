"""The Res2 chain y2 = K2(x2), yi = Ki(xi + y(i-1)) on a tile with a halo, with nothing stored between its stages."""

import triton
import triton.language as tl

from grpedge.kernels import shapes
from grpedge.kernels.common import await_inputs, bias_rows, block_offsets, clamp, silu

STAGES = tl.constexpr(shapes.CHAIN_HALO)


@triton.jit
def split_add(source, weights, bias, output, batch, CHAIN: tl.constexpr, ARCH: tl.constexpr):
    """From x2, x3, x4 side by side at `source` to y2, y3, y4 side by side at `output`. Each K is 3x3, bias and SiLU.

    Biases are [stage, block], and weights [stage, block / columns, dy, dx, block, columns] or, where `stacked`,
    [stage, dx, block, dy (padded to 4), block]. One program computes one tile's interior.
    """
    BLOCK: tl.constexpr = CHAIN.block
    lanes = tl.arange(0, BLOCK)[None, :]
    real = lanes < CHAIN.pack * CHAIN.split
    y = tl.zeros((CHAIN.tile_height * CHAIN.tile_width, BLOCK), tl.float16)
    await_inputs(ARCH)
    for index in tl.range(STAGES, disable_licm=True):
        pixels, inside, _ = tile_cells(2 * index, CHAIN)
        reads = source + cell_offsets(pixels, lanes, CHAIN.split, CHAIN.source_pitch, CHAIN.pack)
        x = tl.load(reads + index * CHAIN.split, mask=real, other=0.0)
        y = stage(x + y, inside, weights, bias, index, CHAIN, ARCH)
        pixels, _, owned = tile_cells(2 * index + 1, CHAIN)
        writes = output + cell_offsets(pixels, lanes, CHAIN.split, CHAIN.output_pitch, CHAIN.pack)
        tl.store(writes + index * CHAIN.split, y, mask=owned & real)


@triton.jit
def tile_cells(occasion, CHAIN: tl.constexpr):
    """Columns that give, for each cell of this program's tile: its first pixel (the nearest, if it lies outside the
    picture), whether it lies inside, and whether this program stores it.

    `occasion` changes nothing, but the compiler cannot know that. So it works the addresses out again on each occasion
    instead of holding them through the stages, which have no registers to spare.
    """
    STEP_Y: tl.constexpr = CHAIN.tile_height - 2 * STAGES
    STEP_X: tl.constexpr = CHAIN.tile_width - 2 * CHAIN.halo_width
    DOWN: tl.constexpr = (CHAIN.height + STEP_Y - 1) // STEP_Y
    ACROSS: tl.constexpr = (CHAIN.width + STEP_X - 1) // STEP_X
    tile = tl.minimum(tl.program_id(0), tl.num_programs(0) + occasion)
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
    centre = tl.where(inside, tile, 0.0).to(tl.float16)  # the convolution's zero padding
    lines = tl.reshape(centre, (HEIGHT, WIDTH, BLOCK))
    left = tl.reshape(_neighbours(lines, -1), (HEIGHT * WIDTH, BLOCK))
    right = tl.reshape(_neighbours(lines, 1), (HEIGHT * WIDTH, BLOCK))
    if CHAIN.columns == BLOCK:
        result = _columns(left, centre, right, weights, bias, index, CHAIN, ARCH)
    else:
        low = _columns(left, centre, right, weights, bias, 2 * index, CHAIN, ARCH)
        high = _columns(left, centre, right, weights, bias, 2 * index + 1, CHAIN, ARCH)
        result = tl.reshape(tl.permute(tl.join(low, high), (0, 2, 1)), (HEIGHT * WIDTH, BLOCK))
    return result


@triton.jit
def _columns(left, centre, right, weights, bias, part, CHAIN: tl.constexpr, ARCH: tl.constexpr):
    """Some of a stage's output channels. `part` counts over the stages, then over these."""
    CELLS: tl.constexpr = left.shape[0]
    COLUMNS: tl.constexpr = CHAIN.columns
    if CHAIN.stacked:
        offsets = bias_rows(bias + part * COLUMNS, CELLS, COLUMNS)
        upper, middle, lower, _ = quarters(_kernel_row(left, centre, right, weights, part, 4 * COLUMNS))
        outer = tl.permute(_shifted(upper, -1, CHAIN) + _shifted(lower, 1, CHAIN), (1, 0, 2))
        # This dot brings `outer` to the layout of `middle`. For a plain sum Triton moves `middle`, in float32.
        sums = tl.dot(outer, _identities(outer.shape[0], COLUMNS, 0), tl.reshape(middle + offsets, outer.shape))
        sums = tl.reshape(sums, (CELLS, COLUMNS))
    else:
        outer = _shifted(_kernel_row(left, centre, right, weights, 3 * part, COLUMNS), -1, CHAIN)
        outer += _shifted(_kernel_row(left, centre, right, weights, 3 * part + 2, COLUMNS), 1, CHAIN)
        sums = _kernel_row(left, centre, right, weights, 3 * part + 1, COLUMNS)
        sums += bias_rows(bias + part * COLUMNS, CELLS, COLUMNS)
        sums += tl.reshape(tl.permute(outer, (1, 0, 2)), (CELLS, COLUMNS)).to(tl.float32)
    return silu(sums, ARCH).to(tl.float16)


@triton.jit
def quarters(matrix):
    """Four matrices, each with a quarter of the columns. Every value stays in its register."""
    ROWS: tl.constexpr = matrix.shape[0]
    even, odd = tl.split(tl.permute(tl.reshape(matrix, (ROWS, 2, 2, matrix.shape[1] // 4)), (0, 3, 1, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _kernel_row(left, centre, right, weights, row, COLUMNS: tl.constexpr):
    TAP: tl.constexpr = left.shape[1] * COLUMNS
    taps = weights + row * (3 * TAP) + block_offsets(left.shape[1], COLUMNS)
    first, second, third = tl.load(taps), tl.load(taps + TAP), tl.load(taps + 2 * TAP)
    return tl.dot(right, third, tl.dot(centre, second, tl.dot(left, first)))


@triton.jit
def _shifted(sums, BY: tl.constexpr, CHAIN: tl.constexpr):
    """[cells, c] to [x, y, c] in float16, each cell taking the value of the one BY lines below."""
    lines = tl.reshape(sums.to(tl.float16), (CHAIN.tile_height, CHAIN.tile_width, sums.shape[1]))
    return _neighbours(tl.permute(lines, (1, 0, 2)), BY)


@triton.jit
def _neighbours(tile, BY: tl.constexpr):
    """result[a, b, c] = tile[a, b + BY, c], and 0 past the edge.

    A product with a shifted identity is exact, and leaves its result in the registers where the next dot wants it.
    """
    return tl.dot(_identities(tile.shape[0], tile.shape[1], BY), tile, out_dtype=tl.float16)


@triton.jit
def _identities(COUNT: tl.constexpr, SIZE: tl.constexpr, SHIFT: tl.constexpr):
    places = tl.arange(0, SIZE)
    return tl.broadcast_to((places[None, :, None] + SHIFT == places[None, None, :]).to(tl.float16), (COUNT, SIZE, SIZE))
