"""`export --format tensorrt`: without TensorRT, and with a fake one on the stand-in driver."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import pytest
from acceptance import plugin

from grpedge.backends.base import Options
from grpedge.backends.tensorrt import TensorRtBackend
from grpedge.backends.tensorrt_on_cpu import EngineOnCpu, open_backend
from grpedge.detections import Thresholds
from grpedge.errors import GrpEdgeError, UsageError
from grpedge.export import tensorrt
from grpedge.export.calibration import calibrate
from grpedge.export.tensorrt import EngineSettings, export_tensorrt, export_tensorrt_onnx
from grpedge.export.tensorrt_check import Reference
from grpedge.export.tensorrt_onnx import PLUGIN_NAME, engine_onnx
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.model import load_model
from tests.csrc.native import built, need_tensorrt_headers, on_standin, standin
from tests.csrc.programs import CANVAS, assert_agrees, blotches, tiny_model
from tests.export import fake_tensorrt
from tests.export.engines import OnnxRunner

SETTINGS = EngineSettings(CANVAS, batch=2)


def without(model, layer):
    return replace(model, state={name: value * (name != layer) for name, value in model.state.items()})


@pytest.fixture
def no_tensorrt(monkeypatch):
    monkeypatch.setattr("grpedge.errors.find_spec", lambda name: None if name == "tensorrt" else name)


def test_without_tensorrt_it_writes_checked_onnx_and_the_command(no_tensorrt, tmp_path):
    result = export_tensorrt(tiny_model(), tmp_path / "m.engine", SETTINGS)
    assert [path.name for path in tmp_path.iterdir()] == [result.path.name] == ["m.onnx"]
    assert "[tensorrt]" in result.summary[0] and "agree within" in result.summary[1]
    assert result.summary[-1].startswith(f"trtexec --onnx={tmp_path}/m.onnx --saveEngine={tmp_path}/m.engine ")
    assert len(open_backend(result.path, Options()).detect([Frame(blotches(40, 40))], CANVAS, Thresholds())[0])
    with pytest.raises(UsageError, match=r"m\.onnx already exists"):
        export_tensorrt(tiny_model(), tmp_path / "m.engine", SETTINGS)


def test_a_network_that_differs_is_not_handed_over(monkeypatch, tmp_path):
    wrong = engine_onnx(without(tiny_model(), "down.bias"), SETTINGS, "none")
    monkeypatch.setattr(tensorrt, "engine_onnx", lambda *_: wrong)
    with pytest.raises(GrpEdgeError, match="the float32 model's, so it is not handed over"):
        export_tensorrt_onnx(tiny_model(), tmp_path / "m.onnx", SETTINGS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_check_sees_a_wrong_layer_even_where_nothing_is_detected(precision):
    model = tiny_model()
    model = replace(model, state={**model.state, "head.bias": model.state["head.bias"] - 3})
    model = calibrate(model, [Frame(blotches(32, 64))])
    right, wrong = (
        TensorRtBackend(OnnxRunner(engine_onnx(each, SETTINGS, "none", precision)), "m")
        for each in (model, without(model, "down.bias"))
    )
    reference = Reference(model, SETTINGS, int8=precision == "int8")
    assert "detections" not in reference.check(right)
    with pytest.raises(GrpEdgeError, match="of its best candidates"):
        reference.check(wrong)


def test_the_int8_network_on_the_cpu_keeps_the_models_scores():
    """OpenVINO's integer form of this graph gives scores that are several times too low."""
    model = load_model("steel")
    settings = EngineSettings(Canvas(96, 96))
    reference = Reference(model, settings)
    model = calibrate(replace(model, card=replace(model.card, size=settings.canvas)), reference.frames)
    assert reference.share(EngineOnCpu(engine_onnx(model, settings, "none", "int8").SerializeToString(), "m")) > 0.5


