"""The GPU side of the triton back end, on a strict stand-in driver that interprets the cubins' kernels."""

import os
import threading
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("triton")

from grpedge.agreement import HALF, compare
from grpedge.backends import triton, triton_check
from grpedge.backends.base import Options
from grpedge.backends.cpu import CpuBackend
from grpedge.backends.triton import TritonBackend
from grpedge.compiler import tune
from grpedge.compiler.driver import Device
from grpedge.compiler.gpu import GpuExecutor
from grpedge.detections import Thresholds
from grpedge.errors import InputError, UnavailableError
from grpedge.frames import Frame
from tests.csrc.native import learning, on_standin
from tests.csrc.programs import CANVAS, blotches, tiny_model


@contextmanager
def gpu_backend():
    """The tiny model has no torch modules, so the cpu back end is its reference."""
    with learning(), mock.patch.object(triton_check, "_reference", lambda model, _: CpuBackend(model, Options("fp32"))):
        yield TritonBackend(tiny_model())


def assert_agrees(backend, frames, thresholds, on_host=None):
    expected = CpuBackend(tiny_model(), Options("fp32")).detect(on_host or frames, CANVAS, thresholds)
    for ours, theirs in zip(backend.detect(frames, CANVAS, thresholds), expected, strict=True):
        assert len(ours) and (agreement := compare(ours, theirs, thresholds, HALF)), agreement


class OnDevice:
    def __init__(self, device, pixels):
        with device.current():
            address = device.allocate(pixels.nbytes)
            device.upload(address, pixels)  # It is still queued when the back end gets it.
        window = pixels[:, 3:]
        self.device, self.shape, self.dtype, self.window = device, window.shape, window.dtype, window
        self.__cuda_array_interface__ = {
            **{"shape": window.shape, "typestr": "|u1", "strides": window.strides, "version": 3},
            **{"data": (address + 3 * window.strides[1], True), "stream": device.stream},
        }


@on_standin
def test_frames_of_changing_sizes_replay_one_graph():
    with gpu_backend() as backend:
        assert backend.on_gpu and "interpreter" not in backend.hardware
        for size in ((32, 64), (64, 80), (32, 20)):
            assert_agrees(backend, [Frame(blotches(*size))], Thresholds(iou=1))
        with mock.patch.object(Device, "launch", None):
            other = threading.Thread(target=backend.detect, args=([Frame(blotches(32, 64))], CANVAS, Thresholds()))
            other.start()
            other.join()
            assert_agrees(backend, [Frame(blotches(32, 64, seed=1))], Thresholds(iou=1))


@on_standin
def test_a_short_batch_with_more_candidates_than_the_graph_brings_back():
    with gpu_backend() as backend, mock.patch("grpedge.compiler.gpu._USUAL_CANDIDATES", 16):
        frames = [Frame(blotches(32, 64 - 8 * seed, seed)) for seed in range(3)]
        assert_agrees(backend, frames, Thresholds(conf=0.01, iou=1))
        assert_agrees(backend, frames, Thresholds(conf=0.3, iou=1))


@on_standin
def test_a_pitched_frame_on_the_gpu_is_waited_for_and_one_on_another_gpu_is_refused():
    with gpu_backend() as backend:
        array = OnDevice(Device(0), blotches(32, 60))
        assert_agrees(backend, [Frame.of(array)], Thresholds(iou=1), [Frame(array.window)])
        array.__cuda_array_interface__["stream"] = None  # as pycuda's
        with mock.patch.object(Device, "follow") as follow:
            backend.detect([Frame.of(array)], CANVAS, Thresholds())
        follow.assert_called_once_with(1)  # CU_STREAM_LEGACY
        with pytest.raises(InputError, match="GPU 0"):
            backend.detect([Frame.of(OnDevice(Device(1), blotches(32, 60)))], CANVAS, Thresholds())


@on_standin
def test_a_program_that_differs_is_never_used():
    def without_weights(planner, progress):
        compiled = real(planner, progress)
        spoiled = planner.chooser.fuse in spoil
        return replace(compiled, program=replace(compiled.program, weights=compiled.program.weights * (not spoiled)))

    real, frames = triton.compile_plan, [Frame(blotches(32, 64))]
    with gpu_backend() as backend, mock.patch.object(triton, "compile_plan", without_weights):
        spoil = ("auto", "none")
        with pytest.raises(UnavailableError, match="differ from the reference"):
            backend.detect(frames, CANVAS, Thresholds())
        spoil = ("auto",)
        assert_agrees(backend, frames, Thresholds(iou=1))
        assert "differ from the reference" in backend.fallback


@on_standin
def test_tuning_keeps_the_fastest_tile_for_later_processes():
    def slower_if_favoured(executor, launches, batch):
        assert real(executor, launches, batch) > 0
        return 2.0 if launches[0].kernel in favourites else 1.0

    model, frames, real = tiny_model(), [Frame(blotches(32, 64))], GpuExecutor.time
    with gpu_backend() as backend, mock.patch.object(tune, "_key", lambda *_: os.getpid()):
        favourites = {launch.kernel for launch in backend.executor(frames, CANVAS).program.launches}
        with mock.patch.object(GpuExecutor, "time", slower_if_favoured), mock.patch("grpedge.compiler.gpu._REPEATS", 1):
            backend.tune(frames, CANVAS, tiles=2)
        later = TritonBackend(model)
        convs = {each.kernel for each in later.executor(frames, CANVAS).program.launches if each.kernel.name == "conv"}
        assert len(convs) == 2 and not convs & favourites
        assert_agrees(later, frames, Thresholds(iou=1))
