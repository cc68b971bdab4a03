"""The training kernels as Triton's JIT compiles them for real GPUs, from the very arguments that the ops pass."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from grpedge.compiler.targets import target_for
from grpedge.nn import ops
from grpedge.nn.ops import library
from grpedge.nn.ops.choice import training_step
from tests.csrc.native import ROOT, run

triton = pytest.importorskip("triton")
GEMMS = {"conv", "pconv", "weight_gradient"}


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The name and cubin of each distinct kernel of a training step, or of each convolution."""
    from triton.backends.compiler import GPUTarget

    from grpedge.compiler.cubins import read_cubin
    from grpedge.kernels import interpreter

    def step(module, channels, arch, dtype, only_gemms):
        kernels = {}

        def warm_up(kernel, grid, *arguments, **constants):
            if kernel.fn.__name__ in GEMMS or not only_gemms:
                binary = kernel.warmup(*arguments, grid=grid, **constants)
                kernels[binary.hash] = binary

        target = GPUTarget("cuda", arch, 32)
        gpu = SimpleNamespace(
            get_current_device=lambda: arch, get_current_stream=int, get_current_target=lambda: target
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
        monkeypatch.setattr(library, "why_no_kernels", lambda *_: None)
        for name in ("batch_norm", "conv", "gamma", "pconv"):
            monkeypatch.setattr(f"grpedge.nn.ops.{name}.launch", warm_up)
        x = torch.rand(2, channels, 4, 4).to(dtype, memory_format=torch.channels_last).requires_grad_()
        with ops.interpreting(), interpreter.LOCK, triton.knobs.cache.scope():
            triton.knobs.cache.dir = str(tmp_path)
            training_step(module, x, None if dtype == torch.float32 else dtype)()
        return [(each.name, read_cubin(each.kernel, each.name, 0, each.metadata.shared)) for each in kernels.values()]

    return step


class Stage(ops.ConvUnit):
    def forward(self, x):
        return self.stage(x, x)


@pytest.mark.parametrize(
    ("module", "channels", "arch", "dtype", "only_gemms"),
    [
        (
            lambda: torch.nn.Sequential(ops.Gamma(), ops.ConvUnit(8, 8, 3, 2), Stage(8, 8, 3)),
            8,
            90,
            torch.bfloat16,
            False,
        ),
        (lambda: torch.nn.Sequential(ops.ConvUnit(512, 512), ops.PConv(512)), 512, 90, torch.float16, True),
        (lambda: ops.Res2Block(256), 256, 87, torch.bfloat16, True),
        (lambda: Stage(32, 32, 3), 32, 90, torch.bfloat16, True),
        (lambda: Stage(64, 64, 3), 64, 89, torch.float32, True),
        (lambda: Stage(32, 32, 3), 32, 120, torch.float16, True),
    ],
)
def test_tensor_cores_wide_loads_and_no_spills(compiled, module, channels, arch, dtype, only_gemms):
    cubins = compiled(module(), channels, arch, dtype, only_gemms)
    assert {"conv", "weight_gradient"} <= dict(cubins).keys()
    for name, cubin in cubins:
        assert cubin.spill_bytes == 0, name
        assert not cubin.hazard, name
        assert cubin.shared_bytes <= min(target_for(each).shared_bytes for each in (arch, 86)), name
        assert cubin.load_bytes == 16 or name == "merge_statistics", name
        if name in GEMMS:
            assert cubin.async_copies and any("MMA" in opcode for opcode in cubin.instructions), name


@pytest.mark.slow
def test_the_kernels_are_right_and_compile_under_triton_3_6():
    oldest = ROOT / ".cache" / "triton-3.6"
    if not oldest.is_dir():
        pytest.skip(f"needs `pip install --no-deps --target {oldest} triton==3.6.0`")
    files = [f"tests/nn/ops/test_{name}.py" for name in ("on_targets", "conv", "batch_norm", "gamma")]
    run(
        sys.executable, "-m", "pytest", "-m", "not slow", *files, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(oldest)}
    )
