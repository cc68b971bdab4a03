"""SPPF's max pools. Three 5x5 pools in sequence are pools of 5, 9 and 13 over the first one's input."""

import triton
import triton.language as tl

from grpedge.kernels.common import await_inputs, clamp


@triton.jit
def sppf(source, outputs, batch, POOLS: tl.constexpr, ARCH: tl.constexpr):
    """outputs[i] = the maximum of `source` within radii[i] pixels, in NHWC float16.

    Program (i, j) takes a few lines by `tile_width` columns, halo included, by `block_channels`. It pools down the
    columns as it loads, then along the lines in registers. Repeating the edge does not change a maximum, so
    coordinates are clamped, not masked.
    """
    HALO: tl.constexpr = POOLS.radii[len(POOLS.radii) - 1]
    STEP: tl.constexpr = POOLS.tile_width - 2 * HALO
    ACROSS: tl.constexpr = (POOLS.width + STEP - 1) // STEP
    DOWN: tl.constexpr = (POOLS.height + POOLS.tile_height - 1) // POOLS.tile_height
    tile = tl.program_id(0)
    top = tile // (ACROSS * DOWN) * POOLS.height
    y = (tile // ACROSS % DOWN * POOLS.tile_height + tl.arange(0, POOLS.tile_height))[:, None, None]
    places = tl.arange(0, POOLS.tile_width)[None, :, None]
    x = tile % ACROSS * STEP + places - HALO
    channels = (tl.program_id(1) * POOLS.block_channels + tl.arange(0, POOLS.block_channels))[None, None, :]
    real = channels < POOLS.channels
    owned = (y < POOLS.height) & (places >= HALO) & (places < HALO + STEP) & (x < POOLS.width) & real
    first_line = source + (top * POOLS.width + clamp(x, 0, POOLS.width - 1)) * POOLS.source_pitch + channels

    await_inputs(ARCH)
    tallest = _line(first_line, y, real, POOLS)
    columns = ()
    for reach in tl.static_range(1, HALO + 1):
        tallest = tl.maximum(tallest, _line(first_line, y - reach, real, POOLS)).to(tl.float16)
        tallest = tl.maximum(tallest, _line(first_line, y + reach, real, POOLS)).to(tl.float16)
        columns = columns + (tallest,)  # noqa: RUF005 (Triton has no starred tuples)
    for level in tl.static_range(len(POOLS.radii)):
        pooled = columns[POOLS.radii[level] - 1]
        for hop in tl.static_range(len(POOLS.hops[level])):
            left = _along(pooled, places - POOLS.hops[level][hop])
            pooled = tl.maximum(tl.maximum(left, _along(pooled, places + POOLS.hops[level][hop])), pooled).to(
                tl.float16
            )
        pixels = (top + y) * POOLS.width + x
        tl.store(outputs[level] + pixels * POOLS.output_pitches[level] + channels, pooled, mask=owned)


@triton.jit
def _line(first_line, y, mask, POOLS: tl.constexpr):
    return tl.load(
        first_line + clamp(y, 0, POOLS.height - 1) * (POOLS.width * POOLS.source_pitch), mask=mask, other=0.0
    )


@triton.jit
def _along(tile, places):
    return tl.gather(tile, tl.broadcast_to(clamp(places, 0, tile.shape[1] - 1), tile.shape), 1)
