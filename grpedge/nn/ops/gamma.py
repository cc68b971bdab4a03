"""`gamma`: each picture raised to the power that takes its own mean to mid-grey, or to a fixed one."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpedge.kernels.training.tiling import gamma_spans
from grpedge.nn.ops.library import kernel_op, kernels_take, launch, public_op
from grpedge.preprocess import GAMMA_RANGE, MEAN_RANGE


@public_op
def gamma(images: Tensor, exponent: float | None = None) -> Tensor:
    """`images ** exponent` on N x C x H x W in [0, 1]. Without an exponent, each picture's comes from its mean."""
    if kernels_take(images.dtype, images) and (exponent is None or exponent > 0):
        return _Gamma.apply(images, exponent)
    return plain_gamma(images, exponent)


def plain_gamma(images: Tensor, exponent: float | None) -> Tensor:
    """The definition. Black stays black and has no gradient, where that of a power below 1 would be infinite."""
    if not images.is_floating_point():
        raise TypeError(f"gamma takes floating-point pictures on [0, 1], not {images.dtype}: divide by the full scale")
    if exponent is not None and not exponent > 0:
        raise ValueError(f"gamma {exponent}: it must be above 0")
    levels = images.to(torch.promote_types(images.dtype, torch.float32))
    power: Tensor | float | None = exponent
    if power is None:
        mean = levels.mean((-3, -2, -1), keepdim=True).clamp(*MEAN_RANGE)
        power = (math.log(0.5) / mean.log()).clamp(*GAMMA_RANGE)
    black = levels <= 0
    return (levels.masked_fill(black, 1) ** power).masked_fill(black, 0).to(images.dtype)


class _Gamma(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, exponent: float | None) -> Tensor:
        ctx.exponent = exponent
        ctx.save_for_backward(images)
        return _gamma(images, exponent)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (images,) = ctx.saved_tensors
        return _gamma_backward(images, ctx.exponent, dy), None


def _dense_format(images: Tensor) -> torch.memory_format:
    """The kernels see a picture as one run of values, so either layout does."""
    channels_last = images.is_contiguous(memory_format=torch.channels_last) and not images.is_contiguous()
    return torch.channels_last if channels_last else torch.contiguous_format


def _empty_images(images: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(images, memory_format=_dense_format(images))


def _level_sums(images: Tensor, exponent: float | None) -> Tensor | None:
    from grpedge.kernels.training import gamma as kernels

    if exponent is not None:
        return None
    grid, *extent = gamma_spans(images.shape)
    sums = images.new_empty(grid, dtype=torch.float32)
    launch(kernels.level_sums, grid, sums, images, *extent)
    return sums


@kernel_op(_empty_images)
def _gamma(images: Tensor, exponent: float | None) -> Tensor:
    from grpedge.kernels.training import gamma as kernels

    y = _empty_images(images)
    images = images.contiguous(memory_format=_dense_format(images))
    grid, *extent = gamma_spans(images.shape)
    launch(kernels.gamma, grid, y, images, _level_sums(images, exponent), exponent, *extent)
    return y


@kernel_op(_empty_images)
def _gamma_backward(images: Tensor, exponent: float | None, dy: Tensor) -> Tensor:
    from grpedge.kernels.training import gamma as kernels

    dx, layout = _empty_images(images), _dense_format(images)
    images, dy = images.contiguous(memory_format=layout), dy.contiguous(memory_format=layout)
    grid, *extent = gamma_spans(images.shape)
    sums, dexponent = _level_sums(images, exponent), None
    if sums is not None:
        dexponent = torch.empty_like(sums)
        launch(kernels.exponent_gradient, grid, dexponent, images, dy, sums, *extent)
    launch(kernels.gamma_backward, grid, dx, images, dy, sums, dexponent, exponent, *extent)
    return dx
