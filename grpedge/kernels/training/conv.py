"""Stride-1 convolutions (1x1, or 3x3 with zero padding) and their gradients, as implicit GEMMs.

The input is `cat(sources) + previous`: `sources` is a tuple of tensors with INPUTS channels each (several only for a
1x1), and `previous` may be None. Weights are [out, row, column, in]. A pixel's "patch" is what it reads of one source,
in that same order: KERNEL * KERNEL * INPUTS values, so that even 4 or 8 channels fill a tensor-core instruction.
"""

import triton
import triton.language as tl

from grpedge.kernels.training.batch_norm import load_tile, own_tile, store_statistics, store_tile


@triton.jit
def _patches(
    source, previous, first, k, pixels, height, width, pitch,
    PREVIOUS_PITCH: tl.constexpr, INPUTS: tl.constexpr, KERNEL: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Values `k` of the patches of BLOCK_M pixels."""
    row = tl.arange(0, BLOCK_M)
    inside = (first + row < pixels)[:, None] & (k < KERNEL * KERNEL * INPUTS)[None, :]
    if KERNEL == 1:
        step, channel = row[:, None], k[None, :]
    else:
        down, right = k // (KERNEL * INPUTS) - KERNEL // 2, k // INPUTS % KERNEL - KERNEL // 2
        y = ((first + row) // width % height)[:, None] + down[None, :]
        x = ((first + row) % width)[:, None] + right[None, :]
        inside &= (y >= 0) & (y < height) & (x >= 0) & (x < width)
        step, channel = row[:, None] + (down * width + right)[None, :], (k % INPUTS)[None, :]
    base = tl.cast(first, tl.int64)
    tile = tl.load(source + base * pitch + (step * pitch + channel), inside, other=0.0)
    if previous is not None:
        tile += tl.load(previous + base * PREVIOUS_PITCH + (step * PREVIOUS_PITCH + channel), inside, other=0.0)
    return tile


@triton.jit
def _dot(a, b, total):
    # Three TF32 products give float32's accuracy on tensor cores. Half precision ignores the setting.
    return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def _convolve(
    total, weight, source, first, n, pixels, height, width,
    PITCH: tl.constexpr, PARTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    KERNEL: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`total` plus what one of PARTS sources gives to output channels `n` of its pixels, in float32."""
    TAPS: tl.constexpr = KERNEL * KERNEL
    DEPTH: tl.constexpr = TAPS * INPUTS
    for start in range(0, DEPTH, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        if TRANSPOSED:
            offsets = ((k % INPUTS * TAPS + TAPS - 1 - k // INPUTS) * OUTPUTS)[:, None] + n[None, :]
        else:
            offsets = k[:, None] + n[None, :] * (PARTS * DEPTH)
        patches = _patches(source, None, first, k, pixels, height, width, PITCH, 0, INPUTS, KERNEL, total.shape[0])
        weights = tl.load(weight + offsets, (k < DEPTH)[:, None] & (n < OUTPUTS)[None, :], other=0.0)
        total = _dot(patches, weights, total)
    return total


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def conv(
    z, partials, weight, sources, previous, pixels, height, width,
    PITCHES: tl.constexpr, PREVIOUS_PITCH: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    KERNEL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
):  # fmt: skip
    """`z = conv(input, weight)`. One program makes BLOCK_M pixels x BLOCK_N channels, and their statistics.

    TRANSPOSED reads the weight mirrored, with in and out exchanged: that takes a result's gradient to the input's.
    `partials` may be None.
    """
    first, start = own_tile(OUTPUTS, BLOCK_M, BLOCK_N)
    n = start + tl.arange(0, BLOCK_N)
    total = tl.full([BLOCK_M, BLOCK_N], 0, tl.float32)
    for part in tl.static_range(len(sources)):
        total = _convolve(
            total, weight + part * KERNEL * KERNEL * INPUTS, sources[part], first, n, pixels, height, width,
            PITCHES[part], len(sources), INPUTS, OUTPUTS, KERNEL, TRANSPOSED, BLOCK_K,
        )  # fmt: skip
    if previous is not None:
        # Convolved apart. A sum would reach Hopper's tensor cores in registers, and ptxas before 13.3 lets the next
        # step of the loop overwrite those while they are still being read.
        total = _convolve(
            total, weight, previous, first, n, pixels, height, width,
            PREVIOUS_PITCH, 1, INPUTS, OUTPUTS, KERNEL, TRANSPOSED, BLOCK_K,
        )  # fmt: skip
    tile = total.to(z.dtype.element_ty)
    store_tile(z, tile, first, n, pixels, OUTPUTS, OUTPUTS)
    if partials is not None:
        store_statistics(partials, tile, first, n, pixels, OUTPUTS)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def pconv(
    y, weight, x, pixels, height, width,
    PITCHES: tl.constexpr, CHANNELS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    KERNEL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """`y = cat(conv(x[:INPUTS], weight), x[INPUTS:])`. A program convolves or copies its tile, or at the seam both."""
    first, start = own_tile(CHANNELS, BLOCK_M, BLOCK_N)
    n = start + tl.arange(0, BLOCK_N)
    if start < OUTPUTS:
        tile = _convolve(
            tl.full([BLOCK_M, BLOCK_N], 0, tl.float32), weight, x, first, n, pixels, height, width,
            PITCHES[0], 1, INPUTS, OUTPUTS, KERNEL, TRANSPOSED, BLOCK_K,
        )  # fmt: skip
        store_tile(y, tile, first, n, pixels, CHANNELS, OUTPUTS)
    if start + BLOCK_N > OUTPUTS:
        rest = n - OUTPUTS // BLOCK_N * BLOCK_N  # counted from the seam
        untouched = load_tile(x + INPUTS, first, rest, pixels, PITCHES[0], CHANNELS - INPUTS, BLOCK_M)
        store_tile(y + OUTPUTS, untouched, first, rest, pixels, CHANNELS, CHANNELS - OUTPUTS)


@triton.jit(do_not_specialize=["span", "pixels", "height", "width"])
def weight_gradient(
    partials, dz, span, sources, previous, pixels, height, width,
    DZ_PITCH: tl.constexpr, PITCHES: tl.constexpr, PREVIOUS_PITCH: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, KERNEL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`dweight[n, k] = sum over pixels of dz[pixel, n] * patch[pixel, k]`, as one float32 weight for each span.

    One program sums BLOCK_N outputs x BLOCK_K patch values of one source over `span` pixels, BLOCK_M at a time.
    """
    DEPTH: tl.constexpr = KERNEL * KERNEL * INPUTS
    ACROSS: tl.constexpr = (DEPTH + BLOCK_K - 1) // BLOCK_K
    tile = tl.program_id(0)
    k = tile % ACROSS * BLOCK_K + tl.arange(0, BLOCK_K)
    n = tile // (ACROSS * len(sources)) * BLOCK_N + tl.arange(0, BLOCK_N)
    part, begin = tile // ACROSS % len(sources), tl.program_id(1) * span
    source, pitch = sources[0], tl.full([], PITCHES[0], tl.int32)
    for other in tl.static_range(1, len(sources)):
        source, pitch = tl.where(part == other, sources[other], source), tl.where(part == other, PITCHES[other], pitch)
    total, row = tl.full([BLOCK_N, BLOCK_K], 0, tl.float32), tl.arange(0, BLOCK_M)[None, :]
    for first in range(begin, tl.minimum(begin + span, pixels), BLOCK_M):
        patches = _patches(
            source, previous, first, k, pixels, height, width, pitch, PREVIOUS_PITCH, INPUTS, KERNEL, BLOCK_M
        )
        # Addressed as its transpose: after `tl.trans`, a narrow tile would not be loaded asynchronously.
        addresses = dz + tl.cast(first, tl.int64) * DZ_PITCH + (n[:, None] + row * DZ_PITCH)
        total = _dot(tl.load(addresses, (n < OUTPUTS)[:, None] & (first + row < pixels), other=0.0), patches, total)
    result = partials + tl.cast(tl.program_id(1), tl.int64) * (OUTPUTS * len(sources) * DEPTH)
    offsets = n[:, None] * (len(sources) * DEPTH) + (part * DEPTH + k)[None, :]
    tl.store(result + offsets, total, (n < OUTPUTS)[:, None] & (k < DEPTH)[None, :])
