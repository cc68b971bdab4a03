import pytest
import torch
from torch.nn.functional import conv2d

ops = torch.ops.grpedge


def with_statistics(z):
    return z, z.mean((0, 2, 3)), z.var((0, 2, 3))


def weights(outputs, inputs, kernel):
    return torch.randn(outputs, inputs, kernel, kernel) / (kernel * inputs**0.5)


@pytest.mark.parametrize(
    ("shape", "outputs", "dtype", "layout", "adds"),
    [
        ((2, 8, 9, 11), 8, torch.float16, "slice", True),
        ((3, 4, 15, 13), 4, torch.float32, "slice", True),  # the weight's gradient takes two spans
        ((2, 5, 1, 7), 19, torch.float32, "planar", False),
        ((2, 3, 6, 1), 3, torch.float16, "dense", True),
        ((1, 24, 3, 4), 136, torch.float16, "dense", False),
    ],
)
def test_split_add_conv(matches_autograd, pixels, shape, outputs, dtype, layout, adds):
    def plain(x, previous, weight):
        return with_statistics(conv2d(x if previous is None else x + previous, weight, padding=1))

    previous = pixels(shape, dtype) if adds else None
    matches_autograd(ops.split_add_conv, plain, pixels(shape, dtype, layout), previous, weights(outputs, shape[1], 3))


@pytest.mark.parametrize(
    ("widths", "outputs", "dtype"),
    [([8] * 4, 32, torch.float16), ([70] * 2, 70, torch.float32), ([3], 5, torch.float32), ([4, 12], 8, torch.float16)],
)
def test_concat_conv(matches_autograd, pixels, widths, outputs, dtype):
    layouts = ["slice", "dense", "planar", "dense"]
    parts = [pixels((2, width, 7, 5), dtype, layout) for width, layout in zip(widths, layouts, strict=False)]
    matches_autograd(
        lambda *inputs: ops.concat_conv(inputs[:-1], inputs[-1]),
        lambda *inputs: with_statistics(conv2d(torch.cat(inputs[:-1], 1), inputs[-1])),
        *parts,
        weights(outputs, sum(widths), 1),
    )


@pytest.mark.parametrize(
    ("shape", "mixed", "dtype", "layout"),
    [
        ((2, 64, 9, 8), 16, torch.float16, "dense"),
        ((1, 22, 5, 3), 5, torch.float32, "planar"),
        ((1, 96, 3, 3), 24, torch.float16, "slice"),
        ((1, 6, 4, 4), 6, torch.float32, "slice"),
    ],
)
def test_pconv(matches_autograd, pixels, shape, mixed, dtype, layout):
    def plain(x, weight):
        return torch.cat([conv2d(x[:, :mixed], weight, padding=1), x[:, mixed:]], 1)

    x, weight = pixels(shape, dtype, layout), weights(mixed, mixed, 3)
    matches_autograd(ops.pconv, plain, x, weight)
    assert torch.equal(ops.pconv(x, weight)[:, mixed:], x[:, mixed:])


def test_gradients_that_nobody_needs_are_not_computed(launches, pixels):
    ops.split_add_conv(pixels((1, 4, 3, 3)), None, weights(4, 4, 3).requires_grad_())[0].sum().backward()
    assert launches == ["conv", "merge_statistics", "weight_gradient"]


def test_shapes_that_do_not_fit_never_reach_a_kernel(launches, pixels):
    x = pixels((1, 8, 4, 4))
    for call in (
        lambda: ops.split_add_conv(x, None, weights(8, 4, 3)),
        lambda: ops.split_add_conv(x, x[:, :, :3], weights(8, 8, 3)),
        lambda: ops.concat_conv([x, x], weights(8, 8, 1)),
        lambda: ops.pconv(x, weights(16, 16, 3)),
    ):
        with pytest.raises(RuntimeError, match=r"channels|size"):
            call()
    assert not launches
