import pytest
import torch
from torch.nn import functional

ops = torch.ops.grpedge


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "adds"),
    [
        ((2, 8, 19, 17), torch.float16, "dense", True),
        ((3, 70, 5, 5), torch.float32, "slice", False),
        ((3, 3, 1, 1), torch.float32, "planar", True),
    ],
)
def test_batch_norm_silu(matches_autograd, pixels, shape, dtype, layout, adds):
    def fused(z, weight, bias, residual):
        return ops.batch_norm_silu(z, *ops.batch_statistics(z), weight, bias, 1e-3, residual)

    def plain(z, weight, bias, residual):
        y = functional.silu(functional.batch_norm(z, None, None, weight, bias, training=True, eps=1e-3))
        return y if residual is None else y + residual

    residual = pixels(shape, dtype, "slice") if adds else None
    matches_autograd(fused, plain, pixels(shape, dtype, layout), *torch.randn(2, shape[1]), residual)


def test_a_flat_channel_far_from_zero_keeps_its_variance(launches, pixels):
    z = 1000 + 0.1 * pixels((2, 4, 40, 33))
    mean, variance = ops.batch_statistics(z)
    assert launches
    torch.testing.assert_close(mean, z.mean((0, 2, 3)))
    torch.testing.assert_close(variance, z.double().var((0, 2, 3)).float(), rtol=1e-3, atol=0)


def test_statistics_merge_more_tiles_than_one_block_holds(launches):
    from grpedge.nn.ops.batch_norm import merge_statistics

    values = torch.randn(2500 * 4 - 1) + torch.linspace(0, 5, 2500 * 4 - 1)
    tiles = values.split(4)
    partials = torch.tensor([[[t.mean() for t in tiles]], [[t.var(correction=0) * len(t) for t in tiles]]])
    torch.testing.assert_close(merge_statistics(partials, len(values), 4), (values.mean()[None], values.var()[None]))


def test_one_value_a_channel_is_refused_as_torch_refuses_it(launches):
    ones = torch.ones(4)
    with pytest.raises(ValueError, match="more than 1 value"):
        ops.batch_norm_silu(torch.ones(1, 4, 1, 1), ones, ones, ones, ones)
