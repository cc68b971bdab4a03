import json
import os
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest

from grpedge.agreement import FLOAT32, head_error
from grpedge.backends import cpu, cpu_networks, cpu_runtime
from grpedge.backends.base import Options
from grpedge.backends.cpu import CpuBackend
from grpedge.backends.cpu_networks import rms_error
from grpedge.backends.torch import TorchBackend
from grpedge.data.synthetic import render_bearing
from grpedge.detections import Thresholds
from grpedge.errors import GrpEdgeError, InputError, UnavailableError, UsageError
from grpedge.export.calibration import calibrate
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph import onnx_cpu
from grpedge.graph.architecture import Architecture
from grpedge.graph.model import load_model, save_model
from grpedge.nn.untrained import untrained_model
from grpedge.preprocess import to_canvas

CANVAS = Canvas(64, 96)
COLOUR = (render_bearing(1, 128, defects=3).pixels * (1, 0.8, 0.6)).astype(np.uint8)
GREY = COLOUR[:, :, 0].copy()
FRAMES = {
    "colour, padded at the sides": Frame(COLOUR),
    "grey": Frame(GREY),
    "grey in three channels": Frame(cv2.cvtColor(GREY, cv2.COLOR_GRAY2BGR)),
    "colour in one corner only": Frame(
        np.where(np.add.outer(range(128), range(128))[..., None] < 60, COLOUR, GREY[..., None])
    ),
    "a mirrored view that needs no resize": Frame(COLOUR[:64, 96:0:-1]),
    "12-bit grey, padded above and below": Frame(GREY[:40].astype(np.uint16) * 16, 12),
    "16-bit colour": Frame(COLOUR.astype(np.uint16) * 257, 16),
    "one column": Frame(GREY[:, 60:61]),
    "one colour row": Frame(COLOUR[60:61]),
    "a tile with its frame's mean": Frame(GREY[10:74, 10:106], mean=0.2),
}
NARROW = Architecture((8, 16, 32, 48, 64), (1, 2, 1, 1), 1)


@pytest.fixture(scope="module")
def model():
    return untrained_model(NARROW, size=CANVAS, frames=[Frame(COLOUR), Frame(GREY)])


@pytest.fixture(scope="module")
def expected(model):
    return TorchBackend(model).heads(list(FRAMES.values()), CANVAS)


@pytest.fixture(scope="module")
def quantized(model):
    return calibrate(model, FRAMES.values())


@pytest.fixture(autouse=True)
def agreements(monkeypatch):
    """Falling back on the ordinary form must not hide a fault in the fast one."""
    seen, agree = [], cpu_networks._agree
    monkeypatch.setattr(cpu_networks, "_agree", lambda *arguments: seen.append(agree(*arguments)) or seen[-1])
    yield seen
    assert all(seen)


def test_every_kind_of_frame_gives_torchs_logits(model, expected):
    backend = CpuBackend(model)
    assert backend.precision == "fp32"
    assert head_error(backend.heads(list(FRAMES.values()), CANVAS), expected) < FLOAT32.head / 10


def test_the_comparison_sees_one_zeroed_layer_and_the_cache_does_not_hide_it(model, expected):
    name = "stages.1.blocks.1.chain.2.conv.weight"
    broken = replace(model, state={**model.state, name: np.zeros_like(model.state[name])})
    assert (
        head_error(CpuBackend(broken).heads([FRAMES["grey"]], CANVAS), [head[1:2] for head in expected]) > FLOAT32.head
    )


@pytest.mark.parametrize(
    "architecture",
    [
        replace(NARROW, res2=False, pconv=False, neck_depth=2),
        replace(NARROW, stride4=True, depths=(1, 1, 1, 1)),
        replace(
            NARROW, depths=(1, 1, 1, 1), pruned={"stem": 5, "laterals.0": 7, "stages.1.hidden": 12, "descents.0": 3}
        ),
    ],
    ids=["plain", "stride 4", "a PConv over two sources"],
)
def test_other_layouts_give_torchs_logits(architecture):
    model, frames, canvas = untrained_model(architecture, classes=1, size=32), [Frame(COLOUR)], Canvas(64, 32)
    reference = TorchBackend(model).heads(frames, canvas)
    assert head_error(CpuBackend(model).heads(frames, canvas), reference) < FLOAT32.head / 10
    if architecture.pruned:
        quantized = calibrate(replace(model, card=replace(model.card, size=canvas)), frames)
        assert rms_error(CpuBackend(quantized).heads(frames, canvas), reference) < 0.2


def test_int8_is_the_default_of_a_calibrated_model_and_stays_close():
    trained, frames = load_model("bearing-demo"), list(FRAMES.values())
    quantized = calibrate(replace(trained, card=replace(trained.card, size=CANVAS)), frames)
    backend = CpuBackend(quantized)
    assert backend.precision == "int8"
    assert 1e-3 < rms_error(backend.heads(frames, CANVAS), TorchBackend(trained).heads(frames, CANVAS)) < 0.2
    request, _ = backend.request_for(FRAMES["grey"], CANVAS)
    layers = [node.get_rt_info() for node in request.compiled.get_runtime_model().get_ordered_ops()]
    types = {each["runtimePrecision"].astype(str) for each in layers if each["layerType"].astype(str) == "Convolution"}
    assert types == {"u8"}
    assert CpuBackend(quantized, Options("fp32")).precision == "fp32"


