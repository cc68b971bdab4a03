"""The C++ runtime, under ASan and UBSan, on the stand-in driver."""

import json
import struct
import zlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from grpedge.backends import cuda_build
from grpedge.backends.cuda_self_test import make_self_test
from grpedge.compiler import grpx
from grpedge.compiler.cuda_kernels import CudaKernel
from grpedge.compiler.program import CompiledProgram, Grid, Kernel, Launch, Pointer, Program
from grpedge.compiler.toolkit import Ptxas
from grpedge.devices import find_gpus
from tests.csrc.native import ROOT, built, need, run, standin
from tests.csrc.programs import CANVAS, tiny_model, tiny_program


def checks(name):
    return standin().run(built("runtime_checks"), tiny_program(), name)


def bench(path, *options, **settings):
    settings = {f"STANDIN_{name.upper()}": str(value) for name, value in settings.items()}
    return standin().run(built("runtime/grpedge-bench"), path, "--frames", 1, *options, settings=settings, check=False)


def refusal(path, **settings):
    result = bench(path, **settings)
    assert (result.returncode, result.stdout) == (1, b"")
    (line,) = result.stderr.decode().splitlines()
    return line


@pytest.mark.parametrize("name", ["formats_and_memory", "depths", "pipeline", "clones", "refusals", "c_interface"])
def test_interface(name):
    assert checks(name).stderr == b""


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        pytest.param(
            "failures_at_load", {"cuModuleLoadData", "cuLaunchKernelEx", "cuStreamEndCapture"}, marks=pytest.mark.slow
        ),
        ("failures_at_run", {"cuMemcpyHtoDAsync_v2", "cuStreamWaitEvent", "cuGraphLaunch", "cuEventSynchronize"}),
    ],
)
def test_any_driver_call_may_fail(name, calls):
    assert calls <= set(checks(name).stdout.decode().split())


def test_the_c_header_is_c():
    need("cc")
    run("cc", "-std=c99", "-pedantic-errors", "-fsyntax-only", "-xc", ROOT / "csrc/include/grpedge/grpedge.h")


def test_the_library_links_to_no_cuda_library():
    need("readelf")
    needed = run("readelf", "--dynamic", built("runtime/libgrpedge.so")).stdout
    assert b"libstdc++" in needed and b"libcu" not in needed and b"libnv" not in needed


def test_bench_reports_on_a_gpu_that_overlaps_launches():
    result = bench(tiny_program("sm_90"), "--size", "40x70", "--format", "Mono12", "--rate", 1000, arch=90)
    assert result.stderr == b""
    report = json.loads(result.stdout)
    assert (report["gpu"], report["height"], report["width"], report["batch"]) == ("Stand-in GPU", 40, 70, 2)
    assert 0 < report["p50_ms"] <= report["p99_ms"] and report["frames_per_s"] > 0


@pytest.mark.parametrize("option", [("--size", "large"), ("--format", "BayerRG8"), ("--frames", 0), ("--fast",)])
def test_bench_refuses_wrong_usage(option):
    result = bench(tiny_program(), *option)
    assert result.returncode == 2 and str(option[-1]) in result.stderr.decode().splitlines()[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"arch": 89}, "compiled for sm_87, and this GPU (Stand-in GPU) is sm_89: export it again with --arch sm_89"),
        ({"arch": 75}, "--format tensorrt --plugin none"),
        ({"version": 11040}, "supports CUDA 11.4, and the runtime needs 12.3"),
        ({"gpus": 0}, "no CUDA-capable device"),
        ({"largest_allocation": 30000}, "out of memory"),
    ],
)
def test_an_unfit_machine_gets_a_clear_error(settings, words):
    assert words in refusal(tiny_program(), **settings)


def test_no_driver_gets_a_clear_error():
    if find_gpus():
        pytest.skip("this machine has a driver")
    result = run(built("runtime/grpedge-bench"), tiny_program(), check=False)
    assert result.returncode == 1 and b"there is no NVIDIA driver here" in result.stderr


def with_body(content, body):
    return content[:12] + struct.pack("<IQ", zlib.crc32(body), len(body)) + body


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: b"", "is not a compiled Program"),
        (lambda whole: b"PK" + whole, "is not a compiled Program"),
        (lambda whole: whole[:-1], "is cut short"),
        (lambda whole: whole[:5000] + b"?" + whole[5001:], "checksum"),
        (lambda whole: whole[:8] + b"\2" + whole[9:], "has Program format 2"),
        (lambda whole: with_body(whole, whole[24:28] + struct.pack("<i", 14010) + whole[32:]), "with --cuda 13.0"),
    ],
)
def test_an_unfit_file_gets_a_clear_error(tmp_path, damage, words):
    path = tmp_path / "模型 1.grpx"
    path.write_bytes(damage(tiny_program().read_bytes()))
    assert str(path) in (line := refusal(path)) and words in line


def shifted_boxes(test):
    candidates = test.candidates.copy()
    candidates["box_xyxy"] += 300
    return replace(test, candidates=candidates)


@pytest.mark.parametrize(
    ("scale", "change", "words"),
    [(0, None, "a logit is"), (6e4, None, "not finite"), (1, shifted_boxes, "a box is not in the reference")],
)
def test_wrong_answers_are_not_served(tmp_path, scale, change, words):
    model = tiny_model()
    test = make_self_test(model, CANVAS, grey=False)
    broken = replace(model, state=model.state | {"down.weight": model.state["down.weight"] * scale})
    with (
        standin().learning(),
        mock.patch.object(cuda_build, "make_self_test", lambda *_: change(test) if change else test),
    ):
        content = cuda_build.build_program(broken, cuda_build.choose_target("sm_87"), CANVAS, batch=2)
    (tmp_path / "wrong.grpx").write_bytes(content)
    assert "failed its self-test" in (line := refusal(tmp_path / "wrong.grpx")) and words in line


def test_the_reader_survives_fuzzing(tmp_path):
    """The seed has every field and next to no payload, so most mutations hit something that is parsed."""
    elf, kernel = b"\177ELF" + bytes(64), Kernel("conv", (), ())
    launch = Launch("", kernel, Grid(5, 2), (Pointer("arena", 16), Pointer("weights", 0)), 0, 0, 0)
    regions = {"arena": 64, "counts": 8, "candidates": 64}
    program = Program(CANVAS, 1, (launch, launch), regions, np.zeros(16, np.uint8), anchors=2)
    cubin = mock.Mock(binary=elf, entry="conv", threads=128, parameters=[0] * 5, shared_bytes=0, dependent_launch=False)
    test = grpx.SelfTest(
        np.zeros((2, 2), np.uint8), 0.1, 0.1, 2, np.arange(2), np.zeros((2, 7)), np.zeros(1, grpx.DETECTION)
    )
    card = mock.Mock(class_names=("a", "b"), to_json=dict)
    with mock.patch.object(
        grpx, "compile_cuda_kernel", lambda name, *_: CudaKernel(elf, name, 32, 12 + 2 * (name != "nms"))
    ):
        seed = grpx.pack_program(CompiledProgram(program, 87, {kernel: cubin}), Ptxas("", 12060), card, test)
    (tmp_path / "seed.grpx").write_bytes(seed)
    rounds = 20000
    assert rounds // 20 < int(run(built("fuzz_reader"), tmp_path / "seed.grpx", rounds).stdout) < rounds * 19 // 20
