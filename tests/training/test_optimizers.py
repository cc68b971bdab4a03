import pytest
import torch

from grpedge.training.optimizers import Muon, learning_rate, orthogonalize
from grpedge.training.recipe import PRESETS, Recipe


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 8, 72), (1, 48, 16)])
def test_orthogonalizing_keeps_directions_and_evens_out_lengths(shape, dtype):
    torch.manual_seed(0)
    matrices = torch.randn(shape) * torch.linspace(0.001, 0.01, shape[1])[:, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalize(matrices, dtype) @ right.mT
    lengths = core.diagonal(dim1=1, dim2=2)
    assert 0.6 < lengths.min() < lengths.max() < 1.3
    assert (core - torch.diag_embed(lengths)).abs().max() < 0.1


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_moves_each_weight_against_its_gradient(layout):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(4, 16, 3, 3).contiguous(memory_format=layout))
    gradient = torch.randn_like(weight)
    weight.grad = gradient.clone()
    Muon([weight], Recipe(learning_rate=1.0), torch.float32).step()
    assert torch.cosine_similarity(weight.flatten(), gradient.flatten(), 0) < -0.9
    assert weight.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.35)


def test_the_bearing_papers_rate_warms_up_and_ends_at_0_002():
    rates = [learning_rate(PRESETS["bearing-paper"].recipe, step, 9000) for step in range(9000)]
    assert rates[0] < 0.001
    assert (max(rates), rates[-1]) == pytest.approx((0.01, 0.002), rel=0.01)
