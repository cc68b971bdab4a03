"""`split_add_conv` and `concat_conv`: convolutions that gather BatchNorm's statistics as they write their result."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from grpedge.kernels.training.tiling import conv_tiling, weight_gradient_tiling
from grpedge.nn.ops.batch_norm import batch_statistics, empty_partials, empty_statistics, merge_statistics
from grpedge.nn.ops.library import (
    Tensors,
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
def split_add_conv(x: Tensor, previous: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One stage of a Res2 chain: `z = conv3x3(x + previous)`, then `batch_statistics(z)`."""
    dtype = convolution_dtype(x)
    if (
        kernels_take(dtype, x, previous, weight)
        and weight.shape[1:] == (x.shape[1], 3, 3)
        and (previous is None or previous.shape == x.shape)
    ):
        return _Conv.apply(weight, None if previous is None else previous.to(dtype), x.to(dtype))
    z = functional.conv2d(x if previous is None else x + previous, weight, padding=1)
    return z, *batch_statistics(z)


@public_op
def concat_conv(parts: Tensors, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`z = conv1x1(cat(parts, 1))`, then `batch_statistics(z)`. Parts of one width are read where they lie."""
    if any(part.shape != parts[0].shape for part in parts[1:]):
        parts = [torch.cat(parts, 1)]
    dtype = convolution_dtype(parts[0])
    if kernels_take(dtype, *parts, weight) and weight.shape[1:] == (len(parts) * parts[0].shape[1], 1, 1):
        return _Conv.apply(weight, None, *(part.to(dtype) for part in parts))
    z = functional.conv2d(torch.cat(parts, 1), weight)
    return z, *batch_statistics(z)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, previous: Tensor | None, *parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Cast here, the weight's gradient stays float32 from the sum to the optimizer.
        weight = weight.to(parts[0].dtype, memory_format=torch.channels_last)
        z, mean, variance = _conv(list(parts), previous, weight)
        ctx.save_for_backward(weight, previous, *parts)
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return z, mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dz: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        weight, previous, *parts = ctx.saved_tensors
        dweight, dx = None, None
        if dz is not None and ctx.needs_input_grad[0]:
            dweight = weight_gradient(parts, previous, dz, weight.shape[2])
        if dz is not None and any(ctx.needs_input_grad[1:]):
            dx = _conv_backward(dz, weight)
        dparts = [dx] * len(parts) if dx is None or len(parts) == 1 else dx.chunk(len(parts), 1)
        return dweight, None if previous is None else dx, *dparts


def weight_gradient(parts: Tensors, previous: Tensor | None, dz: Tensor, kernel: int) -> Tensor:
    """The float32 gradient of a convolution's weight."""
    return _conv_weight_gradient(parts, previous, dz, kernel).permute(0, 3, 1, 2)


def _sources(parts: Tensors, previous: Tensor | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and the constants that describe a convolution's input to a kernel."""
    tensors, pitches = zip(*map(pixel_rows, parts), strict=True)
    previous, previous_pitch = (None, 0) if previous is None else pixel_rows(previous)
    batch, _, height, width = parts[0].shape
    arguments = tensors, previous, batch * height * width, height, width
    return arguments, {"PITCHES": pitches, "PREVIOUS_PITCH": previous_pitch}


def _fake_conv(parts: Tensors, previous: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return empty_pixels(parts[0], weight.shape[0]), *empty_statistics(weight, weight.shape[0])


@kernel_op(_fake_conv)
def _conv(parts: Tensors, previous: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from grpedge.kernels.training import conv as kernels

    outputs, _, kernel, _ = weight.shape
    z = empty_pixels(parts[0], outputs)
    pixels, tiling = pixel_count(z), conv_tiling(parts[0].shape[1], outputs, kernel, z.element_size())
    partials = empty_partials(z, tiling.pixels)
    arguments, layout = _sources(parts, previous)
    weight = weight.contiguous(memory_format=torch.channels_last)
    launch(kernels.conv, tiling.grid(pixels), z, partials, weight, *arguments, **layout, **tiling.constants)
    return z, *merge_statistics(partials, pixels, tiling.pixels)


@kernel_op(lambda dz, weight: empty_pixels(dz, weight.shape[1]))
def _conv_backward(dz: Tensor, weight: Tensor) -> Tensor:
    from grpedge.kernels.training import conv as kernels

    outputs, inputs, kernel, _ = weight.shape
    dx, tiling = empty_pixels(dz, inputs), conv_tiling(outputs, inputs, kernel, dz.element_size())
    arguments, layout = _sources([dz], None)
    weight = weight.contiguous(memory_format=torch.channels_last)
    grid = tiling.grid(pixel_count(dz))
    launch(kernels.conv, grid, dx, None, weight, *arguments, TRANSPOSED=True, **layout, **tiling.constants)
    return dx


def _fake_weight_gradient(parts: Tensors, previous: Tensor | None, dz: Tensor, kernel: int) -> Tensor:
    return dz.new_empty((dz.shape[1], kernel, kernel, len(parts) * parts[0].shape[1]), dtype=torch.float32)


@kernel_op(_fake_weight_gradient)
def _conv_weight_gradient(parts: Tensors, previous: Tensor | None, dz: Tensor, kernel: int) -> Tensor:
    from grpedge.kernels.training import conv as kernels

    dz, dz_pitch = pixel_rows(dz)
    inputs, outputs = parts[0].shape[1], dz.shape[1]
    tiling = weight_gradient_tiling(inputs, outputs, kernel, dz.element_size())
    grid, span = tiling.split(pixel_count(dz), len(parts))
    partials = dz.new_empty((grid[1], outputs, kernel, kernel, len(parts) * inputs), dtype=torch.float32)
    arguments, layout = _sources(parts, previous)
    launch(kernels.weight_gradient, grid, partials, dz, span, *arguments, dz_pitch, **layout, **tiling.constants)
    return partials.sum(0)
