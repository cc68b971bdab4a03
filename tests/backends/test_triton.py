"""Whole Programs in the interpreter, against the torch modules."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")
pytest.importorskip("torch")

from grpedge.agreement import HALF, before_nms, compare, head_error
from grpedge.backends.base import Options
from grpedge.backends.torch import TorchBackend
from grpedge.backends.triton import TritonBackend
from grpedge.backends.triton_check import differences
from grpedge.compiler.host import HostExecutor
from grpedge.compiler.plan import plan
from grpedge.compiler.targets import INTERPRETER, target_for
from grpedge.detections import Thresholds
from grpedge.devices import find_gpus
from grpedge.errors import UnavailableError
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.architecture import Architecture
from grpedge.graph.model import load_model
from grpedge.nn.untrained import untrained_model
from tests.csrc.programs import blotches, tiny_model

SMALL = Architecture((8, 16, 32, 48, 64), (1, 2, 1, 1), 1)
PRUNED = {
    "stem": 24,
    "downs.1": 40,
    "stages.1.hidden": 24,
    "stages.2": 56,
    "sppf.hidden": 8,
    "laterals.0": 24,
    "top_down.1.hidden": 8,
    "descents.0": 40,
}
CANVAS = Canvas(64, 96)


@pytest.mark.parametrize(
    ("architecture", "classes", "fuse"),
    [
        (replace(SMALL, stride4=True), 3, "auto"),
        (replace(SMALL, pruned=PRUNED), 1, "auto"),
        (replace(SMALL, pruned=PRUNED, gamma=False), 6, "none"),
        (replace(SMALL, widths=(12, 20, 44, 52, 100), neck_depth=2, res2=False, pconv=False, gamma=False), 80, "auto"),
    ],
    ids=["stride 4", "pruned", "pruned, apart", "YOLOv5 of odd widths"],
)
def test_any_architecture_agrees_with_its_modules(architecture, classes, fuse):
    frames = [Frame(blotches(64, 90))]
    model = untrained_model(architecture, classes, CANVAS)
    ours, theirs = TritonBackend(model, fuse=fuse), TorchBackend(model)
    assert head_error(ours.heads(frames, CANVAS), theirs.heads(frames, CANVAS)) <= HALF.head / 3


def test_an_h100s_own_plan_passes_the_self_check_in_any_order_of_its_programs():
    model = untrained_model(replace(SMALL, widths=(8, 16, 32, 64, 256), depths=(1, 1, 1, 1)), size=32)
    program = plan(model.graph, Canvas(32, 64), target_for(90), card=model.card, batch=2)
    assert any(launch.grid.z > 1 for launch in program.launches)
    assert differences(HostExecutor(program, seed=1), model) == []


def test_the_self_check_passes_a_trained_model_and_fails_it_with_a_layer_zeroed():
    model = load_model("steel")
    program = plan(model.graph, CANVAS, INTERPRETER, card=model.card, grey=True)
    assert differences(HostExecutor(program), model) == []
    name = "stages.1.blocks.0.chain.1.conv.weight"
    damaged = replace(model, state={**model.state, name: 0 * model.state[name]})
    assert differences(HostExecutor(plan(damaged.graph, CANVAS, INTERPRETER, card=model.card, grey=True)), model)


def test_frames_of_mixed_kinds_each_get_their_own_result():
    model, thresholds = tiny_model(), Thresholds()
    colour = blotches(32, 50)
    frames = [Frame(colour), Frame(colour[:, ::-1, 0]), Frame(colour.astype(np.uint16) << 4, 12, mean=0.2)]
    found = TritonBackend(model).detect(frames, model.card.size, thresholds)
    for frame, together in zip(frames, found, strict=True):
        (alone,) = TritonBackend(model).detect([frame], model.card.size, before_nms(thresholds))
        assert len(together) and compare(together, alone, thresholds, HALF)
    assert not compare(found[0], found[1], thresholds, HALF)


def test_it_says_where_it_runs_and_refuses_what_it_cannot_do():
    assert ("interpreter" in TritonBackend(tiny_model()).hardware) == (not find_gpus())
    assert TritonBackend(tiny_model()).detect([], CANVAS, Thresholds()) == []
    with pytest.raises(UnavailableError, match="fp16"):
        TritonBackend(tiny_model(), Options("int8"))
    with pytest.raises(UnavailableError, match="device 9"):
        TritonBackend(tiny_model(), Options(device=9))
