"""The ops as torch sees them: opcheck, autocast, torch.compile, and the way back to plain torch."""

import subprocess
import sys

import pytest
import torch

from grpedge.nn.ops import library

ops = torch.ops.grpedge


def samples(dtype=torch.float32):
    def leaf(*shape, dtype=dtype):
        return torch.rand(shape, dtype=dtype).requires_grad_()

    z, weight = leaf(2, 4, 3, 5), leaf(4, 4, 3, 3, dtype=torch.float32)
    statistics = z.detach().float().mean((0, 2, 3)), z.detach().float().var((0, 2, 3))
    return {
        "gamma": (leaf(2, 3, 4, 5), None),
        "pconv": (leaf(2, 16, 3, 5), weight),
        "split_add_conv": (z, leaf(2, 4, 3, 5), weight),
        "concat_conv": ([z, leaf(2, 4, 3, 5)], leaf(6, 8, 1, 1, dtype=torch.float32)),
        "batch_statistics": (z,),
        "batch_norm_silu": (z, *statistics, *(leaf(4, dtype=torch.float32) for _ in range(2)), 1e-3, leaf(2, 4, 3, 5)),
    }


@pytest.mark.parametrize("name", samples())
def test_opcheck_on_the_kernels(launches, name):
    torch.library.opcheck(getattr(ops, name), samples()[name])
    assert launches


def test_the_fakes_of_the_private_ops_match_their_results(launches):
    x, weight, vectors = torch.rand(2, 4, 3, 5), torch.rand(4, 4, 3, 3), list(torch.rand(4, 4))
    for op, arguments in {
        ops._conv: ([x], x, weight),
        ops._conv_backward: (x, weight),
        ops._conv_weight_gradient: ([x, x], None, x, 1),
        ops._pconv: (x, weight, True),
        ops._statistics: (x,),
        ops._norm_silu: (x, vectors, 1e-3, None),
        ops._norm_silu_backward: (x, vectors, 1e-3, x),
        ops._gamma: (x.contiguous(memory_format=torch.channels_last), None),
        ops._gamma_backward: (x[:, :, :2], 0.5, x[:, :, 1:]),
    }.items():
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", samples())
def test_the_fallback_gives_what_the_kernels_give(launches, monkeypatch, name):
    op, arguments = getattr(ops, name), samples()[name]
    fused = op(*arguments)
    launches.clear()
    monkeypatch.setattr(library, "why_no_kernels", lambda *_: "Triton is not installed")
    torch.testing.assert_close(op(*arguments), fused)
    torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_autograd_registration", "test_faketensor"))
    assert not launches


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_convolves_in_half_precision_and_keeps_float32_gradients(launches, dtype):
    x, previous, weight = samples()["split_add_conv"]
    with torch.autocast("cpu", dtype):
        z, mean, variance = ops.split_add_conv(x, previous, weight)
    z.sum().backward()
    assert (z.dtype, mean.dtype, variance.dtype, weight.grad.dtype) == (dtype, *[torch.float32] * 3)
    torch.testing.assert_close(z.float(), torch.conv2d(x + previous, weight, padding=1), rtol=0.02, atol=0)
    assert bool(launches) == (dtype == torch.float16), "the interpreter must never be given bfloat16"


def test_what_keeps_the_kernels_from_running(monkeypatch):
    pytest.importorskip("triton")
    why, gpu = library.why_no_kernels.__wrapped__, torch.device("cuda", 0)
    assert "NVIDIA GPU" in why(torch.device("cpu"), torch.float32)
    assert "float64" in why(gpu, torch.float64)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    assert "Tesla T4" in why(gpu, torch.float16)
    monkeypatch.setattr("triton.__version__", "3.1.0")
    assert "3.6 or later" in why(gpu, torch.float16)


def test_the_modules_work_where_triton_is_not_installed():
    program = """
import sys
sys.modules["triton"] = None
import torch
from grpedge.nn.ops import ResC2Net, interpreting
with interpreting():
    ResC2Net(8, 8)(torch.rand(2, 8, 4, 4)).sum().backward()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
