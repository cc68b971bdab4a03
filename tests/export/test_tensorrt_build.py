"""Our builder code on a real TensorRT: TensorRT-RTX builds engines without a GPU, though it cannot run them."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from grpedge.backends.tensorrt_library import origin_of
from grpedge.devices import Gpu
from grpedge.errors import GrpEdgeError
from grpedge.export.calibration import calibrate
from grpedge.export.tensorrt_build import build_engine, trtexec_line
from grpedge.export.tensorrt_onnx import Shapes, engine_onnx
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.model import load_model
from tests.csrc.programs import CANVAS, blotches, tiny_model
from tests.export import fake_tensorrt

pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
GPU = Gpu("NVIDIA L4", 89)


@pytest.fixture(scope="module")
def trt():
    return pytest.importorskip("tensorrt_rtx_bindings")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_bundled_model_builds(trt, precision):
    model, shapes = load_model("steel"), Shapes(Canvas(128, 160), batch=4)
    if precision == "int8":
        model = calibrate(model, [Frame(blotches(128, 160))])
    network = engine_onnx(model, shapes, "none", precision)
    assert any(node.op_type == "QuantizeLinear" for node in network.graph.node) == (precision == "int8")
    plan = build_engine(trt, network, shapes, GPU)
    assert plan[1:4] == b"trt", "nothing may stand before TensorRT's own header"
    assert origin_of(plan) == f"TensorRT {trt.__version__} on NVIDIA L4 (sm_89)"
    assert f'"precision": "{precision}"'.encode() in plan


def test_an_engine_that_resizes_deep_grey_frames_builds(trt):
    shapes = Shapes(CANVAS, batch=2, frame=(205, 245), grey=True, deep=True)
    assert build_engine(trt, engine_onnx(tiny_model(), shapes, "none"), shapes, GPU)


def test_tensorrts_own_reason_reaches_the_user(trt):
    network = engine_onnx(tiny_model(), Shapes(CANVAS), "none")
    with pytest.raises(GrpEdgeError, match=r"could not build the engine\. TensorRT says: .*pixels"):
        build_engine(trt, network, Shapes(Canvas(64, 64)), GPU)
    network.graph.node[0].op_type = "NoSuchOperator"
    with pytest.raises(GrpEdgeError, match=r"could not read the network: .*NoSuchOperator"):
        build_engine(trt, network, Shapes(CANVAS), GPU)


def test_the_fake_has_nothing_that_tensorrt_lacks(trt):
    for name in ("Builder", "IBuilderConfig", "OnnxParser", "Runtime", "ICudaEngine", "IExecutionContext", "Logger"):
        offered = {member for member in dir(getattr(fake_tensorrt, name)) if not member.startswith("_")}
        assert offered <= set(dir(getattr(trt, name))), name
    for severity in fake_tensorrt.ILogger.Severity:
        assert int(getattr(trt.ILogger.Severity, severity.name)) == severity
    assert [trt.nptype(each) for each in (trt.uint8, trt.float32, trt.int32)] == [np.uint8, np.float32, np.int32]


def test_the_trtexec_line_survives_the_shell():
    line = trtexec_line(Path("my parts/m.onnx"), Path("$(x).engine"), Shapes(CANVAS, 8, grey=True), "./plugin.so")
    assert shlex.split(line) == [
        "trtexec",
        "--onnx=my parts/m.onnx",
        "--saveEngine=$(x).engine",
        "--stronglyTyped",
        "--minShapes=pixels:1x32x64x1,regions:1x6,thresholds:1x2",
        "--optShapes=pixels:8x32x64x1,regions:8x6,thresholds:8x2",
        "--maxShapes=pixels:8x32x64x1,regions:8x6,thresholds:8x2",
        "--timingCacheFile=$(x).timings",
        "--dynamicPlugins=./plugin.so",
        "--skipInference",
    ]
    assert "'--saveEngine=$(x).engine'" in line
