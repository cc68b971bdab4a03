"""BatchNorm over a batch, fused with SiLU: `y = silu(n) + residual`, `n = gain * (z - mean) / deviation + shift`.

A program handles BLOCK_M pixels x BLOCK_N channels. What it contributes to a sum over the batch goes to `partials`,
float32 [2, channels, tiles], and a second launch adds those up. `vectors` are mean, unbiased variance, gain and shift.
"""

import triton
import triton.language as tl

from grpedge.kernels.common import sigmoid, silu

_MERGE_BLOCK = tl.constexpr(1024)


@triton.jit
def own_tile(CHANNELS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's first pixel and first channel. Neighbours share pixels, and so cache lines."""
    ACROSS: tl.constexpr = (CHANNELS + BLOCK_N - 1) // BLOCK_N
    return tl.program_id(0) // ACROSS * BLOCK_M, tl.program_id(0) % ACROSS * BLOCK_N


@triton.jit
def tile_at(tensor, first, channel, pixels, PITCH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_M: tl.constexpr):
    """The addresses of a tile, and which of them exist."""
    row = tl.arange(0, BLOCK_M)
    inside = (first + row < pixels)[:, None] & (channel < CHANNELS)[None, :]
    return tensor + tl.cast(first, tl.int64) * PITCH + (row[:, None] * PITCH + channel[None, :]), inside


@triton.jit
def load_tile(tensor, first, channel, pixels, PITCH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_M: tl.constexpr):
    addresses, inside = tile_at(tensor, first, channel, pixels, PITCH, CHANNELS, BLOCK_M)
    return tl.load(addresses, inside, other=0.0)


@triton.jit
def store_tile(tensor, values, first, channel, pixels, PITCH: tl.constexpr, CHANNELS: tl.constexpr):
    addresses, inside = tile_at(tensor, first, channel, pixels, PITCH, CHANNELS, values.shape[0])
    tl.store(addresses, values.to(tensor.dtype.element_ty), inside)


@triton.jit
def _store_partials(partials, one, other, first, channel, pixels, CHANNELS: tl.constexpr, BLOCK_M: tl.constexpr):
    tiles = (pixels + BLOCK_M - 1) // BLOCK_M
    addresses = partials + channel * tiles + first // BLOCK_M
    tl.store(addresses, one, channel < CHANNELS)
    tl.store(addresses + CHANNELS * tiles, other, channel < CHANNELS)


@triton.jit
def store_statistics(partials, z, first, channel, pixels, CHANNELS: tl.constexpr):
    """A tile's mean, and its squared distances from it. A plain sum of squares would cancel in a flat channel.

    Rows past the last pixel must be zero.
    """
    BLOCK_M: tl.constexpr = z.shape[0]
    z = z.to(tl.float32)
    mean = tl.sum(z, 0) / tl.minimum(pixels - first, BLOCK_M)
    distance = tl.where((first + tl.arange(0, BLOCK_M) < pixels)[:, None], z - mean[None, :], 0.0)
    _store_partials(partials, mean, tl.sum(distance * distance, 0), first, channel, pixels, CHANNELS, BLOCK_M)


@triton.jit(do_not_specialize=["pixels"])
def statistics(
    partials, z, pixels, PITCH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """The tiles' statistics of a tensor that another library's convolution made."""
    first, start = own_tile(CHANNELS, BLOCK_M, BLOCK_N)
    channel = start + tl.arange(0, BLOCK_N)
    tile = load_tile(z, first, channel, pixels, PITCH, CHANNELS, BLOCK_M)
    store_statistics(partials, tile, first, channel, pixels, CHANNELS)


@triton.jit(do_not_specialize=["pixels", "tiles", "tile_pixels", "channels"])
def merge_statistics(mean, variance, partials, pixels, tiles, tile_pixels, channels):
    """One program joins one channel's tiles, measuring their means from the first one's."""
    channel = tl.program_id(0)
    means, squares = partials + channel * tiles, partials + (channels + channel) * tiles
    origin = tl.load(means)
    moved, spread = tl.full([_MERGE_BLOCK], 0, tl.float32), tl.full([_MERGE_BLOCK], 0, tl.float32)
    for start in range(0, tiles, _MERGE_BLOCK):
        tile = start + tl.arange(0, _MERGE_BLOCK)
        count = tl.where(tile < tiles, tl.minimum(pixels - tile * tile_pixels, tile_pixels), 0)
        distance = tl.load(means + tile, tile < tiles, other=0.0) - origin
        moved += count * distance
        spread += count * distance * distance + tl.load(squares + tile, tile < tiles, other=0.0)
    offset = tl.sum(moved, 0) / pixels
    tl.store(mean + channel, origin + offset)
    tl.store(variance + channel, tl.abs(tl.sum(spread, 0) - offset * offset * pixels) / (pixels - 1))


@triton.jit
def _row(vector, channel, CHANNELS: tl.constexpr):
    return tl.load(vector + channel, channel < CHANNELS, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _normalize(z, vectors, channel, pixels, eps, CHANNELS: tl.constexpr):
    """`z` standardized, BatchNorm's result n, and dn/dz with the statistics held still."""
    scale = tl.rsqrt(_row(vectors[1], channel, CHANNELS) * (1.0 - 1.0 / pixels) + eps)
    scale = tl.where((channel < CHANNELS)[None, :], scale, 0.0)
    gain = _row(vectors[2], channel, CHANNELS)
    standard = (z.to(tl.float32) - _row(vectors[0], channel, CHANNELS)) * scale
    return standard, standard * gain + _row(vectors[3], channel, CHANNELS), gain * scale


@triton.jit
def _through_silu(dy, n):
    gate = sigmoid(n)
    return dy.to(tl.float32) * gate * (1.0 + n * (1.0 - gate))


@triton.jit(do_not_specialize=["pixels"])
def norm_silu(
    y, z, residual, vectors, pixels, eps,
    PITCH: tl.constexpr, RESIDUAL_PITCH: tl.constexpr,
    CHANNELS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Forward. `residual` may be None."""
    first, start = own_tile(CHANNELS, BLOCK_M, BLOCK_N)
    channel = start + tl.arange(0, BLOCK_N)
    tile = load_tile(z, first, channel, pixels, PITCH, CHANNELS, BLOCK_M)
    _, n, _ = _normalize(tile, vectors, channel, pixels, eps, CHANNELS)
    result = silu(n, 0)  # the exact form, which the gradient belongs to
    if residual is not None:
        result += load_tile(residual, first, channel, pixels, RESIDUAL_PITCH, CHANNELS, BLOCK_M).to(tl.float32)
    store_tile(y, result, first, channel, pixels, CHANNELS, CHANNELS)


@triton.jit(do_not_specialize=["pixels"])
def norm_silu_sums(
    partials, z, dy, vectors, pixels, eps,
    PITCH: tl.constexpr, DY_PITCH: tl.constexpr,
    CHANNELS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Backward, first pass: a tile's share of `dshift = sum(dn)` and `dgain = sum(dn * standard)`."""
    first, start = own_tile(CHANNELS, BLOCK_M, BLOCK_N)
    channel = start + tl.arange(0, BLOCK_N)
    tile = load_tile(z, first, channel, pixels, PITCH, CHANNELS, BLOCK_M)
    standard, n, _ = _normalize(tile, vectors, channel, pixels, eps, CHANNELS)
    dn = _through_silu(load_tile(dy, first, channel, pixels, DY_PITCH, CHANNELS, BLOCK_M), n)
    _store_partials(partials, tl.sum(dn, 0), tl.sum(dn * standard, 0), first, channel, pixels, CHANNELS, BLOCK_M)


@triton.jit(do_not_specialize=["pixels"])
def norm_silu_backward(
    dz, sums, z, dy, vectors, pixels, eps,
    PITCH: tl.constexpr, DY_PITCH: tl.constexpr,
    CHANNELS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Backward, second pass: `dz = gain / deviation * (dn - (dshift + standard * dgain) / pixels)`."""
    first, start = own_tile(CHANNELS, BLOCK_M, BLOCK_N)
    channel = start + tl.arange(0, BLOCK_N)
    tile = load_tile(z, first, channel, pixels, PITCH, CHANNELS, BLOCK_M)
    standard, n, slope = _normalize(tile, vectors, channel, pixels, eps, CHANNELS)
    dn = _through_silu(load_tile(dy, first, channel, pixels, DY_PITCH, CHANNELS, BLOCK_M), n)
    dshift, dgain = _row(sums, channel, CHANNELS) / pixels, _row(sums + CHANNELS, channel, CHANNELS) / pixels
    store_tile(dz, slope * (dn - dshift - standard * dgain), first, channel, pixels, CHANNELS, CHANNELS)
