"""`batch_statistics` and `batch_norm_silu`: BatchNorm in training, with SiLU and a residual in the same pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from grpedge.kernels.training.tiling import blocks, norm_tiling
from grpedge.nn.ops.library import (
    Tensors,
    empty_pixels,
    kernel_op,
    kernels_take,
    launch,
    pixel_count,
    pixel_rows,
    public_op,
)


@public_op
def batch_statistics(z: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and unbiased variance, in at least float32 and without a gradient."""
    z = z.detach()
    if kernels_take(z.dtype, z):
        return _statistics(z)
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    return z.mean((0, 2, 3)), z.var((0, 2, 3))


@public_op
def batch_norm_silu(
    z: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    residual: Tensor | None = None,
) -> Tensor:
    """`silu(batch_norm(z, training=True)) + residual`. `mean` and `variance` must be the statistics of `z` itself."""
    if (
        kernels_take(z.dtype, z, mean, variance, weight, bias, residual)
        and mean.shape == variance.shape == weight.shape == bias.shape == z.shape[1:2]
        and (residual is None or (residual.shape == z.shape and residual.dtype == z.dtype))
        and pixel_count(z) > 1
    ):
        return _BatchNormSilu.apply(z, mean, variance, weight, bias, eps, residual)
    y = functional.silu(functional.batch_norm(z, None, None, weight, bias, training=True, eps=eps))
    return y if residual is None else residual + y


class _BatchNormSilu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, mean: Tensor, variance: Tensor, gain: Tensor, shift: Tensor, eps: float, residual: Any
    ) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(z, mean, variance, gain, shift)
        return _norm_silu(z, [mean, variance, gain, shift], eps, residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        z, *vectors = ctx.saved_tensors
        dz, sums = _norm_silu_backward(z, vectors, ctx.eps, dy)
        dshift, dgain = sums.unbind()
        return dz, None, None, dgain, dshift, None, dy if ctx.needs_input_grad[6] else None


def empty_statistics(like: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(channels, dtype=torch.float32), like.new_empty(channels, dtype=torch.float32)


def empty_partials(z: Tensor, tile_pixels: int) -> Tensor:
    """Room for two sums for each channel of each tile."""
    return z.new_empty((2, z.shape[1], blocks(pixel_count(z), tile_pixels)), dtype=torch.float32)


def merge_statistics(partials: Tensor, pixels: int, tile_pixels: int) -> tuple[Tensor, Tensor]:
    from grpedge.kernels.training import batch_norm as kernels

    _, channels, tiles = partials.shape
    mean, variance = empty_statistics(partials, channels)
    launch(kernels.merge_statistics, (channels,), mean, variance, partials, pixels, tiles, tile_pixels, channels)
    return mean, variance


@kernel_op(lambda z: empty_statistics(z, z.shape[1]))
def _statistics(z: Tensor) -> tuple[Tensor, Tensor]:
    from grpedge.kernels.training import batch_norm as kernels

    z, pitch = pixel_rows(z)
    pixels, tiling = pixel_count(z), norm_tiling(z.shape[1])
    partials = empty_partials(z, tiling.pixels)
    launch(kernels.statistics, tiling.grid(pixels), partials, z, pixels, pitch, **tiling.constants)
    return merge_statistics(partials, pixels, tiling.pixels)


@kernel_op(lambda z, vectors, eps, residual: empty_pixels(z, z.shape[1]))
def _norm_silu(z: Tensor, vectors: Tensors, eps: float, residual: Tensor | None) -> Tensor:
    from grpedge.kernels.training import batch_norm as kernels

    z, pitch = pixel_rows(z)
    residual, residual_pitch = (None, 0) if residual is None else pixel_rows(residual)
    pixels, tiling = pixel_count(z), norm_tiling(z.shape[1])
    y = empty_pixels(z, z.shape[1])
    arguments = z, residual, tuple(vector.contiguous() for vector in vectors), pixels, eps, pitch, residual_pitch
    launch(kernels.norm_silu, tiling.grid(pixels), y, *arguments, **tiling.constants)
    return y


@kernel_op(lambda z, vectors, eps, dy: (empty_pixels(z, z.shape[1]), z.new_empty((2, z.shape[1]), dtype=torch.float32)))
def _norm_silu_backward(z: Tensor, vectors: Tensors, eps: float, dy: Tensor) -> tuple[Tensor, Tensor]:
    from grpedge.kernels.training import batch_norm as kernels

    (z, pitch), (dy, dy_pitch) = pixel_rows(z), pixel_rows(dy)
    pixels, tiling = pixel_count(z), norm_tiling(z.shape[1])
    partials, dz = empty_partials(z, tiling.pixels), empty_pixels(z, z.shape[1])
    arguments = z, dy, tuple(vector.contiguous() for vector in vectors), pixels, eps, pitch, dy_pitch
    launch(kernels.norm_silu_sums, tiling.grid(pixels), partials, *arguments, **tiling.constants)
    sums = partials.sum(2)
    launch(kernels.norm_silu_backward, tiling.grid(pixels), dz, sums, *arguments, **tiling.constants)
    return dz, sums
