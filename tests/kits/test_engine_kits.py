"""The kits in export/ that use a TensorRT engine, each run as far as it can be without a GPU."""

import ctypes
import io
import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
import pytest

from grpedge.backends.cuda_self_test import float32_backend
from grpedge.backends.tensorrt_bindings import Status
from grpedge.compiler.driver import Device
from grpedge.detections import Thresholds
from grpedge.export.tensorrt_onnx import Shapes, engine_onnx
from grpedge.frames import Frame
from tests.csrc.native import CUDA, ROOT, TENSORRT, need, need_tensorrt_headers, on_standin, package_parts, run
from tests.csrc.programs import CANVAS, blotches, tiny_model
from tests.export import fake_tensorrt
from tests.export.engines import OnnxRunner, write_engine

KITS = ROOT / "export"
PICTURE = blotches(48, 80)


def assert_are_the_models(boxes, scores, iou=Thresholds.iou):
    (expected,) = float32_backend(tiny_model()).detect([Frame(PICTURE)], CANVAS, Thresholds(iou=iou))
    assert len(expected) > 3
    np.testing.assert_allclose(boxes, expected.boxes, atol=0.2)
    np.testing.assert_allclose(scores, expected.scores, atol=0.005)


def check_python_kit(script, folder, *arguments):
    cv2.imwrite(str(folder / "part.png"), PICTURE)
    argv = [str(each) for each in (script, *arguments, folder / "absent.png", folder / "part.png")]
    with mock.patch.object(sys, "argv", argv), redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script), run_name="__main__")
    absent, part = map(json.loads, out.getvalue().splitlines())
    assert stop.value.code == 1 and "error" in absent and "detections" not in absent
    assert {each["class"] for each in part["detections"]} <= {"dent", "划痕"}
    assert_are_the_models(*([each[key] for each in part["detections"]] for key in ("box", "score")))


@on_standin
def test_the_pycuda_program_on_the_stand_in_driver(tmp_path):
    device = Device(0)
    driver = SimpleNamespace(
        Stream=lambda: SimpleNamespace(handle=device.stream, synchronize=device.wait),
        pagelocked_zeros=fake_tensorrt.pinned,
        mem_alloc=device.allocate,
        memcpy_htod_async=lambda dest, src, stream: device.upload(dest, src),
        memcpy_dtoh_async=lambda dest, src, stream: device.download(dest, src),
    )
    pycuda = {"pycuda": SimpleNamespace(driver=driver), "pycuda.driver": driver, "pycuda.autoprimaryctx": driver}
    sys.modules.update(pycuda)
    try:
        with fake_tensorrt.installed(), device.current():
            engine = write_engine(tmp_path, frame=PICTURE.shape[:2])
            check_python_kit(KITS / "tensorrt-pycuda" / "detect.py", tmp_path, engine)
    finally:
        for name in pycuda:
            del sys.modules[name]


