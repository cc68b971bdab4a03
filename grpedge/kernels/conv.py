"""Convolution as an implicit GEMM over several views, so that splits, concatenations and upsampling move no data."""

import triton
import triton.language as tl

from grpedge.kernels.common import await_inputs, bias_rows, block_offsets, silu


@triton.jit
def conv(
    sources, weights, bias, output, residual, total, partials, tickets, batch,
    GEMM: tl.constexpr, OUTLET: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """output = act(bias + sum of conv(source)), and total = output + residual. Activations are NHWC float16.

    Program (i, j, k) computes `block_m` pixels, counted across the batch, by `block_n` channels, over split k of K.
    With several splits each stores its float32 sums in `partials` and draws a ticket. The last to arrive adds them
    in a fixed order, so the result is repeatable, and leaves the ticket at 0 again.
    """
    rows, in_batch = tile_rows(batch, GEMM)
    block = tl.program_id(1)
    sums = bias_rows(bias + block * GEMM.block_n, GEMM.block_m, GEMM.block_n)
    weights += block * GEMM.block_weights
    await_inputs(ARCH)
    if GEMM.splits == 1:
        sums = accumulate(sums, sources, weights, rows, 0, GEMM)
        finish(sums, output, residual, total, rows, in_batch, block, GEMM, OUTLET, ARCH)
    else:
        split = tl.program_id(2)
        sums = accumulate(tl.where(split == 0, sums, 0.0), sources, weights, rows, split, GEMM)
        SPLITS: tl.constexpr = GEMM.splits
        SIZE: tl.constexpr = GEMM.block_m * GEMM.block_n
        tile = tl.program_id(0) * tl.num_programs(1) + block
        first = partials + tile * (SPLITS * SIZE) + block_offsets(GEMM.block_m, GEMM.block_n)
        tl.store(first + split * SIZE, sums)
        # One thread draws the ticket, so the others' stores must be behind it.
        tl.debug_barrier()
        if tl.atomic_add(tickets + tile, 1, sem="acq_rel", scope="gpu") == SPLITS - 1:
            whole = tl.load(first, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                whole += tl.load(first + other * SIZE, cache_modifier=".cg")
            finish(whole, output, residual, total, rows, in_batch, block, GEMM, OUTLET, ARCH)
            tl.store(tickets + tile, 0)


@triton.jit
def tile_rows(batch, GEMM: tl.constexpr):
    """This program's pixels, and which of them exist. The others repeat the last, so that loads need no mask."""
    rows = tl.program_id(0) * GEMM.block_m + tl.arange(0, GEMM.block_m)
    pixels = batch * (GEMM.height * GEMM.width)
    return tl.minimum(rows, pixels - 1), rows < pixels


@triton.jit
def accumulate(sums, sources, weights, rows, split, GEMM: tl.constexpr):
    for index in tl.static_range(len(GEMM.sources)):
        sums = _accumulate_view(sums, sources[index], weights, rows, split, index, GEMM)
    return sums


@triton.jit
def _accumulate_view(sums, source, weights, rows, split, INDEX: tl.constexpr, GEMM: tl.constexpr):
    VIEW: tl.constexpr = GEMM.sources[INDEX]
    HEIGHT: tl.constexpr = GEMM.height * VIEW.stride
    WIDTH: tl.constexpr = GEMM.width * VIEW.stride
    KERNEL: tl.constexpr = VIEW.kernel
    PADDING: tl.constexpr = (KERNEL - 1) // 2
    BLOCK_K: tl.constexpr = VIEW.block_k
    # Where no block straddles two taps or the end of K, a step's tap is a scalar.
    WHOLE_BLOCKS: tl.constexpr = (VIEW.channels % BLOCK_K == 0) and (
        VIEW.steps * GEMM.splits * BLOCK_K == KERNEL * KERNEL * VIEW.channels
    )

    if KERNEL > 1 or VIEW.stride > 1 or VIEW.upsample > 0:
        x = (rows % GEMM.width * VIEW.stride - PADDING)[:, None]
        line = (rows // GEMM.width * VIEW.stride - PADDING)[:, None]  # y, counted across the batch
    if KERNEL > 1:
        # Bit i says that kernel row i lies in the picture, and bit 8 + i says so of column i.
        inside = _taps_inside((line + PADDING) % HEIGHT - PADDING, HEIGHT, KERNEL) | _taps_inside(x, WIDTH, KERNEL) << 8
    if VIEW.stride == 1:
        corner = source + (rows[:, None] - PADDING * (WIDTH + 1)) * VIEW.pitch
    else:
        corner = source + (line * WIDTH + x) * VIEW.pitch
    lanes = tl.arange(0, BLOCK_K)[None, :]
    first_weights = weights + VIEW.first_weight + block_offsets(BLOCK_K, GEMM.block_n)

    for index in range(VIEW.steps):
        step = split * VIEW.steps + index
        if KERNEL == 1:
            channel, dy, dx = step * BLOCK_K + lanes, 0, 0
        else:
            if WHOLE_BLOCKS:
                tap, channel = step * BLOCK_K // VIEW.channels, step % (VIEW.channels // BLOCK_K) * BLOCK_K + lanes
            else:
                tap, channel = (step * BLOCK_K + lanes) // VIEW.channels, (step * BLOCK_K + lanes) % VIEW.channels
            dy, dx = tap // KERNEL, tap % KERNEL
        if VIEW.upsample > 0:
            pixel = ((line + dy) >> VIEW.upsample) * (WIDTH >> VIEW.upsample) + ((x + dx) >> VIEW.upsample)
            pointers = source + pixel * VIEW.pitch + channel
        elif KERNEL > 1:
            pointers = corner + ((dy * WIDTH + dx) * VIEW.pitch + channel)
        else:
            pointers = corner + channel
        if KERNEL > 1:
            # Past the end of K, dy names a row whose bit is never set.
            needed = (1 << tl.minimum(dy, KERNEL)) | (256 << dx)
            values = tl.load(pointers, mask=(inside & needed) == needed, other=0.0)
        elif WHOLE_BLOCKS:
            values = tl.load(pointers)
        else:
            values = tl.load(pointers, mask=channel < VIEW.channels, other=0.0)
        sums = tl.dot(values, tl.load(first_weights + step * (BLOCK_K * GEMM.block_n)), sums)
    return sums


@triton.jit
def _taps_inside(first, SIZE: tl.constexpr, KERNEL: tl.constexpr):
    """The bits i for which 0 <= first + i < SIZE."""
    return (1 << tl.minimum(SIZE - first, KERNEL)) - (1 << tl.maximum(-first, 0))


@triton.jit
def activate(sums, OUTLET: tl.constexpr, ARCH: tl.constexpr):
    if OUTLET.silu:
        sums = silu(sums, ARCH)
    return sums.to(tl.float16)


@triton.jit
def finish(
    sums, output, residual, total, rows, in_batch, block, GEMM: tl.constexpr, OUTLET: tl.constexpr, ARCH: tl.constexpr
):
    """Activate column block `block` of `rows`, and store it, its sum with the residual, or both."""
    columns = (block * GEMM.block_n + tl.arange(0, GEMM.block_n))[None, :]
    mask = in_batch[:, None]
    if OUTLET.channels % GEMM.block_n != 0:
        mask = mask & (columns < OUTLET.channels)
    if OUTLET.total_pitch != 0:
        skipped = tl.load(residual + rows[:, None] * OUTLET.residual_pitch + columns, mask=mask, other=0.0)
    values = activate(sums, OUTLET, ARCH)
    if OUTLET.pitch != 0:
        tl.store(output + rows[:, None] * OUTLET.pitch + columns, values, mask=mask)
    if OUTLET.total_pitch != 0:
        tl.store(total + rows[:, None] * OUTLET.total_pitch + columns, values + skipped, mask=mask)
