import copy
import shutil

import pytest
import torch

from grpedge.nn.blocks import ConvUnit
from grpedge.training import norm_silu

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


def results(unit, x, dtype, neighbour):
    torch.manual_seed(1)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        y = unit(x)
    joined = torch.cat([y, y.detach()[:, :neighbour]], 1).float()
    weights = torch.randn(joined.shape).contiguous(memory_format=torch.channels_last)
    gradients = torch.autograd.grad((joined * weights).sum(), list(unit.parameters()))
    return [y.float(), *gradients, unit.norm.running_mean, unit.norm.running_var]


def assert_same(plain, x, dtype=torch.float32, neighbour=0, tolerance=1e-4):
    fused = copy.deepcopy(plain)
    assert norm_silu.fuse_for_cpu(fused).startswith("fused")
    assert type(fused) is not ConvUnit
    for ours, theirs in zip(*(results(unit, x, dtype, neighbour) for unit in (fused, plain)), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@needs_compiler
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    "shape", [(2, 4, 9, 7), (3, 12, 5, 5), (1, 37, 3, 2), (2, 256, 2, 2), (5, 320, 1, 1), (3, 16, 41, 41)]
)
@pytest.mark.parametrize("neighbour", [0, 3])
def test_it_matches_torch_forward_and_backward(shape, neighbour, dtype, tolerance):
    torch.manual_seed(0)
    unit = ConvUnit(5, shape[1])
    with torch.no_grad():
        unit.norm.weight.normal_(1, 2)
        unit.norm.bias.normal_(0, 3)
    x = torch.randn(shape[0], 5, *shape[2:]).contiguous(memory_format=torch.channels_last) + 2
    assert_same(unit, x, dtype, neighbour, tolerance)


@needs_compiler
def test_threads_share_the_work():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_same(ConvUnit(4, 16), torch.randn(4, 4, 40, 40))
    finally:
        torch.set_num_threads(threads)


@needs_compiler
def test_the_grey_stem_equals_three_equal_channels():
    assert_same(ConvUnit(3, 16, 6, 2), torch.rand(2, 1, 32, 64).expand(-1, 3, -1, -1))


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_is_not_swallowed(dtype):
    unit, x = ConvUnit(2, 4), torch.rand(2, 2, 4, 4)
    norm_silu.fuse_for_cpu(unit)
    x[1, 0, 2, 2] = torch.nan
    assert results(unit, x, dtype, 0)[0].isnan().all()


def test_without_a_compiler_the_plain_modules_stay(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setattr(norm_silu, "_library", norm_silu._library.__wrapped__)
    unit = ConvUnit(2, 4)
    assert "g++" in norm_silu.fuse_for_cpu(unit)
    assert type(unit) is ConvUnit
