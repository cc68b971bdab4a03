"""The tensorrt back end on the stand-in driver, with a fake TensorRT."""

import ctypes
import gc
import io
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from importlib.util import find_spec
from unittest import mock

import numpy as np
import onnx
import pytest

from grpedge import Detector
from grpedge.backends.tensorrt import TensorRtBackend
from grpedge.backends.tensorrt_bindings import EngineCard, Status
from grpedge.cli.main import main
from grpedge.detections import Thresholds
from grpedge.devices import find_gpus
from grpedge.errors import GrpEdgeError, InputError, UsageError
from grpedge.frames import Frame
from grpedge.graph.model import save_model
from grpedge.pictures import write_picture
from tests.csrc.native import on_standin
from tests.csrc.programs import CANVAS, assert_agrees, blotches, tiny_model
from tests.export import fake_tensorrt
from tests.export.engines import write_engine


def assert_right(found, picture):
    assert_agrees(found, Frame(picture))


@on_standin
def test_a_repeated_batch_size_is_one_graph_and_nothing_leaks(tmp_path):
    live = ctypes.CDLL("libcuda.so.1").standin_live
    pictures = [blotches(40 + 9 * seed, 70, seed) for seed in range(8)]
    with fake_tensorrt.installed():
        path = write_engine(tmp_path, batch=2)
        gc.collect()
        before = live()
        detector = Detector(path)
        assert (detector.backend.name, detector.class_names, detector.size) == ("tensorrt", ("dent", "划痕"), CANVAS)
        fake_tensorrt.calls.clear()
        with ThreadPoolExecutor(1) as other_thread:
            found = [detector(pictures[0]), *other_thread.map(detector, pictures[1:3]), *detector.batch(pictures[3:])]
        del detector
    assert fake_tensorrt.calls == ["captured", "enqueued", "captured", "enqueued"]
    assert live() == before
    for each, picture in zip(found, pictures, strict=True):
        assert_right(each, picture)


@on_standin
def test_an_engine_that_cannot_be_captured_still_runs(tmp_path):
    with fake_tensorrt.installed():
        detector = Detector(write_engine(tmp_path))
        detector.backend._runner._context._ready = False
        assert_right(detector(blotches(32, 64)), blotches(32, 64))
        assert_right(detector(blotches(32, 64, 1)), blotches(32, 64, 1))
    assert fake_tensorrt.calls[-3:] == ["captured", "enqueued", "enqueued"]


@on_standin
def test_a_failed_run_is_an_error_and_never_the_last_frames_result(tmp_path):
    with fake_tensorrt.installed():
        detector = Detector(write_engine(tmp_path))
        detector(blotches(32, 64))
        for calls_ahead in range(3):
            ctypes.CDLL("libcuda.so.1").standin_fail(ctypes.c_long(calls_ahead), 999)
            with pytest.raises(GrpEdgeError, match="failed"):
                detector(blotches(32, 64, 1))
        assert_right(detector(blotches(32, 64, 2)), blotches(32, 64, 2))


@on_standin
def test_an_engine_from_another_version_names_both_sides_and_the_way_out(tmp_path):
    with fake_tensorrt.installed():
        with mock.patch.object(fake_tensorrt, "__version__", "10.3.0"):
            path = write_engine(tmp_path)
        sides = r"built by TensorRT 10\.3\.0 on .*sm_87.*not load in TensorRT 10\.16.*grpedge export.*Version tag"
        with pytest.raises(InputError, match=sides):
            Detector(path)


