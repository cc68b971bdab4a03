"""`pconv`: a 3x3 on the first channels, with the others carried over by the same launch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from grpedge.kernels.training.tiling import conv_tiling
from grpedge.nn.ops.conv import weight_gradient
from grpedge.nn.ops.library import (
    convolution_dtype,
    empty_pixels,
    kernel_op,
    kernels_take,
    launch,
    pixel_count,
    pixel_rows,
    public_op,
)


@public_op
def pconv(x: Tensor, weight: Tensor) -> Tensor:
    """`cat([conv3x3(x[:, :c]), x[:, c:]], 1)` for a weight of c x c x 3 x 3."""
    dtype, mixed = convolution_dtype(x), weight.shape[1]
    # Under autocast a float32 input keeps its type, since its untouched channels must not be rounded.
    if (
        x.dtype == dtype
        and kernels_take(dtype, x, weight)
        and weight.shape == (mixed, mixed, 3, 3)
        and 0 < mixed <= x.shape[1]
    ):
        return _PConv.apply(x, weight)
    return torch.cat([functional.conv2d(x[:, :mixed], weight, padding=1), x[:, mixed:]], 1)


class _PConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        weight = weight.to(x.dtype, memory_format=torch.channels_last)
        ctx.save_for_backward(x, weight)
        return _pconv(x, weight, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        mixed = weight.shape[0]
        return (
            _pconv(dy, weight, True) if ctx.needs_input_grad[0] else None,
            weight_gradient([x[:, :mixed]], None, dy[:, :mixed], 3) if ctx.needs_input_grad[1] else None,
        )


@kernel_op(lambda x, weight, transposed: empty_pixels(x, x.shape[1]))
def _pconv(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    from grpedge.kernels.training import conv as kernels

    x, pitch = pixel_rows(x)
    _, channels, height, width = x.shape
    y, pixels = empty_pixels(x, channels), pixel_count(x)
    tiling = conv_tiling(weight.shape[0], weight.shape[0], 3, x.element_size())
    arguments = weight.contiguous(memory_format=torch.channels_last), x, pixels, height, width, (pitch,), channels
    launch(kernels.pconv, tiling.grid(pixels, channels), y, *arguments, TRANSPOSED=transposed, **tiling.constants)
    return y
