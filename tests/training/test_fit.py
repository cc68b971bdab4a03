from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

from grpedge import Detector
from grpedge.errors import InputError, UsageError
from grpedge.graph.architecture import Architecture
from grpedge.graph.model import load_model
from grpedge.metrics import MeanAP, mean_ap
from grpedge.training import fit as fitting
from grpedge.training.batches import Batches
from grpedge.training.fit import Watcher, fit
from grpedge.training.job import Job, prepare
from grpedge.training.learner import DivergedError, Learner
from grpedge.training.machine import Machine
from grpedge.training.pieces import PieceReader, pieces_of
from grpedge.training.recipe import PRESETS, Recipe
from grpedge.training.run_folder import RunFolder
from grpedge.training.start import fresh_network

TINY = Architecture((8, 8, 16, 16, 16), (1, 1, 1, 1), 1, pruned={"stages.0.hidden": 4})
SHORT = Recipe(epochs=3, batch=8, validate_every=2)


@pytest.fixture(scope="module")
def card(spots):
    return prepare(spots, Job(start="none")).card


class Interrupting(Watcher):
    def __init__(self, steps, action):
        self.steps, self.action, self.counter = steps, action, count(1)

    def step(self, work_done):
        if next(self.counter) == self.steps:
            self.action()


def interrupt():
    raise KeyboardInterrupt


def test_it_learns_and_reports_the_score_of_the_file_that_it_writes(spots, card, tmp_path):
    folder, recipe = RunFolder(tmp_path), Recipe(epochs=110, learning_rate=0.02, validate_every=110)
    outcome = fit(fresh_network(TINY, card, 0), card, spots, recipe, folder=folder)
    assert outcome.best.map50 > 0.5
    held_out = spots.split("val")
    found = Detector(folder.model, "torch", conf=0.001, iou=0.6).batch([sample.path for sample in held_out])
    assert mean_ap(found, held_out, spots.class_names).map50 == pytest.approx(outcome.best.map50, abs=0.01)


@pytest.mark.parametrize("recipe", [SHORT, replace(PRESETS["bearing-paper"].recipe, epochs=3, batch=8)])
def test_a_resumed_run_is_the_same_run(spots, card, tmp_path, recipe):
    def run(**options):
        return fit(fresh_network(TINY, card, 0), card, spots, recipe, **options)

    whole = run(folder=RunFolder(tmp_path / "whole"))
    folder = RunFolder(tmp_path / "cut")
    with pytest.raises(KeyboardInterrupt):
        run(folder=folder, watcher=Interrupting(3, interrupt))
    assert len(folder.read_checkpoint().history) == 1
    resumed = run(folder=folder)
    assert [epoch.box_loss for epoch in resumed.history] == [epoch.box_loss for epoch in whole.history]
    assert all(np.array_equal(value, whole.model.state[name]) for name, value in resumed.model.state.items())
    assert run(seed=1).history[0].box_loss != whole.history[0].box_loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_stops_the_run_and_the_last_good_checkpoint_stays(spots, card, tmp_path, dtype):
    network, folder = fresh_network(TINY, card, 0), RunFolder(tmp_path)
    spoil = Interrupting(5, lambda: network.stem.conv.weight.data.fill_(torch.inf))
    with pytest.raises(DivergedError, match=r"loss is not finite in epoch 3.*checkpoint of epoch 2 is kept"):
        fit(network, card, spots, SHORT, folder=folder, watcher=spoil, machine=Machine(torch.device("cpu"), dtype))
    assert all(value.isfinite().all() for value in folder.read_checkpoint().tensors.values())
    assert load_model(folder.model).card.training["epoch"] == 2
    assert len(fit(fresh_network(TINY, card, 0), card, spots, SHORT, folder=folder).history) == 3


def test_in_float16_an_overflow_drops_the_step_and_lowers_the_scale(spots, card):
    network, machine = fresh_network(TINY, card, 0), Machine(torch.device("cpu"), torch.float16)
    learner = Learner(network, card, SHORT, machine)
    batch = Batches(pieces_of(spots.samples, card), PieceReader(card), card.size, replace(SHORT, batch=2), 0)[0]
    tensors, scaler = learner.state()
    learner.restore(tensors, scaler | {"scale": 2.0**30})
    before = network.stem.conv.weight.clone()
    learner.step(batch, 0, 0.01)
    assert torch.equal(network.stem.conv.weight, before) and learner.state()[1]["scale"] == 2.0**29
    learner.restore(tensors, scaler | {"scale": 1.0})
    learner.step(batch, 1, 0.01)
    assert not torch.equal(network.stem.conv.weight, before)


def test_loader_processes_change_nothing(spots, card, monkeypatch):
    def loss():
        return fit(fresh_network(TINY, card, 0), card, spots, replace(SHORT, epochs=1)).best.box_loss

    alone = loss()
    monkeypatch.setattr(Machine, "loaders", 1)
    assert loss() == alone


def test_it_stops_early_and_keeps_the_best_epoch(spots, card, monkeypatch):
    scores, weights = iter([0.1, 0.5, 0.4, 0.3, 0.9]), []

    def validate(model, *_):
        weights.append(model.state["stem.conv.weight"])
        return MeanAP(score := next(scores), score, (), ())

    monkeypatch.setattr(fitting, "validate", validate)
    outcome = fit(fresh_network(TINY, card, 0), card, spots, Recipe(epochs=9, validate_every=1, patience=2))
    assert (outcome.best.epoch, len(outcome.history)) == (2, 4)
    assert np.array_equal(outcome.model.state["stem.conv.weight"], weights[1])


def test_a_teacher_is_heard_and_left_unchanged(spots, card):
    teacher, recipe = fresh_network(TINY, card, 1), replace(SHORT, epochs=1)
    before = {name: value.clone() for name, value in teacher.state_dict().items()}
    alone, taught = (fit(fresh_network(TINY, card, 0), card, spots, recipe, teacher=each) for each in (None, teacher))
    assert taught.best.object_loss > alone.best.object_loss
    assert all(torch.equal(value, before[name]) for name, value in teacher.state_dict().items())


def test_classes_correspond_by_name(spots, card):
    swapped, unknown = (replace(card, class_names=names) for names in (("Dark", "bright"), ("dark", "dent")))
    ids = [[piece.sample.class_ids[0] for piece in fitting._pieces(spots, "train", each)] for each in (card, swapped)]
    assert ids[1] == [1 - class_id for class_id in ids[0]]
    with pytest.raises(UsageError, match="the model lacks: bright"):
        fit(fresh_network(TINY, card, 0), unknown, spots, SHORT)


def test_a_damaged_checkpoint_is_named(tmp_path):
    folder = RunFolder(tmp_path)
    folder.checkpoint.write_bytes(b"\x08\0\0\0\0\0\0\0{")
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        folder.read_checkpoint()