def test_the_servers_configuration_and_client(tmp_path):
    triton = pytest.importorskip("tritonclient.grpc")
    import grpc
    from google.protobuf import text_format
    from tritonclient.utils import np_to_triton_dtype

    text = (KITS / "triton-server" / "models" / "grpedge" / "config.pbtxt").read_text()
    config = text_format.Parse(text, triton.model_config_pb2.ModelConfig())
    runner = OnnxRunner(engine_onnx(tiny_model(), Shapes(CANVAS, config.max_batch_size), "none"))

    def described(name, array, batch):
        return {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": (batch, *(array.shape[1:] or (1,)))}

    class Server(triton.service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelMetadata(self, request, context):
            assert request.name == config.name
            return triton.service_pb2.ModelMetadataResponse(
                inputs=[described(*each, -1) for each in runner.inputs.items()]
            )

        def ModelInfer(self, request, context):
            for tensor, raw in zip(request.inputs, request.raw_input_contents, strict=True):
                array = runner.inputs[tensor.name]
                array[:1] = np.frombuffer(raw, array.dtype).reshape(tensor.shape)
            outputs = runner.run(1)
            return triton.service_pb2.ModelInferResponse(
                outputs=[described(*each, 1) for each in outputs.items()],
                raw_output_contents=[each.tobytes() for each in outputs.values()],
            )

    server, address = grpc.server(ThreadPoolExecutor(1)), f"unix:{tmp_path}/s"
    triton.service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Server(), server)
    server.add_insecure_port(address)
    server.start()
    try:
        check_python_kit(KITS / "triton-server" / "client.py", tmp_path, address)
    finally:
        server.stop(None)


@pytest.fixture
def lean_runtime():
    """TensorRT's lean runtime has the same C++ interface as the full one."""
    need("cmake", "c++")
    need_tensorrt_headers()
    spec = find_spec("tensorrt_lean_libs")
    if spec is None or not (CUDA / "include" / "cuda_runtime_api.h").is_file():
        pytest.skip("needs TensorRT's lean runtime and the CUDA toolkit")
    return next(Path(spec.origin).parent.glob("libnvinfer_lean.so*"))


def test_the_cpp_program_builds_and_fails_cleanly_without_a_gpu(lean_runtime, tmp_path):
    options = f"-DTENSORRT_ROOT={TENSORRT}", f"-DTENSORRT_LIBRARY={lean_runtime}", f"-DCUDAToolkit_ROOT={CUDA}"
    run("cmake", "-S", KITS / "tensorrt-cpp", "-B", tmp_path, *options, "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror")
    run("cmake", "--build", tmp_path)
    (tmp_path / "m.engine").write_bytes(b"not an engine")
    for name, causes in (("absent.engine", (b"missing or empty",)), ("m.engine", (b"error: CUDA", b"did not load"))):
        result = run(tmp_path / "engine-detect", tmp_path / name, check=False, input=b"")
        assert (result.returncode, result.stdout) == (1, b"")
        assert any(cause in result.stderr for cause in causes)


def test_the_cpp_programs_host_side_gives_the_models_detections(tmp_path):
    need("c++")
    (tmp_path / "call.cpp").write_text("""
#include "finish.hpp"
extern "C" int call(float* boxes, float* scores, int* class_ids, int count, int status, Detection* result) try {
  const auto found = finish(boxes, scores, class_ids, count, status, 0.1f, 48, 80);
  return std::copy(found.begin(), found.end(), result) - result;
} catch (const std::runtime_error&) { return -1; }
""")
    run(
        "c++", "-std=c++17", "-shared", "-fPIC", f"-I{KITS / 'tensorrt-cpp'}", "call.cpp", "-o", "call.so", cwd=tmp_path
    )
    runner = OnnxRunner(engine_onnx(tiny_model(), Shapes(CANVAS, frame=PICTURE.shape[:2]), "none"))
    for array, value in zip(runner.inputs.values(), (PICTURE, (0, 0, 48, 80, -1, 255), (0.25, 0.45)), strict=True):
        array[:] = value
    boxes, scores, class_ids, (count,), (status,), _ = runner.run(1).values()
    found, call = np.zeros((count, 6), np.float32), ctypes.CDLL(tmp_path / "call.so").call

    def finish(status):
        return call(boxes.ctypes, scores.ctypes, class_ids.ctypes, int(count), int(status), found.ctypes)

    assert finish(Status.NOT_FINITE | status) == -1
    kept = finish(status)
    assert kept < count
    assert_are_the_models(found[:kept, :4], found[:kept, 4], iou=0.1)


def test_the_servers_shim_registers_the_plugin_when_it_is_opened(lean_runtime, tmp_path):
    shim, includes = tmp_path / "shim.so", ("-isystem", TENSORRT / "include", "-isystem", CUDA / "include")
    source, link = KITS / "triton-server" / "register_plugin.cpp", (lean_runtime, f"-Wl,-rpath,{lean_runtime.parent}")
    run("c++", "-std=c++17", "-shared", "-fPIC", *includes, source, *link, "-o", shim)
    program = f"""
import ctypes, os, tensorrt_lean_bindings as trt
os.environ["GRPEDGE_PLUGIN"] = {str(package_parts() / "libgrpedge_plugin.so")!r}
ctypes.CDLL({str(shim)!r})
print(trt.get_plugin_registry().get_creator("GrpEdgeProgram", "1").name)
"""
    assert run(sys.executable, "-c", program).stdout == b"GrpEdgeProgram\n"
