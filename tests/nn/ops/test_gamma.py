import numpy as np
import pytest
import torch

from grpedge.nn.ops.gamma import plain_gamma
from grpedge.preprocess import apply_gamma, gamma_for_mean, mean_level

ops = torch.ops.grpedge


def exposures(shape):
    """Pictures from nearly black to nearly white, so that the first and the last exponent are at their limits."""
    return torch.rand(shape) ** torch.tensor([12, 2, 0.6, 0.1]).view(4, 1, 1, 1)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "exponent"),
    [
        ((4, 3, 31, 29), torch.float32, torch.contiguous_format, None),
        ((4, 3, 5, 7), torch.float16, torch.channels_last, None),
        ((4, 1, 9, 9), torch.float32, torch.contiguous_format, 0.7),
    ],
)
def test_gamma(matches_autograd, shape, dtype, layout, exponent):
    images = exposures(shape).clamp_min(0.02).to(dtype, memory_format=layout)
    images[:, :, 0, 0] = 0
    matches_autograd(lambda x: ops.gamma(x, exponent), lambda x: plain_gamma(x, exponent), images)


def test_a_span_of_several_blocks(matches_autograd, monkeypatch):
    import grpedge.kernels.training.gamma  # noqa: F401 (it must read the real limit first)

    monkeypatch.setattr("grpedge.kernels.training.tiling.GAMMA_MAX_SPANS", 2)
    matches_autograd(ops.gamma, lambda x: plain_gamma(x, None), torch.rand(1, 1, 97, 101).clamp_min(0.02) ** 1.5)


def test_it_is_the_gamma_of_inference(launches):
    pictures = (exposures((4, 3, 12, 10)) * 255).byte()
    found = ops.gamma(pictures / 255)
    for picture, ours in zip(pictures.permute(0, 2, 3, 1).contiguous().numpy(), found, strict=True):
        expected = apply_gamma(picture, 255, gamma_for_mean(mean_level(picture, 255)))
        np.testing.assert_allclose(ours.permute(1, 2, 0), expected, atol=1e-5)


def test_nan_is_not_hidden(launches):
    assert ops.gamma(torch.tensor([0.5, float("nan")]).view(1, 1, 1, 2)).isnan().any()


def test_integers_and_negative_exponents_are_refused(launches):
    with pytest.raises(TypeError, match="floating-point"):
        ops.gamma(torch.ones(1, 3, 2, 2, dtype=torch.uint8))
    with pytest.raises(ValueError, match="above 0"):
        ops.gamma(torch.ones(1, 3, 2, 2), -1.0)
