"""Helpers that the kernels share. `ARCH` is the compute capability, such as 87, or 0 in the interpreter."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from grpedge.preprocess import GAMMA_RANGE, MEAN_RANGE

_LOG2_E = tl.constexpr(1.4426950408889634)
_LEAST_MEAN, _GREATEST_MEAN = map(tl.constexpr, MEAN_RANGE)
_LEAST_GAMMA, _GREATEST_GAMMA = map(tl.constexpr, GAMMA_RANGE)


@triton.jit
def await_inputs(ARCH: tl.constexpr):
    """Wait for the launch before this one, and let the next one start. Only weights may be read before this."""
    if ARCH >= 90:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp2(x * -_LOG2_E))


@triton.jit
def silu(x, ARCH: tl.constexpr):
    """x * sigmoid(x) in float32. On a GPU it is h + h * tanh(h) with h = x / 2: one special function, not two."""
    if ARCH == 0:
        result = x * sigmoid(x)
    else:
        half = 0.5 * x
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1)
        result = half + half * tanh
    return result


@triton.jit
def power(x, exponent):
    """x ** exponent for a positive exponent, and 0 where x is not positive."""
    return tl.where(x > 0, tl.exp2(exponent * tl.log2(tl.maximum(x, 1e-30))), 0.0)


@triton.jit
def gamma_for_mean(mean):
    """The exponent that takes `mean` to mid-grey, within limits."""
    return clamp(-1.0 / tl.log2(clamp(mean, _LEAST_MEAN, _GREATEST_MEAN)), _LEAST_GAMMA, _GREATEST_GAMMA)


@triton.jit
def clamp(x, low, high):
    """Unlike `tl.clamp`, this takes integers too."""
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def block_offsets(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The offsets of a dense ROWS x COLUMNS matrix."""
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def bias_rows(bias, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The first COLUMNS values at `bias` in every row: what a sum starts from."""
    return tl.broadcast_to(tl.load(bias + tl.arange(0, COLUMNS))[None, :], (ROWS, COLUMNS))
