"""The acceptance script's logic, so that it does not fail on a typo when a GPU comes."""

import json
import sys

import pytest

pytest.importorskip("triton")
pytest.importorskip("torch")

import gpu_acceptance
from acceptance import kernels, sanitizer
from acceptance.layer_cases import CASES
from acceptance.results import Setup

from grpedge.devices import find_gpus
from tests.csrc.native import learning, on_standin


@pytest.mark.skipif(bool(find_gpus()), reason="on a GPU, run the script itself")
@pytest.mark.parametrize("section", ["kernels", "programs", "sanitizer", "speed", "peers"])
def test_a_section_runs_in_the_interpreter(section, tmp_path):
    status = gpu_acceptance.main(["--section", section, "--output", str(tmp_path / "results.json")])
    report = json.loads((tmp_path / "results.json").read_text())
    assert status == 0, report
    assert "interpreter" in report["hardware"]
    assert {row["passed"] for row in report["results"]} == {None if section == "sanitizer" else True}


@on_standin
def test_the_kernel_cases_run_through_the_driver():
    with learning():
        assert [result.passed for result in kernels.check([CASES[0]], on_gpu=True)] == [True]


def test_a_section_that_raises_fails_and_one_that_overruns_is_not_run(tmp_path):
    setup = Setup(False, tmp_path, None, [], tmp_path)
    (broken,) = gpu_acceptance.results_apart("missing", setup, 600)
    assert broken.passed is False and "ModuleNotFoundError" in broken.detail
    (late,) = gpu_acceptance.results_apart("missing", setup, 0)
    assert late.passed is None


def test_the_sanitizers_verdict_is_its_exit_status():
    assert sanitizer.watch("", [sys.executable, "-c", "print('0 errors')"]).passed
    failed = sanitizer.watch("", [sys.executable, "-c", "print('Invalid read'); exit(1)"])
    assert failed.passed is False and "Invalid read" in failed.detail
