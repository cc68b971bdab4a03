"""A convolution together with the 1x1 that alone consumes it. What passes between them stays in registers."""

import triton
import triton.language as tl

from grpedge.kernels.common import await_inputs, bias_rows, block_offsets
from grpedge.kernels.conv import accumulate, activate, finish, tile_rows


@triton.jit
def pair(
    inner_sources, inner_weights, inner_bias, inner_residual, sources, weights, bias, output, residual, total, batch,
    INNER: tl.constexpr, INNER_OUTLET: tl.constexpr, GEMM: tl.constexpr, OUTLET: tl.constexpr, BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
):  # fmt: skip
    """inner = act(conv(inner_sources)) + inner_residual, and output = act(1x1 over inner and `sources`), as in `conv`.

    Program (i, j) computes every channel of inner for `block_m` pixels, then BLOCKS column blocks of the output.
    A column block's weights start with the [INNER.block_n, GEMM.block_n] that multiply inner.
    """
    rows, in_batch = tile_rows(batch, GEMM)
    inner_sums = bias_rows(inner_bias, INNER.block_m, INNER.block_n)
    joining = weights + tl.program_id(1) * (BLOCKS * GEMM.block_weights) + block_offsets(INNER.block_n, GEMM.block_n)
    if BLOCKS == 1:
        joint = tl.load(joining)  # with no loop to prefetch it, it would be waited for
    await_inputs(ARCH)
    inner = activate(accumulate(inner_sums, inner_sources, inner_weights, rows, 0, INNER), INNER_OUTLET, ARCH)
    if INNER_OUTLET.residual_pitch != 0:
        columns = tl.arange(0, INNER.block_n)[None, :]
        skipped = inner_residual + rows[:, None] * INNER_OUTLET.residual_pitch + columns
        inner += tl.load(skipped, mask=columns < INNER_OUTLET.channels, other=0.0)
    for index in tl.range(BLOCKS, num_stages=2):
        block = tl.program_id(1) * BLOCKS + index
        if BLOCKS > 1:
            joint = tl.load(joining + index * GEMM.block_weights)
        sums = bias_rows(bias + block * GEMM.block_n, GEMM.block_m, GEMM.block_n)
        sums = tl.dot(inner, joint, sums)
        sums = accumulate(sums, sources, weights + block * GEMM.block_weights, rows, 0, GEMM)
        finish(sums, output, residual, total, rows, in_batch, block, GEMM, OUTLET, ARCH)
