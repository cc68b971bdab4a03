"""What each kernel knows at compile time. Sizes and pitches count elements; a pitch is from one pixel to the next.

These hold fields only, because Triton keys its cache on their text.
"""

from dataclasses import dataclass

RES2_SPLITS = 4
CHAIN_HALO = RES2_SPLITS - 1  # each 3x3 stage needs one more pixel on every side
TICKETS = 1024  # the most output tiles that a split-K launch may have
BOX_COLUMNS = 8  # x, y, w, h, objectness and the first three classes


@dataclass(frozen=True)
class Source:
    """One view that a convolution reads, enlarged `2**upsample` times.

    Its K axis runs over kernel rows, kernel columns and channels, in `steps` blocks for each split. Its weights are
    [splits * steps, block_k, block_n], at `first_weight` within a column block's.
    """

    channels: int
    pitch: int
    kernel: int
    stride: int
    upsample: int
    block_k: int
    steps: int
    first_weight: int


@dataclass(frozen=True)
class Gemm:
    """The sum over `sources` for an output map. Each block of `block_n` columns has `block_weights` weights."""

    height: int
    width: int
    sources: tuple[Source, ...]
    block_m: int
    block_n: int
    block_weights: int
    splits: int = 1


@dataclass(frozen=True)
class Outlet:
    """Where a convolution's result goes, and its sum with a residual. A pitch of 0 leaves that store out."""

    channels: int
    silu: bool
    pitch: int
    residual_pitch: int = 0
    total_pitch: int = 0


@dataclass(frozen=True)
class Chain:
    """A split-add chain on a map whose cells each hold `pack` neighbouring pixels, so that narrow splits fill a dot.

    A program takes `tile_height` x `tile_width` cells, halo included. `block` is `pack * split`, padded, and a
    stage computes all of it or half of it at a time: `columns`. With `stacked`, the kernel's rows share each dot:
    one tap's weights would be too few to be copied asynchronously.
    """

    height: int
    width: int
    pack: int
    split: int
    block: int
    columns: int
    stacked: bool
    tile_height: int
    tile_width: int
    halo_width: int
    source_pitch: int
    output_pitch: int


@dataclass(frozen=True)
class Pools:
    """Max pools of growing radius over one map. `hops[i]` are the doublings that reach `radii[i]` along a row."""

    height: int
    width: int
    channels: int
    source_pitch: int
    output_pitches: tuple[int, ...]
    radii: tuple[int, ...]
    hops: tuple[tuple[int, ...], ...]
    tile_height: int
    tile_width: int
    block_channels: int


@dataclass(frozen=True)
class Level:
    """One head: its map, its features, and where its tiles, weights and anchors start among all the heads'."""

    cells: int
    width: int
    stride: int
    channels: int
    pitch: int
    first_tile: int
    first_weight: int
    first_anchor: int


@dataclass(frozen=True)
class Heads:
    """Classes beyond the first three come in `chunks` of `block_classes`. `vector` divides all channels and pitches."""

    levels: tuple[Level, ...]
    tiles: int
    anchors: int
    cell_anchors: int
    classes: int
    chunks: int
    vector: int
    block_m: int
    block_k: int
    block_anchors: int
    block_classes: int


@dataclass(frozen=True)
class Picture:
    """The canvas, in `tiles` of `block` pixels. `gamma` is the fixed exponent, or 0 where the mean decides it."""

    height: int
    width: int
    grey: bool
    area: bool
    gamma: float
    block: int
    tiles: int