def test_stacking_and_packing_change_nothing(model, expected):
    form = onnx_cpu.cpu_form(model.graph, onnx_cpu.Target(CANVAS, grey=False, int8={}))
    assert any(
        attribute.name == "dilations" and attribute.ints[0] > 1 for n in form.graph.node for attribute in n.attribute
    )
    network = cpu_runtime.core().read_model(form.SerializeToString())
    compiled = cpu_runtime.core().compile_model(network, "CPU", cpu_runtime.openvino_config())
    found = compiled(to_canvas(Frame(COLOUR), CANVAS, model.card.preprocessing)[None]).to_tuple()
    assert head_error(found, [head[:1] for head in expected]) < FLOAT32.head / 10


def test_a_fast_form_that_openvino_miscomputes_is_not_used(quantized, expected, agreements, monkeypatch):
    over_neighbours = onnx_cpu._over_neighbours
    monkeypatch.setattr(onnx_cpu, "_over_neighbours", lambda w, stride, pack: over_neighbours(w / pack, stride, pack))
    monkeypatch.setattr(cpu, "compile_cached", lambda _, compile_anew, config: compile_anew())
    found = CpuBackend(quantized).heads([FRAMES["grey"]], CANVAS)
    assert agreements.pop() is False
    assert rms_error(found, [head[1:2] for head in expected]) < 0.2


def test_a_precision_is_used_or_refused(model, quantized, monkeypatch):
    with pytest.raises(UnavailableError, match="grpedge compress"):
        CpuBackend(model, Options("int8"))
    with pytest.raises(UsageError, match="threads 0"):
        CpuBackend(model, Options(threads=0))
    with pytest.raises(InputError, match="calibration does not fit"):
        CpuBackend(replace(quantized, int8={"canvas": np.ones((2, 3))})).heads([Frame(GREY)], CANVAS)
    monkeypatch.setattr(cpu_networks, "half_precisions", list)
    with pytest.raises(UnavailableError, match="precision bf16"):
        CpuBackend(model, Options("bf16"))


def test_overlapped_frames_get_their_own_results_in_order(quantized, monkeypatch):
    monkeypatch.setattr(cpu, "cores", lambda: 2)
    backend, frames, loose = CpuBackend(quantized), list(FRAMES.values()), Thresholds(conf=0.05)
    alone = [backend.detect([frame], CANVAS, loose)[0].to_json() for frame in frames]
    assert len({json.dumps(each) for each in alone}) > 5
    assert [found.to_json() for found in backend.detect(frames * 7, CANVAS, loose)] == alone * 7
    assert any(overlapped for _, _, overlapped in backend._requests)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_many_canvases_share_one_network_and_get_the_same_logits(quantized, monkeypatch, precision):
    frames, canvases = [FRAMES["grey"]], [CANVAS, Canvas(32, 32), Canvas(96, 32), CANVAS]
    own = CpuBackend(quantized, Options(precision)).heads(frames, CANVAS)
    monkeypatch.setattr(cpu, "_OWN_NETWORKS", 0)
    monkeypatch.setattr(cpu, "_KEPT_REQUESTS", 2)
    backend = CpuBackend(quantized, Options(precision))
    first, *_, last = (backend.heads(frames, canvas) for canvas in canvases)
    assert head_error(first, own) < FLOAT32.head and head_error(last, first) == 0
    assert len({id(request.compiled) for (request,) in backend._requests.values()}) == 1 and len(backend._requests) == 2


def test_values_that_are_not_finite_are_an_error(model):
    huge = {name: value * np.float32(1e12) if value.ndim == 4 else value for name, value in model.state.items()}
    with pytest.raises(GrpEdgeError, match="not finite"):
        CpuBackend(replace(model, state=huge)).detect([Frame(GREY)], CANVAS, Thresholds())


def test_a_second_process_starts_from_the_cache_quietly_and_writes_nothing_at_home(model, tmp_path):
    save_model(model, tmp_path / "m.grp")
    script = """
import json, sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and print("NETWORK", event))
import numpy, grpedge
found = grpedge.Detector(sys.argv[1], "cpu", conf=0.01)(numpy.eye(64, dtype=numpy.uint8) * 255)
print(json.dumps([found.to_json(), [m for m in ("torch", "onnx", "openvino_telemetry") if m in sys.modules]]))
"""
    (tmp_path / "home").mkdir()
    environment = {key: value for key, value in os.environ.items() if key not in ("CI", "OPENVINO_TELEMETRY_OPTOUT")}
    environment |= {"HOME": str(tmp_path / "home"), "GRPEDGE_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-c", script, tmp_path / "m.grp"]
    first, second = (json.loads(subprocess.check_output(command, env=environment, timeout=600)) for _ in range(2))
    assert first[0]["detections"] and first[0] == second[0]
    assert (first[1], second[1]) == (["onnx"], [])
    assert not list((tmp_path / "home").iterdir())


def test_the_users_own_code_still_finds_openvinos_converter():
    assert callable(cpu_runtime.openvino().convert_model)
    assert not hasattr(cpu_runtime.openvino(), "no_such_thing")
