"""Kernels compile, here and under the oldest Triton that is supported, and their machine code suits the hardware."""

import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytest.importorskip("torch")

from acceptance.layer_cases import CASES
from acceptance.pixel_cases import PixelCase

from grpedge.compiler import build, cubins
from grpedge.compiler.cubins import compile_kernels
from grpedge.compiler.host import HostExecutor
from grpedge.compiler.targets import target_for

ROOT = Path(__file__).resolve().parents[2]
OLD_TRITON = ROOT / ".cache" / "triton-3.6"
BY_NAME = {case.name: case for case in CASES}


def kernels_of(name, arch):
    return [launch.kernel for launch in BY_NAME[name].program(target_for(arch)).launches]


def one_of_each(arch):
    names = "K split in 3", "pconv", "C3", "Res2 of 32 on 12x26", "chain of 32", "SPPF"
    pixels = [launch.kernel for launch in PixelCase("", ()).program(target_for(arch)).launches]
    every = [*pixels, *(kernel for name in reversed(names) for kernel in kernels_of(name, arch))]
    return list({kernel.name: kernel for kernel in every}.values())


def check(kernels, arch):
    for kernel, cubin in compile_kernels(kernels, arch).items():
        assert cubin.entry == kernel.name and cubin.threads == 32 * kernel.warps and not cubin.spill_bytes
        assert cubin.tensor_cores == (kernel.name not in ("resize", "gamma", "sppf"))
        assert cubin.load_bytes >= 16 or kernel.name == "resize"
        assert cubin.dependent_launch == (arch >= 90) and not cubin.hazard
        assert [size for _, size in cubin.parameters] == [8] * len(kernel.flat_parameters) + [4, 8, 8]


@pytest.mark.parametrize("arch", [80, 89, 110, 120])
def test_the_other_architectures_get_tensor_cores_and_wide_loads(arch):
    check([kernel for kernel in one_of_each(arch) if kernel.name in ("conv", "res2", "pconv")], arch)


def test_every_kernel_compiles_under_triton_3_6():
    if not OLD_TRITON.is_dir():
        pytest.skip(f"needs `pip install --no-deps --target {OLD_TRITON} triton==3.6.0`")
    code = (
        "import triton, tests.compiler.test_cubins as t; assert triton.__version__.startswith('3.6');"
        "kernels = t.one_of_each(90); assert len(kernels) == 9; t.check(kernels, 90);"
        "t.test_interpreting_and_compiling_share_a_process()"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (OLD_TRITON, ROOT, ROOT / "benchmarks")))}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize(
    ("name", "copies"),
    [("3x3 whose blocks straddle taps", {"LDGSTS.16"}), ("Res2 of 24 on 3x13", None), ("6x6 of stride 2", None)],
)
def test_ragged_shapes_compile(name, copies):
    (cubin,) = compile_kernels(kernels_of(name, 87), 87).values()
    assert cubin.tensor_cores
    assert copies is None or {kind for kind in cubin.loads if kind.startswith("LDGSTS")} == copies


def test_the_report_shows_narrow_loads_of_activations_and_spills():
    (kernel,) = kernels_of("3x3", 87)
    (source,), *others = kernel.parameters
    misaligned = replace(kernel, parameters=((replace(source, alignment=2),), *others))
    cramped = replace(*kernels_of("large tile", 87), warps=4)
    wide, narrow, spilling = compile_kernels([kernel, misaligned, cramped], 87).values()
    assert (wide.load_bytes, wide.async_copies, wide.spill_bytes) == (16, True, 0)
    assert "LDG.2" in narrow.loads and "LDG.2" not in wide.loads
    assert spilling.spill_bytes > 0


@pytest.mark.parametrize("fault", [{"spill_bytes": 8}, {"hazard": "overwrites R56"}])
def test_a_launch_that_spills_or_is_faulty_is_planned_again(monkeypatch, fault):
    planner, real = BY_NAME["3x3"].planner(target_for(87)), build.compile_kernels
    favourite = planner.plan().program.launches[0].kernel

    def spoiled(kernels, *options):
        return {k: replace(cubin, **fault) if k == favourite else cubin for k, cubin in real(kernels, *options).items()}

    monkeypatch.setattr(build, "compile_kernels", spoiled)
    compiled = build.compile_plan(planner)
    assert favourite not in compiled.cubins and not any(cubin.spill_bytes for cubin in compiled.cubins.values())


def test_a_kernel_is_compiled_once(monkeypatch, tmp_path):
    monkeypatch.setenv("GRPEDGE_CACHE", str(tmp_path))
    kernel, steps = kernels_of("1x1", 87)[0], []
    first = compile_kernels([kernel, replace(kernel)], 87, lambda *step: steps.append(step))[kernel]
    monkeypatch.setattr(cubins, "_compile", None)
    assert steps == [(1, 1)] and vars(compile_kernels([kernel], 87)[kernel]) == vars(first)


def test_threads_take_turns_in_tritons_front_end(monkeypatch, tmp_path):
    def alone(*args, **kwargs):
        assert turn.acquire(blocking=False)
        try:
            time.sleep(0.2)
            return real(*args, **kwargs)
        finally:
            turn.release()

    real, turn, (kernel,) = cubins.ASTSource.make_ir, threading.Lock(), kernels_of("1x1", 87)
    monkeypatch.setenv("GRPEDGE_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))
    monkeypatch.setattr(cubins.ASTSource, "make_ir", alone)
    compiled = compile_kernels([replace(kernel, warps=warps) for warps in (1, 2, 4)], 87)
    assert [cubin.threads for cubin in compiled.values()] == [32, 64, 128]


def test_interpreting_and_compiling_share_a_process():
    case = BY_NAME["Res2 of 16 on 5x6"]
    program = case.program(target_for(90))
    before = case.error(HostExecutor(program))
    with cubins._private_triton_cache():
        assert cubins._compile(cubins._job(kernels_of("1x1", 90)[0], 90)).tensor_cores
    assert case.error(HostExecutor(program)) == before < 0.02
