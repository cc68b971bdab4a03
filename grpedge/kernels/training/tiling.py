"""How the training kernels divide their work. Plain arithmetic: it needs no Triton."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

GAMMA_BLOCK = 2048
GAMMA_MAX_SPANS = 256
_SMALLEST_DOT = 16
_NORM_TILE = 4096
_GRADIENT_PROGRAMS = 512  # about four for each multiprocessor of the largest GPUs
_SHORTEST_SPAN = 512  # pixels; below it, writing a program's partial sums costs more than reading its input


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def _block_for(size: int, smallest: int, largest: int) -> int:
    return min(max(1 << (size - 1).bit_length(), smallest), largest)


@dataclass(frozen=True, eq=False)
class Tiling:
    """A program makes `pixels` x `block_channels` of a tensor of `channels`. `constants` are the kernel's."""

    pixels: int
    block_channels: int
    channels: int
    constants: Mapping[str, int]

    def grid(self, pixels: int, channels: int | None = None) -> tuple[int]:
        return (blocks(pixels, self.pixels) * blocks(channels or self.channels, self.block_channels),)


@dataclass(frozen=True, eq=False)
class GradientTiling:
    """A program sums one of a weight's `tiles` over a span of pixels, `pixels` at a time."""

    pixels: int
    tiles: int
    constants: Mapping[str, int]

    def split(self, pixels: int, parts: int) -> tuple[tuple[int, int], int]:
        """The grid (tiles, spans), and the pixels in a span."""
        tiles = self.tiles * parts
        span = blocks(max(pixels * tiles // _GRADIENT_PROGRAMS, _SHORTEST_SPAN), self.pixels) * self.pixels
        return (tiles, blocks(pixels, span)), span


@cache
def norm_tiling(channels: int) -> Tiling:
    block = _block_for(channels, 4, 64)
    pixels = _NORM_TILE // block
    return Tiling(pixels, block, channels, {"CHANNELS": channels, "BLOCK_M": pixels, "BLOCK_N": block, "num_warps": 4})


@cache
def conv_tiling(inputs: int, outputs: int, kernel: int, element_bytes: int) -> Tiling:
    """`inputs` are the channels of one source."""
    half = element_bytes == 2
    block_n = _block_for(outputs, _SMALLEST_DOT, 128 if half else 64)
    block_m = 128 if half else 64
    # Channels that are no multiple of 8 are loaded a few bytes at a time, with an address in a register for each.
    block_k = _block_for(kernel * kernel * inputs, _SMALLEST_DOT, 32 if half and inputs % 8 == 0 else 16)
    constants = _gemm_constants(inputs, outputs, kernel, block_m, block_n, block_k)
    return Tiling(block_m, block_n, outputs, constants | {"num_warps": 8 if block_n == 128 else 4})


@cache
def weight_gradient_tiling(inputs: int, outputs: int, kernel: int, element_bytes: int) -> GradientTiling:
    depth, largest = kernel * kernel * inputs, 128 if element_bytes == 2 else 64
    block_n = _block_for(outputs, _SMALLEST_DOT, largest)
    block_k = _block_for(depth, _SMALLEST_DOT, largest if inputs % 8 == 0 else 64)
    block_m = 32 if max(block_n, block_k) > 32 else 128 // (element_bytes // 2)
    constants = _gemm_constants(inputs, outputs, kernel, block_m, block_n, block_k)
    constants["num_warps"] = 8 if block_n * block_k * element_bytes > 64 * 64 * 2 else 4
    return GradientTiling(block_m, blocks(outputs, block_n) * blocks(depth, block_k), constants)


def _gemm_constants(inputs: int, outputs: int, kernel: int, block_m: int, block_n: int, block_k: int) -> dict[str, int]:
    shape = {"INPUTS": inputs, "OUTPUTS": outputs, "KERNEL": kernel}
    return shape | {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "num_stages": 3}


def gamma_spans(shape: Sequence[int]) -> tuple[tuple[int, int], int, int]:
    """The grid (pictures, spans), the values in a picture, and the values in a span."""
    values = math.prod(shape[1:])
    span = blocks(values, GAMMA_BLOCK * GAMMA_MAX_SPANS) * GAMMA_BLOCK
    return (shape[0], blocks(values, span)), values, span
