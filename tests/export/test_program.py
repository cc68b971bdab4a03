"""Exporting a Program: for a named station from any machine, and on the station's own GPU."""

import struct
from functools import partial
from unittest import mock

import pytest

from grpedge import Detector
from grpedge.backends import cuda_build
from grpedge.backends.cuda_build import choose_target
from grpedge.compiler.toolkit import find_ptxas
from grpedge.errors import GrpEdgeError, InputError, UnavailableError, UsageError
from grpedge.export.program import export_program
from grpedge.frames import Frame
from tests.csrc.native import learning, on_standin
from tests.csrc.programs import CANVAS, assert_agrees, blotches, tiny_model

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _no_gpu_here(monkeypatch):
    monkeypatch.setattr(cuda_build, "find_gpus", list)


def test_a_program_for_jetpack_6_is_assembled_by_cuda_12_6(tmp_path):
    try:
        ptxas = find_ptxas(87, 12060)
    except UnavailableError:
        pytest.skip("needs nvidia-cuda-nvcc-cu12 12.6")
    usual = find_ptxas(87)
    report = export_program(tiny_model(), tmp_path / "orin.grpx", jetpack="6.2.1", grey=True)
    assert (report.arch, report.cuda, report.tested, ptxas.version) == ("sm_87", "12.6", False, 12060)
    assert "Not run here" in report.summary[1] and find_ptxas(87) == usual
    content = report.path.read_bytes()
    assert struct.unpack_from("<2i", content, 24) == (87, 12060)
    # The ELF header of a cubin from CUDA 12 has the toolkit's version where others have 1.
    versions = [struct.unpack_from("<I", cubin, 16)[0] for cubin in content.split(b"\177ELF")[1:]]
    assert len(versions) > 4 and set(versions) == {126}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "name the station's with --arch"),
        ({"arch": "sm_75"}, "tensorrt"),
        ({"arch": "orin"}, "use sm_80"),
        ({"jetpack": "5.1"}, "use 6, 6.1"),
        ({"jetpack": "7.2"}, "needs --arch sm_87 or sm_110"),
        ({"jetpack": "6", "arch": "sm_90"}, "needs --arch sm_87"),
        ({"jetpack": "6", "cuda": "12.2"}, "not both"),
        ({"arch": "87", "cuda": "twelve"}, "such as 12.6"),
        ({"arch": "87", "cuda": "11.8"}, "needs 12.3 or later"),
        ({"arch": "110", "cuda": "12.9"}, "needs 13.0 or later"),
        ({"arch": "87", "cuda": "12.3"}, 'pip install "nvidia-cuda-nvcc-cu12==12.3.\\*"'),
        ({"arch": "87", "batch": 0}, "from 1 to 1024"),
    ],
)
def test_a_station_that_cannot_be_served_is_refused(tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        export_program(tiny_model(), tmp_path / "model.grpx", **options)
    assert not list(tmp_path.iterdir())


def test_a_newer_station_takes_tritons_own_assembler():
    assert choose_target("sm_87", jetpack="7.2").ptxas == find_ptxas(87)


def test_the_file_needs_its_suffix(tmp_path):
    with pytest.raises(UsageError, match=r"ends in \.grpx"):
        export_program(tiny_model(), tmp_path / "model.bin", arch="sm_87")


@on_standin
def test_on_the_target_gpu_it_is_tuned_and_tested_before_it_is_written(tmp_path):
    from grpedge.compiler import tune

    # The stand-in's times mean nothing, so they stay out of the cache.
    times = mock.Mock(recall=lambda *_: None)
    with (
        learning(),
        mock.patch.object(tune, "cache", times),
        mock.patch.object(tune, "tune", partial(tune.tune, tiles=1)),
    ):
        report = export_program(tiny_model(), tmp_path / "grey.grpx", grey=True)
        assert report.tested and "Stand-in GPU" in report.summary[1] and times.keep.called

        wrong = cuda_build.make_self_test(tiny_model(), CANVAS, True)
        wrong.logits[5, 2] += 1
        with (
            mock.patch.object(cuda_build, "make_self_test", lambda *_: wrong),
            pytest.raises(GrpEdgeError, match="self-test"),
        ):
            export_program(tiny_model(), tmp_path / "wrong.grpx", grey=True)
    assert list(tmp_path.iterdir()) == [report.path]

    detector, colour = Detector(report.path), blotches(32, 64)
    assert_agrees(detector(colour[..., 0]), Frame(colour[..., 0]))
    with pytest.raises(InputError, match="exported with --grey"):
        detector(colour)
