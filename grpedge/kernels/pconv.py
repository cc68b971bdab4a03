"""The partial convolution together with the 1x1 that consumes it."""

import triton
import triton.language as tl

from grpedge.kernels.pair import pair


@triton.jit
def pconv(
    touched, inner_weights, inner_bias, inner_residual, untouched, weights, bias, output, residual, total, batch,
    INNER: tl.constexpr, INNER_OUTLET: tl.constexpr, GEMM: tl.constexpr, OUTLET: tl.constexpr, BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
):  # fmt: skip
    """output = act(1x1 over [3x3(touched), untouched]): a `pair` with a bare inner convolution, under its own name.

    The untouched channels are read where they lie, and are never copied.
    """
    pair(
        touched, inner_weights, inner_bias, inner_residual, untouched, weights, bias, output, residual, total, batch,
        INNER, INNER_OUTLET, GEMM, OUTLET, BLOCKS, ARCH,
    )  # fmt: skip