@on_standin
def test_what_else_is_refused(tmp_path):
    with fake_tensorrt.installed():
        path = write_engine(tmp_path)
        for options, cause in (({"precision": "int8"}, "runs fp16"), ({"size": 64}, "32x64"), ({"device": 7}, "GPU 7")):
            with pytest.raises(UsageError, match=cause):
                Detector(path, **options)
        with (
            mock.patch.object(fake_tensorrt, "__version__", "8.6.2"),
            pytest.raises(UsageError, match=r"10\.3 or later"),
        ):
            Detector(path)
        version, name, network, profile = pickle.loads(path.read_bytes())
        foreign = onnx.load_from_string(network)
        foreign.graph.output.pop()
        for content, cause in (
            (path.read_bytes()[:900], "does not load"),
            (b"", "does not load"),
            (pickle.dumps((version, name, foreign.SerializeToString(), profile)), "not a grpedge engine"),
        ):
            path.write_bytes(content)
            with pytest.raises(InputError, match=cause):
                Detector(path)


class Answers:
    """Two boxes of one class that overlap by more than the threshold."""

    hardware = "none"

    def __init__(self, status):
        self.status = status
        self.inputs = {
            "pixels": np.zeros((1, 32, 64, 3), np.uint8),
            "regions": np.zeros((1, 6)),
            "thresholds": np.zeros((1, 2)),
        }

    def run(self, batch):
        return {
            "boxes": np.array([[[16, 0, 26, 10], [16, 0, 26, 9]]], np.float32),
            "scores": np.array([[0.9, 0.8]], np.float32),
            "class_ids": np.zeros((1, 2), np.int32),
            "count": np.array([2]),
            "status": np.array([self.status]),
            "card": EngineCard(tiny_model().card, CANVAS, "whole", "fp16").to_words()[None],
        }


def test_boxes_that_the_device_has_suppressed_are_not_suppressed_again():
    def detect(status):
        return TensorRtBackend(Answers(status), "m").detect([Frame(blotches(64, 64))], CANVAS, Thresholds())[0]

    assert detect(0).boxes.tolist() == [[0, 0, 20, 20], [0, 0, 20, 18]]
    assert len(detect(Status.NEEDS_NMS)) == 1
    with pytest.raises(GrpEdgeError, match=r"not examined.*status 64"):
        detect(64)


def test_a_real_tensorrt_that_cannot_use_the_driver_is_an_error_and_no_crash():
    if not find_spec("tensorrt_lean_bindings") or find_gpus():
        pytest.skip("needs TensorRT's lean runtime, and no GPU")
    program = "import tensorrt_lean_bindings as trt, grpedge.backends.tensorrt_library as it; it.start(trt, 'Runtime')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search(r"does not start: update NVIDIA's driver.*CUDA initialization failure", result.stderr)


def test_a_model_file_is_sent_to_export():
    with pytest.raises(UsageError, match="--format tensorrt"):
        Detector("steel", "tensorrt")


def test_it_imports_neither_torch_nor_openvino_nor_tensorrt():
    program = "import sys, grpedge.backends.tensorrt, grpedge.export.tensorrt; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "triton", "openvino", "tensorrt"} & set(modules)


def run_grpedge(*arguments):
    """The `cli` fixture does not reach the stand-in's process."""
    with redirect_stderr(io.StringIO()) as messages, pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, messages.getvalue()


@on_standin
def test_the_commands_write_a_plain_engine_and_refuse_it_in_another_version(tmp_path):
    save_model(tiny_model(), tmp_path / "m.grp")
    write_picture(tmp_path / "a.png", blotches(32, 64))
    engine = tmp_path / "m.engine"
    with fake_tensorrt.installed():
        with mock.patch.object(fake_tensorrt, "__version__", "10.3.0"):
            status, messages = run_grpedge("export", "-m", tmp_path / "m.grp", "-o", engine, "--plugin", "none")
        assert status == 0, messages
        assert pickle.loads(engine.read_bytes())[0] == "10.3.0"  # the fake's own format, from the first byte
        status, messages = run_grpedge("detect", tmp_path / "a.png", "--model", engine)
    assert status == 1 and re.search(r"TensorRT 10\.3\.0.*TensorRT 10\.16.*grpedge export", messages)
