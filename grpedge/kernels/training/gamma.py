"""`y = x ** exponent` on a batch of dense pictures of `values` values each, and its gradient.

Program (picture, i) handles the i-th `span` values of a picture. Sums over a picture are float32 [pictures, spans], and
whoever needs one adds it up. Either `sums` (of the levels: the exponent comes from the mean) or `fixed` is None.
"""

import triton
import triton.language as tl

from grpedge.kernels.common import gamma_for_mean, power
from grpedge.kernels.training import tiling
from grpedge.preprocess import GAMMA_RANGE

_BLOCK = tl.constexpr(tiling.GAMMA_BLOCK)
_MAX_SPANS = tl.constexpr(tiling.GAMMA_MAX_SPANS)
_LOWEST, _HIGHEST = tl.constexpr(GAMMA_RANGE[0]), tl.constexpr(GAMMA_RANGE[1])


@triton.jit
def _block(start, values, span):
    """The offsets of a block of this program's span, and which of them are in its picture."""
    index = tl.program_id(1) * span + start + tl.arange(0, _BLOCK)
    return tl.cast(tl.program_id(0), tl.int64) * values + index, index < values


@triton.jit
def _store_sum(sums, terms):
    tl.store(sums + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.sum(terms, 0))


@triton.jit
def _picture_sum(sums):
    index, spans = tl.arange(0, _MAX_SPANS), tl.num_programs(1)
    return tl.sum(tl.load(sums + tl.program_id(0) * spans + index, index < spans, other=0.0), 0)


@triton.jit
def _levels(x, offsets, inside):
    """The levels with 1 in place of black, whose logarithm is harmless, and where black was."""
    levels = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    return tl.where(levels <= 0, 1.0, levels), levels <= 0


@triton.jit
def level_sums(sums, x, values, span):
    total = tl.full([_BLOCK], 0, tl.float32)
    for start in range(0, span, _BLOCK):
        offsets, inside = _block(start, values, span)
        total += tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    _store_sum(sums, total)


@triton.jit
def gamma(y, x, sums, fixed, values, span):
    exponent = fixed if sums is None else gamma_for_mean(_picture_sum(sums) / values)
    for start in range(0, span, _BLOCK):
        offsets, inside = _block(start, values, span)
        levels = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
        # A NaN must stay one, so that training stops on it.
        result = tl.where(levels == levels, power(levels, exponent), levels)
        tl.store(y + offsets, result.to(y.dtype.element_ty), inside)


@triton.jit
def exponent_gradient(dexponent, x, dy, sums, values, span):
    """`dexponent = sum(dy * y * log(x))`."""
    exponent = gamma_for_mean(_picture_sum(sums) / values)
    total = tl.full([_BLOCK], 0, tl.float32)
    for start in range(0, span, _BLOCK):
        offsets, inside = _block(start, values, span)
        levels, _ = _levels(x, offsets, inside)
        total += tl.load(dy + offsets, inside, other=0.0).to(tl.float32) * power(levels, exponent) * tl.log(levels)
    _store_sum(dexponent, total)


@triton.jit
def gamma_backward(dx, x, dy, sums, dexponent, fixed, values, span):
    """`dx = dy * exponent * x ** (exponent - 1)`, plus what each value does to the exponent through the mean."""
    if sums is None:
        exponent, through_mean = fixed, 0.0
    else:
        mean = _picture_sum(sums) / values
        exponent = gamma_for_mean(mean)
        # The exponent reaches its limits before the mean reaches its own, and is flat beyond them.
        free = (exponent > _LOWEST) & (exponent < _HIGHEST)
        mean = tl.where(free, mean, 0.5)
        through_mean = tl.where(free, -exponent / (mean * tl.log(mean)) * _picture_sum(dexponent) / values, 0.0)
    for start in range(0, span, _BLOCK):
        offsets, inside = _block(start, values, span)
        levels, black = _levels(x, offsets, inside)
        slope = tl.where(black, 0.0, exponent * power(levels, exponent) / levels)
        gradient = tl.load(dy + offsets, inside, other=0.0).to(tl.float32) * slope + through_mean
        tl.store(dx + offsets, gradient.to(dx.dtype.element_ty), inside)
