"""The cuda back end: the real extension, on the stand-in driver."""

import ctypes
import gc
import pickle
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest

from grpedge import Detector
from grpedge.agreement import HALF, head_error
from grpedge.backends import cuda
from grpedge.compiler.driver import Device
from grpedge.errors import GrpEdgeError, InputError, UnavailableError
from grpedge.frames import Frame
from grpedge.graph.model import save_model
from tests.csrc.native import learning, on_standin, package_parts, standin
from tests.csrc.programs import CANVAS, assert_agrees, blotches, reference_for, tiny_model, tiny_program


@pytest.fixture
def program():
    return tiny_program()


def assert_same(found, expected):
    assert len(expected) and found.to_json() == expected.to_json()


@on_standin
def test_any_host_array_gives_the_cpu_back_ends_detections(program):
    detector = Detector(program)
    assert str(detector) == "tiny-sm_87.grpx at 32x64: cuda back end (chosen by auto), fp16, on Stand-in GPU"
    colour = blotches(70, 110)
    frames = [
        Frame.of(colour),
        Frame.of(colour[::-1, ::-2, ::-1]),
        Frame.of(colour.transpose(1, 0, 2)[:50]),
        Frame.of(np.dstack([colour, colour[..., 0]])[5:25, 10:50]),
        Frame.of(colour[..., 1]),
        Frame(colour.astype(np.uint16) * 4, 10, mean=0.7),
        Frame.of(blotches(12, 200, 5)),
    ]
    for frame, found in zip(frames, detector.batch(frames), strict=True):
        assert_agrees(found, frame)
    heads = detector.backend.heads(frames[:2], CANVAS), reference_for(tiny_model()).heads(frames[:2], CANVAS)
    assert head_error(*heads) < HALF.head
    assert_same(pickle.loads(pickle.dumps(detector))(colour), detector(colour))


@dataclass
class InterfaceArray:
    """As torch, CuPy and pycuda describe an array."""

    host: np.ndarray
    address: int
    stream: int | None

    def __post_init__(self):
        self.shape, self.dtype = self.host.shape, self.host.dtype
        self.describe()

    def describe(self):
        data = {"data": (self.address, False), "strides": None, "stream": self.stream}
        self.__cuda_array_interface__ = self.host.__array_interface__ | data


class DlpackArray(InterfaceArray):
    """DLPack alone: the consumer names its stream, and the producer makes that wait."""

    def describe(self):
        pass

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        driver, event = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        assert not driver.cuEventCreate(ctypes.byref(event), 2)
        assert not driver.cuEventRecord(event, ctypes.c_void_p(self.stream))
        assert not driver.cuStreamWaitEvent(ctypes.c_void_p(stream), event, 0)
        memory = np.frombuffer((ctypes.c_char * self.host.nbytes).from_address(self.address), self.dtype)
        return memory.reshape(3, *self.shape[:2]).transpose(1, 2, 0).__dlpack__()


@on_standin
def test_device_arrays_are_read_in_place_after_their_producers_work(program):
    detector, device, pixels = Detector(program), Device(0), blotches(40, 64, 1)
    expected = detector(pixels)
    calls = ctypes.CDLL("libcuda.so.1").standin_calls
    with device.current():
        for kind, laid_out in ((InterfaceArray, pixels), (DlpackArray, pixels.transpose(2, 0, 1).copy())):
            array = kind(pixels, device.allocate(pixels.nbytes), device.stream)
            device.upload(array.address, laid_out)
            copies = calls(b"cuMemcpyHtoDAsync_v2")
            assert_same(detector(array), expected)
            assert calls(b"cuMemcpyHtoDAsync_v2") == copies
        with pytest.raises(InputError, match="outside its device allocation"):
            detector(InterfaceArray(blotches(41, 64), array.address, None))


@on_standin
def test_a_failed_batch_leaves_no_result_behind_for_the_next_frame(program):
    detector, good = Detector(program), blotches(32, 64, 2)
    expected = detector(good)
    too_deep = Frame(np.full((32, 64), 60000, np.uint16), 12)
    with pytest.raises(GrpEdgeError, match="bit depth"):
        detector.batch([too_deep, blotches(32, 64, 3), blotches(32, 64, 4)])
    assert_same(detector(good), expected)


@on_standin
def test_memory_is_flat_over_a_stream(program):
    detector, pixels, live = Detector(program), blotches(32, 64, 2), ctypes.CDLL("libcuda.so.1").standin_live
    detector(pixels)
    gc.collect()
    handles, blocks = live(), sys.getallocatedblocks()
    for _ in range(150):
        detector(pixels)
    gc.collect()
    assert live() == handles and sys.getallocatedblocks() - blocks < 75


@on_standin
def test_the_gil_is_released_while_the_gpu_works(program):
    """With the switch interval this long, the other thread runs only when this one lets go of the GIL."""
    session = Detector(program).backend._program([], CANVAS)._session
    frame = Frame(blotches(32, 64, 6))
    record = cuda.frame_record(frame, CANVAS, frame.pixels.ctypes.data, frame.pixels.strides).tobytes()
    session.submit(record, 0.25, 0.45, 300)
    go, order, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: (go.wait(), order.append("other")))
    other.start()
    sys.setswitchinterval(1000)
    go.set()
    session.collect()
    order.append("collected")
    sys.setswitchinterval(interval)
    other.join()
    assert order == ["other", "collected"]


@on_standin
def test_a_plain_model_file_is_compiled_for_the_gpu_and_kept_loaded(tmp_path):
    save_model(tiny_model(), tmp_path / "tiny.grp")
    detector = Detector(tmp_path / "tiny.grp", "cuda")
    frames = [Frame(blotches(40, 80, seed)[..., 0]) for seed in (1, 2)]
    with learning():
        assert_agrees(detector(frames[0]), frames[0])
    with mock.patch.object(cuda, "LoadedProgram", None):
        assert_agrees(detector(frames[1]), frames[1])


@on_standin
def test_what_cannot_run_is_refused(program, tmp_path):
    (tmp_path / "cut.grpx").write_bytes(program.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"cut\.grpx is cut short"):
        Detector(tmp_path / "cut.grpx")
    with pytest.raises(UnavailableError, match="no GPU 5"):
        Detector(program, device=5)
    with pytest.raises(UnavailableError, match="runs fp16"):
        Detector(program, precision="fp32")
    assert cuda.gpu_problem() is None and "no GPU 5" in cuda.gpu_problem(5)


def test_without_the_extension_the_way_out_is_named(tmp_path):
    (tmp_path / "any.grpx").touch()
    with (
        mock.patch.object(cuda, "find_spec", lambda name: None),
        pytest.raises(UnavailableError, match="C\\+\\+17 compiler"),
    ):
        Detector(tmp_path / "any.grpx")


COMMAND = """
import sys, grpedge
grpedge.__path__.insert(0, sys.argv.pop(1))
sys.modules.update(dict.fromkeys(["torch", "triton", "openvino", "onnx", "tensorrt"]))
from grpedge.cli.main import main
main(sys.argv[1:])
"""


def test_detect_runs_a_program_without_torch_triton_or_openvino(program, tmp_path):
    cv2.imwrite(str(tmp_path / "part.png"), blotches(40, 70))
    arguments = "detect", tmp_path / "part.png", "--model", program, "--jsonl", tmp_path / "found.jsonl"
    standin().run(sys.executable, "-c", COMMAND, package_parts(), *arguments, cwd=Path(cuda.__file__).parents[2])
    assert '"class": "dent"' in (tmp_path / "found.jsonl").read_text("utf-8")
