import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from grpedge import Detector
from grpedge.agreement import head_error
from grpedge.backends.torch import TorchBackend
from grpedge.data import load_dataset
from grpedge.data.synthetic import render_bearing, write_bearings
from grpedge.errors import GrpEdgeError
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.architecture import Architecture
from grpedge.graph.model import load_model, save_model
from grpedge.nn.untrained import untrained_model
from grpedge.training import compress
from grpedge.training.compress import Compressor, Goal
from grpedge.training.compress_int8 import Measured, Yardstick
from grpedge.training.compress_pruning import prune
from grpedge.training.compress_search import ladder, resized, sizes

WIDE = Architecture((16, 32, 32, 64, 64), (1, 2, 1, 1), 1)
FRAMES, CANVAS = [Frame(render_bearing(0, 128).pixels)], Canvas(64, 64)


@pytest.fixture(scope="module")
def bearings(tmp_path_factory):
    return write_bearings(tmp_path_factory.mktemp("compress") / "set", 20, size=256)


@pytest.fixture(scope="module")
def wide():
    return untrained_model(WIDE, size=CANVAS)


def logits(model):
    return TorchBackend(model).heads(FRAMES, CANVAS)


def test_pruning_drops_exactly_the_channels_that_nothing_depends_on(wide):
    """Every other channel is silenced, so the half-width network must compute the same."""
    state = {name: value.copy() for name, value in wide.state.items()}
    for name, value in state.items():
        if name.endswith(("norm.weight", "norm.bias")):
            value[::2] = 0
        elif name.endswith("pconv.conv.weight"):
            value[::2] = 0
            for reader in ("enter", "bypass"):
                state[name.replace("pconv", f"c3.{reader}")][:, : len(value) : 2] = 0
    model = replace(wide, state=state)
    halved = prune(model, replace(WIDE, widths=tuple(width // 2 for width in WIDE.widths)))
    assert halved.graph.flops(CANVAS) < 0.35 * model.graph.flops(CANVAS)
    assert head_error(logits(halved), logits(model)) < 1e-3


def test_a_dropped_block_or_pconv_that_did_nothing_changes_nothing(wide):
    state = {name: value.copy() for name, value in wide.state.items()}
    for part in ("weight", "bias"):
        state[f"stages.1.blocks.1.leave.norm.{part}"][:] = 0
    for name in (name for name in state if name.endswith("pconv.conv.weight")):
        state[name] *= np.pad([[1]], 1)
    model = replace(wide, state=state)
    assert head_error(logits(prune(model, replace(WIDE, depths=(1, 1, 1, 1), pconv=False))), logits(model)) < 1e-3


@pytest.mark.parametrize("name", ["grp-n", "yolov5m", "grp-s+p2"])
def test_each_step_of_the_ladder_is_smaller_and_in_hardware_sized_groups(name):
    original = Architecture.named(name)
    steps = ladder(original)
    assert steps[0] == original and len(steps) >= 6
    for larger, smaller in pairwise(steps):
        assert all(a >= b for a, b in zip(larger.widths + larger.depths, smaller.widths + smaller.depths, strict=True))
        assert all(width % 32 == 0 for width in smaller.widths[1:]) and smaller.widths[0] % 16 == 0


def test_every_step_makes_a_model_file(tmp_path):
    odd = replace(WIDE, neck_depth=2, stride4=True, pruned={"laterals.0": 40, "stages.2.hidden": 20})
    for original in (WIDE, odd):
        model = untrained_model(original, size=32)
        for step in ladder(original):
            save_model(prune(model, step), tmp_path / "m.grp")
            assert load_model(tmp_path / "m.grp").architecture == step


def test_a_smaller_canvas_keeps_its_shape_its_anchors_and_what_a_tile_covers(wide):
    assert list(map(str, sizes(Canvas(480, 640)))) == ["480x640", "416x544", "352x448", "288x352", "192x256"]
    card = resized(replace(wide.card, training={"scale": 0.5}), Canvas(32, 32))
    assert (card.training["scale"], card.heads[0].anchors_wh[0]) == (0.25, (16, 16))


def test_without_a_budget_it_quantizes_and_val_gives_the_same_score(cli, bearings, tmp_path, monkeypatch):
    monkeypatch.setattr(Yardstick, "milliseconds", lambda _, models, seconds: [2.0 - bool(m.int8) for m in models])
    monkeypatch.chdir(tmp_path)
    run = cli("compress", bearings, "--model", "bearing-demo", "--json", "--max-loss", 20, "--plot", "p.png")
    assert run.exit_code == 0, run.stderr
    in_float, in_int8 = json.loads(run.stdout)["candidates"]
    assert in_int8["chosen"] and in_int8["map50"] > 0.8 * in_float["map50"] > 40
    assert "--model bearing-demo-compressed.grp" in run.stderr and (tmp_path / "p.png").is_file()
    assert Detector("bearing-demo-compressed.grp", "cpu").backend.precision == "int8"
    scored = json.loads(
        cli("val", bearings, "--model", "bearing-demo-compressed.grp", "--backend", "cpu", "--json").stdout
    )
    assert 100 * scored["map50"] == pytest.approx(in_int8["map50"], abs=0.01)
    assert "already exists" in cli("compress", bearings, "--model", "bearing-demo").stderr
    assert "cannot be checked" in cli("compress", bearings, "--model", "steel").stderr


class PaperYardstick(Yardstick):
    """A machine whose time is the arithmetic, and on which INT8 costs `loss` points."""

    loss, int8_time = 0.5, 0.5

    def quantized(self, model):
        return replace(model, int8={"calibrated": np.ones(1)})

    def scored(self, name, model):
        return Measured(name, model, model.card.size.height / 4 - self.loss * bool(model.int8), 0)

    def milliseconds(self, models, seconds):
        return [m.graph.flops(m.card.size) / 1e6 * (self.int8_time if m.int8 else 1) for m in models]


@pytest.fixture
def on_paper(bearings, monkeypatch):
    model = load_model("bearing-demo")
    yardstick = PaperYardstick(load_dataset(bearings), model.card)
    monkeypatch.setattr(compress, "calibrate", lambda model, _: yardstick.quantized(model))
    return model, yardstick


@pytest.mark.parametrize(("loss", "int8_time", "note"), [(1.5, 0.5, "--max-loss 1.5"), (0.5, 3, "slower than float")])
def test_int8_that_costs_too_much_or_gains_nothing_is_not_kept(on_paper, loss, int8_time, note):
    model, yardstick = on_paper
    yardstick.loss, yardstick.int8_time = loss, int8_time
    result = Compressor(model, yardstick, Goal()).run()
    assert not result.chosen.model.int8 and note in result.notes[0]


def test_a_budget_is_met_by_the_best_of_the_trials(on_paper):
    model, yardstick = on_paper
    result = Compressor(model, yardstick, Goal(budget_ms=30, epochs=1)).run()
    trials, pupil = [each for each in result.tried if each.name == "short trial"], result.chosen.model
    assert len(trials) >= 2 and all(each.ms <= 30 for each in (*trials, result.chosen))
    assert pupil.card.size == trials[0].model.card.size and pupil.int8
    assert model.card.origin in pupil.card.origin and pupil.card.licence == model.card.licence
    assert set(model.card.training["fingerprints"]) < set(pupil.card.training["fingerprints"])


def test_a_budget_that_nothing_meets_is_refused_before_any_training(on_paper):
    with pytest.raises(GrpEdgeError, match="even the smallest network takes"):
        Compressor(*on_paper, Goal(budget_ms=0.01, size=Canvas(64, 64))).run()


def test_steel_fast_is_int8_credited_and_as_accurate_as_the_best_peer(cli, shared):
    card = load_model("steel-fast").card
    assert "Kechen Song and Yunhui Yan" in card.origin and card.licence == load_model("steel").card.licence
    assert Detector("steel-fast", "cpu").backend.precision == "int8"
    run = cli("val", shared / "data" / "neu-det", "--model", "steel-fast", "--backend", "cpu", "--json")
    assert json.loads(run.stdout)["map50"] >= 0.707