def test_the_whole_plugin_gives_the_models_detections_through_the_back_end(tmp_path):
    """The plugin node of the exported file, run by the real plugin on the stand-in driver."""
    need_tensorrt_headers()
    with standin().learning():
        written = export_tensorrt_onnx(tiny_model(), tmp_path / "m.onnx", replace(SETTINGS, plugin="whole", arch="87"))
    assert "--dynamicPlugins=./libgrpedge_plugin.so" in written.summary[-1] and not written.runs_here
    with pytest.raises(UsageError, match="only TensorRT can run it"):
        open_backend(written.path, Options())
    (node,) = (node for node in onnx.load(written.path).graph.node if node.op_type == PLUGIN_NAME)
    fields = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    (tmp_path / "program").write_bytes(fields["program"].raw_data)

    class PluginRunner(OnnxRunner):
        def run(self, batch):
            pixels, *rest = (array[:batch] for array in self.inputs.values())
            harness = standin().run, built("plugin_harness"), built("runtime/libgrpedge_plugin.so")
            inputs = [pixels.astype(np.float16), *rest]
            result = plugin.enqueue(*harness, tmp_path / "program", inputs, fields["max_detections"])
            return super().run(batch) | dict(zip(node.output, result.outputs, strict=True))

    backend = TensorRtBackend(PluginRunner(engine_onnx(tiny_model(), SETTINGS, "none")), "m")
    frames = [Frame(blotches(90, 70)), Frame(blotches(20, 100, 1))]
    for frame, found in zip(frames, backend.detect(frames, CANVAS, Thresholds(0.15)), strict=True):
        assert_agrees(found, frame, Thresholds(0.15))


def test_int8_is_used_or_refused():
    calibrated = replace(tiny_model(), int8={"canvas": np.ones((2, 3))})
    assert SETTINGS.precision_for(calibrated) == "int8"
    assert replace(SETTINGS, plugin="whole").precision_for(calibrated) == "fp16"
    for changes, model, advice in (
        ({"precision": "int8", "plugin": "blocks"}, calibrated, "--plugin none"),
        ({"precision": "int8"}, tiny_model(), "--int8 DATASET"),
        ({"precision": "fp32"}, tiny_model(), "fp16 or int8"),
        ({"plugin": "all"}, tiny_model(), "whole, blocks, none"),
    ):
        with pytest.raises(UsageError, match=advice):
            replace(SETTINGS, **changes).precision_for(model)


@on_standin
def test_it_keeps_the_fastest_of_the_variants_that_are_right(tmp_path):
    def network(model, settings, variant):
        return engine_onnx(without(model, "down.bias") if variant == "whole" else model, settings, "none")

    with (
        fake_tensorrt.installed(),
        mock.patch.multiple(tensorrt, _network=network, plugin_library=lambda: "plugin.so"),
        mock.patch.object(tensorrt, "_milliseconds", lambda backends, *_: [1.0, 2.0]),
    ):
        summary = export_tensorrt(tiny_model(), tmp_path / "m.engine", SETTINGS).summary
    assert summary[0].startswith("--plugin whole was left out: only")
    assert summary[3].startswith("Kept --plugin blocks, fp16, for TensorRT 10.16")
    assert [path.name for path in tmp_path.iterdir()] == ["m.engine"]


@on_standin
def test_a_missing_plugin_is_left_out_unless_it_was_asked_for(tmp_path):
    path, settings = tmp_path / "m.engine", {"GRPEDGE_PLUGIN": "absent.so", "GRPEDGE_CACHE": str(tmp_path)}
    with fake_tensorrt.installed(), mock.patch.dict(os.environ, settings):
        with pytest.raises(UsageError, match=r"absent\.so"):
            export_tensorrt(tiny_model(), path, replace(SETTINGS, plugin="whole"))
        assert not path.exists()
        assert "Kept --plugin none" in export_tensorrt(tiny_model(), path, SETTINGS).summary[3]
        tensorrt.open_engine(tiny_model(), SETTINGS)
    assert [call[1] for call in fake_tensorrt.calls if call[0] == "timings"] == [b"", b"measured"]


@on_standin
def test_an_engine_for_another_gpu_is_left_to_its_station(tmp_path):
    with fake_tensorrt.installed():
        result = export_tensorrt(tiny_model(), tmp_path / "m.engine", replace(SETTINGS, arch="sm_75"))
    assert result.path.suffix == ".onnx" and "built on its station" in result.summary[0]
